//! What failing trainers print, and what sweep makes of it.

use serde_json::{Value, json};

use crate::shell;
use crate::support::scripts::{Scratch, log_of};
use crate::support::{assert_has, column, trial};

#[test]
fn every_known_failure_gets_its_status() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("../cases/failures.json")).unwrap();
    for case in cases {
        let end = case.get("signal").map_or(format!("exit {}", case["exit"]), |signal| format!("kill -{signal} $$"));
        let script = format!("[ $1 = 1 ] && exit; ulimit -c 0; cat printed >&2; {end}");
        let scratch = Scratch::new().with("printed", case["stderr"].as_str().unwrap()).with("train.sh", &script);
        let status = |batches| trial(&scratch.exec(batches, "sh train.sh {batch}").json(), 2)["status"].clone();
        // The cases are for a GPU. Here the host's memory is the one under test, unless the scheduler steps in.
        let is_allocation = case["status"] == "host_oom" && case["signal"] != 9;
        let alone = if is_allocation { json!("oom") } else { case["status"].clone() };
        assert_eq!(status("--batch-sizes 2"), alone, "{}", case["name"]);
        for batches in ["--batch-sizes 1 2", "--batch-sizes 2 1"] {
            assert_eq!(&status(batches), case.get("if_smaller_passed").unwrap_or(&alone), "{}", case["name"]);
        }
    }
}

#[test]
fn a_silent_kill_is_an_error_that_names_the_signal_whatever_was_printed_before() {
    let report = shell("--batch-sizes 2", "echo 'RuntimeError: CUDA out of memory'; kill -KILL $$").exits(3).json();
    assert_eq!(column(&report, "status"), json!(["error"]));
    assert_has(trial(&report, 2)["message"].as_str().unwrap(), &["the command was killed by SIGKILL"]);
}

#[test]
fn a_plain_error_ends_the_search_at_once_and_its_log_is_shown_and_kept() {
    let scratch = Scratch::new().with("train.sh", "seq 1000; echo 'ValueError: no labels' >&2; exit 1");
    let report = scratch.exec("--find-max", "sh train.sh").exits(3).json();
    assert_eq!(column(&report, "batch"), json!([13]));
    assert!(log_of(trial(&report, 13)).starts_with("1\n2\n"));
    let table = scratch.exec("--find-max --format table", "sh train.sh").stdout;
    assert_has(&table, &["Batch 13 gives ERROR: ValueError: no labels", "    1000\n"]);
}

#[test]
fn an_error_that_may_be_memory_is_put_to_the_test_with_a_smaller_batch() {
    let script = "[ $1 -le 5 ] || { echo 'RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED'; exit 1; }";
    let report = shell("--find-max", script).exits(0).json();
    assert_eq!((&report["max_batch"], &trial(&report, 13)["status"]), (&json!(5), &json!("oom")));
}
