//! The advice for a batch that was asked for and does not fit.

use serde_json::{Value, json};

use crate::support::number;
use crate::{assert_has, report, sweep};

fn field_of_each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn each_remedy_has_the_figure_and_the_headroom_that_its_flags_give() {
    let asked = "--gpu t4 --no-amp --batch-sizes 8 256 --format json";
    let report = sweep(asked).exits(0).json();
    assert_eq!((field_of_each(&report["advice"], "batch"), &report["shortfall"]), (json!([256]), &json!(null)));
    let remedies = &report["advice"][0]["remedies"];
    let flags = ["--batch-sizes 64", "--set train.checkpointing=true", "--precision f16", "--image-size 160 160"];
    assert_eq!(field_of_each(remedies, "flags").as_array().unwrap()[..4], flags);
    assert_eq!(remedies[0]["accumulation_steps"], 4);

    let alone = |flags: &str| {
        let batch = if flags.starts_with("--batch-sizes") { "" } else { "--batch-sizes 256" };
        let report = sweep(&format!("--gpu t4 --no-amp --format json {batch} {flags}")).json();
        let (bytes, limit) = (number(&report["trials"][0]["reserved_bytes"]), number(&report["limit_bytes"]));
        (json!(bytes), json!(limit.checked_sub(bytes).map(|free| free * 100 / limit)))
    };
    for remedy in remedies.as_array().unwrap() {
        let expected = (remedy["needed_bytes"].clone(), remedy["headroom_percent"].clone());
        assert_eq!(alone(remedy["flags"].as_str().unwrap()), expected, "{remedy}");
    }
    let cards = report["advice"][0]["cards"].as_array().unwrap();
    assert!(number(&cards.last().unwrap()["headroom_percent"]) >= 10);
    for card in cards {
        assert_eq!(alone(&format!("--gpu {}", card["name"])).1, card["headroom_percent"]);
    }
}

#[test]
fn the_configs_own_batch_gets_advice_also_after_a_search_and_the_default_sizes_get_none() {
    for how in ["", "--find-max"] {
        let run = sweep(&format!("--gpu t4 --set train.batch_size=1000 {how}")).exits(0);
        assert_has(&run.stdout, &["Batch 1000 needs an estimated", "With --batch-sizes 200 and 5 accumulation steps"]);
    }
    let report = sweep("--gpu t4 --image-size 1600 1600 --format json").exits(0).json();
    assert_eq!((&report["trials"][2]["status"], &report["advice"]), (&json!("oom"), &json!([])));
}

#[test]
fn a_size_that_was_measured_is_not_estimated_again() {
    let report = report("--device cpu --memory 24MiB --image-size 128 128 --batch-sizes 2 4 8 16 32 64", 0);
    let remedy = &report["advice"][0]["remedies"][0];
    assert_eq!(remedy["flags"], format!("--batch-sizes {}", report["recommended_batch"]));
    assert_eq!(remedy["source"], "measured");
}

#[test]
fn a_language_model_is_offered_the_longest_sequence_that_keeps_the_headroom() {
    let asked = "--gpu t4 --set model.name=gpt --batch-sizes 800";
    assert_has(&sweep(asked).exits(1).stdout, &["With --set model.length=544 "]);
    let longer = sweep(&format!("{asked} --set model.length=576 --format json")).json();
    assert!(10 * number(&longer["trials"][0]["needed_bytes"]) > 9 * number(&longer["limit_bytes"]));
}

#[test]
fn where_no_change_is_enough_the_cheapest_combination_comes_first() {
    let asked = "--gpu t4 --no-amp --image-size 2048 2048 --memory 7GiB --format json";
    let report = sweep(&format!("{asked} --batch-sizes 4")).exits(1).json();
    let remedy = &report["advice"][0]["remedies"][0];
    assert_eq!(remedy["change"], "checkpointing+accumulation", "{report:#}");
    let followed = sweep(&format!("{asked} {}", remedy["flags"].as_str().unwrap())).exits(0).json();
    assert_eq!(followed["trials"][0]["needed_bytes"], remedy["needed_bytes"]);
}
