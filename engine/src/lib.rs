//! The training engine behind `sweep`: a small eager tape over candle tensors, fused ops for the CPU and CUDA,
//! optimizers, and the meters that say what a trial cost.
//!
//! A model implements [`Workload`] with the layers of [`ops`]; [`run_trial`] measures a few steps of it on
//! some [`Hardware`], and a [`Session`] trains it.
//! Linking this crate installs its counting global allocator, which is how memory is measured on the CPU.

mod arena;
mod array;
mod atomic_write;
mod buffer;
mod catalog;
mod cpu;
#[cfg_attr(not(feature = "gpu"), path = "cuda/absent.rs")]
mod cuda;
#[doc(hidden)]
pub mod description;
mod device;
mod driver;
mod error;
mod gpu_limits;
mod hardware;
#[doc(hidden)]
pub mod history;
mod input;
#[doc(hidden)]
pub mod inspection;
mod launch;
mod ledger;
mod memory;
pub mod ops;
mod params;
mod precision;
mod stock;
mod tape;
mod tensor;
#[cfg(test)]
mod testing;
mod train;
mod workload;

pub use catalog::Workloads;
pub use error::{Error, Result};
pub use hardware::{Hardware, HardwareInfo, Target};
pub use input::{Input, Values};
pub use params::Scope;
pub use precision::Precision;
pub use stock::CandleWorkload;
pub use tensor::Tensor;
pub use train::session::{Session, SessionPeaks};
pub use train::{Optimizer, TrialOutcome, TrialPlan, check_inputs, check_weights, parameter_count, run_trial};
pub use workload::{Defaults, InvalidSetting, Model, Prediction, Workload};
pub use {candle_core, candle_nn};

#[doc(hidden)]
pub use {
    atomic_write::{temporary_file_beside, write_atomically},
    catalog::{AnyWorkload, WorkloadSpec},
    cpu::cgroup::oom_kills,
    cpu::threads::start_threads,
    driver::driver_to_install,
    gpu_limits::{OLDEST_ARCHITECTURE, OLDEST_ARCHITECTURE_WITH_BF16},
    hardware::POOL_STEP_BYTES,
    launch::LaunchWork,
    train::{KernelTime, copy_bandwidth, launches_of_step, time_kernels},
};

/// Whether this build can open a GPU.
#[doc(hidden)]
pub const HAS_CUDA: bool = cfg!(feature = "gpu");
