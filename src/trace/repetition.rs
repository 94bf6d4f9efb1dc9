//! Repeats some passages of a trace, as a long run does.
//!
//! A validation leaves large segments in the cache. The next step puts its gradients into them, so they cannot go back to
//! the driver, and the next validation needs more than the first did. A rehearsal runs only the first.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use itertools::Itertools;

use super::{Event, Trace};

impl Trace {
    /// The trace in which these passages, from the end of one step to the end of another, come so many more times.
    ///
    /// What they allocate or free for good is left out of the repeats, so memory neither grows nor shrinks.
    pub fn with_repeats(&self, passages: Range<usize>, times: usize) -> Self {
        let ends = self.events.iter().positions(|event| *event == Event::EndOfPassage);
        let starts: Vec<_> = [0].into_iter().chain(ends.map(|position| position + 1)).collect();
        let (Some(&start), Some(&end)) = (starts.get(passages.start), starts.get(passages.end)) else {
            return self.clone();
        };
        let (passing, replaced) = self.lifetimes_in(&self.events[start..end]);
        let mut trace = Self { events: self.events[..end].to_vec(), requests: self.requests.clone(), ..*self };
        // For each request of the passages, the one that stands for it in the latest repeat.
        let mut numbers: HashMap<u32, u32> = replaced.iter().map(|&(_, new)| (new, new)).collect();
        for _ in 0..times {
            numbers = replaced.iter().map(|&(old, new)| (old, numbers[&new])).collect();
            for &index in passing.iter().chain(replaced.iter().map(|(_, new)| new)) {
                numbers.insert(index, trace.requests.len() as u32);
                trace.requests.push(self.requests[index as usize]);
            }
            let events = self.events[start..end].iter().filter(|event| **event != Event::EndOfPassage);
            trace.events.extend(events.filter_map(|event| event.renumbered(|index| numbers.get(&index).copied())));
        }
        let latest = |index| numbers.get(&index).copied().or(Some(index));
        trace.events.extend(self.events[end..].iter().filter_map(|event| event.renumbered(latest)));
        trace
    }

    /// The requests that these events both make and free. Then each earlier one that they free, such as a gradient, with
    /// the one of its size that they leave in its place.
    fn lifetimes_in(&self, events: &[Event]) -> (Vec<u32>, Vec<(u32, u32)>) {
        let (mut passing, mut earlier, mut left) = (Vec::new(), Vec::new(), BTreeSet::new());
        for &event in events {
            match event {
                Event::Allocate(index) => _ = left.insert(index),
                Event::Free(index) if left.remove(&index) => passing.push(index),
                Event::Free(index) => earlier.push(index),
                Event::Defer(_) | Event::EmptyCache | Event::EndOfPassage => {}
            }
        }
        let bytes_of = |index: &u32| self.requests[*index as usize].bytes;
        let mut earlier = earlier.into_iter().into_group_map_by(bytes_of);
        let replaced = left.into_iter().filter_map(|new| Some((earlier.get_mut(&bytes_of(&new))?.pop()?, new)));
        (passing, replaced.collect())
    }
}

impl Event {
    /// `None` if its request has no new number.
    fn renumbered(self, number_of: impl Fn(u32) -> Option<u32>) -> Option<Self> {
        match self {
            Self::Allocate(index) => number_of(index).map(Self::Allocate),
            Self::Defer(index) => number_of(index).map(Self::Defer),
            Self::Free(index) => number_of(index).map(Self::Free),
            Self::EmptyCache | Self::EndOfPassage => Some(self),
        }
    }
}
