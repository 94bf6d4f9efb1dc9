//! What happens to a sweep when its real worker, or sweep itself, gets a signal; and launchers.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{GIB, MIB, Run, column, greeting, signal, trial, wait_until};
use crate::{TINY, assert_has, command, report, tiny};

/// A sweep whose first row has finished, and whose worker is in the middle of a long second one.
struct InMidTrial {
    sweep: Child,
    worker: u32,
}

impl InMidTrial {
    fn start(arguments: &str) -> Self {
        let mut command = command(&format!("{TINY} --format json --steps 10 --batch-sizes 2 2000 2 {arguments}"));
        let mut sweep = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(sweep.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_has(&line, &["batch 2 (measured): ok"]);
        let mut worker = sweep.id();
        while let Some(child) = child_of(worker) {
            worker = child;
        }
        let ticks = || stat(worker).unwrap()[11].parse::<u64>().unwrap();
        let before = ticks();
        wait_until(|| ticks() > before + 3);
        Self { sweep, worker }
    }

    fn finish(self) -> Run {
        let run = self.sweep.wait_with_output().unwrap().into();
        wait_until(|| stat(self.worker).is_none_or(|fields| fields[0] == "Z"));
        run
    }
}

/// The fields of /proc/PID/stat that follow the name.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

fn child_of(parent: u32) -> Option<u32> {
    let mut pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(|&pid| stat(pid).is_some_and(|fields| fields[1] == parent.to_string()))
}

/// A launcher that stays between sweep and the worker, as srun does.
const SHELL: &str = r#"--launcher 'sh -c "\"$@\"; exit" sh'"#;

#[test]
fn a_worker_killed_in_mid_trial_costs_one_row() {
    for (launcher, number, name) in [("", libc::SIGKILL, "SIGKILL"), (SHELL, libc::SIGABRT, "SIGABRT")] {
        let running = InMidTrial::start(&format!("--device cpu {launcher}"));
        signal(running.worker, number);
        let report = running.finish().exits(3).json();
        assert_eq!(column(&report, "status"), json!(["ok", "error", "ok"]));
        assert_has(trial(&report, 2000)["message"].as_str().unwrap(), &[name]);
        for field in ["allocated_bytes", "losses"] {
            assert_eq!(column(&report, field)[0], column(&report, field)[2]);
        }
    }
}

#[test]
fn a_worker_that_hangs_times_out_and_the_next_row_gets_a_new_one() {
    // No machine takes so many steps in so short a time.
    let launcher = r#"--launcher 'sh -c "echo starting a worker >&2; exec \"$@\"" sh'"#;
    let run = tiny(&format!("--device cpu --batch-sizes 2 3 --steps 100000 --timeout 0.2 --format json {launcher}"));
    let run = run.exits(3);
    assert_eq!(column(&run.json(), "status"), json!(["timeout", "timeout"]));
    assert_eq!(run.stderr.matches("starting a worker").count(), 2, "{}", run.stderr);
}

#[test]
fn an_interrupt_prints_the_rows_so_far_and_leaves_no_process() {
    for (launcher, number) in [("", libc::SIGINT), ("", libc::SIGTERM), (SHELL, libc::SIGINT)] {
        let running = InMidTrial::start(&format!("--device cpu {launcher}"));
        // A stopped worker cannot end by itself.
        signal(running.worker, libc::SIGSTOP);
        signal(running.sweep.id(), number);
        let report = running.finish().exits(128 + number).json();
        assert_eq!(column(&report, "status"), json!(["ok"]));
        assert_eq!((&report["interrupted"], &report["recommended_batch"]), (&json!(true), &json!(null)));
    }
}

#[test]
fn a_worker_ends_when_sweep_is_killed() {
    let running = InMidTrial::start("");
    signal(running.worker, libc::SIGSTOP);
    signal(running.sweep.id(), libc::SIGKILL);
    assert_eq!(running.finish().status, None);
}

#[test]
fn a_worker_behind_a_launcher_ends_in_mid_trial_when_sweep_is_killed() {
    // The trial would take far longer than `finish` waits.
    let running = InMidTrial::start(&format!("--device cpu --steps 200 {SHELL}"));
    signal(running.sweep.id(), libc::SIGKILL);
    assert_eq!(running.finish().status, None);
}

#[test]
fn a_launched_worker_gives_the_same_rows_whatever_the_launcher_prints() {
    let launcher = r#"--launcher 'sh -c "echo queued >&2; echo {}; printf \"0: \"; cd /; exec \"$@\"" sh'"#;
    let run = tiny(&format!("--batch-sizes 2 3 --format json {launcher}")).exits(0);
    assert_has(&run.stderr, &["queued", "warning: the launcher's machine shows no GPU"]);
    assert_eq!(column(&run.json(), "losses"), column(&report("--batch-sizes 2 3", 0), "losses"));
}

#[test]
fn waiting_in_the_queue_is_not_a_time_out() {
    // A stand-in for the worker prints all its replies at once, so that the trial itself takes no time.
    let replies = [
        json!({"ready": {"target": "cpu", "name": "Mock", "capacity_bytes": GIB, "free_bytes": GIB}}),
        json!("accepted"),
        json!({"finished": {"reserved_bytes": MIB, "step_seconds": [], "losses": [], "reusable": true}}),
    ];
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, greeting() + "\n" + &replies.map(|reply| format!("@sweep {reply}\n")).concat()).unwrap();
    let launcher = format!("sh -c \"sleep 4; cat {}; cat >/dev/null\"", file.path().display());
    let report = report(&format!("--batch-sizes 2 --timeout 3 --launcher '{launcher}'"), 0);
    assert_eq!(column(&report, "status"), json!(["ok"]));
}

#[test]
fn a_launcher_that_fails_is_quoted() {
    let run = tiny(r#"--launcher 'sh -c "echo invalid partition >&2; exit 1"'"#).exits(2);
    assert_has(&run.stderr, &["exited with status 1", "invalid partition"]);
    assert_has(&tiny("--launcher no-such-launcher").exits(2).stderr, &["--launcher: cannot start no-such-launcher"]);
}
