//! `--maximize` for a built-in model.

use serde_json::{Value, json};

use crate::support::number;
use crate::{assert_has, report, sweep};

const SIDE: &str = "--maximize dataset.image_size=64..4096 --multiple-of 32 --batch-sizes 2";

/// Checks that the answer passed and that its next step ran out of memory, and returns it.
#[track_caller]
fn exact_value(report: &Value, key: &str, step: u64) -> u64 {
    let largest = number(&report["max_value"]);
    let status = |value: u64| {
        let trial = report["trials"].as_array().unwrap().iter().find(|trial| trial["variant"][key] == value);
        trial.map(|trial| trial["status"].clone())
    };
    assert_eq!((status(largest), status(largest + step)), (Some(json!("ok")), Some(json!("oom"))));
    largest
}

#[test]
fn the_answer_passes_and_its_next_step_fails_when_each_is_run_alone() {
    let report = sweep(&format!("{SIDE} --gpu t4 --format json")).exits(0).json();
    let largest = exact_value(&report, "dataset.image_size", 32);
    assert!(report["max_batch"].is_null() && number(&report["recommended_value"]) < largest);
    assert_eq!((&report["image_size"], &report["trials"][0]["batch"]), (&json!([largest, largest]), &json!(2)));
    for (side, status) in [(largest, 0), (largest + 32, 1)] {
        sweep(&format!("--gpu t4 --batch-sizes 2 --image-size {side} {side}")).exits(status);
    }
    assert_eq!(sweep(&format!("{SIDE} --gpu t4 --quiet")).exits(0).stdout, format!("{largest}\n"));
    let sentence = format!("at batch 2 on t4 (estimated). The largest that fits is {largest}.");
    let bound = format!("The next size, {}, gives OOM.", largest + 32);
    for format in ["table", "html"] {
        assert_has(&sweep(&format!("{SIDE} --gpu t4 --format {format}")).exits(0).stdout, &[&sentence, &bound]);
    }
    let csv = sweep(&format!("{SIDE} --gpu t4 --format csv")).exits(0).stdout;
    assert_has(
        &csv,
        &["dataset.image_size,batch,", ",max_value,recommended_value,needed_bytes\n", &format!("\n{largest},2,ok,")],
    );
}

#[test]
fn a_measured_search_is_exact_too() {
    let report = report("--maximize dataset.image_size=16..512 --multiple-of 8 --batch-sizes 2 --memory 16MiB", 0);
    exact_value(&report, "dataset.image_size", 8);
    assert_eq!(report["trials"][0]["source"], "measured");
}

#[test]
fn each_gpu_and_variant_has_the_answer_that_it_has_alone() {
    let asked = format!("{SIDE} --vary train.precision=f32,f16 --format json");
    let (grid, on_l4) = (sweep(&format!("{asked} --gpu t4,l4")).json(), sweep(&format!("{asked} --gpu l4")).json());
    let alone = sweep(&format!("{SIDE} --gpu l4 --precision f16 --format json")).json();
    assert!(grid["max_value"].is_null() && on_l4["max_value"].is_null());
    for answer in [&grid["answers"][3], &on_l4["answers"][1]] {
        assert_eq!(answer["variant"], json!({"train.precision": "f16"}));
        assert_eq!(number(&answer["max_value"]), number(&alone["max_value"]));
    }
}

#[test]
fn the_ends_of_the_range_are_reported_as_such() {
    let asked = "--gpu t4 --set train.batch_size=2 --maximize dataset.image_size";
    assert_has(
        &sweep(&format!("{asked}=64..300")).exits(0).stdout,
        &["fits is 300, of those tried.", "The search went no higher"],
    );
    let none = sweep(&format!("{asked}=4000..5000 --quiet")).exits(1);
    assert_has(
        &none.stderr,
        &["No dataset.image_size fits at batch 2 on t4 (estimated). dataset.image_size=4000 gives OOM"],
    );
    assert_eq!(none.stdout, "");
}

#[test]
fn what_cannot_be_searched_is_refused_before_anything_runs() {
    for (arguments, words) in [
        ("--maximize dataset.image_size=64..512 --batch-sizes 2 4", "one batch size"),
        ("--maximize dataset.image_size=64..512 --find-max", "--find-max"),
        ("--maximize dataset.image_size=65..70 --multiple-of 32 --batch-sizes 2", "no multiple of 32"),
        ("--maximize dataset.image_size=64..999999 --batch-sizes 2", "--maximize"),
        ("--maximize dataset.image_sise=64..512 --batch-sizes 2", "--maximize: unknown key"),
        ("--maximize train.batch_size=1..64 --batch-sizes 2", "--find-max"),
        ("--maximize dataset.image_size=64..512 --batch-sizes 2 --vary dataset.image_size=8,9", "--vary"),
        ("exec --maximize crop=64..512 --batch-sizes 2 -- true {batch}", "put {crop} in the command"),
        ("exec --maximize crop=64..512 -- true {crop}", "--batch-sizes"),
    ] {
        let arguments = arguments.replace("--maximize", "--gpu t4 --maximize");
        assert_has(&sweep(&arguments).exits(2).stderr, &[words]);
    }
    assert_has(&sweep(SIDE).exits(2).stderr, &["--maximize would answer for this machine's CPU"]);
}
