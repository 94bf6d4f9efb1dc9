//! How much memory a trial's allocator may have.
//!
//! The *cap* is what sweep enforces. The *limit* is what the allocator can really have: the cap, or less if the device
//! has less. For a script both follow its trials, which show what it holds outside its allocator and whether it sets a
//! limit of its own.

use std::fmt;

use sweep_engine::Target;

use super::Placement;
use crate::host::gpus::GpuModel;
use crate::host::overhead::{self, Communication};
use crate::host::size::show;
use crate::trial::{Status, Trial};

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
            Self::Gpu => "the GPU, less its context",
            Self::Host => "most of the host's free memory",
            Self::Script => "the script's own limit",
        })
    }
}

/// The memory that a script's process may take of a GPU, inside and outside its framework's allocator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GpuRoom {
    pub bytes: u64,
    /// `--memory`, which holds for the allocator alone.
    pub memory_flag: Option<Cap>,
    /// The most that a trial that fits has held outside the allocator. Until one has, a usual context is assumed.
    pub context_bytes: Option<u64>,
    /// Whether an emulated trial has stood for several ranks, so that the context includes allowances for them.
    pub is_emulated_job: bool,
}

impl Placement {
    /// The same placement with the cap and the limit that hold in the light of a script's trial.
    pub fn after(&self, trial: &Trial) -> Self {
        let context_bytes = trial.context_bytes.filter(|_| trial.passed());
        // With `--gpu all`, the trial may have been emulated on another GPU of this one's generation.
        let emulated_on = self.emulation.as_ref().filter(|_| trial.is_emulated_job()).map(|it| it.architecture);
        let context_bytes = context_bytes
            .map(|bytes| emulated_on.map_or(bytes, |there| self.moved_context(bytes, there, self.architecture())));
        let gpu_room = self.gpu_room.map(|room| GpuRoom {
            context_bytes: room.context_bytes.max(context_bytes),
            is_emulated_job: room.is_emulated_job || (context_bytes.is_some() && trial.is_emulated_job()),
            ..room
        });
        let mut placement = Self { gpu_room, ..self.clone() }.with_limit_of_room();
        placement.own_fraction =
            [self.own_fraction, trial.script().own_fraction].into_iter().flatten().reduce(f64::min);
        let totals = [self.planned_gpu.as_ref().map(|gpu| gpu.total_bytes), self.device.capacity_bytes];
        let total_bytes = totals.into_iter().flatten().min().or(self.emulation.as_ref().map(|it| it.total_bytes));
        if let Some(bytes) = total_bytes.and_then(|bytes| placement.own_limit_of(bytes))
            && placement.limit_bytes >= Some(bytes)
        {
            (placement.cap, placement.limit_bytes) = (Some(Cap { bytes, origin: CapOrigin::Script }), Some(bytes));
        }
        placement
    }

    /// Once the context is known, the limit is what that leaves of the GPU, or `--memory` if that is less.
    pub(super) fn with_limit_of_room(mut self) -> Self {
        let Some(GpuRoom { bytes, memory_flag, context_bytes: Some(context_bytes), .. }) = self.gpu_room else {
            return self;
        };
        let of_gpu = Cap { bytes: bytes.saturating_sub(context_bytes), origin: CapOrigin::Gpu };
        let lowest = memory_flag.filter(|cap| cap.bytes <= of_gpu.bytes).unwrap_or(of_gpu);
        self.limit_bytes = Some(lowest.bytes);
        // A GPU that is not only planned for keeps the allocator to its memory by itself.
        if self.planned_gpu.is_some() || self.cap.is_some_and(|cap| cap.origin == CapOrigin::Gpu) {
            self.cap = Some(lowest);
        }
        self
    }

    /// What the allocator could have of another GPU, in a run on `gpus` of them.
    pub fn limit_on(&self, gpu: &GpuModel, gpus: usize) -> u64 {
        let allowance_bytes = Communication::of(gpu.chip.architecture).communicator_bytes;
        let context_bytes = self.gpu_room.and_then(|room| room.context_bytes).unwrap_or(0);
        let outside_bytes = if self.gpu_room.is_some_and(|room| room.is_emulated_job) {
            self.moved_context(context_bytes, self.architecture(), gpu.chip.architecture)
                + self.communication_bytes.map_or(0, |_| allowance_bytes)
        } else {
            context_bytes.max(gpu.context_bytes + if gpus > 1 { allowance_bytes } else { 0 })
        };
        let left_bytes = overhead::pool_cap(gpu.total_bytes.saturating_sub(outside_bytes));
        self.own_limit_of(gpu.total_bytes).map_or(left_bytes, |bytes| bytes.min(left_bytes))
    }

    /// What an emulated job that holds `bytes` outside its allocator on one architecture holds there on another.
    ///
    /// They include the first communicator's allowance, unless `--gpus` has taken that off the GPU's room.
    fn moved_context(&self, bytes: u64, from: u32, to: u32) -> u64 {
        let [from_bytes, to_bytes] = [from, to].map(|it| Communication::of(it).communicator_bytes);
        if self.communication_bytes.is_some() { bytes } else { (bytes + to_bytes).saturating_sub(from_bytes) }
    }

    fn own_limit_of(&self, total_bytes: u64) -> Option<u64> {
        self.own_fraction.map(|fraction| (fraction * total_bytes as f64).round() as u64)
    }

    pub fn cap_bytes(&self) -> Option<u64> {
        self.cap.map(|cap| cap.bytes)
    }

    /// The cap given to the worker. On the CPU it also keeps a trial from taking more than the host can spare.
    pub fn enforced_bytes(&self) -> Option<u64> {
        if self.is_bound_by_host() { self.limit_bytes } else { self.cap_bytes() }
    }

    /// Whether the host has less to spare than `--memory` allows a trial on the CPU.
    fn is_bound_by_host(&self) -> bool {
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

    /// Blames the host for a real trial's failure where it is the host's, and fails a peak above the device's capacity:
    /// some drivers spill into host memory instead of refusing an allocation.
    pub(crate) fn with_blame_placed(&self, trial: Trial, outside_bytes: u64) -> Trial {
        let peak_bytes = trial.reserved_bytes.or(trial.allocated_bytes).unwrap_or(0) + outside_bytes;
        let (status, message) = match (&trial.message, self.device.capacity_bytes) {
            (Some(message), _) => self.reclassify_host_oom((trial.status, message.clone())),
            (None, Some(capacity_bytes)) if peak_bytes > capacity_bytes => {
                let (peak, capacity) = (show(peak_bytes), show(capacity_bytes));
                (
                    Status::Oom,
                    format!("the peak of {peak} is above the device's {capacity}: it spilled into host memory"),
                )
            }
            (None, _) => return trial,
        };
        trial.failed(status, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::gpus;
    use crate::host::size::{GIB, MIB};
    use crate::trial::{ScriptTrial, Source};

    #[test]
    fn the_limit_is_the_lowest_of_the_flag_the_room_beside_the_context_and_the_scripts_own() {
        let gpu = gpus::GpuModel::of_size(16 * GIB);
        let limit_after = |flag_gib: Option<u64>, context_mib: [u64; 2], own_fraction| {
            let memory_flag = flag_gib.map(|gib| Cap { bytes: gib * GIB, origin: CapOrigin::MemoryFlag });
            let gpu_room = Some(GpuRoom { bytes: 16 * GIB, memory_flag, context_bytes: None, is_emulated_job: false });
            let start =
                Placement { gpu_room, planned_gpu: Some(gpu.clone()), ..Placement::unshared((&gpu).into(), None) };
            let script = Some(ScriptTrial { own_fraction, ..ScriptTrial::default() });
            let pass = Trial { script, ..Trial::new(8, Status::Ok, Source::Measured) };
            let end = context_mib
                .iter()
                .fold(start, |it, mib| it.after(&Trial { context_bytes: Some(mib * MIB), ..pass.clone() }));
            assert_eq!(end.limit_bytes, end.cap_bytes());
            end.cap.map(|cap| (cap.bytes / GIB, cap.origin)).unwrap()
        };
        assert_eq!(limit_after(None, [2048, 600], None), (14, CapOrigin::Gpu));
        assert_eq!(limit_after(Some(15), [600, 600], None), (15, CapOrigin::MemoryFlag));
        assert_eq!(limit_after(Some(15), [600, 2048], Some(0.99)), (14, CapOrigin::Gpu));
        assert_eq!(limit_after(Some(15), [600, 600], Some(0.25)), (4, CapOrigin::Script));
    }
}
