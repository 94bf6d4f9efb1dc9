//! What sweep makes of a GPU that misbehaves. A script stands in for `sweep-cuda`, beside a copy of the program.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{GIB, MIB, Run, column, exact_answer, greeting, number, program, trial};
use crate::{assert_has, sweep};

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Installation(TempDir);

impl Installation {
    fn without_worker() -> Self {
        let folder = TempDir::new().unwrap();
        // A file that this process had open for writing could not be run while another thread forks.
        assert!(Command::new("cp").arg(program()).arg(folder.path().join("sweep")).status().unwrap().success());
        Self(folder)
    }

    fn with_worker(script: &str) -> Self {
        let installation = Self::without_worker();
        let path = installation.0.path().join("sweep-cuda");
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        installation
    }

    /// A GPU of 24 GiB of which other processes hold `held` bytes. `body` answers for `$batch` with `pass MIB` or
    /// `fail STATUS REUSABLE`.
    fn with_gpu(held: u64, body: &str) -> Self {
        let (capacity, bare_context, context) = (24 * GIB, 529 * MIB, 600 * MIB);
        let greeting = greeting();
        let (free, outside) = (capacity - bare_context - held, context + held);
        Self::with_worker(&format!(
            r#"echo '{greeting}'
            echo '@sweep {{"ready":{{"target":"cuda","name":"Mock","capacity_bytes":{capacity},"free_bytes":{free}}}}}'
            pass() {{
                printf '@sweep {{"finished":{{"allocated_bytes":%s,"reserved_bytes":%s,' $(($1 << 20)) $(($1 << 20))
                echo '"outside_pool_bytes":{outside},"step_seconds":[2,1,1],"losses":[3,2,1],"reusable":true}}}}'
            }}
            fail() {{
                printf '@sweep {{"finished":{{"step_seconds":[],"losses":[],"failure":["%s","no"],"reusable":%s}}}}\n' $1 $2
            }}
            while read -r request; do
                case $request in *'"check_precision"'*) echo '@sweep "accepted"'; continue;; esac
                batch=${{request#*\"batch\":}}; batch=${{batch%%,*}}
                {body}
            done"#
        ))
    }

    fn run(&self, arguments: &str) -> Run {
        let mut command = Command::new(self.0.path().join("sweep"));
        command.args(["--device", "cuda", "--format", "json"]).args(shlex::split(arguments).unwrap());
        Run::of(command.env("PATH", self.0.path().join("bin")))
    }
}

#[test]
fn a_worker_that_is_missing_old_or_cannot_start_is_never_a_run_on_the_cpu() {
    let unloadable = "echo 'libcudnn.so.9: cannot open shared object file' >&2; exit 127";
    let of_version =
        |version| Installation::with_worker(&format!(r#"echo '@sweep {{"hello":{{"version":"{version}"}}}}'"#));
    let (ours, other_build) = (format!("sweep is {VERSION}+"), format!("{VERSION}+000000000000"));
    for (installation, words) in [
        (Installation::without_worker(), ["sweep-cuda", "install"]),
        (Installation::with_worker(unloadable), ["libcudnn.so.9", "install"]),
        // The released 0.2.0 greets with no hash.
        (of_version("0.2.0"), ["the worker is version 0.2.0,", &ours]),
        (of_version(&other_build), [&other_build, "from the same sources"]),
    ] {
        let run = installation.run("").exits(2);
        assert_has(&run.stderr, &words);
        assert_has(&run.stderr, &["--device cpu"]);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn the_worker_is_also_found_on_the_path() {
    let installation = Installation::with_gpu(0, "pass 100");
    let folder = installation.0.path();
    fs::create_dir(folder.join("bin")).unwrap();
    fs::rename(folder.join("sweep-cuda"), folder.join("bin/sweep-cuda")).unwrap();
    let report = installation.run("--batch-sizes 2").exits(0).json();
    assert_eq!(report["device"], json!({"name": "Mock", "kind": "cuda", "capacity_bytes": 24 * GIB}));
    assert_eq!((&report["cap_bytes"], &trial(&report, 2)["context_bytes"]), (&json!(null), &json!(600 * MIB)));
}

#[test]
fn a_worker_is_kept_until_it_says_that_it_is_spoilt() {
    let body = "count=$((count + 1)); case $batch in 7) fail oom true;; 9) fail error false;; *) pass $count;; esac";
    let report = Installation::with_gpu(0, body).run("--batch-sizes 1 7 2 9 3").exits(3).json();
    assert_eq!(column(&report, "reserved_bytes"), json!([MIB, null, 3 * MIB, null, MIB]));
}

#[test]
fn an_abort_keeps_its_text_and_the_other_rows_run() {
    let body = "if [ $batch = 6 ]; then echo '<b>illegal address</b>' >&2; kill -ABRT $$; else pass 100; fi";
    let gpu = Installation::with_gpu(0, &format!("ulimit -c 0; {body}"));
    let report = gpu.run("").exits(3).json();
    assert_eq!(column(&report, "status"), json!(["ok", "error", "ok"]));
    assert_eq!(trial(&report, 6)["message"], "the worker was killed by SIGABRT\n<b>illegal address</b>");
    assert_has(&gpu.run("--format table").stdout, &["ERROR", "Last output of batch 6:\n    <b>illegal address</b>"]);
}

#[test]
fn each_format_keeps_its_layout() {
    let body =
        "case $batch in 4096) fail oom true;; 77) echo '<b>|=1+1</b>' >&2; exit 9;; *) pass $((batch * 300));; esac";
    let gpu = Installation::with_gpu(0, body);
    for format in ["table", "markdown", "csv", "json"] {
        let run = gpu.run(&format!("--memory 20GiB --batch-sizes 8 64 77 4096 --format {format}"));
        insta::assert_snapshot!(format, run.exits(3).stdout);
    }
    let grid = gpu.run("--memory 20GiB --batch-sizes 8 --vary train.precision=f32,bf16 --format table");
    insta::assert_snapshot!("grid", grid.exits(0).stdout);
}

#[test]
fn validation_is_part_of_the_trial_when_asked_for() {
    let gpu = Installation::with_gpu(0, r#"case $request in *'"validate":true'*) fail oom true;; *) pass 100;; esac"#);
    gpu.run("--batch-sizes 2").exits(0);
    gpu.run("--batch-sizes 2 --validate").exits(1);
}

#[test]
fn a_search_that_only_meets_errors_shows_the_error() {
    let run = Installation::with_gpu(0, "echo 'no kernel image' >&2; exit 1").run("--find-max --quiet").exits(3);
    assert_eq!(run.stdout, "");
    assert_has(&run.stderr, &["no kernel image"]);
}

#[test]
fn a_hole_is_reported_and_nothing_above_it_is_recommended() {
    let gpu = Installation::with_gpu(0, "if [ $batch = 60 ]; then fail oom true; else pass $batch; fi");
    let run = gpu.run("--batch-sizes 56 60 64").exits(0);
    assert_has(&run.stderr, &["warning: batch 60 failed although batch 64 passed"]);
    assert_eq!(run.json()["recommended_batch"], 56);
}

#[test]
fn the_answer_is_exact_although_the_estimate_is_far_off() {
    let gpu = Installation::with_gpu(0, "if [ $batch -gt 100 ]; then fail oom true; else pass $((batch * 237)); fi");
    let report = gpu.run("--find-max").exits(0).json();
    assert_eq!((exact_answer(&report), &report["recommended_batch"]), (100, &json!(88)));
}

#[test]
fn a_size_limit_bounds_the_search() {
    let gpu = Installation::with_gpu(0, "if [ $batch -gt 77 ]; then fail size_limit true; else pass $batch; fi");
    let report = gpu.run("--find-max").exits(0).json();
    assert_eq!((&report["max_batch"], &trial(&report, 78)["status"]), (&json!(77), &json!("size_limit")));
}

#[test]
fn a_peak_above_the_card_does_not_fit_although_the_driver_allowed_it() {
    let report = Installation::with_gpu(0, "pass $((batch * 1024))").run("--find-max").exits(0).json();
    assert_eq!(exact_answer(&report), 23);
    assert_has(trial(&report, 24)["message"].as_str().unwrap(), &["spilled into host memory"]);
}

#[test]
fn another_process_on_the_card_gets_a_warning_with_the_amount() {
    let run = Installation::with_gpu(10 * GIB, "pass 100").run("--batch-sizes 2").exits(0);
    assert_has(&run.stderr, &["warning: other processes hold about 10240 MiB"]);
    assert!(trial(&run.json(), 2)["context_bytes"].is_null());
    assert!(!Installation::with_gpu(0, "pass 100").run("--batch-sizes 2").stderr.contains("warning"));
}

#[test]
fn a_smaller_card_is_measured_under_its_cap_and_a_larger_one_is_estimated() {
    let cap = number(&sweep("--gpu t4 --format json").json()["cap_bytes"]);
    let body = format!(r#"case $request in *'"cap_bytes":{cap},'*) pass 100;; *) fail error true;; esac"#);
    let gpu = Installation::with_gpu(0, &body);
    let smaller = gpu.run("--gpu t4 --batch-sizes 2").exits(0).json();
    assert_eq!((&smaller["card"]["name"], &trial(&smaller, 2)["source"]), (&json!("t4"), &json!("measured")));
    for run in [gpu.run("--gpu a100-40gb"), Installation::with_gpu(20 * GIB, &body).run("--gpu t4")] {
        assert_has(&run.stderr, &["warning: estimating instead of measuring"]);
        assert_eq!(trial(&run.exits(0).json(), 4)["source"], "estimated");
    }
}

#[test]
fn a_gpu_that_reports_up_to_one_percent_less_than_the_table_is_still_measured() {
    let installation = Installation::with_gpu(0, "pass 100");
    let report_for =
        |total_mib: u64| installation.run(&format!("--batch-sizes 2 --gpu {total_mib}MiB")).exits(0).json();
    let itself = report_for(24 * 1024 + 240);
    assert_eq!(column(&itself, "source"), json!(["measured"]));
    assert_eq!(itself["cap_bytes"], report_for(24 * 1024)["cap_bytes"]);
    assert_eq!(column(&report_for(24 * 1024 + 260), "source"), json!(["estimated"]));
}
