//! `sweep` tells you which batch size to train with before you queue the job.
//!
//! A program that calls [`main`] is the whole `sweep` command, for the [`Workloads`] that it is given. It depends on
//! `sweep`, and on `serde` with `derive`. `examples/tape.rs` is such a program:
//!
//! ```sh
//! cargo run --release --example tape -- --find-max --gpu l4 --set model.hidden=4096
//! ```
//!
//! | | on sweep's own autograd, the *tape* | in stock candle |
//! |---|---|---|
//! | Example | `examples/tape.rs` | `examples/stock.rs` |
//! | Implement | [`engine::Workload`] and [`engine::Model`] | [`engine::CandleWorkload`] |
//! | Add with | [`Workloads::with`] | [`Workloads::with_candle`] |
//! | `--find-max`, `--memory`, `--vary`, `--launcher` | yes | yes |
//! | `--estimate`, `profile`, `leak`, `compare` | yes | no |
//! | `--gpu` | measured or estimated | measured, if the GPU here is at least as large |
//! | Cargo feature for a GPU | `gpu` | `cuda`, which takes much longer to build |
//!
//! [`Config`] and [`engine::Session`] are for the training run itself, as in `examples/train.rs`.
//!
//! # Settings
//!
//! A *workload* is a struct with `Default`, `Serialize` and `Deserialize` that describes a model. Its fields
//! `image_size`, `in_channels` and `num_classes` are config keys under `dataset`, and any other is one under `model`.
//! A nested struct is refused, and so is a field called `name`. `model.name` chooses among the workloads. The first is
//! the default, and `init` writes its config. Start from [`built_in`] to keep sweep's own models too.
//!
//! # A model on the tape
//!
//! [`engine::Input`] describes a sample, [`engine::Scope`] names parameters as PyTorch would, [`engine::ops`] has the
//! layers and losses, and [`engine::Tensor`] the views and the arithmetic. Inputs arrive in f32, and
//! [`engine::Tensor::into_trial_precision`] converts them for the layers.
//!
//! - A tensor has up to five dimensions, and images are channels-last.
//! - Views take no memory. Layers refuse a strided view, so that no copy is hidden: call `contiguous` first.
//! - An op that takes a tensor by value may overwrite it.
//! - Every step must run the same ops on the same shapes, since its memory is planned. One that does not is an error
//!   that names the line. The plan comes from a second copy of the model, so copies must share no tensors.
//!
//! # A model in stock candle
//!
//! Use [`engine::candle_core`] and [`engine::candle_nn`]. The figures are those of candle's own autograd and kernels.
//!
//! - candle has no mixed precision. In f16 and bf16 the variables and the optimizer's state are in that type too, and
//!   the loss is not scaled.
//! - The optimizers are candle's AdamW, which also serves as Adam without weight decay, and plain SGD. Any other is
//!   refused, as are checkpointing, EMA, `--validate`, `--gpus`, `--weights`, `--inputs` and `--dump`.
//! - Memory is not planned. On the CPU only reserved memory is reported, which is the whole heap, and `--seed` has no
//!   effect.
//!
//! # Limits
//!
//! - A build for a GPU needs a CUDA toolkit: `scripts/with-cuda --run cargo run --features gpu ...`. The program then
//!   runs the trials itself, without `sweep-cuda`, and does not start on a machine that has no driver.
//! - Trials talk to their parent over stdin and stdout, so a model may print only to stderr.
//! - The library installs a counting global allocator, so your program cannot have another. Memory is measured for the
//!   whole process, so trials cannot run side by side in one.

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
mod timing;
mod trace;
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
        Ok(_) if let Err(problem) = cli.check_format() => Err(problem.into()),
        Ok(catalog) => match cli.command {
            Some(Command::Worker { device, role }) => return worker::serve(device, role, &catalog),
            Some(Command::Exec(flags)) => commands::exec::run(&flags),
            Some(Command::Profile(flags)) => commands::profile::run(&flags, &catalog),
            Some(Command::Leak(flags)) => commands::leak::run(&flags, &catalog),
            Some(Command::Compare(flags)) => commands::compare::run(&flags, &catalog),
            Some(Command::Calibrate(flags)) => commands::calibrate::run(&flags),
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
