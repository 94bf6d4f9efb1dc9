//! `--gpu A,B,...` and `--gpu all` for a built-in model.

use serde_json::{Value, json};

use crate::support::scripts::Scratch;
use crate::support::{Run, number};
use crate::{assert_has, command, report, sweep, tiny};

fn answers(report: &Value) -> &[Value] {
    report["answers"].as_array().unwrap()
}

#[test]
fn each_named_gpu_has_the_answer_that_it_has_alone() {
    let both = sweep("--find-max --gpu l4,t4 --format json").exits(0).json();
    assert!(both["card"].is_null() && both["max_batch"].is_null() && both["limit_bytes"].is_null());
    assert_eq!(answers(&both).len(), 2);
    for (answer, name) in answers(&both).iter().zip(["l4", "t4"]) {
        let alone = sweep(&format!("--find-max --gpu {name} --format json")).exits(0).json();
        for field in ["card", "limit_bytes", "max_batch", "recommended_batch", "reason"] {
            assert_eq!(answer[field], alone[field], "{field}");
        }
        let trials = both["trials"].as_array().unwrap().iter().filter(|trial| trial["card"] == alone["card"]);
        assert_eq!(trials.count(), alone["trials"].as_array().unwrap().len());
    }
}

#[test]
fn a_gpu_that_cannot_run_the_model_is_a_row_that_says_so() {
    let all = report("--gpu all --precision bf16 --batch-sizes 8 --reserve 5GiB", 0);
    assert_eq!(answers(&all).len(), sweep("gpus --format json").json()["cards"].as_array().unwrap().len());
    assert!(answers(&all).is_sorted_by_key(|answer| number(&answer["card"]["capacity_bytes"])));
    let row = |name: &str| answers(&all).iter().find(|answer| answer["card"]["name"] == name).unwrap();
    assert_eq!((&row("t4")["note"], &row("t4")["max_batch"]), (&json!("has no bf16"), &json!(null)));
    assert_has(row("a100-1g.5gb")["note"].as_str().unwrap(), &["--reserve"]);
    assert_eq!((&row("l4")["note"], &row("l4")["max_batch"]), (&json!(null), &json!(8)));
}

#[test]
fn the_smallest_gpu_that_holds_the_batch_is_named() {
    let asked = "--gpu a100-40gb,t4,l4,rtx4080 --batch-sizes 272";
    let expected = "holds batch 272 is rtx4080. The smallest that keeps the headroom is l4.";
    let run = sweep(asked).exits(0);
    assert_has(&run.stdout, &[expected, "batch 272 gives OOM"]);
    assert_has(&run.stderr, &["warning: rtx4080: batch 272 fits, but"]);
    sweep(&format!("{asked} --check")).exits(1);
    sweep("--gpu l4,a100-40gb --batch-sizes 272 --check").exits(0);
    assert_has(&sweep("--gpu t4,l4 --batch-sizes 4096").exits(1).stdout, &["None of these GPUs"]);
}

#[test]
fn a_grid_has_a_row_for_each_gpu_and_variant_in_every_format() {
    let asked = "--gpu t4,l4 --batch-sizes 8 --vary train.precision=bf16,f32";
    let csv = tiny(&format!("{asked} --format csv")).exits(0).stdout;
    let cells = |line: &str| [0, 2, 4].map(|index| line.split(',').nth(index).unwrap()).join(" ");
    let rows = Vec::from_iter(csv.lines().map(cells));
    assert_eq!(rows, ["card train.precision max_batch", "t4 bf16 ", "t4 f32 8", "l4 bf16 8", "l4 f32 8"]);
    for format in ["table", "markdown", "html"] {
        assert_has(&tiny(&format!("{asked} --format {format}")).exits(0).stdout, &["has no bf16", "batch 8 is l4"]);
    }
}

#[test]
fn a_baseline_matches_rows_by_their_gpu() {
    let scratch = Scratch::new();
    let run = |flags: &str| Run::of(command(&format!("--batch-sizes 8 {flags}")).current_dir(scratch.path("")));
    run("--gpu t4,l4 --output base.json").exits(0);
    assert_has(&run("--gpu l4,h200 --baseline base.json --no-amp").exits(1).stdout, &["1 of 1 row", "l4 batch 8 grew"]);
    run("--gpu h200 --baseline base.json").exits(2);
}

#[test]
fn what_needs_one_gpu_refuses_several() {
    for (arguments, words) in [
        ("--gpu t4,l4 --find-max --quiet", "--quiet"),
        ("--gpu all --launcher srun", "always estimated"),
        ("--gpu t4,l4 --batch-sizes 2 --dump out.safetensors", "--dump"),
        ("--gpu t4,v100-16gb --precision bf16", "has no bf16"),
        ("profile --gpu t4,l4", "one GPU"),
        ("leak --gpu all", "one GPU"),
        ("exec --gpu all --confirm 50 -- true", "--confirm"),
    ] {
        assert_has(&sweep(arguments).exits(2).stderr, &[words]);
    }
}
