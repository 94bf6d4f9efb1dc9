//! `--estimate` and `--gpu`, with no GPU.

use serde_json::{Value, json};

use crate::support::random_trials::assert_estimates_equal_measurements;
use crate::support::{GIB, MIB, column, exact_answer, number, trial};
use crate::{assert_has, report, sweep};

#[track_caller]
fn full_size(arguments: &str) -> Value {
    sweep(&format!("--format json {arguments}")).exits(0).json()
}

#[test]
fn estimates_equal_measurements_on_the_cpu() {
    assert_estimates_equal_measurements("cpu", 48, 12, 40);
}

#[test]
fn an_estimate_for_cuda_needs_no_device_and_invents_no_time_and_no_answer() {
    let report = full_size("--estimate --device cuda --batch-sizes 8");
    let row = trial(&report, 8);
    assert_eq!((&report["parameters"], &row["source"]), (&json!(3_112_863), &json!("estimated")));
    assert!(number(&row["allocated_bytes"]) < number(&row["reserved_bytes"]));
    assert!(number(&row["context_bytes"]) > 0);
    for absent in ["step_seconds", "first_step_seconds", "images_per_second", "losses"] {
        assert!(row[absent].is_null(), "{absent}");
    }
    for absent in [&report["max_batch"], &report["recommended_batch"], &report["device"]["capacity_bytes"]] {
        assert!(absent.is_null());
    }
}

#[test]
fn the_estimated_largest_batch_runs_on_the_cpu() {
    let estimated = exact_answer(&report("--estimate --find-max --memory 32MiB", 0));
    let measured = report(&format!("--batch-sizes {estimated} --memory 32MiB"), 0);
    assert_eq!(column(&measured, "status"), json!(["ok"]));
}

#[test]
fn a_card_that_is_not_here_is_estimated_less_its_context() {
    let report = full_size("--find-max --gpu 'NVIDIA A100-SXM4-40GB'");
    assert_eq!(report["device"], json!({"name": "a100-40gb", "kind": "cuda", "capacity_bytes": 40_377 * MIB}));
    let (cap, largest) = (number(&report["cap_bytes"]), trial(&report, exact_answer(&report)));
    assert!(cap + number(&largest["context_bytes"]) <= 40_377 * MIB && cap.is_multiple_of(32 * MIB));
    assert!(number(&largest["reserved_bytes"]) <= cap);

    let batch = number(&report["recommended_batch"]);
    let share = number(&trial(&report, batch)["reserved_bytes"]) as f64 / cap as f64;
    assert!(batch.is_multiple_of(8) && (0.87..=0.9).contains(&share), "{batch} takes {share}");
    assert_has(report["reason"].as_str().unwrap(), &["10% headroom", "multiple of 8"]);
    let quiet = sweep("--find-max --gpu a100-40gb --quiet").exits(0);
    assert_eq!(quiet.stdout, format!("{batch}\n"));
    assert_eq!(quiet.stderr.matches("not for a PyTorch run").count(), 1, "{}", quiet.stderr);
}

#[test]
fn headroom_and_reserve_are_left_free() {
    let report = full_size("--find-max --gpu 48GiB --headroom 25 --reserve 4GiB");
    let reserved = number(&trial(&report, number(&report["recommended_batch"]))["reserved_bytes"]);
    let budget = number(&report["cap_bytes"]) / 4 * 3 - 4 * GIB;
    assert!((budget - GIB..=budget).contains(&reserved), "{reserved} of {budget}");
}

#[test]
fn a_cluster_run_counts_its_buffers_and_keeps_the_effective_batch() {
    let (one, four) = (full_size("--gpu t4 --find-max"), full_size("--gpu t4 --gpus 4 --effective-batch 3000"));
    assert!(exact_answer(&four) < exact_answer(&one));
    let allowance = number(&four["communication_allowance_bytes"]);
    assert_eq!(number(&four["cap_bytes"]) + allowance, number(&one["cap_bytes"]));
    let batch = number(&four["recommended_batch"]);
    assert_eq!(4 * batch * number(&four["accumulation_steps"]), 3000);
    assert_eq!(trial(&four, batch)["status"], "ok");
    assert_has(&sweep("--gpu t4 --gpus 4").stdout, &["per GPU", "an allowance, not measured"]);
}

#[test]
fn each_cell_of_a_grid_has_the_answer_that_it_has_alone() {
    let grid =
        full_size("--gpu l4 --find-max --vary dataset.image_size=[128,128],[256,320] --vary train.precision=f32,bf16");
    let answers = grid["answers"].as_array().unwrap();
    assert_eq!(answers.len(), 4);
    assert!(grid["max_batch"].is_null() && grid["precision"].is_null());
    assert_eq!(answers[2]["variant"], json!({"dataset.image_size": [256, 320], "train.precision": "f32"}));
    assert!(column(&grid, "variant").as_array().unwrap().contains(&answers[2]["variant"]));
    let alone = full_size("--gpu l4 --find-max --image-size 256 320 --precision f32");
    for field in ["max_batch", "recommended_batch"] {
        assert_eq!(number(&answers[2][field]), number(&alone[field]));
        assert!(number(&answers[3][field]) > number(&alone[field]));
    }
}

#[test]
fn a_steps_time_is_within_a_tenth_of_what_an_h100_measured() {
    let rows: Vec<serde_json::Value> = serde_json::from_str(include_str!("../cases/built_in_times.json")).unwrap();
    for row in rows {
        let flags = format!("{} --batch-sizes {}", row["flags"].as_str().unwrap(), row["batch"]);
        let report = sweep(&format!("--estimate --gpu h100-80gb --format json {flags}")).exits(0).json();
        let ratio = report["trials"][0]["step_seconds"].as_f64().unwrap() / row["step_seconds"].as_f64().unwrap();
        assert!((0.9..1.1).contains(&ratio), "{row}: {ratio}");
    }
}

#[test]
fn when_batch_1_does_not_fit_the_remedies_are_true() {
    let asked = "--gpu t4 --image-size 4096 4096 --no-amp";
    let report = sweep(&format!("{asked} --find-max --format json")).exits(1).json();
    assert!(report["max_batch"].is_null() && report["recommended_batch"].is_null());
    let shortfall = &report["shortfall"];
    assert_eq!(number(&shortfall["needed_bytes"]) - number(&shortfall["missing_bytes"]), number(&report["cap_bytes"]));
    let remedies = shortfall["remedies"].as_array().unwrap();
    assert!(remedies.iter().any(|remedy| remedy["fits"] == true));
    for remedy in remedies {
        let run = sweep(&format!("{asked} --batch-sizes 1 --format json {}", remedy["flags"].as_str().unwrap()));
        assert_eq!(trial(&run.json(), 1)["reserved_bytes"], remedy["needed_bytes"]);
        assert_eq!(remedy["fits"], run.status == Some(0));
    }
    sweep(&format!("{asked} --batch-sizes 1 --gpu {}", shortfall["card"].as_str().unwrap())).exits(0);
}

#[test]
fn the_largest_sizes_that_the_flags_take_never_wrap() {
    let report = sweep("--gpu 1024TiB --image-size 8192 8192 --batch-sizes 16777216 --format json").exits(1).json();
    assert_eq!(column(&report, "status"), json!(["size_limit"]));
}
