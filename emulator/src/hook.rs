//! What the emulator tells sweep's Python hook, which keeps track of values. `library.py` there is the other half.

use std::ffi::c_int;
use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use crate::ffi::lock;
use crate::gpu::GPU;

/// Gives the integer that a copy from the GPU to the host is to find.
type ReadBack = extern "C" fn() -> i64;

static ON_READ_BACK: Mutex<Option<ReadBack>> = Mutex::new(None);
static FOREIGN_LAUNCHES: AtomicUsize = AtomicUsize::new(0);
static UNMEASURED_WORKSPACES: AtomicUsize = AtomicUsize::new(0);
static KERNEL_ARCHITECTURE: LazyLock<AtomicI32> = LazyLock::new(|| AtomicI32::new(GPU.architecture));
static PYTORCH_KERNELS: LazyLock<Range<usize>> =
    LazyLock::new(|| addresses_of("/libtorch_cuda.so", &fs::read_to_string("/proc/self/maps").unwrap_or_default()));

#[unsafe(no_mangle)]
extern "C" fn sweep_on_read_back(callback: ReadBack) {
    *lock(&ON_READ_BACK) = Some(callback);
}

/// How many kernels were launched that are not PyTorch's own. Those write to tensors without the hook's knowledge.
#[unsafe(no_mangle)]
extern "C" fn sweep_foreign_launches() -> usize {
    FOREIGN_LAUNCHES.load(Ordering::Relaxed)
}

/// How many recurrent layers were sized by a rule that no measurement backs.
#[unsafe(no_mangle)]
extern "C" fn sweep_unmeasured_workspaces() -> usize {
    UNMEASURED_WORKSPACES.load(Ordering::Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn sweep_has_used_gpu() -> c_int {
    LazyLock::get(&GPU).is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn sweep_set_kernel_architecture(architecture: c_int) {
    KERNEL_ARCHITECTURE.store(architecture, Ordering::Relaxed);
}

/// The architecture that the GPU's kernels were compiled for. It may be older than the GPU's own, and CUB refuses to
/// run if it is told one that it was not compiled for.
pub fn kernel_architecture() -> c_int {
    KERNEL_ARCHITECTURE.load(Ordering::Relaxed)
}

pub fn count_launch(kernel: usize) {
    if !PYTORCH_KERNELS.contains(&kernel) {
        FOREIGN_LAUNCHES.fetch_add(1, Ordering::Relaxed);
    }
}

pub fn count_unmeasured_workspace() {
    UNMEASURED_WORKSPACES.fetch_add(1, Ordering::Relaxed);
}

/// Fills the host's end of a copy from the GPU: with the hook's integer if it has the size of one, else with zeros.
pub fn read_back(host: &mut [u8]) {
    let callback = *lock(&ON_READ_BACK);
    let value = callback.map_or(0, |callback| callback());
    match host.len() {
        bytes @ (4 | 8) => host.copy_from_slice(&value.to_le_bytes()[..bytes]),
        _ => host.fill(0),
    }
}

/// The addresses that a library is mapped at. Each line of `maps` begins with `START-END`, and they are in order.
fn addresses_of(file: &str, maps: &str) -> Range<usize> {
    let lines = maps.lines().filter(|line| line.ends_with(file));
    let bounds = lines.flat_map(|line| line.split([' ', '-']).take(2));
    let bounds: Vec<usize> = bounds.filter_map(|bound| usize::from_str_radix(bound, 16).ok()).collect();
    bounds.first().copied().unwrap_or(0)..bounds.last().copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_spans_all_its_mappings() {
        let maps = "10-20 r--p 0 0:0 1 /a/x.so\n20-3f r-xp 0 0:0 1 /a/x.so\n40-50 r-xp 0 0:0 2 /a/y.so\n";
        assert_eq!(addresses_of("/x.so", maps), 0x10..0x3f);
        assert!(addresses_of("/z.so", maps).is_empty());
    }
}
