//! The CPU backend: a counting allocator, and what the ops' CPU code shares.

pub(crate) mod allocator;
pub(crate) mod cgroup;
mod host;
pub(crate) mod math;
pub(crate) mod threads;
mod tiles;
mod view;

use candle_core::Tensor;
use half::{bf16, f16};

pub(crate) use host::{describe_host, resident_bytes};
pub(crate) use tiles::{for_each_tile, rows_per_tile, sum_over_tiles};
pub(crate) use view::View;

use crate::Precision;
use crate::error::Result;
use crate::memory::Storage;

pub(crate) fn allocate(len: usize, dtype: Precision) -> Result<Storage<Tensor>> {
    fn storage<T: candle_core::WithDType>(len: usize) -> Result<Storage<Tensor>> {
        // SAFETY: the three float types below are zero when their bytes are.
        let mut values = unsafe { allocator::zeroed_buffer::<T>(len) }?;
        let address = values.as_mut_ptr().expose_provenance();
        Ok(Storage { _owner: Tensor::from_vec(values, len, &candle_core::Device::Cpu)?, address })
    }
    match dtype {
        Precision::F32 => storage::<f32>(len),
        Precision::F16 => storage::<f16>(len),
        Precision::Bf16 => storage::<bf16>(len),
    }
}
