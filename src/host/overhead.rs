//! Memory that lies outside the allocator, and so outside a model's plan.

use serde::{Deserialize, Serialize};
use sweep_engine::POOL_STEP_BYTES;

use crate::host::size::MIB;

/// The context with cuBLAS, cuDNN and our kernels loaded.
pub(crate) const CONTEXT_BYTES: u64 = 672 * MIB;
/// The context of `sweep-cuda` on an H100 before its first trial. Trials add at most 25 MiB. A script's worker opens no
/// context and sets this much aside, so that free memory means the same from both workers.
pub(crate) const BARE_CONTEXT_BYTES: u64 = 529 * MIB;
/// Contexts differ between GPUs and drivers. Memory in use is attributed to other processes only if it is this much
/// more than our context.
const CONTEXT_SPREAD_BYTES: u64 = 256 * MIB;

/// NCCL's buffers for one connection: 10 MiB to receive with its three protocols, and 2 MiB to send.
const CONNECTION_BYTES: u64 = 12 * MIB;
/// In each channel a rank has one connection in the ring, and two in the tree.
const CONNECTIONS_IN_CHANNEL: u64 = 3;
/// A channel that reduces inside an NVSwitch has two buffers of 1 MiB for each of a node's eight GPUs.
const SWITCH_CHANNEL_BYTES: u64 = 16 * MIB;
/// A communicator's buffers are rounded up to a multiple of this, for NCCL's kernels and tables.
const COMMUNICATOR_STEP_BYTES: u64 = 256 * MIB;
/// Even over PCIe, where NCCL opens a few channels, public logs show 400 MiB.
const LEAST_COMMUNICATOR_BYTES: u64 = 512 * MIB;

/// In a script, Python's own objects come and go by less than this from step to step.
pub(crate) const HEAP_NOISE_BYTES: u64 = 32 << 10;

/// The default cap on the CPU, in percent of the host's free memory.
const HOST_SHARE_PERCENT: u64 = 85;

/// What NCCL holds on each GPU. It is an allowance from NCCL's rules, since it would take several GPUs to measure it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Communication {
    /// For each process group that runs a collective.
    pub communicator_bytes: u64,
    /// For each other GPU of the node that an all-to-all or a gather connects to.
    pub peer_bytes: u64,
}

impl Communication {
    /// NCCL opens as many channels as fill the links. A chip that is built for NVLink is taken to have all of its links.
    pub fn of(architecture: u32) -> Self {
        let (channels, switch_channels, channels_per_peer) = match architecture {
            70 => (12, 0, 4),
            80 => (24, 0, 32),
            90 => (24, 16, 32),
            100..110 => (32, 24, 32),
            _ => (4, 0, 2),
        };
        let bytes = channels * CONNECTIONS_IN_CHANNEL * CONNECTION_BYTES + switch_channels * SWITCH_CHANNEL_BYTES;
        Self {
            communicator_bytes: bytes.next_multiple_of(COMMUNICATOR_STEP_BYTES).max(LEAST_COMMUNICATOR_BYTES),
            peer_bytes: channels_per_peer * CONNECTION_BYTES,
        }
    }
}

/// The largest cap within `bytes` that the pool can keep: it would round any other up.
pub(crate) fn pool_cap(bytes: u64) -> u64 {
    bytes - bytes % POOL_STEP_BYTES
}

/// What other processes hold of a GPU on which `used` bytes are taken once the worker has opened it.
pub(crate) fn held_by_others(used: u64) -> Option<u64> {
    (used > CONTEXT_BYTES + CONTEXT_SPREAD_BYTES).then(|| used - BARE_CONTEXT_BYTES)
}

/// What a trial may take of the host's free memory.
pub(crate) fn host_cap(free: u64) -> u64 {
    free / 100 * HOST_SHARE_PERCENT / MIB * MIB
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_communicator_takes_more_on_a_gpu_with_faster_links() {
        let mib = [75, 89, 120, 70, 80, 90, 100, 103].map(|it| Communication::of(it).communicator_bytes / MIB);
        assert_eq!(mib, [512, 512, 512, 512, 1024, 1280, 1536, 1536]);
    }
}
