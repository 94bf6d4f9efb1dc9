//! What a trial's memory is made of, and how it trains, which decide the changes that could help it.

use serde::{Deserialize, Serialize};

/// hook/sweep_hook/torch/makeup.py reads it after the last update. The bytes are those on one rank's GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Makeup {
    pub framework: TrainingLoop,
    /// All that is allocated then.
    pub resting_bytes: u64,
    /// All but the gradients, at the end of a forward pass. It is known only of a script.
    pub forward_bytes: Option<u64>,
    pub weight_bytes: u64,
    pub gradient_bytes: u64,
    /// The optimizers' state, and the part of it that PyTorch's Adam and AdamW have.
    pub state_bytes: u64,
    pub adam_state_bytes: u64,
    /// The copies that an update makes for a moment.
    pub update_bytes: u64,
    pub has_ddp: bool,
    pub is_sharded: bool,
}

/// Whose code runs a script's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TrainingLoop {
    /// The user's own.
    #[default]
    Pytorch,
    /// Hugging Face's, on which TRL builds.
    Trainer,
    Lightning,
    Accelerate,
}
