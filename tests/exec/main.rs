//! Users' scripts from outside, on the CPU. The tests that need Python or PyTorch are ignored; `make test` runs them.
#![cfg(target_os = "linux")]

mod commands;
mod delivery;
mod ending;
mod events;
mod failures;
mod frameworks;
mod growth;
mod inspections;
mod inspections_on_the_host;
mod later_phases;
mod logs;
mod processes;
mod recording;
#[path = "../support/mod.rs"]
mod support;
mod trackers;
mod variants;

use support::Run;
use support::scripts::Scratch;

const DEVICE: &str = "cpu";
/// A test whose command must start before a time limit tries these limits in turn. A busy machine then only makes the
/// test slower, while a fault in sweep fails under every limit.
const WAITS_IN_SECONDS: [u64; 4] = [1, 4, 16, 64];

/// No test needs the CPU to itself.
fn claim(_alone: bool) -> impl Sized {}

/// A sweep of a shell script, whose first argument is the batch.
fn shell(flags: &str, script: &str) -> Run {
    Scratch::new().with("train.sh", script).exec(flags, "sh train.sh {batch}")
}
