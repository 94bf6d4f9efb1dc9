//! Where the trials run, and under how much memory.

mod choice;
mod emulated;
mod limit;
mod request;

pub(crate) use limit::{Cap, CapOrigin, GpuRoom};
pub(crate) use request::DeviceRequest;
use sweep_engine::Target;

use crate::host::device::DeviceInfo;
use crate::host::gpus::{self, GpuModel};
use crate::script::Emulation;
use crate::trial::Source;
use crate::worker::Supervisor;

/// How the figures are obtained.
pub(crate) enum Method {
    /// By real trials in a worker.
    Measured(Supervisor),
    /// By running the model on shapes alone, in this process.
    Estimated,
    /// By running a script on an emulated GPU, in a worker.
    Emulated(Supervisor),
}

impl Method {
    pub fn source(&self) -> Source {
        match self {
            Self::Measured(_) => Source::Measured,
            Self::Estimated | Self::Emulated(_) => Source::Estimated,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    pub device: TargetDevice,
    /// The GPU that `--gpu` plans for.
    pub planned_gpu: Option<GpuModel>,
    pub cap: Option<Cap>,
    /// What the allocator can really have: the cap, or less if the device has less.
    pub limit_bytes: Option<u64>,
    /// For a script on a GPU, whose context is measured. Until it is, the cap and the limit assume a usual one.
    pub gpu_room: Option<GpuRoom>,
    /// The share of the GPU to which a script has been seen to limit itself.
    pub own_fraction: Option<f64>,
    /// What was set aside for communication between GPUs.
    pub communication_bytes: Option<u64>,
    /// Whether other processes hold part of the GPU.
    pub shared: bool,
    /// For a script, the emulated GPU that stands for the device. Beside a real GPU it only proposes sizes.
    pub emulation: Option<Emulation>,
}

/// The device that a report's figures come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TargetDevice {
    pub target: Target,
    pub name: String,
    pub capacity_bytes: Option<u64>,
    /// 90 for sm_90.
    pub architecture: Option<u32>,
    /// Whether nothing said which GPU is meant, beyond its memory.
    pub is_architecture_assumed: bool,
}

impl From<&GpuModel> for TargetDevice {
    fn from(gpu: &GpuModel) -> Self {
        Self {
            target: Target::Cuda,
            name: gpu.name.clone(),
            capacity_bytes: Some(gpu.total_bytes),
            architecture: Some(gpu.chip.architecture),
            is_architecture_assumed: gpu.is_chip_assumed,
        }
    }
}

impl From<&DeviceInfo> for TargetDevice {
    fn from(info: &DeviceInfo) -> Self {
        Self {
            target: info.target,
            name: info.name.clone(),
            capacity_bytes: Some(info.capacity_bytes),
            architecture: gpus::chip_of(&info.name, info.architecture).map(|chip| chip.architecture),
            is_architecture_assumed: false,
        }
    }
}

impl Placement {
    /// A device that can give all that the cap allows.
    fn unshared(device: TargetDevice, cap: Option<Cap>) -> Self {
        Self {
            device,
            planned_gpu: None,
            cap,
            limit_bytes: cap.map(|cap| cap.bytes),
            gpu_room: None,
            own_fraction: None,
            communication_bytes: None,
            shared: false,
            emulation: None,
        }
    }

    /// The architecture of the GPU that `--gpu` names. `None` if it gives only a size.
    pub fn planned_architecture(&self) -> Option<u32> {
        self.planned_gpu.as_ref().filter(|gpu| !gpu.is_chip_assumed).map(|gpu| gpu.chip.architecture)
    }

    /// The architectures of the device and of the GPU that is planned for, if both are known and they differ.
    pub fn differing_architectures(&self) -> Option<(u32, u32)> {
        let planned = self.planned_architecture()?;
        let here = self.device.architecture?;
        (here != planned).then_some((here, planned))
    }

    /// The architecture whose limits an answer must keep: that of the GPU that is planned for, or else the device's.
    pub fn limiting_architecture(&self) -> Option<u32> {
        let of_device = self.device.architecture.filter(|_| !self.device.is_architecture_assumed);
        self.planned_architecture().or(of_device)
    }

    /// That of the GPU that is planned for, or else the device's. Ampere is assumed if neither is known.
    pub fn architecture(&self) -> u32 {
        let planned = self.planned_gpu.as_ref().map(|gpu| gpu.chip.architecture);
        planned.or(self.device.architecture).unwrap_or(gpus::AMPERE)
    }
}
