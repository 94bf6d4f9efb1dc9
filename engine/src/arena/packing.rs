//! Gives offsets to buffers with known lifetimes, so that those that are alive together never overlap.
//!
//! The buffers are placed one by one, each in the lowest gap among those that it is alive with. Those of the fullest
//! moment go first, and so leave no gap where it would cost the most. Among them the last to be freed lies lowest, as
//! on a stack, so that a backward pass frees one run of bytes from the top.
//!
//! The order hardly depends on the batch, so the size grows steadily with it. Taking the best of several orders would
//! save little, and would make some batches need less than a smaller one.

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
    let mut offsets = vec![0; lifetimes.len()];
    let mut size = 0;
    // The buffers that have their offsets, lowest first.
    let mut placed = Vec::<(usize, Lifetime)>::new();
    for index in placing_order(lifetimes) {
        let lifetime = lifetimes[index];
        let offset = lowest_gap(&placed, &lifetime);
        let position = placed.partition_point(|&(other_offset, _)| other_offset < offset);
        placed.insert(position, (offset, lifetime));
        offsets[index] = offset;
        size = size.max(offset + lifetime.bytes);
    }
    (offsets, size)
}

fn placing_order(lifetimes: &[Lifetime]) -> Vec<usize> {
    let alive_bytes = bytes_over_time(lifetimes);
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_by_cached_key(|&index| {
        let Lifetime { start, end, .. } = lifetimes[index];
        let fullest_bytes = alive_bytes[start..end].iter().max();
        (Reverse(fullest_bytes), Reverse(end), start)
    });
    order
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
