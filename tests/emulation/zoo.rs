//! Holds the estimates of public models to what an H100 measured.

use std::fs;

use serde_json::{Value, json};

use crate::support::scripts::Scratch;
use crate::support::{column, exact_answer, number, trial};

/// What the H100 showed for a script of the zoo with its arguments, such as `zoo.py resnet50`.
fn measurement(command: &str) -> Value {
    let rows: Vec<Value> = serde_json::from_str(&fs::read_to_string("tests/cases/zoo/measured.json").unwrap()).unwrap();
    let words: Vec<_> = command.split(' ').collect();
    let is_of_command =
        |row: &Value| row["script"].as_str().unwrap_or("zoo.py") == words[0] && row["args"] == json!(words[1..]);
    rows.into_iter().find(|row| is_of_command(row) && row["env"].is_null()).unwrap()
}

fn estimate(flags: &str, command: &str) -> Value {
    let zoo = std::path::absolute("tests/cases/zoo").unwrap();
    let words = format!("'{}'/{command} --batch-size {{batch}}", zoo.display());
    Scratch::new().emulate("exec", flags, &words).exits(0).json()
}

/// Returns the report.
#[track_caller]
fn assert_peak_is_within(percent: u64, command: &str) -> Value {
    let measured = measurement(command);
    let batch = number(&measured["batch"]);
    let report = estimate(&format!("--batch-sizes {batch}"), command);
    let (estimated, measured) =
        (number(&trial(&report, batch)["allocated_bytes"]), number(&measured["allocated_bytes"]));
    assert!(estimated.abs_diff(measured) * 100 <= measured * percent, "{command}: {estimated} for {measured}");
    report
}

#[track_caller]
fn assert_largest_batch_agrees(command: &str) {
    let measured = number(&measurement(command)["max_batch"]);
    let report = estimate("--find-max --memory 16GiB", command);
    let estimated = exact_answer(&report);
    assert!(estimated.abs_diff(measured) <= (measured / 50).max(1), "{command}: {estimated} for {measured}");
    let recommended = number(&report["recommended_batch"]);
    assert!(recommended <= measured && (estimated < 100 || 100 * recommended >= 84 * estimated), "{report:#}");
    assert!(column(&report, "batch").as_array().unwrap().len() <= 5, "{}", column(&report, "batch"));
    let with_less = estimate(&format!("--batch-sizes {recommended} --memory {}MiB", 16384 * 9 / 10), command);
    assert_eq!(trial(&with_less, recommended)["status"], "ok");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn convolutional_nets_have_their_measured_peaks() {
    for command in ["zoo.py resnet50", "zoo.py unet3d", "held_out.py segresnet"] {
        assert_peak_is_within(1, command);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn recurrent_nets_have_their_measured_peaks() {
    for command in ["zoo.py lstm", "held_out.py speech"] {
        assert_peak_is_within(1, command);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn trainer_lightning_and_accelerate_have_their_measured_peaks() {
    for command in ["with_trainer.py", "with_lightning.py", "with_accelerate.py"] {
        assert_peak_is_within(1, command);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_compiled_model_has_its_measured_peak() {
    assert_peak_is_within(1, "zoo.py vit --compile");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_language_model_has_its_measured_peak_without_a_guess() {
    assert_eq!(assert_peak_is_within(1, "zoo.py gpt2")["guesses"], json!([]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn masks_and_classes_are_computed_from_the_labels() {
    assert_eq!(assert_peak_is_within(1, "zoo.py guarded")["guesses"], json!([]));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_few_trials_find_the_measured_largest_batch_and_one_that_runs_without_the_headroom() {
    for command in ["zoo.py resnet50", "zoo.py unet3d", "zoo.py lstm", "zoo.py resnet50 --benchmark"] {
        assert_largest_batch_agrees(command);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_largest_batch_fits_when_it_is_listed_alone() {
    let scratch = crate::on_gpu("kept = kept or [torch.empty(batch << 21, dtype=torch.uint8, device='cuda')]");
    let largest = exact_answer(&scratch.emulate("exec", "--find-max --gpu l4", "train.py {batch}").exits(0).json());
    scratch.emulate("exec", &format!("--batch-sizes {largest} --gpu l4"), "train.py {batch}").exits(0);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_unused_ends_of_blocks_are_not_taken_for_rising_memory() {
    let report = estimate("--gpu t4 --batch-sizes 322", "zoo.py resnet50");
    assert_eq!(trial(&report, 322)["status"], "ok");
    assert_eq!(trial(&report, 322)["growth_bytes_per_step"], Value::Null);
}
