//! `sweep leak` from outside, on the built-in models and on leaks that examples/faulty.rs plants.

mod support;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use support::{MIB, Run, TINY, assert_has, command, faulty, number, on_each_device, signal};

const STAGES: [&str; 5] = ["forward", "backward", "optimizer", "pipeline", "buckets"];
const PLANTED: u64 = 64 << 10;

on_each_device!(
    clean_models_pass,
    a_leak_is_found_in_the_stage_where_it_begins,
    the_stages_differ_in_what_they_run,
    leaks_outside_the_allocator_show,
    the_steps_until_full_come_true
);

fn leak(arguments: &str) -> Run {
    Run::of(&mut command(&format!("leak --device cpu {arguments}")))
}

#[track_caller]
fn planted(device: &str, arguments: &str, status: i32) -> Value {
    faulty(&format!("leak --device {device} --format json {arguments}")).exits(status).json()
}

fn of_stages(report: &Value, field: &str) -> Value {
    report["stages"].as_array().unwrap().iter().map(|stage| stage[field].clone()).collect()
}

fn planted_line() -> String {
    let index = include_str!("../examples/faulty.rs").lines().position(|line| line.contains("let copy = "));
    format!("examples/faulty.rs:{}", index.unwrap() + 1)
}

fn clean_models_pass(device: &str) {
    let distortion = "--batch-size 16 --set model.name=distortion";
    let gpt = "--batch-size 1 --set model.name=gpt model.width=32 model.heads=2 model.length=16";
    let tiny = format!("--batch-size 2 {TINY}");
    for model in [&*tiny, &format!("{tiny} train.checkpointing=true --no-amp"), distortion, gpt] {
        let report = leak(&format!("--device {device} --format json {model}")).exits(0).json();
        assert_eq!(of_stages(&report, "name"), json!(STAGES));
        assert_eq!(of_stages(&report, "leaks"), json!(vec![false; 5]));
        assert_eq!(of_stages(&report, "bytes_per_step"), json!(vec![0; 5]));
        let steps = report["stages"][4]["steps"].as_array().unwrap();
        assert_eq!(steps.len(), 20);
        assert!(number(&steps[19]["allocated_bytes"]) <= number(&steps[19]["reserved_bytes"]));
        assert!(number(&steps[19]["host_bytes"]) > 0);
        assert_eq!(steps[19]["device_free_bytes"].is_null(), device == "cpu");
    }
    planted(device, "--set model.leak=window", 0);
}

fn a_leak_is_found_in_the_stage_where_it_begins(device: &str) {
    for (first, name) in STAGES.into_iter().enumerate() {
        let kind = if first == 0 { "forward" } else { "backward" };
        let settings = format!("--set model.leak={kind} model.sound_stages={first} train.checkpointing=true");
        let report = planted(device, &settings, 1);
        assert_eq!(report["first_leaking_stage"], name);
        assert_eq!(of_stages(&report, "leaks"), (0..5).map(|stage| stage >= first).collect::<Value>());
        let stage = &report["stages"][first];
        assert_eq!((number(&stage["bytes_per_step"]), &stage["meter"]), (PLANTED, &json!("allocated")));
        assert_eq!(stage["line"], planted_line());
        assert_eq!(stage["lines"].as_array().unwrap().len(), 1);
    }
}

fn the_stages_differ_in_what_they_run(device: &str) {
    let rates = |settings| of_stages(&planted(device, settings, 1), "bytes_per_step");
    // Validation is a second forward pass.
    assert_eq!(rates("--set model.leak=forward"), json!([1, 1, 1, 2, 2].map(|times| times * PLANTED)));
    let in_backward = rates("--set model.leak=backward train.checkpointing=true");
    assert_eq!(in_backward, json!([0, 1, 1, 1, 1].map(|times| times * PLANTED)));
    assert_eq!(rates("--set model.leak=batches"), json!([0, 0, 0, 1, 1].map(|times| times * PLANTED)));

    // EMA and the buckets are each one more copy of the 64×64 weights.
    let report = planted(device, "--no-amp --steps 4", 0);
    let held = |stage: usize| number(&report["stages"][stage]["steps"][3]["allocated_bytes"]);
    assert_eq!([held(3) - held(2), held(4) - held(3)], [4 * 64 * 64; 2]);
    assert_eq!(of_stages(&report, "precision"), json!(vec!["f32"; 5]));
    let report = planted(device, "--set train.amp=false --steps 4 --stage pipeline,optimizer", 0);
    assert_eq!(of_stages(&report, "precision"), json!(["f32", "f16"]));
}

fn leaks_outside_the_allocator_show(device: &str) {
    for (kind, meter) in [("heap", if device == "cpu" { "reserved" } else { "host" }), ("library", "host")] {
        let report = planted(device, &format!("--stage backward --set model.leak={kind}"), 1);
        let stage = &report["stages"][0];
        assert_eq!((&stage["meter"], &stage["line"]), (&json!(meter), &Value::Null));
        assert!(number(&stage["bytes_per_step"]).abs_diff(PLANTED) < PLANTED / 4, "{stage:#}");
    }
}

fn the_steps_until_full_come_true(device: &str) {
    // A pool grows by 32 MiB at a time, which is four steps' worth.
    let (batch, cap, slack) = if device == "cpu" { (64, 64 * MIB, 1) } else { (512, 512 * MIB, 5) };
    let run = |steps| {
        let settings = format!("--stage forward --set model.leak=forward --batch-size {batch} --memory {cap}");
        planted(device, &format!("{settings} --steps {steps}"), 1)["stages"][0].take()
    };
    let (short, long) = (run(8), run(100));
    assert_eq!(json!([short["status"], long["status"]]), json!(["ok", "oom"]));
    let lasted = long["steps"].as_array().unwrap().len() as u64;
    assert!(lasted.abs_diff(8 + number(&short["steps_until_full"])) <= slack, "{lasted} after {short:#}");
    assert_eq!(json!([long["bytes_per_step"], long["line"]]), json!([batch * PLANTED / 4, planted_line()]));
}

#[test]
fn threads_that_start_work_one_by_one_are_no_leak() {
    let mut command = command(&format!("leak --device cpu --stage forward backward --batch-size 2 {TINY}"));
    Run::of(command.env("RAYON_NUM_THREADS", "32")).exits(0);
}

#[test]
fn every_format_gives_the_verdict() {
    let written = |format| {
        let settings = "--stage optimizer pipeline --steps 4 --set model.leak=batches";
        faulty(&format!("leak --device cpu {settings} --format {format}")).exits(1).stdout
    };
    for format in ["table", "markdown", "html"] {
        let sentences = ["The first stage that leaks is pipeline.", "grows by 64 KiB a step", "(x) makes 64 KiB"];
        assert_has(&written(format), &[&sentences[..], &["host MiB", "+64 KiB"]].concat());
    }
    let csv = written("csv");
    assert_eq!(csv.lines().count(), 1 + 2 * 4);
    assert_has(&csv, &["stage,step,allocated_bytes,reserved_bytes,device_free_bytes,host_bytes", ",ok,true,65536,"]);
}

#[test]
fn a_stage_that_fails_is_never_called_clean() {
    for (settings, exit, status) in [("--set model.variant=nan", 3, "non_finite"), ("--memory 64KiB", 1, "oom")] {
        let report = planted("cpu", &format!("--stage forward {settings}"), exit);
        let stage = &report["stages"][0];
        assert_eq!(stage["status"], status);
        assert_eq!(json!([report["leaks"], stage["leaks"], stage["bytes_per_step"]]), json!([null, null, null]));
    }
}

#[test]
fn an_interrupt_keeps_the_stages_that_finished() {
    let mut command = command(&format!("leak --device cpu --format json --steps 100 --batch-size 2 {TINY}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap() == "forward: no leak"));
    signal(child.id(), libc::SIGINT);
    let report = Run::from(child.wait_with_output().unwrap()).exits(130).json();
    assert_eq!(
        json!([report["interrupted"], report["leaks"], report["stages"][0]["leaks"]]),
        json!([true, null, false])
    );
}

#[test]
fn flags_that_make_no_sense_are_refused() {
    for (arguments, cause) in [
        ("--estimate", "only in a real run"),
        ("--gpu t4", "only be estimated here"),
        ("--vary train.ema=true,false", "one config at a time"),
        ("--batch-sizes 2 4", "one batch size"),
        ("--steps 3", "at least 4 steps"),
        ("--stage sideways", "forward, backward, optimizer, pipeline, buckets"),
        ("--stage forward -- true", "--stage"),
        ("--amp -- true", "--amp"),
        ("--logs logs", "COMMAND"),
    ] {
        let run = leak(arguments).exits(2);
        assert_has(&run.stderr, &[cause]);
        assert_eq!(run.stdout, "");
    }
}
