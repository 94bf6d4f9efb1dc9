//! The GPU's memory: addresses with nothing behind them, and a count of what is taken.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Mutex;

use crate::ffi::{Handle, lock};
use crate::gpu::GPU;

/// The driver hands out memory in pages of this size.
pub const PAGE_BYTES: usize = 2 << 20;

/// These addresses lie above 48 bits, where Linux puts no host memory under any limit or layout. On a processor with
/// wider addresses it does so only on request, and then begins far above this range.
///
/// A mapping with no access could reserve a lower range, but all of it would count against `ulimit -v`.
const ADDRESSES: Range<usize> = 1 << 48..1 << 51;

/// Even an unlimited GPU ends here, for the script that allocates until it is refused.
const UNLIMITED_BYTES: usize = 1 << 43;

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::new());

thread_local! {
    /// The GPU that this thread's calls are for.
    pub static CURRENT_DEVICE: Cell<c_int> = const { Cell::new(0) };
}

pub fn is_on_gpu(address: usize) -> bool {
    ADDRESSES.contains(&address)
}

/// Takes memory of the current GPU, or returns `None` if too little is free.
pub fn allocate(bytes: usize) -> Option<Handle> {
    let capacity_bytes = if GPU.is_unlimited { UNLIMITED_BYTES } else { capacity_bytes() };
    lock(&LEDGER).allocate(CURRENT_DEVICE.get(), bytes, capacity_bytes)
}

/// Takes addresses with no memory behind them. `free` gives them back.
pub fn reserve_addresses(bytes: usize) -> Option<Handle> {
    lock(&LEDGER).add_block(None, bytes)
}

pub fn free(address: Handle) {
    lock(&LEDGER).free(address);
}

pub fn free_bytes(device: c_int) -> usize {
    capacity_bytes().saturating_sub(lock(&LEDGER).used_bytes(device))
}

/// The GPU that holds an address. Reserved addresses count as the current one's.
pub fn device_of(address: usize) -> c_int {
    let ledger = lock(&LEDGER);
    let block = ledger.blocks.range(..=address).next_back().filter(|(start, block)| address < *start + block.bytes);
    block.and_then(|(_, block)| block.device).unwrap_or(CURRENT_DEVICE.get())
}

fn capacity_bytes() -> usize {
    GPU.total_bytes.saturating_sub(GPU.context_bytes)
}

struct Ledger {
    blocks: BTreeMap<Handle, Block>,
}

struct Block {
    /// The GPU whose memory the block takes. It is `None` for addresses that are only reserved.
    device: Option<c_int>,
    bytes: usize,
}

impl Ledger {
    const fn new() -> Self {
        Self { blocks: BTreeMap::new() }
    }

    fn allocate(&mut self, device: c_int, bytes: usize, capacity_bytes: usize) -> Option<Handle> {
        if whole_pages(bytes)? > capacity_bytes - self.used_bytes(device) {
            return None;
        }
        self.add_block(Some(device), bytes)
    }

    /// Puts a block at the top of the highest gap that holds it, so addresses fall as the driver's do. PyTorch takes the
    /// lower of two free blocks of one size, so the order decides how its cache fragments.
    fn add_block(&mut self, device: Option<c_int>, bytes: usize) -> Option<Handle> {
        let bytes = whole_pages(bytes)?;
        let mut gap_end = ADDRESSES.end;
        for (&start, block) in self.blocks.iter().rev() {
            if gap_end - (start + block.bytes) >= bytes {
                break;
            }
            gap_end = start;
        }
        let address = gap_end.checked_sub(bytes).filter(|&address| is_on_gpu(address))?;
        self.blocks.insert(address, Block { device, bytes });
        Some(address)
    }

    fn free(&mut self, address: Handle) {
        self.blocks.remove(&address);
    }

    fn used_bytes(&self, device: c_int) -> usize {
        self.blocks.values().filter(|block| block.device == Some(device)).map(|block| block.bytes).sum()
    }
}

fn whole_pages(bytes: usize) -> Option<usize> {
    bytes.max(1).checked_next_multiple_of(PAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_gives_whole_pages_until_it_is_full_and_again_after_a_release() {
        let (mut ledger, capacity_bytes) = (Ledger::new(), 3 * PAGE_BYTES);
        let first = ledger.allocate(0, PAGE_BYTES + 1, capacity_bytes).unwrap();
        assert_eq!(ledger.used_bytes(0), 2 * PAGE_BYTES);
        assert_eq!(ledger.allocate(0, PAGE_BYTES + 1, capacity_bytes), None);
        assert_eq!(ledger.allocate(1, capacity_bytes, capacity_bytes), Some(first - capacity_bytes));
        ledger.free(first);
        assert!(ledger.allocate(0, capacity_bytes, capacity_bytes).is_some_and(is_on_gpu));
    }

    #[test]
    fn a_freed_range_joins_its_free_neighbours_and_is_used_again() {
        let mut ledger = Ledger::new();
        let [_, upper, lower, last] =
            [Some(0), Some(0), None, Some(0)].map(|device| ledger.add_block(device, PAGE_BYTES).unwrap());
        assert_eq!(ledger.used_bytes(0), 3 * PAGE_BYTES);
        ledger.free(upper);
        assert_eq!(ledger.add_block(None, 2 * PAGE_BYTES), Some(last - 2 * PAGE_BYTES));
        ledger.free(lower);
        assert_eq!(ledger.add_block(None, 2 * PAGE_BYTES), Some(lower));
    }

    #[test]
    fn a_request_beyond_all_addresses_is_refused() {
        for bytes in [usize::MAX, usize::MAX / 2, ADDRESSES.end - PAGE_BYTES] {
            assert_eq!(Ledger::new().allocate(0, bytes, usize::MAX), None);
        }
    }
}
