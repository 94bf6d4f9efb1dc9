//! Runs the real program. `SWEEP_BIN` names another than the one that cargo built.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod random_trials;
pub mod scripts;

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1024 * MIB;

/// A model that trains in milliseconds.
pub const TINY: &str = "--image-size 32 32 --set model.encoder_channels=[8,16] model.encoder_depths=[1,1] \
                    model.decoder_channels=[8] model.stem_channels=4 model.ssm_d_state=4";

/// Runs each body as a test on the CPU, and as an ignored one on CUDA.
#[allow(unused_macros, reason = "each test program uses a part")]
macro_rules! on_each_device {
    ($($body:ident),*) => {$(
        mod $body {
            #[test]
            fn cpu() {
                super::$body("cpu");
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$body("cuda");
            }
        }
    )*};
}
#[allow(unused_imports, reason = "each test program uses a part")]
pub(crate) use on_each_device;

pub fn program() -> PathBuf {
    let path = std::env::var_os("SWEEP_BIN").unwrap_or(env!("CARGO_BIN_EXE_sweep").into());
    std::path::absolute(path).unwrap()
}

/// The line with which the program's worker greets. A mock worker must repeat it, since it holds the build's hash.
pub fn greeting() -> String {
    Run::of(&mut command("worker cpu")).exits(0).stdout.lines().next().unwrap().into()
}

/// `cargo test` builds the examples. `SWEEP_EXAMPLES` names a folder with others, such as those built for CUDA.
pub fn example(name: &str) -> PathBuf {
    let folder = std::env::var_os("SWEEP_EXAMPLES").map_or(program().with_file_name("examples"), PathBuf::from);
    let path = std::path::absolute(folder.join(name)).unwrap();
    assert!(path.exists(), "{} is missing; run `cargo build --example {name}`", path.display());
    path
}

/// The program with `arguments`, which are split as a shell would.
pub fn command(arguments: &str) -> Command {
    command_of(program(), arguments)
}

/// Runs examples/faulty.rs, a user's program whose model has faults to choose from.
pub fn faulty(arguments: &str) -> Run {
    Run::of(&mut command_of(example("faulty"), arguments))
}

pub fn command_of(program: PathBuf, arguments: &str) -> Command {
    let mut command = Command::new(program);
    // The cap on a stock model or a leak test counts the heap of each thread, and the caps in these tests are small.
    command.args(shlex::split(arguments).unwrap()).env("RAYON_NUM_THREADS", "2");
    // Advice must not depend on a cluster that the tests happen to run on.
    command.env("SLURM_CONF", "/dev/null").env_remove("SWEEP_GPUS");
    command
}

/// The same command, started by a shell after `ulimit` with these arguments.
pub fn under_ulimit(arguments: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit {arguments} && exec \"$@\""), "sh"]).arg(command.get_program());
    shell.args(command.get_args()).current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// One field of every trial, as a JSON array.
pub fn column(report: &Value, field: &str) -> Value {
    report["trials"].as_array().unwrap().iter().map(|trial| trial[field].clone()).collect()
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from:\n{text}");
    }
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointer, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(pid as libc::pid_t, signal) }, 0);
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a whole number"))
}

#[track_caller]
pub fn trial(report: &Value, batch: u64) -> &Value {
    let found = report["trials"].as_array().unwrap().iter().find(|trial| trial["batch"] == batch);
    found.unwrap_or_else(|| panic!("batch {batch} was not tried: {report:#}"))
}

/// Checks that a search ended with a pass and a failure side by side, and returns the size that passed.
#[track_caller]
pub fn exact_answer(report: &Value) -> u64 {
    let largest = number(&report["max_batch"]);
    assert_eq!(trial(report, largest)["status"], "ok");
    assert_eq!(trial(report, largest + 1)["status"], "oom");
    largest
}

/// The trials of a search, less those of the recommended batch and below, which only time it.
#[track_caller]
pub fn trials_to_find_the_largest(report: &Value) -> usize {
    let recommended = number(&report["recommended_batch"]);
    let near_the_limit = |batch: u64| batch > recommended || batch >= number(&report["max_batch"]);
    report["trials"].as_array().unwrap().iter().filter(|trial| near_the_limit(number(&trial["batch"]))).count()
}

/// Checks that a trial reserved no more than 3% or 32 MiB beyond what it allocated.
#[track_caller]
pub fn assert_reserves_little_more(trial: &Value) {
    let (allocated, reserved) = (number(&trial["allocated_bytes"]), number(&trial["reserved_bytes"]));
    let slack = (allocated / 100 * 3).max(32 * MIB);
    assert!((allocated..=allocated + slack).contains(&reserved), "{trial:#}");
}
