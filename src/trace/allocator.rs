//! A model of PyTorch's caching allocator, as c10/cuda/CUDACachingAllocator.cpp defines it.
//!
//! The allocator takes segments from the driver and cuts them into blocks. A freed block stays in a cache, joined with
//! its free neighbours. Only when the limit is met do the segments that are wholly free go back to the driver. A
//! block that another stream uses comes to the cache later, but is waited for before any request fails.
//!
//! With `expandable_segments`, each pool has one range of addresses instead. Pages are mapped into it as they are needed,
//! and any page that is wholly free can go back.

use std::collections::{BTreeMap, BTreeSet};

use super::Peaks;
use crate::host::size::MIB;

/// Every segment is a multiple of this.
pub(super) const PAGE_BYTES: u64 = 2 * MIB;
/// The segment that requests of middling size share, and the page of an expandable segment for large requests.
pub(crate) const LARGE_PAGE_BYTES: u64 = 20 * MIB;
/// Every block is a multiple of this.
const BLOCK_UNIT_BYTES: u64 = 512;
/// Requests up to this size have a pool of their own, with segments of one page.
const LARGEST_SMALL_BYTES: u64 = MIB;
/// A request from this size up gets a segment of its own.
const SMALLEST_UNSHARED_BYTES: u64 = 10 * MIB;
/// The addresses of an expandable segment. It is a whole number of large pages, and more than any GPU has.
const EXPANDABLE_BYTES: u64 = LARGE_PAGE_BYTES << 24;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Settings {
    pub is_expandable: bool,
    /// Of two free blocks of one size, the one in the older segment is taken. Otherwise the lower address is.
    pub prefers_older_segments: bool,
}

/// An index into the allocator's blocks.
pub(super) type BlockId = usize;

pub(super) struct Allocator {
    settings: Settings,
    limit_bytes: u64,
    blocks: Vec<Block>,
    /// The pool, size, address and id of each free block, which is the order in which PyTorch considers them.
    cache: BTreeSet<(Pool, u64, u64, BlockId)>,
    /// The pool, address and id of each block that is not mapped.
    unmapped: BTreeSet<(Pool, u64, BlockId)>,
    /// The blocks that wait for another stream, by the keys that they were deferred under.
    deferred: BTreeMap<u32, BlockId>,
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
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Taken,
    Free,
    Unmapped,
}

impl Pool {
    /// Of its expandable segment.
    fn page_bytes(self) -> u64 {
        if self.is_small { PAGE_BYTES } else { LARGE_PAGE_BYTES }
    }
}

impl Allocator {
    pub fn new(settings: Settings, limit_bytes: u64) -> Self {
        let (blocks, cache, unmapped, deferred, segments, now, peaks) = Default::default();
        Self { settings, limit_bytes, blocks, cache, unmapped, deferred, segments, now, peaks }
    }

    /// `None` if memory has run out.
    pub fn allocate(&mut self, bytes: u64, stream: u32) -> Option<BlockId> {
        let bytes = bytes.max(1).checked_next_multiple_of(BLOCK_UNIT_BYTES)?;
        let pool = Pool { stream, is_small: bytes <= LARGEST_SMALL_BYTES };
        let id = match self.best_fit(pool, bytes) {
            Some(id) => self.take(id),
            None => self.reserve(pool, bytes)?,
        };
        let unsplit_bytes = if pool.is_small || self.settings.is_expandable { 0 } else { LARGEST_SMALL_BYTES };
        if self.blocks[id].bytes - bytes > unsplit_bytes {
            let rest = self.split(id, bytes);
            self.put(rest, State::Free);
        }
        self.now.allocated_bytes += self.blocks[id].bytes;
        self.peaks.allocated_bytes = self.peaks.allocated_bytes.max(self.now.allocated_bytes);
        self.peaks.reserved_bytes = self.peaks.reserved_bytes.max(self.now.reserved_bytes);
        Some(id)
    }

    pub fn free(&mut self, id: BlockId) {
        self.now.allocated_bytes -= self.blocks[id].bytes;
        self.put(id, State::Free);
    }

    /// The block no longer counts as allocated, but cannot be used until `free_deferred` or until the cache is emptied.
    pub fn defer(&mut self, id: BlockId, key: u32) {
        self.now.allocated_bytes -= self.blocks[id].bytes;
        self.deferred.insert(key, id);
    }

    pub fn free_deferred(&mut self, key: u32) {
        if let Some(id) = self.deferred.remove(&key) {
            self.put(id, State::Free);
        }
    }

    pub fn empty_cache(&mut self) {
        while let Some((_, id)) = self.deferred.pop_first() {
            self.put(id, State::Free);
        }
        for (pool, bytes, address, id) in self.cache.clone() {
            let (start, end) = (address.next_multiple_of(pool.page_bytes()), address + bytes);
            let whole_pages_bytes = (end - end % pool.page_bytes()).saturating_sub(start);
            if self.settings.is_expandable && whole_pages_bytes > 0 {
                self.take(id);
                let pages = if start > address { self.split(id, start - address) } else { id };
                let after = (start + whole_pages_bytes < end).then(|| self.split(pages, whole_pages_bytes));
                self.put(pages, State::Unmapped);
                after.into_iter().chain((pages != id).then_some(id)).for_each(|part| _ = self.put(part, State::Free));
                self.now.reserved_bytes -= whole_pages_bytes;
            } else if self.blocks[id].previous.or(self.blocks[id].next).is_none() {
                self.take(id);
                self.segments.retain(|&(start, _)| start != address);
                self.now.reserved_bytes -= bytes;
            }
        }
    }

    /// The smallest free block that is large enough. One that could still expand counts with the room that it has.
    fn best_fit(&self, pool: Pool, bytes: u64) -> Option<BlockId> {
        let large_enough = self.cache.range((pool, bytes, 0, 0)..).take_while(|entry| entry.0 == pool);
        let mut candidates = large_enough.map(|&(.., id)| id).peekable();
        let mut best = candidates.next()?;
        let with_room = |id: BlockId| {
            let next = self.blocks[id].next.map(|next| self.blocks[next]).filter(|next| next.state == State::Unmapped);
            self.blocks[id].bytes + next.map_or(0, |next| next.bytes)
        };
        while self.settings.is_expandable
            && let Some(next) = candidates.next_if(|&next| with_room(next) < with_room(best))
        {
            best = next;
        }
        Some(best)
    }

    /// Takes memory from the driver for a block of at least this size.
    fn reserve(&mut self, pool: Pool, request_bytes: u64) -> Option<BlockId> {
        let bytes = match request_bytes {
            _ if pool.is_small => PAGE_BYTES,
            ..SMALLEST_UNSHARED_BYTES => LARGE_PAGE_BYTES,
            _ => request_bytes.checked_next_multiple_of(PAGE_BYTES)?,
        };
        if bytes > self.limit_bytes.saturating_sub(self.now.reserved_bytes) {
            self.empty_cache();
        }
        if bytes > self.limit_bytes.saturating_sub(self.now.reserved_bytes) {
            return None;
        }
        if self.settings.is_expandable {
            return self.expand(pool, request_bytes);
        }
        self.now.reserved_bytes += bytes;

        // The driver puts a segment at the top of the highest gap that holds it. Addresses that only rise stand for age.
        let (mut position, mut gap_end) = (0, 1 << 62);
        if self.settings.prefers_older_segments {
            gap_end = self.segments.first().map_or(0, |&(_, end)| end) + bytes;
        } else {
            while let Some(&(start, _)) = self.segments.get(position).filter(|(_, end)| gap_end - end < bytes) {
                (position, gap_end) = (position + 1, start);
            }
        }
        let address = gap_end.checked_sub(bytes)?;
        self.segments.insert(position, (address, gap_end));
        Some(self.add(Block { pool, address, bytes, previous: None, next: None, state: State::Taken }))
    }

    /// Maps pages at the lowest address from which free and unmapped blocks reach far enough.
    fn expand(&mut self, pool: Pool, bytes: u64) -> Option<BlockId> {
        let of_pool = (pool, 0, 0)..(pool, u64::MAX, 0);
        if self.unmapped.range(of_pool.clone()).next().is_none() {
            let whole =
                Block { pool, address: 0, bytes: EXPANDABLE_BYTES, previous: None, next: None, state: State::Taken };
            let whole = self.add(whole);
            self.put(whole, State::Unmapped);
        }
        let blocks = &self.blocks;
        let mut starts = self.unmapped.range(of_pool).map(|&(.., id)| {
            blocks[id].previous.filter(|&previous| blocks[previous].state == State::Free).unwrap_or(id)
        });
        let mut id = starts.find(|&start| {
            let following = std::iter::successors(Some(blocks[start]), |block| block.next.map(|next| blocks[next]));
            following.take_while(|block| block.state != State::Taken).map(|block| block.bytes).sum::<u64>() >= bytes
        })?;
        while self.blocks[id].state == State::Unmapped || self.blocks[id].bytes < bytes {
            let Block { state, next, bytes: free_bytes, .. } = self.blocks[id];
            let (pages, missing_bytes) = if state == State::Free { (next?, bytes - free_bytes) } else { (id, bytes) };
            let mapped_bytes = missing_bytes.next_multiple_of(pool.page_bytes());
            self.take(pages);
            if mapped_bytes < self.blocks[pages].bytes {
                let rest = self.split(pages, mapped_bytes);
                self.put(rest, State::Unmapped);
            }
            self.now.reserved_bytes += self.blocks[pages].bytes;
            id = self.put(pages, State::Free);
        }
        Some(self.take(id))
    }

    fn add(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        self.blocks.len() - 1
    }

    /// Cuts a block that is taken after so many bytes, and returns the rest.
    fn split(&mut self, id: BlockId, bytes: u64) -> BlockId {
        let block = self.blocks[id];
        let rest = self.add(Block { address: block.address + bytes, bytes: block.bytes - bytes, ..block });
        self.blocks[id].bytes = bytes;
        self.link(rest, block.next);
        self.link(id, Some(rest));
        rest
    }

    fn link(&mut self, id: BlockId, next: Option<BlockId>) {
        self.blocks[id].next = next;
        if let Some(next) = next {
            self.blocks[next].previous = Some(id);
        }
    }

    fn take(&mut self, id: BlockId) -> BlockId {
        let Block { pool, bytes, address, .. } = self.blocks[id];
        match std::mem::replace(&mut self.blocks[id].state, State::Taken) {
            State::Unmapped => self.unmapped.remove(&(pool, address, id)),
            _ => self.cache.remove(&(pool, bytes, address, id)),
        };
        id
    }

    /// Gives up a block that is taken, joins it with the neighbours that are in its new state, and returns the whole.
    fn put(&mut self, mut id: BlockId, state: State) -> BlockId {
        let Block { previous, next, .. } = self.blocks[id];
        for (first, second, neighbour) in [(Some(id), next, next), (previous, Some(id), previous)] {
            if let (Some(first), Some(second), Some(neighbour)) = (first, second, neighbour)
                && self.blocks[neighbour].state == state
            {
                self.take(neighbour);
                self.blocks[first].bytes += self.blocks[second].bytes;
                self.link(first, self.blocks[second].next);
                id = first;
            }
        }
        let Block { pool, bytes, address, .. } = self.blocks[id];
        self.blocks[id].state = state;
        match state {
            State::Unmapped => self.unmapped.insert((pool, address, id)),
            _ => self.cache.insert((pool, bytes, address, id)),
        };
        id
    }
}
