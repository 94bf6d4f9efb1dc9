//! What only a trial of the user's own command has.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{Activity, Coverage, Guess};
use crate::timing::{Feed, OpRecord};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct ScriptTrial {
    /// How many steps it finished.
    pub steps: Option<usize>,
    pub ranks: Option<usize>,
    /// Only if memory was still rising at the last step.
    pub growth_bytes_per_step: Option<u64>,
    pub dataset_samples: Option<usize>,
    /// The most samples that a batch of the training loader held.
    pub delivered_batch: Option<usize>,
    /// The file that holds its output.
    pub log: Option<String>,
    /// Its first steps, and then what else the run does. It is empty unless the sweep rehearses.
    pub activities: Vec<Activity>,
    /// How many workers would keep the loader from holding an estimated step up.
    #[serde(skip)]
    pub workers_needed: Option<usize>,
    /// These three are known only of an emulated trial.
    #[serde(skip)]
    pub step_record: Option<Rc<OpRecord>>,
    #[serde(skip)]
    pub feed: Option<Feed>,
    #[serde(skip)]
    pub loader_workers: Option<usize>,
    /// How many batches its last step trained on.
    #[serde(skip)]
    pub batches_in_step: usize,
    /// What the sweep had seen of the run by then.
    #[serde(skip)]
    pub coverage: Option<Rc<Coverage>>,
    /// The user's line at which memory ran out, as `file:number`.
    #[serde(skip)]
    pub failed_line: Option<String>,
    /// The reserved peak of its first steps alone.
    #[serde(skip)]
    pub first_steps_reserved_bytes: Option<u64>,
    /// How many batches the script itself accumulates for one update, beyond what `{accumulation}` has asked for.
    #[serde(skip)]
    pub own_accumulation_steps: usize,
    /// Whether gradients were alive through its forward passes, as they are with accumulation.
    #[serde(skip)]
    pub keeps_gradients: bool,
    /// The loader that the script trained on.
    #[serde(skip)]
    pub loader: Option<Loader>,
    /// Why the script did not really train at this size. It takes the other trials to tell.
    #[serde(skip)]
    pub undelivered: Option<Undelivered>,
    /// How many backward passes its last step had.
    #[serde(skip)]
    pub backward_passes: usize,
    /// What the forward pass of each step after the first had added to memory when the backward pass began.
    #[serde(skip)]
    pub activation_bytes: Vec<u64>,
    /// The allocator's peak so far, after each step.
    #[serde(skip)]
    pub peak_bytes_by_step: Vec<u64>,
    /// The share of the optimizers' parameters that never got a gradient.
    #[serde(skip)]
    pub untrained_share: f64,
    /// How many optimizers never made an update.
    #[serde(skip)]
    pub idle_optimizers: usize,
    /// Whether `torch.backends.cudnn.benchmark` is on.
    #[serde(skip)]
    pub has_cudnn_benchmark: bool,
    /// Whether its error is one that a lack of memory can cause, among other things.
    #[serde(skip)]
    pub perhaps_memory: bool,
    /// Whether its error is that the script cannot be emulated.
    #[serde(skip)]
    pub is_not_emulated: bool,
    /// Whether the script is sweep's own, which trains a user's module.
    #[serde(skip)]
    pub is_module: bool,
    /// Why the module cannot be trained at any size, with the user's traceback.
    #[serde(skip)]
    pub refusal: Option<String>,
    /// Whether the emulator had made up a value that it read.
    #[serde(skip)]
    pub has_made_up_value: bool,
    /// At first all that the hook has reported, and then only those that matter, largest first.
    #[serde(skip)]
    pub guesses: Vec<Guess>,
    /// The sum of its first steps' allocations, or 0 if they have no trace.
    #[serde(skip)]
    pub requested_bytes: u64,
    #[serde(skip)]
    pub had_no_limit: bool,
    /// By the name of each change that the hook was asked for: what its line needs to know, or why it was not made.
    #[serde(skip)]
    pub changes: BTreeMap<String, Result<String, String>>,
    /// Whether a model has checkpointing switched on, in a mode in which that does nothing.
    #[serde(skip)]
    pub has_idle_checkpointing: bool,
    /// The hook's names for the data that a validation reads.
    #[serde(skip)]
    pub validation_data: Vec<String>,
    /// The share of the GPU's total memory to which the script or its environment limits PyTorch's allocator.
    #[serde(skip)]
    pub own_fraction: Option<f64>,
}

impl ScriptTrial {
    /// With accumulation or several losses, nothing says how many samples a step holds.
    pub(super) fn trains_on_one_batch_a_step(&self, batch: usize) -> bool {
        let is_whole_batch = |delivered: usize| delivered == batch || delivered * self.ranks.unwrap_or(1) == batch;
        let counted =
            self.loader.filter(|loader| loader.requested.is_some() || loader.samples == Some(loader.delivered));
        self.backward_passes == 1
            && self.undelivered.is_none()
            && counted.is_none_or(|loader| is_whole_batch(loader.delivered))
    }
}

/// A PyTorch data loader, as the hook saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Loader {
    /// The batch size that it was given. A batch sampler of the script's own may have none.
    pub requested: Option<usize>,
    /// The length of an epoch. A stream has none.
    pub samples: Option<usize>,
    /// The most samples that a batch held.
    pub delivered: usize,
    pub has_short_batch: bool,
    /// Whether the samples of two batches differed in shape.
    pub shapes_differ: bool,
    /// Whether each epoch ends with a batch of a single sample.
    pub leaves_one_sample: bool,
    /// Whether the model has a batch norm that refuses such a batch.
    pub needs_two_samples: bool,
}

/// Why a trial says nothing about the size that it was given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Undelivered {
    /// The data set can fill no batch above `largest_batch`.
    TooFewSamples { samples: usize, largest_batch: usize },
    /// A stream has ended, or the script holds its batch to `delivered` samples.
    LoaderStops { delivered: usize, largest_batch: usize },
    /// The loader's batch differs from the size, as when the script rounds it.
    OtherSize { delivered: usize },
    /// No larger size took more memory.
    MemoryStopsGrowing { largest_batch: usize },
    /// Neither memory nor the loader's batch changed over all the sizes that were tried.
    NeverReachedScript,
}

impl Undelivered {
    /// The largest size that may still be delivered, if this rules out all above it.
    pub fn ceiling(self) -> Option<usize> {
        match self {
            Self::TooFewSamples { largest_batch, .. }
            | Self::LoaderStops { largest_batch, .. }
            | Self::MemoryStopsGrowing { largest_batch } => Some(largest_batch),
            Self::OtherSize { .. } | Self::NeverReachedScript => None,
        }
    }
}

impl fmt::Display for Undelivered {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TooFewSamples { samples, .. } => write!(formatter, "the data set has only {samples} samples"),
            Self::LoaderStops { delivered: 0, .. } => formatter.write_str("the loader delivered no batch"),
            Self::LoaderStops { delivered, .. } => {
                write!(formatter, "the loader delivered no more than {delivered} samples in a batch")
            }
            Self::OtherSize { delivered } => write!(formatter, "the loader delivered batches of {delivered}"),
            Self::MemoryStopsGrowing { .. } => {
                formatter.write_str("memory has stopped growing with the batch, so the data may have run out")
            }
            Self::NeverReachedScript => formatter.write_str("the size does not seem to reach the script"),
        }
    }
}
