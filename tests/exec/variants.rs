//! `--vary` for a command, and what `--vary` and `--edit` refuse.

use serde_json::json;

use crate::support::assert_has;
use crate::support::scripts::Scratch;

const FAILS_ABOVE_1000: &str =
    "[ $(($1 * $2)) -le 1000 ] || { echo 'RuntimeError: CUDA error: out of memory'; exit 1; }";

#[test]
fn each_value_fills_its_placeholder_and_gets_its_own_answer() {
    let scratch = Scratch::new().with("train.sh", FAILS_ABOVE_1000);
    let report = scratch.exec("--batch-sizes 4 10 --vary crop=100,250", "sh train.sh {batch} {crop}").exits(0).json();
    let answers = report["answers"].as_array().unwrap().iter();
    let answers: Vec<_> = answers.map(|answer| json!([answer["variant"], answer["max_batch"]])).collect();
    assert_eq!(answers, [json!([{"crop": 100}, 10]), json!([{"crop": 250}, 4])]);
    assert_eq!(report["command"], json!(["sh", "train.sh", "{batch}", "{crop}"]));
}

#[test]
fn what_would_change_nothing_is_refused_before_anything_runs() {
    let scratch = Scratch::new().with("train.yaml", "batch_size: 8\n");
    for (flags, words) in [
        ("--vary crop=1,2", "put {crop} in the command"),
        ("--vary batch=1,2", "--batch-sizes"),
        ("--vary a=1,2 --quiet", "--quiet"),
        ("--edit train.yaml", "FILE:KEY"),
        ("--edit other.yaml:batch_size", "other.yaml: cannot be read"),
        ("--edit train.yaml:batchsize", "the nearest is batch_size"),
        ("--edit train.yaml:batch_size --output train.yaml", "would overwrite"),
    ] {
        assert_has(&scratch.exec(flags, "true {batch}").exits(2).stderr, &[words]);
    }
    assert!(!scratch.path("logs").exists());
}

#[test]
fn maximize_fills_its_placeholder_at_the_one_batch() {
    let scratch = Scratch::new().with("train.sh", FAILS_ABOVE_1000);
    let flags = "--batch-sizes 3 --maximize crop=64..512 --multiple-of 32";
    let report = scratch.exec(flags, "sh train.sh {batch} {crop}").exits(0).json();
    assert_eq!(report["max_value"], 320);
    let next_step = report["trials"].as_array().unwrap().iter().find(|trial| trial["variant"]["crop"] == 352).unwrap();
    assert_eq!((&next_step["batch"], &next_step["status"]), (&json!(3), &json!("oom")));
}

#[test]
fn a_command_that_cannot_be_estimated_gets_accumulation_from_its_own_passes() {
    let scratch = Scratch::new().with("train.sh", FAILS_ABOVE_1000);
    let report = scratch.exec("--batch-sizes 4 6 8", "sh train.sh {batch} 150").exits(0).json();
    let (advice, remedy) = (&report["advice"][0], &report["advice"][0]["remedies"][0]);
    assert_eq!((&advice["batch"], &advice["needed_bytes"]), (&json!(8), &json!(null)));
    assert_eq!((&remedy["flags"], &remedy["accumulation_steps"]), (&json!("--batch-sizes 4"), &json!(2)));
}
