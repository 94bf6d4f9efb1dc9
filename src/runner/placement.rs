//! Where the trials run, and under how much memory.

mod choice;
mod emulated;
mod request;

use std::fmt;

pub(super) use emulated::without_limit;
pub(crate) use request::DeviceRequest;
use sweep_engine::Target;

use crate::host::device::DeviceInfo;
use crate::host::gpus::{self, GpuModel};
use crate::host::size::show;
use crate::script::{Emulation, GpuRoom};
use crate::trial::{Source, Status, Trial};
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

/// The most that sweep, or a script itself, lets the allocator take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cap {
    pub bytes: u64,
    pub origin: CapOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CapOrigin {
    MemoryFlag,
    Gpu,
    Host,
    Script,
}

impl fmt::Display for CapOrigin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::MemoryFlag => "--memory",
            Self::Gpu => "the card, less its context",
            Self::Host => "most of the host's free memory",
            Self::Script => "the script's own limit",
        })
    }
}

/// Estimated memory beside the limit.
pub(crate) struct MemoryEstimate {
    pub reserved_bytes: u64,
    pub limit_bytes: Option<u64>,
}

impl MemoryEstimate {
    /// The status and message of a batch that would not fit.
    pub fn failure(&self) -> Option<(Status, String)> {
        let excess_bytes = self.reserved_bytes.saturating_sub(self.limit_bytes?);
        (excess_bytes > 0).then(|| (Status::Oom, format!("{} over the limit", show(excess_bytes))))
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

    /// The same device, on which only this cap limits the allocator.
    pub fn with_cap(&self, bytes: Option<u64>) -> Self {
        let cap = bytes.map(|bytes| Cap { bytes, origin: CapOrigin::MemoryFlag });
        Self { emulation: self.emulation.clone(), ..Self::unshared(self.device.clone(), cap) }
    }

    pub fn cap_bytes(&self) -> Option<u64> {
        self.cap.map(|cap| cap.bytes)
    }

    /// The cap given to the worker. On the CPU it also keeps a trial from taking more than the host can spare.
    pub fn enforced_bytes(&self) -> Option<u64> {
        if self.is_bound_by_host() { self.limit_bytes } else { self.cap_bytes() }
    }

    /// Whether the host has less to spare than `--memory` allows a trial on the CPU.
    pub fn is_bound_by_host(&self) -> bool {
        self.device.target == Target::Cpu && self.limit_bytes < self.cap_bytes()
    }

    /// Whether the answer is for this host's own memory, and not for a GPU or for `--memory`.
    pub fn is_about_host(&self) -> bool {
        self.cap.is_some_and(|cap| cap.origin == CapOrigin::Host)
    }

    /// Turns an `Oom` into a `HostOom` if the trial met the host's limit and not its own cap.
    pub fn reclassify_host_oom(&self, (status, message): (Status, String)) -> (Status, String) {
        if status == Status::Oom && self.is_bound_by_host() {
            return (Status::HostOom, format!("the host has less to spare than --memory allows: {message}"));
        }
        (status, message)
    }

    /// Replaces the usual context by the one that a script's trials had.
    pub fn count_context_of<'a>(&mut self, trials: impl IntoIterator<Item = &'a Trial>) {
        let Some(limit_bytes) = self.gpu_room.and_then(|room| room.limit_beside_context_of(trials)) else { return };
        self.limit_bytes = Some(limit_bytes);
        let is_capped_to_planned_gpu = |cap: Cap| cap.origin == CapOrigin::Gpu || cap.bytes > limit_bytes;
        if self.planned_gpu.is_some() && self.cap.is_some_and(is_capped_to_planned_gpu) {
            self.cap = Some(Cap { bytes: limit_bytes, origin: CapOrigin::Gpu });
        }
    }

    /// Lowers the cap and the limit to what a script allows itself.
    pub fn keep_to_own_limit(&mut self, bytes: u64) {
        if let Some(room) = &mut self.gpu_room {
            room.allocator_cap_bytes = Some(room.allocator_cap_bytes.map_or(bytes, |cap_bytes| cap_bytes.min(bytes)));
        }
        if self.limit_bytes > Some(bytes) {
            (self.cap, self.limit_bytes) = (Some(Cap { bytes, origin: CapOrigin::Script }), Some(bytes));
        }
    }

    /// Rounds an estimated peak up as the allocator would, and holds that against the limit.
    pub fn judge_estimate(&self, allocated_bytes: u64) -> MemoryEstimate {
        let reserved_bytes = self.device.target.reserved_bytes(allocated_bytes);
        MemoryEstimate { reserved_bytes, limit_bytes: self.limit_bytes }
    }
}
