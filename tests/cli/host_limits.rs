//! A host that allows few threads, or has less memory than `--memory` asks about.
#![cfg(target_os = "linux")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Run, TINY, command_of, program};
use crate::{assert_has, tiny};

const NOBODY: u32 = 65534;

/// Runs the tiny model as an ordinary user who may have `limit` threads and processes, and wants 64 for the ops.
fn under_process_limit(limit: u64, arguments: &str) -> Run {
    // An ordinary user may be unable to reach the build folder.
    let folder = TempDir::new().unwrap();
    assert!(Command::new("cp").arg(program()).arg(folder.path().join("sweep")).status().unwrap().success());
    assert!(Command::new("chmod").args(["-R", "a+rx"]).arg(folder.path()).status().unwrap().success());
    let mut command =
        command_of(folder.path().join("sweep"), &format!("{TINY} --device cpu --batch-sizes 2 {arguments}"));
    command.current_dir(&folder).env("RAYON_NUM_THREADS", "64");
    // SAFETY: `geteuid` cannot fail, and the two calls between fork and exec are plain system calls.
    unsafe {
        if libc::geteuid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.pre_exec(move || {
            // In a user namespace of its own, the limit does not count the user's other processes.
            let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
            let is_set = libc::unshare(libc::CLONE_NEWUSER) == 0 && libc::setrlimit(libc::RLIMIT_NPROC, &limit) == 0;
            if is_set { Ok(()) } else { Err(io::Error::last_os_error()) }
        });
    }
    Run::of(&mut command)
}

#[test]
fn a_low_limit_on_processes_gives_fewer_threads_and_the_same_losses() {
    let expected = tiny("--batch-sizes 2 --format json").exits(0).json();
    // sweep has three threads, and the worker two before it starts those of the ops.
    for (limit, threads) in [(5, ", 1 thread"), (21, ", 8 threads")] {
        let report = under_process_limit(limit, "--format json").exits(0).json();
        assert_has(report["device"]["name"].as_str().unwrap(), &[threads]);
        assert_eq!(report["trials"][0]["losses"], expected["trials"][0]["losses"]);
    }
}

#[test]
fn a_limit_with_no_room_for_a_worker_is_named_and_still_allows_an_estimate() {
    for limit in 1..=4 {
        assert_has(&under_process_limit(limit, "").exits(2).stderr, &["no more threads or processes", "ulimit -u"]);
    }
    under_process_limit(1, "--estimate").exits(0);
}

#[test]
fn a_cap_that_the_host_cannot_give_gets_no_answer_from_the_hosts_limit() {
    let run = tiny("--image-size 1024 1024 --batch-sizes 100000 --memory 512TiB --quiet").exits(3);
    assert_has(&run.stderr, &["There is no answer on", "(measured): the host ran out of memory at batch 100000."]);
}
