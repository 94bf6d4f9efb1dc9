//! `sweep` tells you which batch size to train with before you queue the job.
//!
//! A program that calls [`main`] is the whole `sweep` command, for the [`Workloads`] that it is given. A workload is
//! written on sweep's tape, as an [`engine::Workload`], or in stock candle, as an [`engine::CandleWorkload`].
//! [`Config`] and [`engine::Session`] are for the training run itself.
//!
//! The examples `tape`, `stock` and `train` show each of these.

// Data flows one way: flags and YAML become a resolved config, a runner turns that into trial records, and the search,
// the advice and every output format read those records.

mod cli;
mod commands;
mod config;
mod host;
mod report;
mod runner;
mod script;
mod search;
mod trial;
mod worker;

use std::process::ExitCode;

use clap::Parser;

pub use config::public::Config;
pub use sweep_engine as engine;
pub use sweep_engine::Workloads;

use crate::commands::{Cli, Command};
use crate::config::Catalog;
use crate::trial::exit::{Exit, Stop};

/// The workloads of the `sweep` command: `xnet2d`, `gpt` and `distortion`.
pub fn built_in() -> Workloads {
    sweep_models::workloads()
}

/// Runs the `sweep` command on this process's arguments, for these workloads.
///
/// The program is started again to run the trials, so call this before it reads its input or prints anything.
pub fn main(workloads: Workloads) -> ExitCode {
    let cli = Cli::parse();
    let result = match Catalog::new(workloads) {
        Err(problem) => Err(problem.into()),
        Ok(catalog) => match cli.command {
            Some(Command::Worker { device, role }) => return worker::serve(device, role, &catalog),
            Some(Command::Exec(flags)) => commands::exec::run(&flags),
            Some(Command::Profile(flags)) => commands::profile::run(&flags, &catalog),
            Some(Command::Leak(flags)) => commands::leak::run(&flags, &catalog),
            Some(Command::Compare(flags)) => commands::compare::run(&flags, &catalog),
            Some(Command::Init(flags)) => commands::init::run(&flags, &catalog),
            Some(Command::Completions(flags)) => commands::completions::run(&flags),
            Some(Command::Gpus(flags)) => commands::gpus::run(&flags),
            None if cli.sweep.print_config => commands::print_config::run(&cli.sweep, &catalog),
            None => commands::sweep::run(&cli.sweep, &catalog),
        },
    };
    ExitCode::from(result.unwrap_or_else(|stop| match stop {
        Stop::Refused(message) => {
            trial::console::say(&format!("error: {message}"));
            Exit::Refused
        }
        Stop::Interrupted(interrupted) => Exit::Interrupted(interrupted),
    }))
}

/// The whole of the `sweep-cuda` program, which `sweep` starts.
#[doc(hidden)]
pub fn cuda_worker_main() -> ExitCode {
    worker::serve_cuda()
}
