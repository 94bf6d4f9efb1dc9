//! Searches that were measured on a GPU, held against today's estimate. `bench/estimates.py` measures them.
//!
//! A change to what a step allocates fails here until they are measured again.

use std::collections::HashSet;

use serde_json::Value;

use crate::support::{assert_reserves_little_more, number, trial};
use crate::sweep;

const CAPS_GIB: [u64; 3] = [8, 16, 24];

fn measured_searches() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("../cases/measured_searches.json")).unwrap();
    file["searches"].as_array().unwrap().clone()
}

fn flags_of(search: &Value) -> &str {
    search["flags"].as_str().unwrap()
}

#[test]
fn the_flags_under_each_cap_resolve_to_ten_configs_with_checkpointing_and_gpt_among_them() {
    let searches = measured_searches();
    let config_of = |search: &Value| {
        sweep(&format!("--print-config --format json {}", flags_of(search))).exits(0).json()["config"].clone()
    };
    for cap_gib in CAPS_GIB {
        let configs: HashSet<_> =
            searches.iter().filter(|search| search["cap_gib"] == cap_gib).map(config_of).collect();
        assert!(configs.len() >= 10, "{cap_gib} GiB: {configs:?}");
        assert!(configs.iter().any(|config| config["train"]["checkpointing"] == true), "{cap_gib} GiB: {configs:?}");
        assert!(configs.iter().any(|config| config["model"]["name"] == "gpt"), "{cap_gib} GiB: {configs:?}");
    }
}

#[test]
fn the_estimate_is_the_measured_largest_batch_or_one_below() {
    for search in measured_searches() {
        let (flags, cap_gib, measured) = (flags_of(&search), &search["cap_gib"], number(&search["max_batch"]));
        let arguments = format!("--estimate --device cuda --find-max --format json --memory {cap_gib}GiB {flags}");
        let estimated = number(&sweep(&arguments).exits(0).json()["max_batch"]);
        assert!((measured - 1..=measured).contains(&estimated), "{estimated} was estimated: {search:#}");
    }
}

#[test]
fn the_estimate_of_the_measured_largest_batch_has_the_measured_bytes() {
    for search in measured_searches() {
        let (flags, cap_gib, batch) = (flags_of(&search), &search["cap_gib"], number(&search["max_batch"]));
        let arguments = format!("--estimate --device cuda --batch-sizes {batch} --format json --memory {cap_gib}GiB");
        let report = sweep(&format!("{arguments} {flags}")).exits(0).json();
        let estimate = trial(&report, batch);
        for figure in ["allocated_bytes", "reserved_bytes"] {
            assert_eq!(number(&estimate[figure]), number(&search[figure]), "{figure} of {search:#}");
        }
        assert_reserves_little_more(estimate);
    }
}
