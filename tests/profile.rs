//! `sweep profile` on the built-in models, from outside.

mod support;

use serde_json::{Value, json};
use support::{MIB, Run, assert_has, command, number, on_each_device, trial};

const SMALL: &str = "--config tests/fixtures/four-stages/config.yaml --image-size 64 64";

/// Each way in which a step can hold its memory, on each model.
const SETTINGS: [&str; 6] = [
    "--config tests/fixtures/four-stages/config.yaml --precision f32 --batch-sizes 3",
    "--config tests/fixtures/odd-sizes/config.yaml --precision f16 --batch-sizes 2 --validate --set train.ema=true",
    "--config tests/fixtures/plain-scan/config.yaml --precision bf16 --batch-sizes 2 --set train.checkpointing=true",
    "--set model.name=gpt model.width=32 model.heads=2 model.length=40 model.depth=2 --batch-sizes 2 --validate",
    "--set model.name=distortion model.variant=pairwise model.samples=16 --batch-sizes 32",
    "--set model.name=distortion model.samples=16 --batch-sizes 32 --steps 1",
];

fn run(arguments: &str) -> Run {
    Run::of(&mut command(&format!("profile {arguments}")))
}

fn profile(device: &str, arguments: &str) -> Value {
    run(&format!("--device {device} --format json {arguments}")).exits(0).json()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn sum(rows: &Value) -> u64 {
    list(rows).iter().map(|row| number(&row["bytes"])).sum()
}

fn row<'a>(rows: &'a Value, key: &str, name: &str) -> &'a Value {
    list(rows).iter().find(|row| row[key] == name).unwrap_or_else(|| panic!("no {key} is {name}: {rows:#}"))
}

fn phases(report: &Value) -> Vec<[&Value; 3]> {
    list(&report["phases"]).iter().map(|row| [&row["phase"], &row["peak_bytes"], &row["held_bytes"]]).collect()
}

#[track_caller]
fn assert_parts_sum_up(alive: &Value) {
    for view in ["by_kind", "by_module", "by_line", "tensors"] {
        assert_eq!(sum(&alive[view]), number(&alive["bytes"]), "{view}");
    }
    assert_eq!(alive["unexplained_bytes"], 0);
}

/// Returns the measured profile.
fn assert_exact(device: &str, settings: &str) -> Value {
    let traced = format!("{settings} --threshold 0");
    let (measured, estimated) = (profile(device, &traced), profile(device, &format!("{traced} --estimate")));
    assert_eq!([&measured["source"], &estimated["source"]], ["measured", "estimated"]);
    assert_eq!(measured["alive"]["bytes"], measured["allocated_bytes"]);
    assert_parts_sum_up(&measured["alive"]);
    assert_eq!(phases(&measured), phases(&estimated), "{settings}");
    for view in ["allocated_bytes", "alive", "lines"] {
        assert!(measured[view] == estimated[view], "{view} differs with {settings}");
    }
    measured
}

fn every_view_is_exact(device: &str) {
    for settings in SETTINGS {
        let measured = assert_exact(device, settings);
        let sweep = Run::of(&mut command(&format!("--device {device} --format json {settings}"))).exits(0).json();
        let swept = trial(&sweep, number(&measured["batch"]));
        for figure in ["allocated_bytes", "reserved_bytes", "needed_bytes"] {
            assert_eq!(number(&swept[figure]), number(&measured[figure]), "{figure} with {settings}");
        }
    }
}

/// The budgets are what Lightning Thunder's tests record for this block. Ours also hold a target and AdamW's state.
fn a_gpt_block_is_exact_and_within_its_budget(device: &str) {
    let measured = assert_exact(device, "--set model.name=gpt --precision f32 --batch-size 2 --steps 1");
    assert_eq!(measured["parameters"], 7_087_872);
    assert_eq!(row(&measured["alive"]["tensors"], "module", "embeddings")["shape"], json!([2, 1024, 768]));
    let peak = |phase| number(&row(&measured["phases"], "phase", phase)["peak_bytes"]);
    assert!(peak("forward") < 381_754_368 && peak("backward") < 741_761_024, "{:#}", measured["phases"]);
}

fn what_was_alive_is_shown_when_memory_runs_out(device: &str) {
    let arguments = format!("--device {device} {SMALL} --batch-size 512 --memory 128MiB");
    let report = run(&format!("{arguments} --format json")).exits(1).json();
    let alive = &report["alive"];
    assert_eq!([&report["status"], &alive["at"], &alive["phase"]], ["oom", "out_of_memory", "forward"]);
    assert_eq!(report["allocated_bytes"], Value::Null);
    assert_eq!(row(&report["phases"], "phase", "forward")["held_bytes"], Value::Null);
    assert_parts_sum_up(alive);
    assert!((32 * MIB..=128 * MIB).contains(&number(&alive["bytes"])), "{}", alive["bytes"]);
    let shape = format!("{:?}", list(&alive["asked"]["shape"]).iter().map(number).collect::<Vec<_>>());
    let line = alive["asked"]["line"].as_str().unwrap();
    assert_has(report["message"].as_str().unwrap(), &[&shape, line]);
    assert_has(&run(&arguments).exits(1).stdout, &["OOM", "It asked for", line, "Alive when memory ran out"]);
}

on_each_device!(
    every_view_is_exact,
    a_gpt_block_is_exact_and_within_its_budget,
    what_was_alive_is_shown_when_memory_runs_out
);

#[test]
fn a_module_is_charged_with_its_weights_and_a_line_is_the_models() {
    let report = profile("cpu", &format!("{SMALL} --estimate --precision f32"));
    let tensors = list(&report["alive"]["tensors"]);
    let of_stem = tensors.iter().filter(|tensor| tensor["module"] == "stem.conv" && tensor["parameter"] == "weight");
    let kinds: Vec<_> = of_stem.map(|tensor| &tensor["kind"]).collect();
    assert_eq!(kinds, ["parameter", "gradient", "optimizer_state", "optimizer_state"]);
    for tensor in tensors.iter().filter(|tensor| tensor["module"] != "(padding)") {
        let values: u64 = list(&tensor["shape"]).iter().map(number).product();
        assert_eq!(4 * values, number(&tensor["bytes"]), "{tensor}");
        let is_models = tensor["line"].as_str().unwrap().starts_with("models/src/");
        assert!(is_models || tensor["module"] == "the optimizer", "{tensor}");
    }
    let shallow = profile("cpu", &format!("{SMALL} --estimate --precision f32 --depth 1"));
    let of_encoder = tensors.iter().filter(|tensor| tensor["module"].as_str().unwrap().starts_with("encoder."));
    assert_eq!(row(&shallow["alive"]["by_module"], "module", "encoder")["bytes"], sum(&of_encoder.cloned().collect()));
}

#[test]
fn the_trace_accounts_for_every_byte_and_a_threshold_thins_it() {
    let report = profile("cpu", &format!("{SMALL} --estimate --threshold 0"));
    let (lines, mut held) = (list(&report["lines"]), 0);
    for line in lines {
        held = held + sum(&line["appeared"]) - sum(&line["went"]);
        assert_eq!(line["held_bytes"], held, "{line:#}");
        if line["phase"] == "forward" || line["phase"] == "backward" {
            assert!(line["line"].as_str().unwrap().starts_with("models/src/"), "{line:#}");
        }
    }
    assert_eq!(row(&report["phases"], "phase", "optimizer")["held_bytes"], held);
    assert_eq!(lines.iter().map(|line| number(&line["peak_bytes"])).max(), report["allocated_bytes"].as_u64());

    let thinned = profile("cpu", &format!("{SMALL} --estimate --threshold 64KiB"));
    assert!((1..lines.len()).contains(&list(&thinned["lines"]).len()));
    assert_eq!(profile("cpu", &format!("{SMALL} --estimate"))["lines"], Value::Null);
    assert_has(&run("--estimate --lines").exits(0).stdout, &["more than 1 MiB", "held MiB  peak MiB", "made at"]);
    assert_has(&run("--estimate --increments").exits(0).stdout, &["held +MiB  peak +MiB"]);
}

#[test]
fn an_estimate_over_the_limit_says_so_and_shows_the_whole_peak() {
    let arguments = "--gpu l4 --estimate --batch-sizes 4096 --format json";
    let (report, sweep) = (run(arguments).exits(1).json(), Run::of(&mut command(arguments)).exits(1).json());
    for field in ["status", "source", "allocated_bytes", "reserved_bytes", "needed_bytes"] {
        assert_eq!(report[field], trial(&sweep, 4096)[field], "{field}");
    }
    assert_eq!([&report["status"], &report["alive"]["at"]], ["oom", "peak"]);
    assert_has(report["message"].as_str().unwrap(), &["over the limit"]);
}

#[test]
fn the_record_of_a_long_run_takes_nothing_from_the_cap() {
    let arguments = "--config tests/fixtures/four-stages/config.yaml --batch-size 2";
    let reserved = |steps| number(&profile("cpu", &format!("{arguments} --steps {steps}"))["reserved_bytes"]);
    assert!(reserved(40) < reserved(2) + MIB);
}

#[test]
fn every_format_holds_the_views() {
    let text = |format| run(&format!("{SMALL} --estimate --lines --top 3 --format {format}")).exits(0).stdout;
    for format in ["table", "markdown", "html"] {
        let views = ["by kind", "By module", "By line", "Largest tensors", "still held MiB", "Lines that move"];
        assert_has(&text(format), &[&views[..], &["estimated", "optimizer state", " more"]].concat());
    }
    let (csv, json): (_, Value) = (text("csv"), serde_json::from_str(&text("json")).unwrap());
    assert_eq!(json["schema"], 1);
    let column = csv.lines().next().unwrap().split(',').position(|name| name == "bytes").unwrap();
    let by_module = csv.lines().filter(|line| line.starts_with("by_module,"));
    let bytes = by_module.map(|line| line.split(',').nth(column).unwrap().parse::<u64>().unwrap());
    assert_eq!(json["allocated_bytes"], bytes.sum::<u64>());
}

#[test]
fn a_fault_is_reported_with_status_3() {
    let report = run(&format!("--device cpu {SMALL} --set optimizer.lr=1e30 --precision f32 --format json")).exits(3);
    assert_eq!([&report.json()["status"], &report.json()["allocated_bytes"]], [&json!("non_finite"), &Value::Null]);
}

#[test]
fn what_a_profile_cannot_do_is_refused() {
    for (arguments, words) in [
        ("--batch-sizes 4 8", "one batch size"),
        ("--vary train.amp=true,false", "one variant"),
        ("--steps 101", "at most 100"),
        ("--threshold 64", "add a unit"),
        ("--top 0", "--top"),
        ("--logs here", "name the script"),
        ("--config a.yaml -- python train.py", "--config"),
        ("--estimate --device cpu -- python train.py", "estimate is for a GPU"),
    ] {
        let refused = run(arguments).exits(2);
        assert_has(&refused.stderr, &[words]);
        assert_eq!(refused.stdout, "");
    }
}
