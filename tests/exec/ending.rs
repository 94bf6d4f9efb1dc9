//! However sweep ends a trial, none of the script's clean-up runs. Each kind of clean-up would leave a file in `marks`.

use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::scripts::{Scratch, log_of, python, tiny_script};
use crate::support::{Run, assert_has, column, signal, trial, wait_until};

/// Every kind of clean-up that a Python process has, around the code that is given to `run`.
const CLEAN_UP: &str = r#"import atexit, os, signal, subprocess, sys
def mark(name):
    open(f"marks/{name}", "w").close()
class Run:
    def __enter__(self): pass
    def __exit__(self, *_): mark("exit")
    def __del__(self): mark("del")
def run(train):
    atexit.register(mark, "atexit")
    sys.excepthook = lambda *_: mark("excepthook")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCONT):
        signal.signal(number, lambda number, _: mark(f"signal-{number}"))
    # This helper waits for the end of its input, as a tracker's uploader does.
    helper = subprocess.Popen(["sh", "-c", "cat; : > marks/helper"], stdin=subprocess.PIPE, start_new_session=True)
    sys.stdout = open(1, "w", closefd=False)
    print("buffered output")
    try:
        with Run():
            train()
    except BaseException:
        mark("except")
        raise
    finally:
        mark("finally")
"#;
const WRAPPER: &str = "trap ': > marks/trap' EXIT TERM INT HUP\n\"$@\"\n: > marks/next-line";

/// A folder whose train.py calls `train`, a function of one line, inside all kinds of clean-up.
fn with_clean_up(train: &str) -> Scratch {
    let scratch = tiny_script(&format!("import clean_up\ndef train():\n    {train}\nclean_up.run(train)"));
    scratch.with("clean_up.py", CLEAN_UP).with("run.sh", WRAPPER).with("marks/.keep", "")
}

fn wrapped(words: &str) -> String {
    format!("sh run.sh '{}' {words}", python())
}

fn marks(scratch: &Scratch) -> Vec<String> {
    let names = scratch.path("marks").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).filter(|name| name != ".keep").collect();
    names.sort();
    names
}

#[track_caller]
fn assert_no_clean_up(scratch: &Scratch) {
    assert_eq!(marks(scratch), [""; 0]);
    assert_eq!(scratch.processes(), Vec::<PathBuf>::new());
}

/// Runs one trial of train.py under the wrapper, checks that no clean-up ran, and returns the trial's row.
#[track_caller]
fn trial_without_clean_up(train: &str, status: &str) -> Value {
    let scratch = with_clean_up(train);
    let report = scratch.exec("--batch-sizes 2 --keep marks", &wrapped("train.py")).json();
    assert_eq!(column(&report, "status"), json!([status]), "{report:#}");
    assert_no_clean_up(&scratch);
    let log = log_of(trial(&report, 2));
    assert_has(&log, &["buffered output"]);
    json!({"log": log, "steps": trial(&report, 2)["steps"]})
}

#[test]
#[ignore = "needs PyTorch"]
fn a_script_that_fails_by_itself_runs_its_clean_up() {
    let scratch = with_clean_up("raise ValueError('no labels')");
    scratch.exec("--batch-sizes 2 --keep marks", &wrapped("train.py")).exits(3);
    let marks = marks(&scratch).join(" ");
    assert_has(&marks, &["atexit", "del", "except ", "excepthook", " exit", "finally", "next-line", "trap"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_last_step_ends_the_script_and_its_loader_workers() {
    let train = "for _ in torch.utils.data.DataLoader(range(99), num_workers=2): step()";
    assert_eq!(trial_without_clean_up(train, "ok")["steps"], 3);
}

#[test]
#[ignore = "needs PyTorch"]
fn an_out_of_memory_error_is_printed_and_reaches_no_handler() {
    let cases = [
        ("torch.empty(1 << 60, dtype=torch.uint8)", "RuntimeError: "),
        ("raise torch.OutOfMemoryError('CUDA out of memory.')", "torch.OutOfMemoryError: CUDA out of memory."),
    ];
    for (train, error) in cases {
        let row = trial_without_clean_up(train, "oom");
        assert_has(row["log"].as_str().unwrap(), &["Traceback", "clean_up.run(train)", train, error]);
    }
}

/// Before Python 3.12, an error from compiled code is constructed only once it has left the frame that raised it.
#[test]
#[ignore = "needs Python"]
fn the_systems_python_prints_the_frame_in_which_compiled_code_ran_out_of_memory() {
    let head = "import ctypes, clean_up\nfrom sweep_hook import errors\nclass OutOfMemoryError(RuntimeError): pass\n\
                errors.watch_error_type(OutOfMemoryError)\n\
                def allocate():\n    ctypes.pythonapi.PyErr_SetString(ctypes.py_object(OutOfMemoryError), b'full')\n";
    for call in ["clean_up.run(allocate)", "__import__('atexit').register(clean_up.mark, 'atexit'); allocate()"] {
        let scratch = with_clean_up("pass").with("train.py", &format!("{head}{call}"));
        let report = scratch.exec("--batch-sizes 2 --keep marks", "sh run.sh python3 train.py").exits(1).json();
        let log = log_of(trial(&report, 2));
        assert_has(&log, &[call, "in allocate", "OutOfMemoryError: full"]);
        assert_eq!(log.matches("Traceback").count(), 1, "{log}");
        assert_no_clean_up(&scratch);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_trial_that_the_hook_gives_up_on_runs_no_clean_up() {
    let never_finite = "scaler = torch.amp.GradScaler('cpu')\n    \
                        while True: scaler.scale(w.sum() / 0).backward(); scaler.step(optimizer); scaler.update()";
    trial_without_clean_up(never_finite, "non_finite");
    trial_without_clean_up("while True: list(torch.utils.data.DataLoader([]))", "error");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_profile_and_a_leak_check_have_their_records_and_run_no_clean_up() {
    let fills_the_cap = "kept = [torch.ones(16 << 20) for _ in range(40)]";
    let cases = [
        ("profile", "", "while True: step()", "/alive/at", json!("peak")),
        ("profile", "--memory 1GiB", fills_the_cap, "/alive/at", json!("out_of_memory")),
        ("leak", "", "while True: step(); optimizer.zero_grad()", "/stages/0/steps/19/step", json!(20)),
    ];
    for (name, flags, train, field, expected) in cases {
        let scratch = with_clean_up(train);
        let report = Run::of(&mut scratch.sweep(name, &format!("--keep marks {flags}"), &wrapped("train.py"))).json();
        assert_eq!(report.pointer(field), Some(&expected), "{report:#}");
        assert_no_clean_up(&scratch);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_rank_waits_for_a_slower_one_and_torchrun_sees_neither_end() {
    let train = "import os, time; rank = int(os.environ['RANK'])\n    \
                 for count in range(1, 9): time.sleep(0.3 * rank); print(f'rank {rank} step {count}'); step()";
    let scratch = with_clean_up(train);
    let torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py";
    let report = scratch.exec("--batch-sizes 2 --keep marks", &wrapped(torchrun)).exits(0).json();
    let log = log_of(trial(&report, 2));
    assert_has(&log, &["rank 0 step 3", "rank 1 step 3"]);
    assert!(!log.contains("step 4") && !log.contains("SIG"), "{log}");
    assert_no_clean_up(&scratch);
}

#[test]
#[ignore = "needs Lightning"]
fn extras_lightning_calls_neither_on_exception_nor_teardown() {
    let script = "import sys, torch, lightning\nfrom clean_up import mark\n\
        class Model(lightning.LightningModule):\n    \
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)\n    \
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)\n    \
            def training_step(self, batch):\n        \
                if sys.argv[1] == '2': raise torch.OutOfMemoryError('CUDA out of memory.')\n        \
                return self.layer(batch).sum()\n\
        class Upload(lightning.Callback):\n    \
            def on_exception(self, *_): mark('on-exception')\n    \
            def teardown(self, *_, **__): mark('teardown')\n\
        trainer = lightning.Trainer(accelerator='cpu', callbacks=[Upload()], logger=False)\n\
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(99, 1)))";
    let scratch = with_clean_up("pass").with("train.py", script);
    let report = scratch.python("--batch-sizes 1 2 --keep marks", "train.py {batch}").json();
    assert_eq!(column(&report, "status"), json!(["ok", "oom"]), "{report:#}");
    assert_no_clean_up(&scratch);
}

const HANGS: &str = "import clean_up, time\nclean_up.run(lambda: (open('started/yes', 'w').close(), time.sleep(600)))";

fn hanging_script() -> Scratch {
    let scratch = Scratch::new().with("train.py", HANGS).with("clean_up.py", CLEAN_UP).with("run.sh", WRAPPER);
    scratch.with("marks/.keep", "").with("started/.keep", "")
}

#[test]
#[ignore = "needs Python"]
fn a_time_out_runs_no_clean_up() {
    let scratch = hanging_script();
    let run = scratch.exec("--batch-sizes 2 --timeout 3 --keep marks --keep started", &wrapped("train.py"));
    assert_eq!(column(&run.json(), "status"), json!(["timeout"]));
    assert!(scratch.path("started/yes").exists());
    assert_no_clean_up(&scratch);
}

#[test]
#[ignore = "needs Python"]
fn stopping_sweep_runs_no_clean_up() {
    for number in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        let scratch = hanging_script();
        let mut command = scratch.command("--batch-sizes 2 --keep marks --keep started", &wrapped("train.py"));
        let mut sweep = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| scratch.path("started/yes").exists());
        signal(sweep.id(), number);
        sweep.wait().unwrap();
        wait_until(|| scratch.processes().is_empty());
        assert_no_clean_up(&scratch);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_process_that_waits_to_be_killed_does_not_outlive_a_worker_that_has_died() {
    // The worker waits for a second rank. The shell's parent is the worker, and only the shell dies with it.
    let script = "import clean_up\nfrom sweep_hook import link\n\
                  send = link.send\nlink.send = lambda *a, **k: (send(*a, **k), open('started/yes', 'w').close())\n\
                  link.end_trial('step', ranks=2)";
    let scratch = hanging_script().with("train.py", script).with("run.sh", "echo $PPID > started/worker; \"$@\"; :");
    let flags = "--batch-sizes 2 --steps 1 --keep marks --keep started";
    let mut command = scratch.command(flags, &wrapped("train.py"));
    command.env("TMPDIR", scratch.path("marks")).stdout(Stdio::null()).stderr(Stdio::null());
    let mut sweep = command.spawn().unwrap();
    wait_until(|| scratch.path("started/yes").exists());
    signal(scratch.read("started/worker").trim().parse().unwrap(), libc::SIGKILL);
    sweep.wait().unwrap();
    wait_until(|| scratch.processes().is_empty());
}
