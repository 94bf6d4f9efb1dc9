//! What a trial asked of PyTorch's CUDA allocator, and what would come of it under another limit or at another size.
//!
//! PyTorch fills whatever memory it is given with its cache, so reserved memory says little about what a batch needs.
//! A [`Trace`] holds the requests themselves. Replaying them on a model of the allocator shows whether they can be
//! served under any limit, in about a millisecond.

mod allocator;
mod growth;
mod history;
mod repetition;
#[cfg(test)]
mod tests;

use std::mem;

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
    /// Whether a trial at another size makes other requests, so that this trace predicts none.
    pub is_for_its_size_alone: bool,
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
    /// The block's tensor has ended, but another stream may still use the block until its `Free`.
    Defer(u32),
    Free(u32),
    EmptyCache,
    /// A rehearsal divides its trace into passages.
    EndOfPassage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Peaks {
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
}

impl Trace {
    /// `None` if the trial would run out of memory under this limit.
    pub fn peaks_under(&self, limit_bytes: u64) -> Option<Peaks> {
        let more_bytes = self.unrecorded_bytes;
        let Peaks { allocated_bytes, reserved_bytes } = self.replay(limit_bytes.checked_sub(more_bytes)?)?;
        Some(Peaks { allocated_bytes: allocated_bytes + more_bytes, reserved_bytes: reserved_bytes + more_bytes })
    }

    pub fn reserved_under(&self, limit_bytes: u64) -> Option<u64> {
        Some(self.peaks_under(limit_bytes)?.reserved_bytes)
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

    /// The least limit under which the trial runs. `None` if no GPU could have that much.
    pub fn need(&self) -> Option<u64> {
        Some(self.needed_bytes(self.reserved_under(u64::MAX)?))
    }

    /// The same requests with PyTorch's expandable segments. `None` if it has those.
    pub fn with_expandable_segments(&self) -> Option<Self> {
        let settings = Settings { is_expandable: true, ..self.settings };
        (settings != self.settings).then(|| Self { settings, ..self.clone() })
    }

    /// Counts as unrecorded what it takes to bring the need up to this.
    pub fn needing_at_least(mut self, bytes: u64) -> Self {
        self.unrecorded_bytes += bytes.saturating_sub(self.need().unwrap_or(bytes));
        self
    }

    pub fn for_its_size_alone(self) -> Self {
        Self { is_for_its_size_alone: true, ..self }
    }

    /// Only the requests that are alive at some time in the chosen passages, which peaked at `allocated_bytes`.
    pub fn of_passages(&self, is_chosen: impl Fn(usize) -> bool, allocated_bytes: u64) -> Self {
        // For each request, how many chosen passages had ended when it was made.
        let (mut made_after, mut is_kept) = (vec![None; self.requests.len()], vec![false; self.requests.len()]);
        let (mut passage, mut chosen_count, mut last_end) = (0, 0, 0);
        for (position, &event) in self.events.iter().enumerate() {
            match event {
                Event::Allocate(index) => made_after[index as usize] = Some(chosen_count),
                Event::Free(index) => {
                    is_kept[index as usize] = is_chosen(passage) || made_after[index as usize] < Some(chosen_count);
                    made_after[index as usize] = None;
                }
                Event::EndOfPassage if is_chosen(passage) => {
                    (passage, chosen_count, last_end) = (passage + 1, chosen_count + 1, position);
                }
                Event::EndOfPassage => passage += 1,
                Event::Defer(_) | Event::EmptyCache => {}
            }
        }
        let is_part = |event: &&Event| match **event {
            Event::Allocate(index) | Event::Defer(index) | Event::Free(index) => {
                is_kept[index as usize] || made_after[index as usize].is_some()
            }
            Event::EmptyCache | Event::EndOfPassage => true,
        };
        let events = self.events[..last_end].iter().filter(is_part).copied().collect();
        let part = Self { events, requests: self.requests.clone(), unrecorded_bytes: 0, ..*self };
        let recorded_bytes = part.replay(u64::MAX).map_or(0, |peaks| peaks.allocated_bytes);
        Self { unrecorded_bytes: allocated_bytes.saturating_sub(recorded_bytes), ..part }
    }

    /// What an allocator would need that wasted nothing.
    pub fn least_bytes(&self) -> u64 {
        let mut unreleased_bytes: Vec<_> =
            self.requests.iter().map(|request| if request.is_workspace { 0 } else { request.bytes }).collect();
        let (mut live_bytes, mut peak_bytes) = (0, 0);
        for &event in &self.events {
            match event {
                Event::Allocate(index) => live_bytes += unreleased_bytes[index as usize],
                Event::Defer(index) | Event::Free(index) => {
                    live_bytes -= mem::take(&mut unreleased_bytes[index as usize])
                }
                Event::EmptyCache | Event::EndOfPassage => {}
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
                Event::Defer(index) => {
                    blocks[index as usize].take().into_iter().for_each(|block| allocator.defer(block, index));
                }
                Event::Free(index) => match blocks[index as usize] {
                    Some(block) => allocator.free(block),
                    None => allocator.free_deferred(index),
                },
                Event::EmptyCache => allocator.empty_cache(),
                Event::EndOfPassage => {}
            }
        }
        Some(allocator.peaks)
    }
}
