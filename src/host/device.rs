//! The device that a worker has opened.

use serde::{Deserialize, Serialize};
use sweep_engine::{Hardware, Target};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceInfo {
    pub target: Target,
    pub name: String,
    pub capacity_bytes: u64,
    /// On CUDA, what is left beside one context that has run nothing yet.
    pub free_bytes: u64,
    /// 90 for sm_90. Only a script's worker on a GPU reads it.
    pub architecture: Option<u32>,
}

impl DeviceInfo {
    pub fn of(hardware: &Hardware, target: Target) -> Result<Self, String> {
        let info =
            hardware.info().map_err(|error| error.to_string())?.ok_or("the device does not report its memory")?;
        let (capacity_bytes, free_bytes) = (info.capacity_bytes, info.free_bytes);
        Ok(Self { target, name: info.name, capacity_bytes, free_bytes, architecture: None })
    }
}
