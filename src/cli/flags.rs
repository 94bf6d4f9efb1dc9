//! The flags as they were typed. Their doc comments are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use sweep_engine::Precision;

use super::module::{ModuleFlags, ModuleTrialFlags};
use super::values;
use crate::cli::{Format, GpuChoice, RehearsalFlag};
use crate::config::edit::Edit;
use crate::config::maximize::KeyRange;
use crate::config::vary::Axis;
use crate::host::size;
use crate::script::{AllowedHost, ProtectionChoice, ProtectionRequest};
use crate::worker::{Device, Launcher};

#[derive(Debug, Args)]
#[command(mut_arg("vary", |arg| arg.conflicts_with("quiet")))]
pub(crate) struct SweepFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub module_trial: ModuleTrialFlags,
    #[command(flatten)]
    pub search: SearchFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub trial: TrialFlags,
    #[command(flatten)]
    pub report: ReportFlags,
    /// Print the resolved config with the source of each value, and run nothing
    #[arg(long, conflicts_with_all = ["vary", "quiet"], help_heading = "Output")]
    pub print_config: bool,
}

#[derive(Debug, Args)]
#[command(mut_arg("vary", |arg| arg.conflicts_with("quiet")))]
pub(crate) struct ExecFlags {
    /// The command, run with no shell. {batch} in its words stands for the batch size, which is also in SWEEP_BATCH,
    /// and {accumulation} for the accumulation steps that go with it
    #[arg(last = true, required = true, value_name = "COMMAND", group = "runs_python")]
    pub command: Vec<String>,
    /// One sweep for each value of {NAME} in the command and in --edit; repeat it for a grid
    #[arg(long, value_name = "NAME=A,B,...")]
    pub vary: Vec<Axis>,
    /// Stop the script after this many optimizer steps, and rehearse nothing [default: 3, and then the rehearsal]
    #[arg(long, value_name = "N", value_parser = values::steps)]
    pub steps: Option<usize>,
    #[command(flatten)]
    pub rehearsal: RehearsalFlag,
    /// Run the recommended batch for this many real steps, and lower it if it does not last
    #[arg(long, value_name = "N", value_parser = values::steps, conflicts_with = "maximize")]
    pub confirm: Option<usize>,
    /// A command that is neither PyTorch nor JAX fits once it has run for this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = values::seconds)]
    pub watch: Duration,
    /// Start a new Python for each trial, instead of importing the packages once and forking
    #[arg(long)]
    pub fresh: bool,
    /// End a trial that takes longer, start-up included. It grows with the steps of --confirm
    /// [default: 600 for each step]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub timeout: Option<Duration>,
    /// Keep each trial's output in this folder [default: a new temporary one]
    #[arg(long, value_name = "FOLDER")]
    pub logs: Option<PathBuf>,
    #[command(flatten)]
    pub protection: ProtectionFlags,
    #[command(flatten)]
    pub search: SearchFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub report: ReportFlags,
}

#[derive(Clone, Debug, Args)]
pub(crate) struct ProtectionFlags {
    /// How a script's writes are kept from your files. auto is overlay where the system allows it, and else undo. It is
    /// never none [default: auto]
    #[arg(long, value_name = "KIND", requires = "runs_python")]
    protection: Option<ProtectionChoice>,
    /// Let a script's writes to this file or folder stay, as for a data set's cache. Repeatable
    #[arg(long, value_name = "PATH", requires = "runs_python", value_parser = NonEmptyStringValueParser::new())]
    keep: Vec<String>,
    /// Let the script see this key of a YAML, JSON or Python file changed, to {batch} by default. The file stays as it is.
    /// Repeatable
    #[arg(long, value_name = "FILE:KEY[=VALUE]", requires = "runs_python")]
    edit: Vec<Edit>,
    /// Let a trial send to this host, HOST:PORT or socket file, or to all. By default it may only download. Repeatable
    #[arg(long, value_name = "HOST|all", requires = "runs_python")]
    network: Vec<AllowedHost>,
    /// The most that an emulated trial may take of this machine's memory [default: half of what is free]
    #[arg(long, value_name = "SIZE", requires = "runs_python", value_parser = values::host_memory)]
    host_memory: Option<u64>,
}

impl ProtectionFlags {
    pub fn request(&self) -> ProtectionRequest {
        ProtectionRequest {
            choice: self.protection.unwrap_or_default(),
            keep: self.keep.clone(),
            edits: self.edit.clone(),
            network: self.network.clone(),
            host_memory_bytes: self.host_memory,
        }
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelFlags {
    /// The training config [default: the starter config]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Override config keys; values are YAML
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    pub set: Vec<String>,
    /// One sweep for each value; repeat it for a grid of up to 1024 variants
    #[arg(long, value_name = "KEY=A,B,...")]
    pub vary: Vec<Axis>,
    /// Override dataset.image_size
    #[arg(long, value_names = ["H", "W"], num_args = 2, action = ArgAction::Set, value_parser = values::positive)]
    pub image_size: Option<Vec<usize>>,
    /// Train in f16 with loss scaling, unless a precision is named
    #[arg(long, overrides_with = "no_amp")]
    pub amp: bool,
    /// Train in f32. Of --amp and --no-amp, the last wins
    #[arg(long)]
    pub no_amp: bool,
    /// Override the config, --amp and --no-amp
    #[arg(long, value_name = "f32|f16|bf16", value_parser = values::precision)]
    pub precision: Option<Precision>,
    #[command(flatten)]
    pub module: ModuleFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Batch sizes")]
pub(crate) struct SearchFlags {
    /// The sizes to try, per GPU, each up to 16777216. 4,6,8 works too. Rows come in this order
    /// [default: 4 6 8, unless the model has its own, and the config's batch size]
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', value_parser = values::batch)]
    pub batch_sizes: Vec<usize>,
    /// Search for the largest batch. Rows come smallest first
    #[arg(long, conflicts_with = "batch_sizes")]
    pub find_max: bool,
    /// Search for the largest value of a config key or of {KEY} in a command, at the one batch given or the config's
    #[arg(long, value_name = "KEY=LOW..HIGH")]
    #[arg(conflicts_with_all = ["find_max", "max_batch", "min_batch", "effective_batch", "check"])]
    pub maximize: Option<KeyRange>,
    /// The largest batch that the search tries
    #[arg(long, value_name = "N", value_parser = values::batch, conflicts_with = "batch_sizes")]
    pub max_batch: Option<usize>,
    /// The smallest batch that the search tries, also after --confirm
    #[arg(long, value_name = "N", value_parser = values::batch)]
    pub min_batch: Option<usize>,
    /// Search and recommend only multiples of this, such as the ranks that share a batch or the stride of --maximize
    #[arg(long, value_name = "N", value_parser = values::batch)]
    pub multiple_of: Option<usize>,
    /// The share of the memory that the recommendation leaves free
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = values::percent)]
    pub headroom: f64,
    /// What the recommendation leaves free on top of the headroom
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub reserve: Option<u64>,
    /// Plan a data-parallel run on this many GPUs. `sweep exec` also takes 1,2,4,8, and gives a row for each
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::batch)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set)]
    pub gpus: Vec<usize>,
    /// Give the per-GPU batch and accumulation steps that make exactly this batch. Searches, unless --batch-sizes is
    /// given
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub effective_batch: Option<usize>,
    /// The optimizer steps of the whole run, for its time [default: what the script's rehearsal shows]
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub total_steps: Option<usize>,
    /// The same in epochs of the script's data loader
    #[arg(long, value_name = "N", conflicts_with = "total_steps", value_parser = values::positive)]
    pub epochs: Option<usize>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceFlags {
    /// Where the trials run; auto is CUDA where there is a GPU, else the CPU. cpu hides the GPUs from a script, and
    /// cuda:N with N above 0 shows it only that one
    #[arg(long, value_name = "auto|cpu|cuda|cuda:N", default_value = "auto")]
    pub device: Device,
    /// A real cap on the allocator, context excluded, such as 24GiB. On CUDA it is rounded down to a multiple of 32 MiB.
    /// On the CPU, a built-in model gets 85% of the free memory by default
    #[arg(long, value_name = "SIZE", value_parser = values::cap)]
    pub memory: Option<u64>,
    /// Plan for this GPU (see `sweep gpus`), or a total size. Measured if a large enough GPU is here, else
    /// estimated. A sweep also takes A,B,..., all, or slurm for those of your cluster, and gives a row for each
    #[arg(long, value_name = "GPU")]
    pub gpu: Option<GpuChoice>,
    /// Use no GPU: compute a built-in model's memory, or run a PyTorch script on an emulated GPU
    #[arg(long, conflicts_with = "launcher")]
    pub estimate: bool,
    /// Run the trials through this command, such as "srun -p gpu --gres=gpu:1"
    #[arg(long, value_name = "COMMAND")]
    pub launcher: Option<Launcher>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Each trial")]
pub(crate) struct TrialFlags {
    /// Train steps in a trial, up to 100000. The first also loads kernels, so it is timed apart
    #[arg(long, value_name = "N", default_value = "3", value_parser = values::steps)]
    pub steps: usize,
    /// Begin with one more step that is neither measured nor timed
    #[arg(long)]
    pub warmup: bool,
    /// End with a validation pass at the same batch
    #[arg(long)]
    pub validate: bool,
    /// End a trial that takes longer. Starting the worker does not count [default: 600 for each step]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub data: DataFlags,
    /// Write the output and the unscaled gradients of the first step that is not skipped (safetensors, f32), for one
    /// batch size
    #[arg(long, value_name = "FILE", conflicts_with_all = ["find_max", "maximize", "vary", "estimate"])]
    pub dump: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Each trial")]
pub(crate) struct DataFlags {
    /// The same seed gives the same weights and inputs
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Start from this state dict (safetensors, under PyTorch's names)
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Train on this file's samples (safetensors; `image` and `mask` for XNet2d), repeated or cut to the batch
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub(crate) struct ReportFlags {
    #[command(flatten)]
    pub output: OutputFlags,
    /// Print only the recommended batch or the largest value of --maximize, for BATCH=$(sweep ...), or nothing if there
    /// is none. --output still gets the report
    #[arg(long, short)]
    pub quiet: bool,
    /// Fail unless every batch given fits, the config's own included, on every GPU given
    #[arg(long)]
    pub check: bool,
    /// Fail if a row allocates more than in this earlier JSON report
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// By how much a row may exceed --baseline
    #[arg(long, value_name = "PERCENT", default_value = "2", requires = "baseline", value_parser = values::growth)]
    pub tolerance: f64,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub(crate) struct OutputFlags {
    /// The format of the results [default: what the name given to --output ends in, else table]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write the results to this file instead of stdout. It is replaced whole or not at all
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl OutputFlags {
    pub fn format(&self) -> Format {
        self.format.or_else(|| Format::of_file(self.output.as_ref()?)).unwrap_or(Format::Table)
    }

    /// For a command that recommends no batch.
    pub fn refuse_sbatch(&self) -> Result<(), String> {
        match self.format() {
            Format::Sbatch => Err("--format sbatch needs a recommended batch, which only a sweep gives".into()),
            _ => Ok(()),
        }
    }

    pub fn is_table_on_stdout(&self) -> bool {
        self.output.is_none() && self.format() == Format::Table
    }
}
