//! Runs examples/faulty.rs, a user's program whose model has faults to choose from.

use std::process::Command;

use crate::support::{Run, example};

pub fn faulty(arguments: &str) -> Run {
    Run::of(Command::new(example("faulty")).args(shlex::split(arguments).unwrap()).env("RAYON_NUM_THREADS", "2"))
}
