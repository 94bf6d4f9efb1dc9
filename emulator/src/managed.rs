//! Managed memory, which the driver moves to the host when the GPU is full. It therefore takes none of the GPU's here.
//!
//! The host may use its addresses too, so each block is a mapping. That has no pages until the host writes to it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::blocks::Blocks;
use crate::events;

const READ_AND_WRITE: c_int = 0x3;
const PRIVATE_ANONYMOUS_AND_UNRESERVED: c_int = 0x4022;
const FAILED: usize = usize::MAX;

static BLOCKS: Blocks = Blocks::new();
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn mmap(address: usize, bytes: usize, protection: c_int, flags: c_int, file: c_int, offset: i64) -> usize;
    fn munmap(address: usize, bytes: usize) -> c_int;
}

/// `None` if the host has no addresses left, as under `ulimit -v`.
pub fn allocate(bytes: usize) -> Option<usize> {
    // SAFETY: the kernel chooses the address, so the mapping replaces no other.
    let address = unsafe { mmap(0, bytes, READ_AND_WRITE, PRIVATE_ANONYMOUS_AND_UNRESERVED, -1, 0) };
    if address == FAILED {
        events::report_lack_of_host_memory(bytes, "managed");
        return None;
    }
    BLOCKS.add(address, bytes);
    let total_bytes = BLOCKS.total_bytes();
    if PEAK_BYTES.fetch_max(total_bytes, Ordering::Relaxed) < total_bytes {
        events::report_managed_memory(total_bytes);
    }
    Some(address)
}

/// Does nothing with any other address than that of a managed block.
pub fn free(address: usize) {
    if let Some(bytes) = BLOCKS.remove(address) {
        // SAFETY: `allocate` made this mapping, and its owner has given it up.
        unsafe { munmap(address, bytes) };
    }
}

pub fn contains(address: usize) -> bool {
    BLOCKS.contains(address)
}
