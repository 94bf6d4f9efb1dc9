//! The GPUs as NVML shows them. NVML is loaded at run time, and opens no CUDA context that would cost the script memory.

mod selection;

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::process::Command;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use selection::PhysicalGpu;
use sweep_engine::Target;

use crate::host::device::DeviceInfo;
use crate::host::overhead::BARE_CONTEXT_BYTES;

pub(super) struct VisibleGpus {
    nvml: Nvml,
    /// The indices or UUIDs of the GPUs or MIG slices that the command may use.
    visible: Vec<String>,
}

impl VisibleGpus {
    /// `cuda:0` leaves every GPU visible, as torchrun needs. With any other, the command sees that one alone.
    pub fn open(ordinal: usize) -> Result<(Self, DeviceInfo), String> {
        let problem = |error: NvmlError| format!("cannot use cuda:{ordinal}: NVIDIA's driver does not answer: {error}");
        let nvml = Nvml::init().map_err(problem)?;
        let count = nvml.device_count().map_err(problem)?;
        let physical: Vec<_> = (0..count).map(|index| describe(&nvml, index)).collect();
        let visible = selection::select(&physical, env::var("CUDA_VISIBLE_DEVICES").ok().as_deref(), ordinal);

        let gpus = Self { nvml, visible };
        let gpu = gpus.devices().next().ok_or(format!("cannot use cuda:{ordinal}: there is no such GPU here"))?;
        let memory = gpu.memory_info().map_err(problem)?;
        let capability = gpu.cuda_compute_capability().ok();
        let info = DeviceInfo {
            target: Target::Cuda,
            name: gpu.name().map_err(problem)?,
            // CUDA does not count what the driver keeps for itself.
            capacity_bytes: memory.total.saturating_sub(memory.reserved),
            free_bytes: memory.free.saturating_sub(BARE_CONTEXT_BYTES),
            architecture: capability.and_then(|version| u32::try_from(10 * version.major + version.minor).ok()),
        };
        Ok((gpus, info))
    }

    /// Gives the command these GPUs under NVML's numbers.
    pub fn set_visible_devices(&self, command: &mut Command) {
        command.env("CUDA_VISIBLE_DEVICES", self.visible.join(","));
        if env::var_os("CUDA_DEVICE_ORDER").is_none() {
            command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        }
    }

    /// What is free now on each GPU that tells, by its name in CUDA_VISIBLE_DEVICES.
    pub fn free_bytes_by_name(&self) -> BTreeMap<String, u64> {
        let named = self.visible.iter().zip(self.devices());
        named.filter_map(|(name, gpu)| Some((name.clone(), gpu.memory_info().ok()?.free))).collect()
    }

    /// What is taken of each GPU now.
    pub fn used_bytes(&self) -> Vec<u64> {
        self.devices().map(|gpu| gpu.memory_info().map_or(0, |memory| memory.used)).collect()
    }

    /// What `pids` hold on the GPU where that is most. `before` is what was taken before they started.
    pub fn held_by(&self, pids: &[u32], before: &[u64]) -> u64 {
        let on_gpu = |(gpu, (now, before)): (Device, (u64, &u64))| {
            let listed = gpu.running_compute_processes().unwrap_or_default().into_iter().map(|process| {
                let bytes = if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { Some(bytes) } else { None };
                (process.pid, bytes)
            });
            let is_here = |pid| Path::new(&format!("/proc/{pid}")).exists();
            held_by_ours(&listed.collect::<Vec<_>>(), pids, is_here).unwrap_or(now.saturating_sub(*before))
        };
        self.devices().zip(self.used_bytes().into_iter().zip(before)).map(on_gpu).max().unwrap_or(0)
    }

    /// CUDA stops at the first name that it does not know.
    fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.visible.iter().map_while(|name| match name.parse() {
            Ok(index) => self.nvml.device_by_index(index).ok(),
            Err(_) => self.nvml.device_by_uuid(name.as_str()).ok(),
        })
    }
}

/// What NVML does not tell, such as the UUID of a GPU that this job may not use, is left empty.
fn describe(nvml: &Nvml, index: u32) -> PhysicalGpu {
    const MIG_ENABLED: u32 = 1;
    let Ok(gpu) = nvml.device_by_index(index) else { return PhysicalGpu::default() };
    let has_mig = gpu.mig_mode().is_ok_and(|mode| mode.current == MIG_ENABLED);
    let most_slices = if has_mig { gpu.mig_device_count().unwrap_or(0) } else { 0 };
    let slices = (0..most_slices).filter_map(|index| gpu.mig_device_by_index(index).ok()?.uuid().ok());
    PhysicalGpu { uuid: gpu.uuid().unwrap_or_default(), slices: has_mig.then(|| slices.collect()) }
}

/// The sum over our processes, or `None` if the list cannot tell: in a container it is empty or has the host's numbers.
fn held_by_ours(listed: &[(u32, Option<u64>)], ours: &[u32], is_here: impl Fn(u32) -> bool) -> Option<u64> {
    let mut own = listed.iter().filter(|(pid, _)| ours.contains(pid)).map(|(_, bytes)| *bytes).peekable();
    let is_ours_to_read = !listed.is_empty() && listed.iter().all(|&(pid, _)| pid > 1 && is_here(pid));
    if own.peek().is_some() || is_ours_to_read { own.sum() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_gpu_is_read_only_where_the_list_of_processes_cannot_tell() {
        let listed = [(7, Some(100)), (8, Some(20)), (9, Some(3))];
        assert_eq!(held_by_ours(&listed, &[7, 9], |_| true), Some(103));
        assert_eq!(held_by_ours(&listed, &[5], |_| true), Some(0));
        assert_eq!(held_by_ours(&listed, &[5], |_| false), None);
        assert_eq!(held_by_ours(&[(7, None)], &[7], |_| true), None);
        assert_eq!(held_by_ours(&[], &[7], |_| true), None);
    }
}
