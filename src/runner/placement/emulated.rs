//! Describes GPUs to the emulator.

use sweep_engine::Target;

use super::DeviceRequest;
use crate::host::device::DeviceInfo;
use crate::host::gpus::{self, Chip, GpuModel};
use crate::host::overhead::{BARE_CONTEXT_BYTES, CONTEXT_BYTES, Communication};
use crate::host::size::GIB;
use crate::script::Emulation;
use crate::worker::Role;

/// Far more than any GPU has. PyTorch takes a cap as a fraction of it, and a power of two keeps that exact.
const UNLIMITED_BYTES: u64 = 4096 * GIB;

/// `ranks` is how many such GPUs the run has.
pub(super) fn of_model(gpu: &GpuModel, ranks: usize) -> Emulation {
    Emulation { context_bytes: gpu.context_bytes, ..describe(&gpu.name, gpu.total_bytes, gpu.chip, ranks) }
}

/// A real GPU as a script would find it now. `None` for a built-in model, on the CPU, and if the chip is not known.
pub(super) fn of_real_gpu(info: &DeviceInfo, request: &DeviceRequest) -> Option<Emulation> {
    if request.role != Role::Script || info.target != Target::Cuda {
        return None;
    }
    let chip = gpus::chip_of(&info.name, info.architecture)?;
    // A real trial has no more ranks than the command itself starts, whatever `--gpus` says.
    Some(describe(&info.name, info.free_bytes + BARE_CONTEXT_BYTES, chip, 1))
}

/// The same GPU with so much memory that only `--memory` limits a batch.
pub(super) fn of_unknown_size(emulation: Emulation) -> Emulation {
    Emulation { total_bytes: UNLIMITED_BYTES, ..emulation }
}

fn describe(name: &str, total_bytes: u64, chip: Chip, ranks: usize) -> Emulation {
    let Chip { architecture, multiprocessors, shared_memory_bytes, l2_bytes } = chip;
    Emulation {
        name: name.into(),
        total_bytes,
        context_bytes: CONTEXT_BYTES,
        is_unlimited: false,
        architecture,
        multiprocessors,
        shared_memory_bytes,
        l2_bytes,
        ranks,
        ends: Vec::new(),
        communication: Communication::of(architecture),
    }
}
