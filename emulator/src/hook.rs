//! What the emulator tells sweep's Python hook, which keeps track of values. `library.py` there is the other half.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use crate::ffi::lock;
use crate::gpu::GPU;
use crate::{libraries, queue};

/// Gives the integer that a copy from the GPU to the host is to find.
type ReadBack = extern "C" fn() -> i64;

static ON_READ_BACK: Mutex<Option<ReadBack>> = Mutex::new(None);
static FOREIGN_LAUNCHES: AtomicUsize = AtomicUsize::new(0);
static UNMEASURED_WORKSPACES: AtomicUsize = AtomicUsize::new(0);
static KERNEL_ARCHITECTURE: LazyLock<AtomicI32> = LazyLock::new(|| AtomicI32::new(GPU.architecture));
static PYTORCH_KERNELS: LazyLock<Range<usize>> = LazyLock::new(|| libraries::addresses_of("/libtorch_cuda.so"));

thread_local! {
    static SPARSE_PRODUCTS: Cell<usize> = const { Cell::new(0) };
}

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

/// How many pairs of entries are multiplied in the product of two sparse matrices that this thread is about to take.
#[unsafe(no_mangle)]
extern "C" fn sweep_set_sparse_products(count: usize) {
    SPARSE_PRODUCTS.set(count);
}

pub fn sparse_products() -> usize {
    SPARSE_PRODUCTS.take()
}

pub fn is_pytorchs(kernel: usize) -> bool {
    PYTORCH_KERNELS.contains(&kernel)
}

pub fn count_launch(kernel: usize) {
    queue::launch();
    if !is_pytorchs(kernel) {
        FOREIGN_LAUNCHES.fetch_add(1, Ordering::Relaxed);
    }
}

pub fn count_unmeasured_workspace() {
    UNMEASURED_WORKSPACES.fetch_add(1, Ordering::Relaxed);
}

/// The hook's answer to a read of one integer from the GPU.
pub fn integer_read_back() -> i64 {
    let callback = *lock(&ON_READ_BACK);
    callback.map_or(0, |callback| callback())
}

/// Fills the host's end of a copy from the GPU: with the hook's integer if it has the size of one, else with zeros.
pub fn read_back(host: &mut [u8]) {
    let value = integer_read_back();
    match host.len() {
        bytes @ (4 | 8) => host.copy_from_slice(&value.to_le_bytes()[..bytes]),
        _ => host.fill(0),
    }
}
