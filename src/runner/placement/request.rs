//! What the flags ask of the device.

use sweep_engine::{POOL_STEP_BYTES, Precision};

use super::{Cap, CapOrigin, GpuRoom};
use crate::host::device::DeviceInfo;
use crate::host::gpus::GpuModel;
use crate::host::overhead::{self, Communication};
use crate::host::size::show;
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::worker::{Device, Launcher, Role, Supervisor};

#[derive(Clone, Debug)]
pub(crate) struct DeviceRequest {
    pub role: Role,
    pub device: Device,
    /// `--memory`.
    pub memory_bytes: Option<u64>,
    /// `--gpu`.
    pub planned_gpu: Option<GpuModel>,
    pub estimate: bool,
    pub launcher: Option<Launcher>,
    /// `--gpus`.
    pub gpus: usize,
    /// Those that the device must have.
    pub precisions: Vec<Precision>,
    pub check: bool,
    /// The flag, if any, that asks for a number that a job script may use.
    pub answer_asked_by: Option<&'static str>,
}

impl DeviceRequest {
    pub(super) fn wants_cuda(&self, has_gpu: bool) -> bool {
        match self.device {
            Device::Auto => has_gpu || self.launcher.is_some(),
            device => device != Device::Cpu,
        }
    }

    pub(super) fn start_worker(&self, console: &Console) -> Result<(Supervisor, DeviceInfo), Stop> {
        Supervisor::start(self.role, self.device, self.launcher.clone(), console)
    }

    /// A worker that needs no GPU, as for emulated trials.
    pub(super) fn start_worker_on_cpu(&self, console: &Console) -> Result<Supervisor, Stop> {
        Ok(Supervisor::start(self.role, Device::Cpu, self.launcher.clone(), console)?.0)
    }

    /// A job script must not be given the batch that fits a login node's CPU, unless that was asked for.
    pub(super) fn refuse_accidental_cpu_answer(&self) -> Result<(), String> {
        let is_accidental = self.device == Device::Auto && self.memory_bytes.is_none();
        let Some(flag) = self.answer_asked_by.filter(|_| is_accidental) else { return Ok(()) };
        Err(format!(
            "there is no GPU here, so {flag} would answer for this machine's CPU; name a GPU with --gpu GPU, a \
             cap with --memory SIZE or a way to a GPU with --launcher, or pass --device cpu"
        ))
    }

    /// The allowance for one communicator. An emulated script takes that of any other by itself.
    pub(super) fn communication_bytes(&self, architecture: u32) -> Option<u64> {
        (self.gpus > 1).then(|| Communication::of(architecture).communicator_bytes)
    }

    /// For a script on a GPU of which `bytes` are free. What is set aside for communication comes off them.
    pub(super) fn gpu_room(&self, bytes: u64, architecture: u32) -> Result<Option<GpuRoom>, String> {
        let bytes = bytes.saturating_sub(self.communication_bytes(architecture).unwrap_or(0));
        let room = GpuRoom { bytes, memory_flag: self.cuda_cap()?, context_bytes: None, is_emulated_job: false };
        Ok((self.role == Role::Script).then_some(room))
    }

    pub(super) fn cpu_cap(&self) -> Option<Cap> {
        self.memory_bytes.map(|bytes| Cap { bytes, origin: CapOrigin::MemoryFlag })
    }

    /// `--memory`, rounded down to what the CUDA pool can keep to.
    pub(super) fn cuda_cap(&self) -> Result<Option<Cap>, String> {
        match self.memory_bytes.map(overhead::pool_cap) {
            Some(0) => Err(format!("--memory: on CUDA a cap is at least {}", show(POOL_STEP_BYTES))),
            bytes => Ok(bytes.map(|bytes| Cap { bytes, origin: CapOrigin::MemoryFlag })),
        }
    }
}
