//! What a user should know before trusting a report.

use std::fmt;

use serde::{Deserialize, Serialize};
use sweep_engine::{Precision, Target};

use super::Undelivered;
use crate::config::vary::Variant;
use crate::host::gpus::architecture_name;
use crate::host::size::show;

const RUN_LONGER: &str = "--confirm N runs the recommended batch for N steps";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Warning {
    Config(String),
    OneStep,
    GpuInUse { held_bytes: u64 },
    CapAboveFree { target: Target, cap_bytes: u64, usable_bytes: u64 },
    LauncherFoundNoGpu,
    GpuOutOfReach,
    EstimatedInstead { reason: String },
    Hole { failed: usize, passed: usize },
    LittleHeadroom { batch: usize },
    StillRising { batch: usize, bytes: u64 },
    SmallDataSet { batch: usize, samples: usize },
    NotDelivered { batch: usize, why: Undelivered },
    BatchIgnored,
    ValueIgnored { key: String },
    LeavesOneSample { batch: usize, samples: usize },
    ShapesDiffer,
    PeaksDiffer { batch: usize, bytes: u64 },
    UntrainedParameters { percent: u8 },
    IdleOptimizers { count: usize },
    IdleCheckpointing,
    MayNeedOtherSizes { batch: usize },
    PoorEffectiveBatch { asked: usize, nearest: usize, batch: usize, steps: usize },
    GpuLacksPrecision { gpu: String, precision: Precision },
    OtherArchitecture { gpu: String, here: u32, planned: u32 },
    EndedEarly { taken: usize, asked: usize },
    OneRank,
    StrayMemory(StrayMemory),
    UnevenEffectiveBatch(String),
    NoReading,
    JaxFraction,
    FractionOfUnknownGpu,
    NoStepsToConfirm,
    FailsOnEveryGpu,
    Lowered { batch: usize, passed: bool },
    LogLost(String),
    Protection(String),
    InVariant(Variant, Box<Warning>),
    OnGpu(String, Box<Warning>),
}

/// A line at which the other ranks of a node use a GPU that is not their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StrayMemory {
    file: String,
    line: u32,
    /// How many other ranks do so.
    ranks: usize,
    cause: StrayCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StrayCause {
    /// `torch.load` puts tensors back on the GPU from which they were saved.
    SavedDevice,
    /// The source names a GPU by its number.
    FixedDevice,
    /// The line uses the current GPU, which is GPU 0 until a rank chooses another.
    NoneChosenYet,
}

impl fmt::Display for StrayMemory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, line, ranks, cause } = self;
        let (what, remedy) = match cause {
            StrayCause::SavedDevice => ("loads this onto the GPU that saved it", "pass map_location=\"cpu\""),
            StrayCause::FixedDevice => ("uses the same GPU here", "use the rank's own GPU or the CPU"),
            StrayCause::NoneChosenYet => ("uses GPU 0 here", "call torch.cuda.set_device first"),
        };
        write!(
            f,
            "{file}:{line}: every rank {what}, so the estimate counts the tensors and CUDA contexts of {ranks} more \
             on that GPU; {remedy}"
        )
    }
}

impl Warning {
    pub fn in_variant(self, variant: &Variant) -> Self {
        Self::InVariant(variant.clone(), Box::new(self))
    }

    /// Whether it is about one GPU's memory. Other warnings hold for every GPU of a sweep.
    pub fn depends_on_gpu(&self) -> bool {
        match self {
            Self::InVariant(_, warning) => warning.depends_on_gpu(),
            Self::EstimatedInstead { .. }
            | Self::Hole { .. }
            | Self::LittleHeadroom { .. }
            | Self::PoorEffectiveBatch { .. }
            | Self::Lowered { .. } => true,
            _ => false,
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Config(text) | Self::Protection(text) => f.write_str(text),
            Self::InVariant(variant, warning) => f.write_str(&variant.qualify(warning)),
            Self::OnGpu(gpu, warning) => write!(f, "{gpu}: {warning}"),
            Self::OneStep => f.write_str(
                "a single step can need less memory than later ones, and gives no steady time; use --steps 3",
            ),
            Self::GpuInUse { held_bytes } => write!(
                f,
                "other processes hold about {} of this GPU; they can slow a trial or make it fail",
                show(*held_bytes)
            ),
            Self::CapAboveFree { target, cap_bytes, usable_bytes } => {
                let (cap, usable) = (show(*cap_bytes), show(*usable_bytes));
                let place = if *target == Target::Cpu { "host" } else { "GPU" };
                let effect =
                    if *target == Target::Cpu { "no trial may take more" } else { "the answer holds for that" };
                write!(f, "--memory is {cap}, but the {place} can spare only {usable}, ")?;
                write!(f, "so {effect}; add --estimate to plan for more")
            }
            Self::LauncherFoundNoGpu => f.write_str(
                "the launcher's machine shows no GPU, so the trials run on its CPU; ask the launcher for a GPU, \
                 or pass --device cpu",
            ),
            Self::GpuOutOfReach => f.write_str(
                "this machine has a GPU, but this container or job was not given it, so the trials run on the CPU; \
                 ask for it (docker --gpus, srun --gres=gpu:1), or pass --device cpu",
            ),
            Self::EstimatedInstead { reason } => write!(f, "estimating instead of measuring: {reason}"),
            Self::Hole { failed, passed } => write!(
                f,
                "batch {failed} failed although batch {passed} passed; no size from {failed} up is recommended"
            ),
            Self::LittleHeadroom { batch } => {
                write!(f, "batch {batch} fits, but no batch leaves the headroom asked for; a long run may fail")
            }
            Self::StillRising { batch, bytes } => write!(
                f,
                "at batch {batch} memory was still rising at the last step, by {} a step; a long run may fail, which \
                 --confirm N shows",
                show(*bytes)
            ),
            Self::SmallDataSet { batch, samples } => write!(
                f,
                "the data set has {samples} samples, fewer than batch {batch}, so a batch of that size was not tested"
            ),
            Self::ValueIgnored { key } => {
                write!(f, "memory does not move with {key}, so the values may not reach the model")
            }
            Self::BatchIgnored => f.write_str(
                "memory does not move with the batch; unless these batches are too small to show, neither {batch} in \
                 the arguments nor SWEEP_BATCH reaches the script, so no size is recommended",
            ),
            Self::NotDelivered { batch, why: why @ Undelivered::OtherSize { .. } } => write!(
                f,
                "at batch {batch} {why}, so that size is not recommended; if the script divides its batch, try two \
                 sizes or --find-max"
            ),
            Self::NotDelivered { batch, why } => {
                write!(f, "at batch {batch} {why}; that size was not tested, and is not recommended")
            }
            Self::LeavesOneSample { batch, samples } => write!(
                f,
                "at batch {batch} the last batch of each epoch holds one of the {samples} samples, which batch norm \
                 refuses; no such size is recommended, and drop_last=True makes them safe"
            ),
            Self::ShapesDiffer => {
                write!(f, "the input shapes differ between steps, so a later batch may need more memory; {RUN_LONGER}")
            }
            Self::PeaksDiffer { batch, bytes } => write!(
                f,
                "at batch {batch} the steps' peaks differ by {}, so a later step may need more; {RUN_LONGER}",
                show(*bytes)
            ),
            Self::UntrainedParameters { percent } => write!(
                f,
                "{percent}% of the optimizer's parameters got no gradient; if they are frozen now and trained later, \
                 that needs more memory; {RUN_LONGER}"
            ),
            Self::IdleCheckpointing => f.write_str(
                "checkpointing was asked for and never ran, since the model is in eval mode; call model.train()",
            ),
            Self::IdleOptimizers { count } => write!(
                f,
                "{count} of the script's optimizers never stepped, and may need memory in a later phase; {RUN_LONGER}"
            ),
            Self::MayNeedOtherSizes { batch } => write!(
                f,
                "the script refused batch {batch}; if it takes only multiples of some number, such as its ranks, or \
                 nothing below some size, search with --multiple-of N or --min-batch N"
            ),
            Self::PoorEffectiveBatch { asked, nearest, batch, steps } => write!(
                f,
                "no batch that uses the GPU well makes an effective batch of {asked}; the nearest that one does is \
                 --effective-batch {nearest}, with batch {batch} and {steps} accumulation step{}",
                if *steps == 1 { "" } else { "s" }
            ),
            Self::GpuLacksPrecision { gpu, precision } => write!(
                f,
                "the script trains in {precision}, which the {gpu} does not have; there it will fail, or need other \
                 memory than is shown here"
            ),
            Self::OtherArchitecture { gpu, here, planned } => write!(
                f,
                "this is measured on {}, but the {gpu} is {}, where PyTorch may pick kernels that need other memory; \
                 --estimate emulates that architecture",
                architecture_name(*here),
                architecture_name(*planned)
            ),
            Self::EndedEarly { taken, asked } => {
                write!(f, "the script ended after {taken} of {asked} steps; later ones may need more memory")
            }
            Self::OneRank => f.write_str(
                "the script ran as one process and joined no larger job, so its gradient buckets are not counted; run \
                 it with DDP or FSDP as the job will, or add --reserve",
            ),
            Self::StrayMemory(stray) => stray.fmt(f),
            Self::UnevenEffectiveBatch(problem) => f.write_str(problem),
            Self::NoReading => f.write_str(
                "the command was not seen to use the GPU, so nothing is known of its memory or headroom; if it runs \
                 on the CPU, pass --device cpu",
            ),
            Self::JaxFraction => f.write_str(
                "the trials let JAX use the whole GPU, but by default it takes 75%; train with \
                 XLA_CLIENT_MEM_FRACTION=0.95, or give that 75% as --memory",
            ),
            Self::FractionOfUnknownGpu => f.write_str(
                "the script limits itself to a fraction of the GPU, which the answer ignores, since the GPU's size is \
                 not known; name it with --gpu",
            ),
            Self::NoStepsToConfirm => {
                f.write_str("--confirm was skipped: it counts the steps of PyTorch or JAX; raise --watch instead")
            }
            Self::FailsOnEveryGpu => {
                f.write_str("the error does not seem to depend on the GPU, so the other generations were not tried")
            }
            Self::Lowered { batch, passed } => {
                let what = if *passed { "left too little headroom" } else { "failed" };
                write!(f, "batch {batch} {what} in the longer run of --confirm, and is no longer recommended")
            }
            Self::LogLost(problem) => write!(f, "cannot keep a trial's log in {problem}"),
        }
    }
}
