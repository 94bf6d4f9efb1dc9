//! Searches that were measured on a GPU, held against today's estimate. `bench/estimates.py` measures them.
//!
//! A change to what a step allocates fails here until they are measured again.

use serde_json::Value;

use crate::support::{assert_reserves_little_more, number};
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
fn ten_configs_with_checkpointing_and_gpt_among_them_were_measured_under_each_cap() {
    let searches = measured_searches();
    for cap_gib in CAPS_GIB {
        let configs: Vec<_> = searches.iter().filter(|search| search["cap_gib"] == cap_gib).map(flags_of).collect();
        assert!(configs.len() >= 10, "{cap_gib} GiB: {configs:?}");
        for setting in ["train.checkpointing=true", "model.name=gpt"] {
            assert!(configs.iter().any(|flags| flags.contains(setting)), "{cap_gib} GiB: no {setting}");
        }
    }
}

#[test]
fn the_estimate_is_the_measured_largest_batch_or_one_below() {
    for search in measured_searches() {
        let (flags, cap_gib, measured) = (flags_of(&search), &search["cap_gib"], number(&search["max_batch"]));
        let arguments = format!("--estimate --device cuda --find-max --format json --memory {cap_gib}GiB {flags}");
        let estimated = number(&sweep(&arguments).exits(0).json()["max_batch"]);
        assert!((measured - 1..=measured).contains(&estimated), "{estimated} was estimated: {search:#}");
        assert!(number(&search["trials"]) <= 3, "{search:#}");
        assert_reserves_little_more(&search);
    }
}
