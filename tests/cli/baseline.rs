//! `--baseline` and `--tolerance`.

use std::fs;

use serde_json::json;

use crate::support::Run;
use crate::support::scripts::Scratch;
use crate::{TINY, assert_has, command};

/// A folder whose base.json is the report of a sweep with these arguments.
fn with_baseline(arguments: &str) -> Scratch {
    let scratch = Scratch::new();
    run(&scratch, &format!("{arguments} --output base.json")).exits(0);
    scratch
}

fn run(scratch: &Scratch, arguments: &str) -> Run {
    Run::of(command(&format!("--gpu t4 {arguments}")).current_dir(scratch.path("")))
}

#[test]
fn a_row_that_grows_by_more_than_the_tolerance_fails() {
    let scratch = with_baseline("--batch-sizes 8 64");
    let against = |arguments: &str| run(&scratch, &format!("--baseline base.json --batch-sizes 64 100 {arguments}"));
    assert_has(
        &against("--tolerance 0").exits(0).stdout,
        &["Memory is at most 0% above base.json, in 1 row compared."],
    );
    against("--image-size 128 128").exits(0);

    // The average of the weights adds 0.3%, and the larger images 6%.
    against("--set train.ema=true").exits(0);
    against("--set train.ema=true --tolerance 0.1").exits(1);
    against("--image-size 256 272 --tolerance 10%").exits(0);
    let grown = against("--image-size 256 272 --format json").exits(1);
    assert_has(&grown.stderr, &["more than 2% above base.json, in 1 of 1 row", "batch 64 grew from 3575 MiB to"]);
    let report = grown.json();
    let row = &report["baseline"]["rows"][0];
    assert_eq!((&row["bytes"], &row["has_grown"]), (&report["trials"][0]["allocated_bytes"], &json!(true)));
}

#[test]
fn a_row_is_held_against_that_of_its_own_variant() {
    let scratch = with_baseline("--batch-sizes 8 --vary train.precision=f16,f32");
    let against = |arguments: &str| run(&scratch, &format!("--baseline base.json --batch-sizes 8 {arguments}"));
    let report = against("--vary train.precision=f32,f16 --format json").exits(0).json();
    assert_eq!(report["baseline"]["rows"].as_array().unwrap().len(), 2);
    assert_has(&against("--vary train.ema=true").exits(2).stderr, &["no row has the batch, the variant"]);
}

#[test]
fn a_row_that_now_runs_out_of_memory_has_grown() {
    let row = json!({"batch": 1, "status": "ok", "allocated_bytes": 1 << 20, "reserved_bytes": 2 << 20});
    let scratch = Scratch::new().with("base.json", &json!({"schema": 1, "trials": [row]}).to_string());
    let mut measured = command("--baseline base.json --batch-sizes 1 --memory 20MiB");
    assert_has(&Run::of(measured.current_dir(scratch.path(""))).exits(1).stdout, &["now runs out of memory"]);
}

#[test]
fn a_listed_row_that_had_only_just_fitted_and_now_runs_out_of_memory_fails() {
    let rows = [1, 64]
        .map(|batch| json!({"batch": batch, "status": "ok", "allocated_bytes": 1 << 30, "reserved_bytes": 1 << 30}));
    let scratch = Scratch::new().with("base.json", &json!({"schema": 1, "trials": rows}).to_string());
    let mut measured = command(&format!("{TINY} --baseline base.json --batch-sizes 1 64 --memory 2MiB"));
    let run = Run::of(measured.current_dir(scratch.path(""))).exits(1);
    assert_has(&run.stdout, &["in 1 of 2 rows", "batch 64 passed then, and now runs out of memory"]);
}

#[test]
fn a_row_that_passed_and_now_fails_in_any_way_fails_the_check() {
    let rows = [1, 2].map(|batch| json!({"batch": batch, "status": "ok", "reserved_bytes": 1 << 30}));
    let scratch = Scratch::new().with("base.json", &json!({"schema": 1, "trials": rows}).to_string());
    for (error, status) in [
        ("slurmstepd: error: Detected 1 oom-kill event(s)", "host_oom"),
        ("RuntimeError: canUse32BitIndexMath failed", "size_limit"),
        ("ValueError: Expected more than 1 value per channel", "too_small"),
    ] {
        let words = format!("sh -c 'test {{batch}} = 1 || {{ echo \"{error}\"; exit 1; }}'");
        let run = scratch.exec("--batch-sizes 1 2 --baseline base.json", &words).exits(1);
        assert_has(&run.stderr, &["batch 2 passed then, and now gives"]);
        let row = &run.json()["baseline"]["rows"][1];
        assert_eq!([&row["status"], &row["has_grown"]], [&json!(status), &json!(true)]);
    }
}

#[test]
fn a_report_that_powershell_saved_reads_like_any_other() {
    let scratch = with_baseline("--batch-sizes 8");
    let text = format!("\u{FEFF}{}", scratch.read("base.json").replace('\n', "\r\n"));
    fs::write(scratch.path("base.json"), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    run(&scratch, "--baseline base.json --batch-sizes 8").exits(0);
}

#[test]
fn a_baseline_that_cannot_serve_is_refused_before_anything_runs() {
    let scratch = with_baseline("--batch-sizes 8").with("table.txt", "Device  CUDA").with("other.json", "{}");
    let before = scratch.read("base.json");
    for (arguments, words) in [
        ("--baseline base.json --batch-sizes 9", "--batch-sizes 8"),
        ("--baseline missing.json", "cannot read missing.json"),
        ("--baseline table.txt", "not a sweep's JSON report"),
        ("--baseline other.json", "not a sweep's JSON report"),
        ("--baseline base.json --output ./base.json", "would overwrite"),
        ("--baseline base.json --tolerance -1", "percentage"),
        ("--tolerance 5", "--baseline"),
    ] {
        let refused = run(&scratch, arguments).exits(2);
        assert_has(&refused.stderr, &[words]);
        assert_eq!(refused.stdout, "");
    }
    assert_eq!(scratch.read("base.json"), before);
}
