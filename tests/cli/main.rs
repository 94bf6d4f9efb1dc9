//! The program from outside, on a machine whose GPUs are hidden.

mod advice;
mod answer_first;
mod baseline;
mod estimate;
mod find_max;
mod formats;
mod gpu_limits;
mod host_limits;
mod maximize;
mod measured_searches;
mod mock_gpu;
mod own_batch;
mod refusals;
mod several_gpus;
#[path = "../support/mod.rs"]
mod support;
mod trials;
mod worker;

use std::process::Command;

use serde_json::Value;
use support::{Run, TINY, assert_has};

fn command(arguments: &str) -> Command {
    let mut command = support::command(arguments);
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn sweep(arguments: &str) -> Run {
    Run::of(&mut command(arguments))
}

fn tiny(arguments: &str) -> Run {
    sweep(&format!("{TINY} {arguments}"))
}

/// The JSON report on the tiny model, from a run that ends with `status`.
#[track_caller]
fn report(arguments: &str, status: i32) -> Value {
    tiny(&format!("--format json {arguments}")).exits(status).json()
}
