//! Memory that lies outside the allocator, and so outside a model's plan.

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

/// NCCL's buffers on each GPU. This is an allowance, since it would take several GPUs to measure them.
pub(crate) const COMMUNICATION_BYTES: u64 = 512 * MIB;

/// In a script, Python's own objects come and go by less than this from step to step.
pub(crate) const HEAP_NOISE_BYTES: u64 = 32 << 10;

/// The default cap on the CPU, in percent of the host's free memory.
const HOST_SHARE_PERCENT: u64 = 85;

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
