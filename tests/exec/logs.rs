//! A trial's log while the trial runs, and after it has been cut off.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::scripts::{Scratch, log_of, python, tiny_script};
use crate::support::{MIB, Run, assert_has, signal, trial, wait_until};

const LOG: &str = "logs/01-batch-2.log";
const LAUNCHER: &str = r#"--launcher 'sh -c "\"$@\"; exit" sh'"#;

fn start(scratch: &Scratch, flags: &str, words: &str) -> Child {
    let mut command = scratch.command(&format!("--batch-sizes 2 --watch 600 {flags}"), words);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn wait_for_log(scratch: &Scratch, condition: impl Fn(&str) -> bool) {
    wait_until(|| fs::read_to_string(scratch.path(LOG)).is_ok_and(|log| condition(&log)));
}

fn finish(sweep: Child) -> Run {
    sweep.wait_with_output().unwrap().into()
}

#[test]
fn a_log_can_be_followed_and_survives_an_interrupt() {
    for launcher in ["", LAUNCHER] {
        let script = "echo first; until [ -e marks/go ]; do sleep 0.01; done; printf second >&2; sleep 600";
        let scratch = Scratch::new().with("train.sh", script).with("marks/other", "");
        let sweep = start(&scratch, &format!("--keep marks {launcher}"), "sh train.sh");
        wait_for_log(&scratch, |log| log == "first\n");
        assert_eq!(fs::metadata(scratch.path(LOG)).unwrap().permissions().mode() & 0o777, 0o600);
        fs::write(scratch.path("marks/go"), "").unwrap();
        wait_for_log(&scratch, |log| log == "first\nsecond");
        signal(sweep.id(), libc::SIGINT);
        assert_has(&finish(sweep).exits(130).stderr, &[LOG]);
        assert_eq!(scratch.read(LOG), "first\nsecond");
    }
}

#[test]
fn a_trial_whose_worker_is_lost_keeps_its_log() {
    // The shell's parent is the worker. The shell ends once that is gone.
    let scratch = Scratch::new().with("train.sh", "echo $PPID; while [ -e /proc/$PPID/fd/0 ]; do sleep 0.01; done");
    let sweep = start(&scratch, "", "sh train.sh");
    wait_for_log(&scratch, |log| log.ends_with('\n'));
    let log = scratch.read(LOG);
    signal(log.trim().parse().unwrap(), libc::SIGKILL);
    assert!(log_of(trial(&finish(sweep).exits(3).json(), 2)).starts_with(&log));
}

#[test]
fn a_log_stays_small_and_has_its_end_while_the_script_prints_on() {
    let scratch = Scratch::new().with("train.sh", "echo first; seq 2000000; echo last; sleep 600");
    let sweep = start(&scratch, "", "sh train.sh");
    wait_for_log(&scratch, |log| {
        assert!((log.len() as u64) < MIB);
        log.ends_with("2000000\nlast\n")
    });
    signal(sweep.id(), libc::SIGINT);
    finish(sweep).exits(130);
    let log = scratch.read(LOG);
    assert!(log.starts_with("first\n1\n") && log.contains("bytes left out"));
}

#[test]
fn a_script_that_prints_without_end_still_times_out() {
    let report = crate::shell("--batch-sizes 2 --watch 600 --timeout 1", "exec yes").exits(3).json();
    assert_eq!(trial(&report, 2)["status"], "timeout");
}

#[test]
fn a_script_that_removes_the_logs_does_not_lose_its_own() {
    let script = "echo first; until [ -s logs/01-batch-2.log ]; do sleep 0.01; done; rm -r logs; echo second";
    let scratch = Scratch::new().with("train.sh", script);
    let report = scratch.exec("--batch-sizes 2 --watch 600 --protection undo", "sh train.sh").exits(0).json();
    assert_eq!((log_of(trial(&report, 2)).as_str(), &report["warnings"]), ("first\nsecond\n", &json!([])));
}

#[test]
#[ignore = "needs PyTorch"]
fn the_worker_tells_each_phase() {
    // The launcher keeps a copy of the worker's replies, in which the script waits for each of its phases.
    let body = "import time\ndef reach(phase):\n    while phase not in open('marks/replies').read():\n        \
                time.sleep(0.01)\nreach('setting up')\nstep()\nprint('loss 1.5')\nreach('step 2 of 3')\nstep()\nstep()";
    let scratch = tiny_script(body).with("marks/replies", "");
    let flags = r#"--keep marks --launcher 'sh -c "\"$@\" | tee marks/replies" sh'"#;
    finish(start(&scratch, flags, &format!("'{}' train.py", python()))).exits(0);
    let replies = scratch.read("marks/replies");
    let replies = replies.lines().map(|line| serde_json::from_str::<Value>(&line["@sweep ".len()..]).unwrap());
    let last = replies.filter_map(|reply| reply.get("running").cloned()).next_back().unwrap();
    assert_eq!((&last["phase"], &last["last_line"]), (&json!("step 3 of 3"), &json!("loss 1.5")));
}
