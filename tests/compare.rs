//! `sweep compare` from outside, on the built-in models and on the variants of examples/faulty.rs.

mod support;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use support::{Run, TINY, assert_has, command, faulty, number, on_each_device, signal};

const DISTORTION: &str = "--batch-sizes 16 --set model.name=distortion";

on_each_device!(
    the_distortion_variants_agree_and_are_ranked_within_each_size,
    measured_peaks_equal_estimated_ones,
    variants_that_differ_are_caught,
    a_variant_that_runs_out_of_memory_is_one_cell
);

fn compare(arguments: &str) -> Run {
    Run::of(&mut command(&format!("compare --device cpu {arguments}")))
}

#[track_caller]
fn report(arguments: &str) -> Value {
    compare(&format!("--format json --repeats 3 {arguments}")).exits(0).json()
}

fn of_faulty(device: &str, arguments: &str) -> Run {
    faulty(&format!("compare --device {device} --format json --repeats 3 {arguments}"))
}

fn each(list: &Value, path: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item.pointer(path).unwrap().clone()).collect()
}

fn the_distortion_variants_agree_and_are_ranked_within_each_size(device: &str) {
    let report = report(&format!("--device {device} {DISTORTION} --vary model.samples=32,200"));
    assert_eq!(json!([report["variant_keys"], report["size_keys"]]), json!([["model.variant"], ["model.samples"]]));
    assert_eq!(each(&report["checks"], "/agrees"), json!(vec![true; 6]));
    assert!(each(&report["checks"], "/gradient_error").as_array().unwrap().iter().all(Value::is_f64));
    let cells = report["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 8);
    for size in cells.chunks(4) {
        let both = |cell: &Value, field| ["forward", "backward"].map(|pass| cell[pass][field].as_f64().unwrap());
        let times: Vec<f64> = size.iter().map(|cell| both(cell, "seconds").iter().sum()).collect();
        let peaks: Vec<f64> =
            size.iter().map(|cell| both(cell, "peak_bytes").into_iter().fold(0.0, f64::max)).collect();
        for (field, figures) in [("/time_ratio", times), ("/peak_ratio", peaks)] {
            let best = figures.iter().copied().fold(f64::INFINITY, f64::min);
            assert_eq!(each(&json!(size), field), figures.iter().map(|figure| figure / best).collect::<Value>());
        }
        assert_eq!(each(&json!(size), "/variant/model.variant"), json!(["pairwise", "prefix", "fused", "flat"]));
        assert_eq!(each(&json!(size), "/repeats"), json!([3, 3, 3, 3]));
    }
}

fn measured_peaks_equal_estimated_ones(device: &str) {
    let xnet =
        format!("--batch-sizes 2 {TINY} --vary model.ssm_backend=fused,plain --vary train.checkpointing=false,true");
    for model in [xnet, format!("{DISTORTION} model.samples=48")] {
        let [measured, estimated] = ["", "--estimate"].map(|flag| report(&format!("--device {device} {model} {flag}")));
        for path in ["/resting_bytes", "/forward/peak_bytes", "/backward/peak_bytes"] {
            assert_eq!(each(&measured["cells"], path), each(&estimated["cells"], path), "{path}");
        }
        let first = &measured["cells"][0];
        assert!(number(&first["resting_bytes"]) < number(&first["forward"]["peak_bytes"]));
        assert_eq!(json!([measured["source"], measured["agrees"]]), json!(["measured", true]));
        assert_eq!(json!([estimated["source"], estimated["agrees"]]), json!(["estimated", null]));
        assert_eq!(each(&estimated["cells"], "/forward/seconds"), json!([null, null, null, null]));
    }
}

fn variants_that_differ_are_caught(device: &str) {
    let run = of_faulty(device, "--batch-sizes 4 --vary model.variant=nan,plain,reordered,halved");
    let report = run.exits(3).json();
    assert_eq!(each(&report["checks"], "/agrees"), json!([false, true, false]));
    assert_eq!(each(&report["cells"], "/status"), json!(["non_finite", "ok", "ok", "ok"]));
    assert_has(report["checks"][2]["message"].as_str().unwrap(), &["its loss is", "layer.weight differs by"]);

    // The losses are the same here. The key is typed under an alias.
    let settings = "--batch-sizes 4 --set model.variant=fickle --vary gradient_checkpointing=false,true";
    let run = of_faulty(device, &format!("{settings} --format table")).exits(3);
    assert_has(&run.stdout, &["gradient_checkpointing=true DISAGREES with", ": the gradient of layer.weight differs"]);
    assert!(!run.stdout.contains("Fastest"));
}

fn a_variant_that_runs_out_of_memory_is_one_cell(device: &str) {
    let (cap, batch) = if device == "cpu" { ("24MiB", 8) } else { ("128MiB", 64) };
    let settings = format!("--memory {cap} --batch-sizes {batch} 1 --vary model.variant=hungry,plain");
    let report = of_faulty(device, &settings).exits(0).json();
    assert_eq!(each(&report["cells"], "/status"), json!(["oom", "ok", "ok", "ok"]));
    assert_eq!(report["cells"][0]["time_ratio"], Value::Null);
    assert_eq!(json!([report["cells"][1]["peak_ratio"], report["agrees"]]), json!([1.0, true]));

    let settings = format!("--memory {cap} --batch-sizes 256 --vary model.variant=hungry");
    of_faulty(device, &settings).exits(1);
    of_faulty(device, &format!("{settings} --estimate")).exits(1);
}

#[test]
fn a_model_has_its_own_axes_until_the_user_gives_their_keys() {
    let cells = |settings| report(&format!("--estimate --set model.name=distortion {settings}"))["cells"].take();
    let all = cells("");
    assert_eq!(each(&all, "/batch"), json!(vec![8192; 24]));
    let sizes = [32, 64, 128, 256, 384, 512].map(|samples| [samples; 4]).concat();
    assert_eq!(each(&all, "/variant/model.samples"), json!(sizes));
    assert_eq!(each(&cells("model.samples=7"), "/variant")[3], json!({"model.variant": "flat"}));
    assert_eq!(cells("--vary model.variant=fused,flat").as_array().unwrap().len(), 12);
}

#[test]
fn without_variants_of_one_result_the_first_axis_holds_the_rivals() {
    let report =
        report(&format!("--batch-sizes 2 {TINY} --vary train.precision=f32,bf16 --vary model.global_ratio=1,2"));
    assert_eq!(report["variant_keys"], json!(["train.precision"]));
    assert_eq!(each(&report["cells"], "/variant/model.global_ratio"), json!([1, 1, 2, 2]));
    assert_eq!(json!([report["agrees"], report["checks"]]), json!([null, []]));
}

#[test]
fn a_budget_cuts_the_repeats_short_and_the_report_says_so() {
    let settings = format!("{DISTORTION} model.samples=8 --vary model.variant=fused --repeats 50 --budget 1e-9");
    assert_eq!(report(&settings)["cells"][0]["repeats"], 3);
    assert_has(&compare(&settings).exits(0).stdout, &["  repeats  "]);
}

#[test]
fn every_format_holds_the_cells() {
    let settings = format!("--repeats 2 {DISTORTION} model.samples=8 --vary model.variant=prefix,fused");
    let written = |format| compare(&format!("{settings} --format {format}")).exits(0).stdout;
    for format in ["table", "markdown", "html"] {
        assert_has(&written(format), &["backward peak", "1.00x", "agree in f32", "Smallest: model.variant=fused."]);
    }
    let csv = written("csv");
    assert_eq!(csv.lines().count(), 3);
    assert_has(
        &csv,
        &["model.variant,batch,status,repeats,forward_seconds,", "\nfused,16,ok,2,", ",true,measured,candle,"],
    );
}

#[test]
fn an_interrupt_keeps_the_cells_that_finished() {
    let mut command = command(&format!("compare --device cpu --format json {DISTORTION}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("batch 16: forward")));
    signal(child.id(), libc::SIGINT);
    let report = Run::from(child.wait_with_output().unwrap()).exits(130).json();
    assert_eq!(json!([report["interrupted"], report["cells"][0]["status"]]), json!([true, "ok"]));
}

#[test]
fn with_nothing_to_compare_it_says_what_to_pass() {
    assert_has(&compare("").exits(2).stderr, &["nothing to compare", "--vary model.ssm_backend=A,B"]);
}
