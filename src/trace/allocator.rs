//! A model of PyTorch's caching allocator with its default settings, as c10/cuda/CUDACachingAllocator.cpp defines it.
//!
//! The allocator takes segments from the driver and cuts them into blocks. A freed block stays in a cache, joined with
//! its free neighbours. Only when the limit is met do the segments that are wholly free go back to the driver.

use std::collections::BTreeSet;

use super::Peaks;
use crate::host::size::MIB;

/// Every segment is a multiple of this.
pub(super) const PAGE_BYTES: u64 = 2 * MIB;
/// Every block is a multiple of this.
const BLOCK_UNIT_BYTES: u64 = 512;
/// Requests up to this size have a cache of their own, with segments of one page.
const LARGEST_SMALL_BYTES: u64 = MIB;
/// A larger request shares a segment of `SHARED_SEGMENT_BYTES` with others if it is below this size.
const SMALLEST_UNSHARED_BYTES: u64 = 10 * MIB;
const SHARED_SEGMENT_BYTES: u64 = 20 * MIB;

/// An index into the allocator's blocks.
pub(super) type BlockId = usize;

pub(super) struct Allocator {
    limit_bytes: u64,
    blocks: Vec<Block>,
    /// The free blocks, in the order in which PyTorch considers them.
    cache: BTreeSet<(Pool, u64, u64, BlockId)>,
    /// The start and the end of each segment, from the highest address down.
    segments: Vec<(u64, u64)>,
    now: Peaks,
    pub peaks: Peaks,
}

/// A block serves only requests of the pool that its segment was taken for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    stream: u32,
    is_small: bool,
}

#[derive(Clone, Copy)]
struct Block {
    pool: Pool,
    address: u64,
    bytes: u64,
    /// Its neighbours within its segment.
    previous: Option<BlockId>,
    next: Option<BlockId>,
    is_free: bool,
}

impl Allocator {
    pub fn new(limit_bytes: u64) -> Self {
        let none = Peaks { allocated_bytes: 0, reserved_bytes: 0 };
        Self { limit_bytes, blocks: Vec::new(), cache: BTreeSet::new(), segments: Vec::new(), now: none, peaks: none }
    }

    /// `None` if memory has run out.
    pub fn allocate(&mut self, bytes: u64, stream: u32) -> Option<BlockId> {
        let bytes = bytes.max(1).checked_next_multiple_of(BLOCK_UNIT_BYTES)?;
        let pool = Pool { stream, is_small: bytes <= LARGEST_SMALL_BYTES };
        let best_fit = self.cache.range((pool, bytes, 0, 0)..).next().filter(|entry| entry.0 == pool);
        let id = match best_fit {
            Some(&(.., id)) => self.uncache(id),
            None => self.add_segment(pool, bytes)?,
        };

        let block = self.blocks[id];
        let rest_bytes = block.bytes - bytes;
        if rest_bytes > if pool.is_small { 0 } else { LARGEST_SMALL_BYTES } {
            let rest = self.blocks.len();
            self.blocks.push(Block { address: block.address + bytes, bytes: rest_bytes, previous: Some(id), ..block });
            self.link(rest, block.next);
            (self.blocks[id].bytes, self.blocks[id].next) = (bytes, Some(rest));
            self.cache(rest);
        }
        self.now.allocated_bytes += self.blocks[id].bytes;
        self.peaks.allocated_bytes = self.peaks.allocated_bytes.max(self.now.allocated_bytes);
        Some(id)
    }

    pub fn free(&mut self, mut id: BlockId) {
        let Block { previous, next, bytes, .. } = self.blocks[id];
        self.now.allocated_bytes -= bytes;
        if let Some(next) = next.filter(|&next| self.blocks[next].is_free) {
            self.uncache(next);
            self.join(id, next);
        }
        if let Some(previous) = previous.filter(|&previous| self.blocks[previous].is_free) {
            self.uncache(previous);
            self.join(previous, id);
            id = previous;
        }
        self.cache(id);
    }

    pub fn empty_cache(&mut self) {
        let is_whole_segment =
            |&(.., id): &(_, _, _, BlockId)| self.blocks[id].previous.or(self.blocks[id].next).is_none();
        for (_, bytes, address, _) in self.cache.extract_if(.., is_whole_segment) {
            self.now.reserved_bytes -= bytes;
            self.segments.retain(|&(start, _)| start != address);
        }
    }

    fn add_segment(&mut self, pool: Pool, request_bytes: u64) -> Option<BlockId> {
        let bytes = match request_bytes {
            _ if pool.is_small => PAGE_BYTES,
            ..SMALLEST_UNSHARED_BYTES => SHARED_SEGMENT_BYTES,
            _ => request_bytes.checked_next_multiple_of(PAGE_BYTES)?,
        };
        if bytes > self.limit_bytes - self.now.reserved_bytes {
            self.empty_cache();
        }
        if bytes > self.limit_bytes - self.now.reserved_bytes {
            return None;
        }
        self.now.reserved_bytes += bytes;
        self.peaks.reserved_bytes = self.peaks.reserved_bytes.max(self.now.reserved_bytes);

        // The driver puts a segment at the top of the highest gap that holds it. Addresses decide which of two free
        // blocks of one size is taken.
        let (mut position, mut gap_end) = (0, u64::MAX);
        while let Some(&(start, _)) = self.segments.get(position).filter(|(_, end)| gap_end - end < bytes) {
            (position, gap_end) = (position + 1, start);
        }
        let address = gap_end.checked_sub(bytes)?;
        self.segments.insert(position, (address, gap_end));
        self.blocks.push(Block { pool, address, bytes, previous: None, next: None, is_free: false });
        Some(self.blocks.len() - 1)
    }

    fn join(&mut self, first: BlockId, second: BlockId) {
        self.blocks[first].bytes += self.blocks[second].bytes;
        self.link(first, self.blocks[second].next);
    }

    fn link(&mut self, id: BlockId, next: Option<BlockId>) {
        self.blocks[id].next = next;
        if let Some(next) = next {
            self.blocks[next].previous = Some(id);
        }
    }

    fn cache(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        block.is_free = true;
        self.cache.insert((block.pool, block.bytes, block.address, id));
    }

    fn uncache(&mut self, id: BlockId) -> BlockId {
        let block = &mut self.blocks[id];
        block.is_free = false;
        self.cache.remove(&(block.pool, block.bytes, block.address, id));
        id
    }
}
