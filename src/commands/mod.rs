//! One module for each thing that the command does.

pub(crate) mod calibrate;
pub(crate) mod compare;
pub(crate) mod completions;
pub(crate) mod exec;
pub(crate) mod gpus;
pub(crate) mod init;
pub(crate) mod leak;
pub(crate) mod print_config;
pub(crate) mod profile;
pub(crate) mod shared;
pub(crate) mod sweep;

use clap::{Arg, Parser, Subcommand};

use crate::cli::{ExecFlags, OutputFlags, SweepFlags};
use crate::worker::{Device, Role};

const EXAMPLES: &str = "\
Examples:
  sweep --config train.yaml --batch-sizes 4 6 8           Which of these fit, in how much memory and time?
  sweep --config train.yaml --find-max                    What is the largest batch, and which should I use?
  sweep --config train.yaml --find-max --gpu a100-40gb    The same for a GPU that is not here.
  sweep --config train.yaml --model lib.nets:UNet         The same for my own PyTorch module.
  sweep --config train.yaml --find-max --gpu t4,l4,h200   Which GPU should I ask for?
  sweep exec --find-max -- python train.py --bs {batch}   The same for my own training script.
  sweep profile --config train.yaml                       What holds the memory at the peak?
  sweep leak -- python train.py                           Does memory grow from step to step?
  sweep compare --vary model.ssm_backend=fused,plain      Which variant is faster and smaller?

Exit status:
  0 a batch fits, 1 none does or memory grew, 2 bad flags, config or files, 3 a trial ended in an error, a time-out or a NaN.";

const EXEC_EXAMPLES: &str = "\
Examples:
  sweep exec --find-max -- python train.py --batch-size {batch}
  sweep exec --find-max --gpu a100-40gb -- python train.py --batch-size {batch}
  sweep exec --find-max --gpu l4 --confirm 200 -- torchrun --nproc-per-node 2 train.py --batch-size {batch}";

const GPUS_EXAMPLES: &str = "\
Examples:
  sweep gpus
  sweep gpus --format json";

/// Tells you which batch size to train with before you queue the job
#[derive(Debug, Parser)]
#[command(name = "sweep", version, propagate_version = true, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
#[command(mut_args = allow_negative_numbers)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub sweep: SweepFlags,
}

impl Cli {
    pub fn check_format(&self) -> Result<(), String> {
        match &self.command {
            Some(Command::Profile(flags)) => flags.output.refuse_sbatch(),
            Some(Command::Leak(flags)) => flags.output.refuse_sbatch(),
            Some(Command::Compare(flags)) => flags.output.refuse_sbatch(),
            Some(Command::Gpus(flags)) => flags.refuse_sbatch(),
            None if self.sweep.print_config => self.sweep.report.output.refuse_sbatch(),
            _ => Ok(()),
        }
    }
}

/// So that `-1` reaches the parser of its flag, whose message names that flag.
fn allow_negative_numbers(arg: Arg) -> Arg {
    if arg.get_action().takes_values() { arg.allow_negative_numbers(true) } else { arg }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Answer for your own training script or command, unchanged
    #[command(after_help = EXEC_EXAMPLES, args_override_self = true, mut_args = allow_negative_numbers)]
    Exec(Box<ExecFlags>),
    /// Show what holds the memory at the peak, and which line made it
    #[command(args_override_self = true, mut_args = allow_negative_numbers)]
    Profile(Box<profile::Flags>),
    /// Show whether memory grows from step to step, and in which part
    #[command(args_override_self = true, mut_args = allow_negative_numbers)]
    Leak(Box<leak::Flags>),
    /// Show which variant is faster and smaller, at which size
    #[command(args_override_self = true, mut_args = allow_negative_numbers)]
    Compare(Box<compare::Flags>),
    /// Measure this GPU's memory and ops, and save them for later estimates
    Calibrate(calibrate::Flags),
    /// Write a commented config to start from
    Init(init::Flags),
    /// Print completions for a shell
    Completions(completions::Flags),
    /// List the GPUs that --gpu knows
    #[command(after_help = GPUS_EXAMPLES)]
    Gpus(OutputFlags),
    /// Run trials for another sweep process, over stdin and stdout
    #[command(hide = true)]
    Worker {
        device: Device,
        #[arg(default_value = "engine")]
        role: Role,
    },
}
