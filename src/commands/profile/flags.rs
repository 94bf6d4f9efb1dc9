//! The flags of `sweep profile`. Their doc comments are the text of `--help`.

use clap::Args;

use crate::cli::{DataFlags, DeviceFlags, ModelFlags, OutputFlags, RehearsalFlag, values};
use crate::commands::shared::subject::SubjectFlags;
use crate::host::size::{self, MIB};

const EXAMPLES: &str = "\
Examples:
  sweep profile --config train.yaml --batch-size 8     What holds the memory at the peak?
  sweep profile --gpu a100-40gb --batch-size 64        The same for a GPU that is not here.
  sweep profile --lines --threshold 4MiB               Which lines move the memory, and which tensors?
  sweep profile --output profile.html                  A timeline, and a peak to click through.
  sweep profile -- python train.py                     The same for my own PyTorch script.
  sweep profile --gpu h100 -- python train.py          My script, on a GPU that is not here.

Exit status:
  0 the batch fits, 1 it does not, 2 bad flags, config or files, 3 an error, a time-out or a NaN.";

/// Every event of every step is kept in memory, so a model's profile is limited to this many steps.
const MAX_STEPS: usize = 100;

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES, mut_arg("vary", |arg| arg.hide(true)))]
#[command(mut_arg("batch_size", |arg| arg.visible_alias("batch")))]
pub(crate) struct Flags {
    #[command(flatten)]
    pub(super) subject: SubjectFlags,
    /// Train steps to record; at most 100 for a built-in model. A script's run is then not rehearsed [default: 3]
    #[arg(long, value_name = "N", value_parser = values::steps)]
    pub(super) steps: Option<usize>,
    #[command(flatten)]
    pub(super) rehearsal: RehearsalFlag,
    /// End with a validation pass at the same batch
    #[arg(long, conflicts_with = "command")]
    pub(super) validate: bool,
    #[command(flatten)]
    pub(super) views: ViewFlags,
    #[command(flatten)]
    pub(super) model: ModelFlags,
    #[command(flatten)]
    pub(super) device: DeviceFlags,
    #[command(flatten)]
    pub(super) data: DataFlags,
    #[command(flatten)]
    pub output: OutputFlags,
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Views")]
pub(super) struct ViewFlags {
    /// Rows in each list; the rest are summed in one more. JSON and CSV hold them all
    #[arg(long, value_name = "N", default_value = "10", value_parser = values::positive)]
    pub top: usize,
    /// Sum modules by their first N names: at 2, encoder.0.1.fuse counts as encoder.0
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub depth: Option<usize>,
    /// List each source line that moves memory, with the tensors that appeared (+) and went (-)
    #[arg(long)]
    pub lines: bool,
    /// List only the lines that move more than this; 0 lists all. Implies --lines [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub threshold: Option<u64>,
    /// Give what is held after each line, and its peak (the default). Implies --lines
    #[arg(long, overrides_with = "increments")]
    pub totals: bool,
    /// Give how much each line adds instead. Implies --lines
    #[arg(long)]
    pub increments: bool,
}

impl Flags {
    /// Refuses the combinations of flags that a profile cannot serve.
    pub(super) fn check(&self) -> Result<(), String> {
        if !self.model.vary.is_empty() {
            return Err("--vary: a profile is of one variant; name it with --set, or use `sweep compare`".into());
        }
        let is_built_in = !self.subject.is_script() && !self.model.module.is_given();
        if is_built_in && self.subject.logs.is_some() {
            return Err("--logs keeps a script's output; name the script after --, or leave the flag out".into());
        }
        if is_built_in && self.steps > Some(MAX_STEPS) {
            return Err(format!("--steps: a profile records at most {MAX_STEPS}; `sweep leak` watches longer runs"));
        }
        if self.rehearsal.rehearse.is_some() && !self.subject.is_script() {
            return Err("--rehearse follows a script's run; name the script after --, or leave the flag out".into());
        }
        self.subject.check_edits(&self.output)?;
        self.output.check(&self.model, &self.data)?;
        self.subject.check_single_batch("a profile is of one batch size")
    }
}

impl ViewFlags {
    /// The trace lists the lines that move more than this many bytes. `None` if no flag asks for the trace.
    pub fn trace_threshold(&self) -> Option<u64> {
        let wants_trace = self.lines || self.totals || self.increments;
        self.threshold.or(wants_trace.then_some(MIB))
    }
}
