//! What trials run on, and its memory meters.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::gpu_limits::OLDEST_ARCHITECTURE_WITH_BF16;
use crate::{Precision, cpu};

/// A CUDA pool grows by this much at a time.
pub const POOL_STEP_BYTES: u64 = 32 << 20;

/// Whose kernels run. Their scratch memory differs, so an estimate is for one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Cpu,
    Cuda,
}

impl Target {
    /// What the allocator reserves for a trial that allocates so many bytes, which it does all at once.
    #[doc(hidden)]
    pub fn reserved_bytes(self, allocated_bytes: u64) -> u64 {
        match self {
            Self::Cpu => cpu::allocator::in_whole_pages(allocated_bytes),
            Self::Cuda => allocated_bytes.div_ceil(POOL_STEP_BYTES).saturating_mul(POOL_STEP_BYTES),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Backend {
    Cpu,
    Cuda(Rc<Gpu>),
    ShapesOnly(Target),
}

/// A device, opened once and used for one trial at a time. Memory meters are the process's own, so two trials must
/// not run side by side in one process.
pub struct Hardware {
    pub(crate) backend: Backend,
    /// Launches are checked against this architecture's limits, in an estimate too. 90 for sm_90.
    pub(crate) architecture: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HardwareInfo {
    pub name: String,
    /// The GPU's total memory as the driver reports it; on the CPU, the host's or its control group's limit.
    pub capacity_bytes: u64,
    /// What is free now. On a GPU, our own context has already been taken off.
    pub free_bytes: u64,
    /// For a GPU only.
    pub compute_capability: Option<(u32, u32)>,
}

/// The highest readings of a memory meter.
pub(crate) struct Peaks {
    pub allocated: u64,
    pub reserved: u64,
    pub outside_pool: Option<u64>,
    pub now: Meters,
}

/// What a memory meter reads at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Meters {
    pub allocated: u64,
    pub reserved: u64,
    /// What the driver has left. For a GPU only.
    pub free: Option<u64>,
}

impl Hardware {
    pub fn cpu() -> Self {
        Self { backend: Backend::Cpu, architecture: None }
    }

    /// Fails with [`Error::Unavailable`] if there is no such GPU, or if this crate was built with neither `gpu` nor `cuda`.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let architecture = gpu.info()?.compute_capability.map(|(major, minor)| 10 * major + minor);
        Ok(Self { backend: Backend::Cuda(Rc::new(gpu)), architecture })
    }

    /// Runs the same model code and tape with no data. It needs no driver and takes milliseconds.
    pub fn shapes_only(target: Target) -> Self {
        Self::shapes_only_on(target, None)
    }

    /// The same, but it refuses the launches that a GPU of this architecture would.
    #[doc(hidden)]
    pub fn shapes_only_on(target: Target, architecture: Option<u32>) -> Self {
        Self { backend: Backend::ShapesOnly(target), architecture }
    }

    /// `None` when only shapes are run.
    pub fn info(&self) -> Result<Option<HardwareInfo>> {
        match &self.backend {
            Backend::Cpu => cpu::describe_host().map(Some),
            Backend::Cuda(gpu) => gpu.info().map(Some),
            Backend::ShapesOnly(_) => Ok(None),
        }
    }

    /// Fails with [`Error::Unavailable`] for bf16 on a GPU that does not have it.
    pub fn check_precision(&self, precision: Precision) -> Result<()> {
        match &self.backend {
            Backend::Cuda(gpu) => check_gpu_has(&gpu.info()?, precision),
            Backend::Cpu | Backend::ShapesOnly(_) => Ok(()),
        }
    }

    pub(crate) fn target(&self) -> Target {
        match self.backend {
            Backend::Cpu => Target::Cpu,
            Backend::Cuda(_) => Target::Cuda,
            Backend::ShapesOnly(target) => target,
        }
    }

    /// Starts a trial: sets the cap and clears the meter.
    pub(crate) fn open_meter(&self, cap: Option<u64>) -> Result<()> {
        match &self.backend {
            Backend::Cpu => cpu::allocator::set_cap(cap),
            Backend::Cuda(gpu) => gpu.open_pool(cap)?,
            Backend::ShapesOnly(_) => {}
        }
        self.reset_peaks()
    }

    /// Until the meter is closed, only buffers count as reserved and against the cap. A GPU's pool holds nothing else.
    pub(crate) fn meter_buffers_only(&self) {
        if let Backend::Cpu = self.backend {
            cpu::allocator::reserve_buffers_only();
        }
    }

    pub(crate) fn reset_peaks(&self) -> Result<()> {
        match &self.backend {
            Backend::Cpu => cpu::allocator::reset_peaks(),
            Backend::Cuda(gpu) => gpu.reset_peaks()?,
            Backend::ShapesOnly(_) => {}
        }
        Ok(())
    }

    /// What the allocator itself counted.
    pub(crate) fn peaks(&self) -> Result<Peaks> {
        match &self.backend {
            Backend::Cpu => Ok(cpu::allocator::peaks()),
            Backend::Cuda(gpu) => gpu.peaks(),
            Backend::ShapesOnly(_) => Err(Error::Unavailable("shapes alone cannot be measured".into())),
        }
    }

    /// The same for this moment, once the device has done all its work.
    pub(crate) fn meters(&self) -> Result<Meters> {
        if let Backend::Cuda(gpu) = &self.backend {
            gpu.synchronize()?;
        }
        Ok(self.peaks()?.now)
    }

    /// Ends a trial, and says whether the device works and every buffer has been given back.
    pub(crate) fn close_meter(&self) -> bool {
        match &self.backend {
            Backend::Cpu => {
                cpu::allocator::set_cap(None);
                cpu::allocator::allocated_now() == 0
            }
            Backend::Cuda(gpu) => gpu.close_pool().unwrap_or(false),
            Backend::ShapesOnly(_) => true,
        }
    }
}

fn check_gpu_has(gpu: &HardwareInfo, precision: Precision) -> Result<()> {
    match gpu.compute_capability {
        Some((major, minor)) if precision == Precision::Bf16 && 10 * major + minor < OLDEST_ARCHITECTURE_WITH_BF16 => {
            Err(Error::Unavailable(format!(
                "{} (compute capability {major}.{minor}) has no bf16, which needs 8.0 or later; use f16",
                gpu.name
            )))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_refused_before_ampere() {
        let gpu = |name: &str, capability| HardwareInfo {
            name: name.into(),
            capacity_bytes: 1,
            free_bytes: 1,
            compute_capability: Some(capability),
        };
        let refusal = check_gpu_has(&gpu("Tesla T4", (7, 5)), Precision::Bf16).unwrap_err().to_string();
        assert!(refusal.contains("Tesla T4") && refusal.contains("use f16"), "{refusal}");
        assert!(check_gpu_has(&gpu("Tesla T4", (7, 5)), Precision::F16).is_ok());
        assert!(check_gpu_has(&gpu("A100", (8, 0)), Precision::Bf16).is_ok());
    }
}
