//! The library as its examples use it: a model on the tape, and one in stock candle.

mod support;

use serde_json::json;
use support::{MIB, Run, assert_has, column, command_of, exact_answer, example, number, on_each_device, trial};

fn run(name: &str, arguments: &str) -> Run {
    // A backtrace must not hide why a worker ended.
    Run::of(command_of(example(name), arguments).env("RUST_BACKTRACE", "1"))
}

on_each_device!(a_model_on_the_tape_is_measured_and_estimated_alike, a_stock_model_survives_its_cap);

fn a_model_on_the_tape_is_measured_and_estimated_alike(device: &str) {
    let flags = format!("--device {device} --batch-sizes 3 500 --set model.hidden=40 --format json");
    let measured = run("tape", &flags).exits(0).json();
    let estimated = run("tape", &format!("{flags} --estimate")).exits(0).json();
    assert_eq!(column(&measured, "source"), json!(["measured", "measured"]));
    assert_eq!(column(&measured, "allocated_bytes"), column(&estimated, "allocated_bytes"));
    assert_eq!(measured["parameters"], 2 * 784 * 40 + 40 + 784);
    let losses = &trial(&measured, 3)["losses"];
    assert!(losses[2].as_f64() < losses[0].as_f64(), "{losses}");
}

#[test]
fn a_model_on_the_tape_is_profiled_by_its_own_lines() {
    assert_has(
        &run("tape", "profile --device cpu --batch-size 2000").exits(0).stdout,
        &["examples/tape.rs:", "encoder"],
    );
}

#[test]
fn a_programs_template_holds_its_own_keys_and_sweeps() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("train.yaml").display().to_string();
    run("tape", &format!("init {config}")).exits(0);
    let printed = run("tape", &format!("--config {config} --print-config --format json")).exits(0);
    assert_eq!(printed.json()["config"]["model"], json!({"name": "autoencoder", "features": 784, "hidden": 256}));
    assert_eq!(printed.stderr, "");
    assert_has(&run("tape", "--set model.hidden=0").exits(2).stderr, &["model.hidden must be at least 1"]);
    assert_has(&run("tape", "--set model.name=xnet2d").exits(2).stderr, &["sweep has autoencoder"]);
}

fn a_stock_model_survives_its_cap(device: &str) {
    let flags = format!("--device {device} --memory 128MiB --format json");
    let report = run("stock", &format!("{flags} --batch-sizes 64 200000 2000")).exits(0).json();
    assert_eq!(column(&report, "status"), json!(["ok", "oom", "ok"]));
    assert_eq!(report["parameters"], 784 * 256 + 256 + 256 * 10 + 10);
    // At least the features of the larger batch.
    let reserved = number(&trial(&report, 2000)["reserved_bytes"]);
    assert!((2000 * 784 * 4..=128 * MIB).contains(&reserved), "{reserved}");
    assert_eq!(trial(&report, 2000)["allocated_bytes"].is_null(), device == "cpu");
    assert!(exact_answer(&run("stock", &format!("{flags} --find-max --steps 2")).exits(0).json()) > 2000);
}

#[test]
fn what_a_stock_model_cannot_do_is_refused() {
    for (arguments, words) in [
        ("--estimate", "cannot be estimated"),
        ("--gpu l4 --device cpu", "cannot be estimated"),
        ("profile", "needs a model on sweep's tape"),
        ("--set train.checkpointing=true", "train.checkpointing"),
        ("--set optimizer.name=sgd optimizer.momentum=0.9", "momentum"),
        ("--validate", "--validate"),
        ("--device cuda", "`cuda` feature"),
    ] {
        assert_has(&run("stock", arguments).exits(2).stderr, &[words]);
    }
}

#[test]
fn a_program_reads_a_config_as_the_command_does() {
    let template = "configs/segmentation/train_sup_us_template.yaml";
    let config = sweep::Config::load(template, &["img_size=96x128", "train.ema=yes"]).unwrap();
    assert_eq!(config.get("dataset.image_size"), Some([96, 128]));
    let plan = config.plan(5);
    assert_eq!((plan.batch, plan.ema, plan.precision), (5, true, sweep::engine::Precision::F16));
    assert_eq!(sweep::engine::parameter_count(&*config.workload().unwrap()).unwrap(), 3_112_863);
    let refusal = sweep::Config::load(template, &["model.encoder_chanels=8"]).unwrap_err();
    assert_has(&refusal.to_string(), &["did you mean encoder_channels?"]);
}
