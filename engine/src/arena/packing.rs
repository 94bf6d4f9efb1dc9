//! Gives offsets to buffers with known lifetimes, so that those that are alive together never overlap.
//!
//! The buffers are placed one by one, each in the lowest gap among those that it is alive with. Those of the fullest
//! moment go first, and so leave no gap where it would cost the most. Among them, either the first to be made or
//! the last to be freed lies lowest. Each of those two orders suits some models, so the smaller result is taken.
//!
//! Neither order ranks buffers by their own sizes. Rounding would change such an order from one batch to the next, and
//! some batches would then need less than a smaller one.

use std::cmp::Reverse;

#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub start: usize,
    /// The first moment at which the buffer is gone. It is later than `start`.
    pub end: usize,
}

impl Lifetime {
    pub fn is_alive_at(&self, time: usize) -> bool {
        (self.start..self.end).contains(&time)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// The bytes that are alive at each moment.
pub(super) fn bytes_over_time(lifetimes: &[Lifetime]) -> Vec<usize> {
    let duration = lifetimes.iter().map(|lifetime| lifetime.end).max().unwrap_or(0);
    let mut alive_bytes = vec![0; duration];
    for lifetime in lifetimes {
        alive_bytes[lifetime.start..lifetime.end].iter_mut().for_each(|bytes| *bytes += lifetime.bytes);
    }
    alive_bytes
}

/// Each buffer's offset, and the size of the whole.
pub(super) fn pack(lifetimes: &[Lifetime]) -> (Vec<usize>, usize) {
    let alive_bytes = bytes_over_time(lifetimes);
    let fullest_bytes = |lifetime: &Lifetime| alive_bytes[lifetime.start..lifetime.end].iter().max().copied();
    let first_made = pack_in_order(lifetimes, |lifetime| (Reverse(fullest_bytes(lifetime)), lifetime.start));
    let last_freed = pack_in_order(lifetimes, |lifetime| (Reverse(fullest_bytes(lifetime)), Reverse(lifetime.end)));
    std::cmp::min_by_key(first_made, last_freed, |&(_, size)| size)
}

/// Buffers of equal rank are placed in the order in which they are given.
fn pack_in_order<Rank: Ord>(lifetimes: &[Lifetime], rank: impl Fn(&Lifetime) -> Rank) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_by_cached_key(|&index| rank(&lifetimes[index]));
    let mut offsets = vec![0; lifetimes.len()];
    let mut size = 0;
    // The buffers that have their offsets, lowest first.
    let mut placed = Vec::<(usize, Lifetime)>::new();
    for index in order {
        let lifetime = lifetimes[index];
        let offset = lowest_gap(&placed, &lifetime);
        let position = placed.partition_point(|&(other_offset, _)| other_offset < offset);
        placed.insert(position, (offset, lifetime));
        offsets[index] = offset;
        size = size.max(offset + lifetime.bytes);
    }
    (offsets, size)
}

fn lowest_gap(placed: &[(usize, Lifetime)], lifetime: &Lifetime) -> usize {
    let mut offset = 0;
    for (other_offset, other) in placed.iter().filter(|(_, other)| other.overlaps(lifetime)) {
        if offset + lifetime.bytes <= *other_offset {
            break;
        }
        offset = offset.max(other_offset + other.bytes);
    }
    offset
}
