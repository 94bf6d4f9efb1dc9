//! The flags of `sweep leak`. Their doc comments are the text of `--help`.

use clap::{Args, ValueEnum};

use super::stage::Stage;
use super::verdict::MIN_STEPS;
use crate::cli::{DataFlags, DeviceFlags, ModelFlags, OutputFlags, values};
use crate::commands::shared::subject::SubjectFlags;

const EXAMPLES: &str = "\
Examples:
  sweep leak --config train.yaml                   Does memory grow, and in which stage?
  sweep leak --stage pipeline --steps 200          A closer look at one stage.
  sweep leak -- python train.py                    The same for my own PyTorch script.
  sweep leak --gpu h100 -- python train.py         My script, on a GPU that is not here.

Exit status:
  0 no leak, 1 a leak or a batch that does not fit, 2 bad flags, config or files, 3 a stage ended in an error,
  a time-out or a NaN.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("vary", |arg| arg.hide(true)))]
#[command(mut_arg("logs", |arg| arg.requires("runs_python")))]
pub(crate) struct Flags {
    /// The stages to run, in their usual order [default: all]
    #[arg(long, alias = "stages", value_name = "STAGE", num_args = 1.., value_delimiter = ',', ignore_case = true)]
    #[arg(conflicts_with = "runs_python")]
    stage: Vec<Stage>,
    /// Steps in each stage, at least 4; the first quarter is warm-up
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_steps)]
    pub(super) steps: usize,
    #[command(flatten)]
    pub(super) subject: SubjectFlags,
    #[command(flatten)]
    pub(super) model: ModelFlags,
    #[command(flatten)]
    pub(super) device: DeviceFlags,
    #[command(flatten)]
    pub(super) data: DataFlags,
    #[command(flatten)]
    pub output: OutputFlags,
}

fn parse_steps(text: &str) -> Result<usize, String> {
    match values::steps(text)? {
        ..MIN_STEPS => Err(format!("it takes at least {MIN_STEPS} steps to tell a leak from a warm-up")),
        steps => Ok(steps),
    }
}

impl Flags {
    /// Refuses the shared flags that make no sense for this command.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.device.estimate && !self.subject.is_script() && !self.model.module.is_given() {
            return Err("--estimate: a built-in model's leak shows only in a real run; leave the flag out".into());
        }
        if !self.model.vary.is_empty() {
            return Err("--vary: leak watches one config at a time; choose it with --set".into());
        }
        self.subject.check_single_batch("leak runs at one batch size")?;
        self.subject.check_edits(&self.output)?;
        self.output.check(&self.model, &self.data)
    }

    /// The stages to run. They always run in their own order, whatever the order on the command line.
    pub(super) fn stages(&self) -> Vec<Stage> {
        let is_wanted = |stage: &Stage| self.stage.is_empty() || self.stage.contains(stage);
        Stage::value_variants().iter().copied().filter(is_wanted).collect()
    }
}
