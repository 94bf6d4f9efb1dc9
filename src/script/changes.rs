//! The changes that the hook makes in a script for advice. hook/sweep_hook/changes/ is the other half.

use serde::{Deserialize, Serialize};
use sweep_engine::Precision;

/// The hook reports what has come of each under its name in JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Changes {
    pub checkpointing: bool,
    pub autocast: Option<Precision>,
    pub fused_optimizer: bool,
    #[serde(rename = "8bit_optimizer")]
    pub eight_bit_optimizer: bool,
    pub sharding: bool,
    pub validation_batch: Option<DividedBatch>,
    /// How many ranks the trial stands for. The hook is told that with the emulated GPU.
    #[serde(skip)]
    pub gpus: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DividedBatch {
    /// The hook's names for the data of the loaders.
    pub data: Vec<String>,
    pub divisor: usize,
}
