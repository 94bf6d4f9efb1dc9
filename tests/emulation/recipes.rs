//! Steps that route, sample, sort, solve or branch, against what an H100 measured.

use std::fs;

use serde_json::{Value, json};

use crate::support::scripts::{Scratch, log_of};
use crate::support::{Run, assert_has, number, trial};

const MIB: u64 = 1 << 20;

/// `words` begin with a script of tests/cases.
fn estimate_in(scratch: &Scratch, flags: &str, words: &str) -> Run {
    scratch.emulate("exec", flags, &format!("'{}'/{words}", std::path::absolute("tests/cases").unwrap().display()))
}

fn estimate(flags: &str, words: &str) -> Run {
    estimate_in(&Scratch::new(), flags, words)
}

/// The estimated trial of a recipe, and its measurement.
fn beside_h100(name: &str) -> (Value, Value) {
    let rows = fs::read_to_string("tests/cases/recipes/measured.json").unwrap();
    let row = serde_json::from_str::<Vec<Value>>(&rows).unwrap().into_iter().find(|row| row["name"] == name).unwrap();
    let (batch, script) = (number(&row["batch"]), row["script"].as_str().unwrap_or("recipes"));
    let words = format!("recipes/{script}.py {name} --batch-size {{batch}}");
    (trial(&estimate(&format!("--batch-sizes {batch}"), &words).exits(0).json(), batch).clone(), row)
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn recipes_peak_within_3_percent_of_an_h100s() {
    for name in ["grouped_bias", "wav2vec", "whitening", "sparse_graph", "side_stream", "experts", "grpo"] {
        let (trial, row) = beside_h100(name);
        let (estimated, measured) = (number(&trial["allocated_bytes"]), number(&row["allocated_bytes"]));
        assert!(estimated.abs_diff(measured) * 100 <= 3 * measured, "{name}: {estimated} for {measured}");
        if name == "side_stream" {
            assert!(number(&trial["reserved_bytes"]) * 100 >= 97 * number(&row["reserved_bytes"]), "{trial:#}");
        }
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_peak_that_hangs_on_guesses_lies_between_their_ends() {
    for name in ["routed_by_hand", "mask_rcnn"] {
        let (trial, row) = beside_h100(name);
        let [low, high] = ["allocated_bytes_low", "allocated_bytes"].map(|field| number(&trial[field]));
        let measured = number(&row["allocated_bytes"]);
        assert!((low..=high).contains(&measured) && high <= 2 * measured, "{name}: {low} to {high} for {measured}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_branch_on_a_value_of_the_gpu_has_the_peaks_of_both_its_sides() {
    let of = |mode| estimate("--batch-sizes 16384", &format!("scripts/branches.py {{batch}} {mode}")).exits(0).json();
    let [always, never] = ["always", "never"].map(|mode| number(&of(mode)["trials"][0]["allocated_bytes"]));
    for (mode, line) in [("loss_item", 26), ("loss_tensor", 28), ("count_item", 30)] {
        let report = of(mode);
        let [high, low] = ["allocated_bytes", "allocated_bytes_low"].map(|it| number(&report["trials"][0][it]));
        assert!(high.abs_diff(always) < MIB && low.abs_diff(never) < MIB, "{mode}: {report:#}");
        assert_eq!(report["guesses"][0]["line"], line, "{mode}");
        assert_eq!(report["guesses"][0]["bytes"], high - low, "{mode}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_size_that_fails_only_at_the_high_end_gets_no_flat_verdict() {
    let run = estimate("--batch-sizes 16384 --memory 3GiB --format table", "scripts/branches.py {batch} loss_item");
    assert_has(&run.exits(1).stdout, &["Batch 16384 may not fit", "OOM?", "branches.py:26"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_mask_selects_no_more_than_top_k_has_kept() {
    let report = estimate("--batch-sizes 16 --gpu t4", "scripts/few_selected.py {batch}").exits(0).json();
    assert!((80 * MIB..400 * MIB).contains(&number(&trial(&report, 16)["allocated_bytes"])), "{report:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn generation_runs_to_its_full_length() {
    for (batch, tokens, vocabulary) in [(257, 16, 262_144), (2, 1000, 1000)] {
        let (scratch, words) = (Scratch::new(), format!("scripts/generating.py {{batch}} {tokens} {vocabulary} 2"));
        let report = estimate_in(&scratch, &format!("--batch-sizes {batch} --steps 2"), &words).exits(0).json();
        assert_eq!(log_of(trial(&report, batch)).matches(&format!("GENERATED {tokens} of {tokens}")).count(), 2);
        assert_eq!(report["guesses"], json!([]));
    }
}
