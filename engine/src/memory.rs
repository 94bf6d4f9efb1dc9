//! One allocation from a device's allocator, whose counters see it and whose cap can refuse it.

use crate::error::{Error, Result, mebibytes};
use crate::hardware::Backend;
use crate::{Precision, cpu, cuda};

/// An allocation, and the address through which kernels reach its values.
pub(crate) struct Storage<Owner> {
    /// Frees the memory when it is dropped.
    pub _owner: Owner,
    pub address: usize,
}

pub(crate) enum Memory {
    Cpu(Storage<candle_core::Tensor>),
    Gpu(Storage<cuda::Allocation>),
    /// Only shapes are run.
    None,
}

impl Memory {
    /// If there is no room, the error gives the size and then `purpose`.
    pub fn new(backend: &Backend, bytes: usize, dtype: Precision, purpose: impl Fn() -> String) -> Result<Self> {
        let memory = match backend {
            Backend::Cpu => cpu::allocate(bytes / dtype.size(), dtype).map(Self::Cpu),
            Backend::Cuda(gpu) => gpu.allocate(bytes).map(Self::Gpu),
            Backend::ShapesOnly(_) => Ok(Self::None),
        };
        let explain = |cause| format!("{cause}: no room for {}, {}", mebibytes(bytes as u64), purpose());
        memory.map_err(|error| match error {
            Error::OutOfMemory(cause) => Error::OutOfMemory(explain(cause)),
            Error::HostOutOfMemory(cause) => Error::HostOutOfMemory(explain(cause)),
            other => other,
        })
    }

    pub fn address(&self) -> usize {
        match *self {
            Self::Cpu(Storage { address, .. }) | Self::Gpu(Storage { address, .. }) => address,
            Self::None => 0,
        }
    }
}
