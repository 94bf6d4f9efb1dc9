//! The device that a worker has opened.

use serde::{Deserialize, Serialize};
use sweep_engine::{Hardware, Target};

use super::overhead;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceInfo {
    pub target: Target,
    pub name: String,
    pub capacity_bytes: u64,
    /// On CUDA, the worker's own context does not count as free.
    pub free_bytes: u64,
    /// 90 for sm_90. Only a script's worker on a GPU reads it.
    pub architecture: Option<u32>,
}

impl DeviceInfo {
    pub fn of(hardware: &Hardware, target: Target) -> Result<Self, String> {
        let info =
            hardware.info().map_err(|error| error.to_string())?.ok_or("the device does not report its memory")?;
        // What other processes hold of a GPU is worked out from one size of context, that of a build with candle's
        // handles. A build without them sets their memory aside, or the others would seem to hold that much less.
        let lacks_handles = target == Target::Cuda && !cfg!(feature = "cuda");
        let set_aside = if lacks_handles { overhead::CANDLE_HANDLES_BYTES } else { 0 };
        let free_bytes = info.free_bytes.saturating_sub(set_aside);
        Ok(Self { target, name: info.name, capacity_bytes: info.capacity_bytes, free_bytes, architecture: None })
    }
}
