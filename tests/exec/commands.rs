//! Commands that are neither PyTorch nor JAX.

use serde_json::json;

use crate::support::scripts::{Scratch, log_of};
use crate::support::{MIB, assert_has, column, exact_answer, number, trial};
use crate::{WAITS_IN_SECONDS, shell};

/// Takes 8 MiB for each sample, and lets go at once.
const FILLS: &str = "exec dd if=/dev/zero of=/dev/null count=1 bs=$(($1 * 8))M";
const FAILS_ABOVE_100: &str = "[ $1 -le 100 ] || { echo 'RuntimeError: CUDA error: out of memory'; exit 1; }";

#[test]
fn the_batch_arrives_in_the_arguments_and_the_environment_with_no_shell_between() {
    let scratch = Scratch::new().with("train.sh", "printf '%s|' \"$@\" $SWEEP_BATCH");
    let report = scratch.exec("--batch-sizes 12", "sh train.sh --bs={batch}x{batch} '$HOME; *'").exits(0).json();
    assert_eq!(log_of(trial(&report, 12)), "--bs=12x12|$HOME; *|12|");
    assert_eq!(report["command"][2], "--bs={batch}x{batch}");
    for unknown in ["framework", "precision", "image_size", "parameters"] {
        assert!(report[unknown].is_null(), "{unknown}");
    }
}

#[test]
fn resident_memory_is_sampled_and_capped() {
    let report = shell("--memory 100MiB --find-max --headroom 15", FILLS).exits(0).json();
    assert_eq!(exact_answer(&report), 12);
    let largest = trial(&report, 12);
    assert!((96 * MIB..=100 * MIB).contains(&number(&largest["reserved_bytes"])), "{largest}");
    assert_eq!((&largest["source"], &largest["allocated_bytes"]), (&json!("sampled"), &json!(null)));
    assert_eq!((&report["recommended_batch"], &report["warnings"]), (&json!(10), &json!([])));
    assert_has(&shell("--format table", FILLS).exits(0).stdout, &["sampled", "none seen"]);
}

#[test]
fn the_cap_holds_for_all_of_a_commands_processes_together() {
    let report = |flags: &str, reader: &str| {
        let script = format!("for _ in $(seq $1); do dd if=/dev/zero bs=40M count=1 | {reader} & done; wait");
        shell(&format!("--memory 100MiB {flags}"), &script).json()
    };
    // This command runs to its end, so its one buffer has been filled, however slow the machine is.
    let one_buffer = report("--batch-sizes 1 --watch 600", "wc -c");
    assert_eq!(column(&one_buffer, "status"), json!(["ok"]));
    assert!(number(&trial(&one_buffer, 1)["reserved_bytes"]) >= 40 * MIB, "{one_buffer:#}");
    // Each `dd` holds its buffer while nothing reads it. One buffer fits whenever the watch ends, and four buffers end
    // the trial as soon as they are over the cap.
    assert_eq!(column(&report("--batch-sizes 1 --watch 2", "sleep 600"), "status"), json!(["ok"]));
    assert_eq!(column(&report("--batch-sizes 4 --watch 300", "sleep 600"), "status"), json!(["oom"]));
}

#[test]
fn the_search_is_exact_and_quiet_check_and_launchers_work() {
    let launcher = r#"--launcher 'sh -c "cd /; \"$@\"; exit" sh'"#;
    assert_eq!(exact_answer(&shell(&format!("--find-max {launcher}"), FAILS_ABOVE_100).exits(0).json()), 100);
    assert_eq!(shell("--effective-batch 512 --gpus 2 --quiet", FAILS_ABOVE_100).exits(0).stdout, "64\n");
    shell("--batch-sizes 100 101 --check", FAILS_ABOVE_100).exits(1);
    shell("--batch-sizes 101", FAILS_ABOVE_100).exits(1);
    assert_has(
        &shell("--batch-sizes 101 --format csv", FAILS_ABOVE_100).stdout,
        &["101,oom,sampled", "01-batch-101.log"],
    );
}

#[test]
fn a_command_that_ignores_the_batch_is_found_out() {
    let report = shell("--find-max", "true").exits(0).json();
    assert_has(&report["warnings"].to_string(), &["memory does not move with the batch", "SWEEP_BATCH"]);
    assert!(report["recommended_batch"].is_null());
}

#[test]
fn a_command_fits_if_it_outlives_the_watch_and_not_if_it_times_out() {
    // The command fails if it reaches its end, so only the watch can make it fit.
    let watched = shell("--batch-sizes 2 --watch 0.2", "sleep 600; exit 1").exits(0).json();
    assert_eq!(column(&watched, "status"), json!(["ok"]));

    let quotes_the_output = |timeout: u64| {
        let flags = format!("--batch-sizes 2 --watch 600 --timeout {timeout}");
        let report = shell(&flags, "echo loading; sleep 600").exits(3).json();
        assert_eq!(column(&report, "status"), json!(["timeout"]));
        let message = trial(&report, 2)["message"].as_str().unwrap();
        assert_has(message, &["--timeout"]);
        message.contains("\nloading")
    };
    assert!(WAITS_IN_SECONDS.into_iter().any(quotes_the_output), "no message quotes what the command printed");
}

#[test]
fn what_cannot_be_done_is_refused_before_anything_runs() {
    let scratch = Scratch::new().with("train.py", "");
    for (flags, words, remedy) in [
        ("", "no-such-program", "PATH"),
        ("", "./train.py", "interpreter"),
        ("", "'python train.py'", "no shell"),
        ("", "", "COMMAND"),
        ("--estimate --device cpu", "touch ran", "--gpu GPU"),
        ("--confirm 0", "touch ran", "--confirm"),
        ("--logs train.py", "touch ran", "--logs"),
        ("--output missing/report.json", "touch ran", "--output"),
        ("--device cuda:999", "touch ran", "--device cpu"),
    ] {
        assert_has(&scratch.exec(&format!("--keep . {flags}"), words).exits(2).stderr, &[remedy]);
    }
    assert!(!scratch.path("ran").exists());
}
