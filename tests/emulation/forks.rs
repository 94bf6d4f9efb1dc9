//! A forked trial behaves as a fresh process does. Small packages of the tests' own take PyTorch's place here.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::stand_in::exec_on_gpu;
use crate::support::scripts::{Scratch, log_of, python};
use crate::support::{Run, assert_has, column, signal, wait_until};

const PROTECTIONS: [&str; 2] = ["overlay", "undo"];

/// An installed package's `was_preloaded` tells whether another process imported it.
fn with_package(scratch: Scratch, name: &str, body: &str) -> Scratch {
    let head = "import os, sys\nPID = os.getpid()\ndef was_preloaded():\n    return os.getpid() != PID\n";
    scratch.with(&format!("site-packages/{name}.py"), &format!("{head}{body}\n"))
}

/// A folder with the package `heavy`, and a train.py that runs `body`.
fn project(body: &str) -> Scratch {
    with_package(Scratch::new(), "heavy", "trials = []").with("train.py", body)
}

fn sweep(scratch: &Scratch, flags: &str) -> Command {
    let mut command = exec_on_gpu(scratch, flags, &format!("'{}' train.py {{batch}}", python()));
    command.env("PYTHONPATH", scratch.path("site-packages"));
    command
}

fn logs_of(report: &Value) -> Vec<String> {
    report["trials"].as_array().unwrap().iter().map(|trial| log_of(trial).trim_end().to_owned()).collect()
}

/// What each trial printed. All must pass.
#[track_caller]
fn printed(scratch: &Scratch, flags: &str) -> Vec<String> {
    logs_of(&Run::of(&mut sweep(scratch, flags)).exits(0).json())
}

#[test]
fn each_fork_has_its_own_batch_and_sees_nothing_of_the_trial_before() {
    let scratch = project(
        "import os, sys, heavy\n\
         heavy.trials.append(sys.argv[1])\n\
         os.environ['SEEN'] = os.environ.get('SEEN', '') + os.environ['SWEEP_BATCH']\n\
         with open('results.txt', 'a') as results:\n    results.write(sys.argv[1])\n\
         os.mkdir('checkpoints')\n\
         print(heavy.was_preloaded(), heavy.trials, os.environ['SEEN'], open('results.txt').read())",
    )
    .with("results.txt", "mine");
    for protection in PROTECTIONS {
        let flags = format!("--batch-sizes 1 2 --protection {protection}");
        assert_eq!(printed(&scratch, &flags), ["True ['1'] 1 mine1", "True ['2'] 2 mine2"]);
        assert_eq!(printed(&scratch, &format!("{flags} --fresh")), ["False ['1'] 1 mine1", "False ['2'] 2 mine2"]);
        assert_eq!(scratch.read("results.txt"), "mine");
        assert!(!scratch.path("checkpoints").exists());
    }
}

#[test]
fn a_late_import_is_preloaded_from_the_second_trial_on_and_the_users_modules_never() {
    let scratch = project("import model").with(
        "model.py",
        "import os\nprint(os.environ['SWEEP_BATCH'], end=' ')\nimport loud\nprint(loud.was_preloaded())",
    );
    let scratch = with_package(scratch, "loud", "print('loading', end=' ')");
    assert_eq!(printed(&scratch, "--batch-sizes 1 2"), ["1 loading False", "loading 2 True"]);
}

#[test]
fn each_trial_makes_an_import_that_a_fork_could_not_share() {
    let hazards = [
        "batch = sys.argv[-1]",
        "is_large = '2' in sys.argv",
        "batch = os.environ['SWEEP_BATCH']",
        "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "import subprocess\nserver = subprocess.Popen(['sleep', '600'])",
        "log = open('train.py')",
        "open('stamp', 'x').close()",
        "import mmap\nshared = mmap.mmap(-1, 4096)",
        "import random\nrandom.seed(0)",
        "import settings",
    ];
    for (index, hazard) in hazards.into_iter().enumerate() {
        let scratch = project("import heavy, risky\nprint(heavy.was_preloaded(), risky.was_preloaded())");
        let scratch = with_package(scratch, "risky", hazard).with("settings.py", "");
        let flags = format!("--batch-sizes 1 2 --protection {}", PROTECTIONS[index % 2]);
        assert_eq!(printed(&scratch, &flags), ["True False"; 2], "{hazard}");
        assert!(!scratch.path("stamp").exists());
        assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
    }
}

#[test]
fn an_import_may_draw_random_numbers() {
    let scratch = project("import styled\nprint(styled.was_preloaded())");
    let scratch = with_package(scratch, "styled", "import random\nids = [random.random() for _ in range(1000)]");
    assert_eq!(printed(&scratch, "--batch-sizes 1 2"), ["True"; 2]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_usual_libraries_are_imported_once() {
    // An import is preloaded only if all those before it are.
    let scratch =
        project("import transformers, peft, trl, datasets, lightning, timm, heavy\nprint(heavy.was_preloaded())");
    let mut command = scratch.emulation("exec", "--batch-sizes 1 --steps 1", "train.py {batch}");
    let report = Run::of(command.env("PYTHONPATH", scratch.path("site-packages"))).json();
    assert!(logs_of(&report)[0].ends_with("True"), "{report:#}");
}

#[test]
fn an_import_may_register_itself_in_shared_memory_which_is_gone_afterwards() {
    let file = format!("/dev/shm/sweep-test-{}-template", std::process::id());
    let scratch = with_package(
        project("import openmp\nprint(openmp.was_preloaded())"),
        "openmp",
        &format!("open('{file}', 'x').close()"),
    );
    assert_eq!(printed(&scratch, "--batch-sizes 1 2"), ["True"; 2]);
    assert!(!PathBuf::from(file).exists());
}

#[test]
fn an_import_sees_the_variables_and_folders_that_its_own_trial_set() {
    let cases = [
        ("os.environ['MODE'] = 'fast'", ["fast False", "fast True", "fast True"]),
        ("sys.path.insert(0, 'library')", ["None False", "None True", "None True"]),
        ("os.environ['MODE'] = sys.argv[1]", ["1 False", "2 False", "3 False"]),
        ("if sys.argv[1] == '3': os.environ['MODE'] = 'lean'", ["None False", "None True", "lean False"]),
    ];
    for (preparation, expected) in cases {
        let scratch = project(&format!(
            "import os, sys\nassert 'MODE' not in os.environ and 'library' not in sys.path\n{preparation}\n\
             import tuned\nprint(tuned.mode, tuned.was_preloaded())"
        ));
        let scratch = with_package(scratch, "tuned", "mode = os.environ.get('MODE')");
        assert_eq!(printed(&scratch, "--batch-sizes 1 2 3"), expected, "{preparation}");
    }
}

#[test]
fn an_error_that_only_a_fork_has_is_not_reported_and_the_scripts_own_is() {
    let scratch = project("import heavy\nassert not heavy.was_preloaded()\nprint('fresh')");
    assert_eq!(printed(&scratch, "--batch-sizes 1 2"), ["fresh"; 2]);

    let scratch = project("import sys, heavy\nprint(heavy.was_preloaded())\nassert sys.argv[1] == '2', 'odd'");
    let report = Run::of(&mut sweep(&scratch, "--batch-sizes 1 2")).exits(3).json();
    assert_eq!(column(&report, "status"), json!(["error", "ok"]));
    assert_has(report["trials"][0]["message"].as_str().unwrap(), &["AssertionError: odd"]);
    assert_eq!(logs_of(&report)[1], "True");
}

/// From batch 2 up it never ends, and neither does its child.
const ENDLESS: &str = "import signal, subprocess, sys, time, heavy\n\
                       assert heavy.was_preloaded()\n\
                       if sys.argv[1] != '1':\n    \
                           signal.signal(signal.SIGTERM, signal.SIG_IGN)\n    \
                           subprocess.Popen(['sleep', '600'], start_new_session=True)\n    \
                           open('marks/started', 'w').close()\n    \
                           time.sleep(600)";

#[test]
fn a_time_out_ends_the_fork_and_the_next_trial_is_forked_again() {
    let scratch = project(ENDLESS).with("marks/other", "");
    let report = Run::of(&mut sweep(&scratch, "--batch-sizes 2 1 --timeout 5 --keep marks")).exits(3).json();
    assert_eq!(column(&report, "status"), json!(["timeout", "ok"]));
    assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
}

#[test]
fn stopping_sweep_during_a_fork_or_an_import_leaves_no_process_and_no_temporary_file() {
    let endless_import = "import time\nopen('marks/started', 'w').close()\ntime.sleep(600)";
    let cases =
        [(libc::SIGINT, ""), (libc::SIGKILL, ""), (libc::SIGINT, endless_import), (libc::SIGKILL, endless_import)];
    for (number, on_import) in cases {
        let scratch = with_package(project(ENDLESS), "heavy", on_import).with("tmp/other", "").with("marks/other", "");
        let mut command = sweep(&scratch, "--batch-sizes 1 2 --keep marks");
        command.env("TMPDIR", scratch.path("tmp")).stdout(Stdio::piped()).stderr(Stdio::piped());
        let sweep = command.spawn().unwrap();
        wait_until(|| scratch.path("marks/started").exists());
        signal(sweep.id(), number);
        let run = Run::from(sweep.wait_with_output().unwrap());
        if number == libc::SIGKILL {
            wait_until(|| scratch.processes().is_empty());
        } else {
            run.exits(128 + number);
            assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
        }
        assert_eq!(scratch.path("tmp").read_dir().unwrap().count(), 1);
    }
}
