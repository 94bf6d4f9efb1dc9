//! What a trial asked of PyTorch's CUDA allocator, and what would come of it under another limit or at another size.
//!
//! PyTorch fills whatever memory it is given with its cache, so reserved memory says little about what a batch needs.
//! A [`Trace`] holds the requests themselves. Replaying them on a model of the allocator shows whether they can be
//! served under any limit, in about a millisecond.

mod allocator;
mod growth;
mod history;
#[cfg(test)]
mod tests;

pub(crate) use allocator::LARGE_PAGE_BYTES;
use allocator::{Allocator, PAGE_BYTES, Settings};
pub(crate) use growth::Growth;
pub(crate) use history::History;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Trace {
    settings: Settings,
    requests: Vec<Request>,
    events: Vec<Event>,
    /// By how much allocated memory peaked higher in a part of the trial that was not recorded.
    unrecorded_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Request {
    bytes: u64,
    /// Streams are numbered in the order of their first requests. They share no cached memory.
    stream: u32,
    /// A convolution's workspace. If there is no room for it, cuDNN takes a slower algorithm that needs less.
    is_workspace: bool,
}

/// Each number is an index into the requests.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Allocate(u32),
    Free(u32),
    EmptyCache,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Peaks {
    allocated_bytes: u64,
    reserved_bytes: u64,
}

impl Trace {
    /// The peak of reserved memory under this limit, or `None` if the trial would run out of memory.
    pub fn reserved_under(&self, limit_bytes: u64) -> Option<u64> {
        let peaks = self.replay(limit_bytes.checked_sub(self.unrecorded_bytes)?)?;
        Some(peaks.reserved_bytes + self.unrecorded_bytes)
    }

    /// The least limit under which the trial runs, given one under which it is known to.
    ///
    /// Fragmentation can fail a limit above one that passes. The result is then one at which failing turns to passing.
    pub fn needed_bytes(&self, enough_bytes: u64) -> u64 {
        let (mut too_few, mut enough) =
            (self.least_bytes().saturating_sub(1) / PAGE_BYTES, enough_bytes.div_ceil(PAGE_BYTES));
        while too_few + 1 < enough {
            let pages = too_few.midpoint(enough);
            match self.reserved_under(pages * PAGE_BYTES) {
                Some(_) => enough = pages,
                None => too_few = pages,
            }
        }
        enough_bytes.min(enough * PAGE_BYTES)
    }

    /// What an allocator would need that wasted nothing.
    fn least_bytes(&self) -> u64 {
        let bytes_of =
            |index: u32| Some(self.requests[index as usize]).filter(|it| !it.is_workspace).map(|it| it.bytes);
        let (mut live_bytes, mut peak_bytes) = (0, 0);
        for &event in &self.events {
            match event {
                Event::Allocate(index) => live_bytes += bytes_of(index).unwrap_or(0),
                Event::Free(index) => live_bytes -= bytes_of(index).unwrap_or(0),
                Event::EmptyCache => {}
            }
            peak_bytes = live_bytes.max(peak_bytes);
        }
        peak_bytes + self.unrecorded_bytes
    }

    fn replay(&self, limit_bytes: u64) -> Option<Peaks> {
        let mut allocator = Allocator::new(self.settings, limit_bytes);
        let mut blocks = vec![None; self.requests.len()];
        for &event in &self.events {
            match event {
                Event::Allocate(index) => {
                    let request = self.requests[index as usize];
                    blocks[index as usize] = allocator.allocate(request.bytes, request.stream);
                    if blocks[index as usize].is_none() && !request.is_workspace {
                        return None;
                    }
                }
                Event::Free(index) => blocks[index as usize].into_iter().for_each(|block| allocator.free(block)),
                Event::EmptyCache => allocator.empty_cache(),
            }
        }
        Some(allocator.peaks)
    }
}
