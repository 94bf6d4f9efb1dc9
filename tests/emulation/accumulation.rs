//! Gradient accumulation keeps the gradients through each forward pass, so what is advised must be run with it.

use serde_json::Value;

use crate::support::scripts::{Scratch, case_path};
use crate::support::{MIB, assert_has, number, trial};

#[track_caller]
fn estimate(flags: &str, name: &str, arguments: &str, status: i32) -> Value {
    let words = format!("{} {arguments}", case_path(name));
    Scratch::new().emulate("exec", &format!("--steps 3 {flags}"), &words).exits(status).json()
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn an_effective_batch_is_run_with_the_scripts_accumulation_or_with_its_gradients_kept() {
    let peak_mib = |flags: &str, steps: &str| {
        let report = estimate(
            &format!("--batch-sizes 4 --gpu a100-40gb {flags}"),
            "accumulation_memory",
            &format!("{{batch}} {steps}"),
            0,
        );
        (number(&trial(&report, 4)["allocated_bytes"]) + MIB / 2) / MIB
    };
    assert_eq!(peak_mib("", "{accumulation}"), 29332);
    assert_eq!(["{accumulation}", "1"].map(|steps| peak_mib("--effective-batch 32", steps)), [36501; 2]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_scripts_own_accumulation_is_counted() {
    let report = estimate("--batch-sizes 8 --gpu a100-40gb", "accumulation_memory", "{batch} 3", 1);
    let remedy = &report["advice"][0]["remedies"][0];
    assert!(remedy["flags"] == "--batch-sizes 2" && remedy["accumulation_steps"] == 12, "{remedy}");
    let report = estimate("--batch-sizes 4 --effective-batch 32", "accumulation_memory", "{batch} 3", 0);
    assert_has(report["reason"].as_str().unwrap(), &["the 8 steps take the place of the script's own 3"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn advice_under_fsdp_holds_when_it_is_followed() {
    let flags = "--gpus 8 --memory 20GiB";
    let report = estimate(&format!("--batch-sizes 32 {flags}"), "fsdp_accumulation", "--batch-size {batch}", 1);
    let remedy = &report["advice"][0]["remedies"][0];
    let arguments = format!("--batch-size {{batch}} --accumulate {}", remedy["accumulation_steps"]);
    let followed =
        estimate(&format!("{} {flags}", remedy["flags"].as_str().unwrap()), "fsdp_accumulation", &arguments, 0);
    let (promised, needed) = (number(&remedy["needed_bytes"]), number(&followed["trials"][0]["needed_bytes"]));
    assert!((needed..needed + needed / 10).contains(&promised), "{promised} for {needed}");
}
