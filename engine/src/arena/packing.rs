//! Gives offsets to buffers with known lifetimes, so that those that are alive together never overlap.
//!
//! The buffers are placed one by one, each in the lowest gap among those that it is alive with. Those of the fullest
//! moment go first, and so leave no gap where it would cost the most. Among them, either the first to be made or
//! the last to be freed lies lowest. Each of those two orders suits some models, so both are tried.
//!
//! No packing can be smaller than the fullest moment. Padding beyond that comes and goes with the batch, and would let
//! a batch need less than a smaller one. So the buffers that stick out are moved up the order, round after round.

use std::cmp::Reverse;

/// Padding of this many bytes is not worth another round.
const HARMLESS_PADDING: usize = 16 * 1024;

/// One round is enough for nearly every model. After this many, the best packing so far is taken.
const MOST_ROUNDS: usize = 500;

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
    let enough_bytes = alive_bytes.iter().max().unwrap_or(&0) + HARMLESS_PADDING;
    let fullest_bytes = |lifetime: &Lifetime| alive_bytes[lifetime.start..lifetime.end].iter().max().copied();
    let mut orders = [
        order_by(lifetimes, |lifetime| (Reverse(fullest_bytes(lifetime)), lifetime.start)),
        order_by(lifetimes, |lifetime| (Reverse(fullest_bytes(lifetime)), Reverse(lifetime.end))),
    ];
    let mut best = (Vec::new(), usize::MAX);
    for _ in 0..MOST_ROUNDS {
        for order in &mut orders {
            let (offsets, size) = pack_in_order(lifetimes, order);
            move_up(order, |index| offsets[index] + lifetimes[index].bytes > enough_bytes);
            if size < best.1 {
                best = (offsets, size);
            }
        }
        if best.1 <= enough_bytes {
            break;
        }
    }
    best
}

/// Buffers of equal rank stay in the order in which they are given.
fn order_by<Rank: Ord>(lifetimes: &[Lifetime], rank: impl Fn(&Lifetime) -> Rank) -> Vec<usize> {
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_by_cached_key(|&index| rank(&lifetimes[index]));
    order
}

/// Moves each buffer that sticks out to a third of its position. At the very front it would push too many others out.
fn move_up(order: &mut Vec<usize>, sticks_out: impl Fn(usize) -> bool) {
    let mut positioned: Vec<_> = order.drain(..).enumerate().collect();
    positioned.sort_by_key(|&(position, index)| if sticks_out(index) { (position / 3, 0) } else { (position, 1) });
    order.extend(positioned.into_iter().map(|(_, index)| index));
}

fn pack_in_order(lifetimes: &[Lifetime], order: &[usize]) -> (Vec<usize>, usize) {
    let mut offsets = vec![0; lifetimes.len()];
    let mut size = 0;
    // The buffers that have their offsets, lowest first.
    let mut placed = Vec::<(usize, Lifetime)>::new();
    for &index in order {
        let lifetime = lifetimes[index];
        let offset = lowest_gap(&placed, &lifetime);
        insert_by_offset(&mut placed, offset, lifetime);
        offsets[index] = offset;
        size = size.max(offset + lifetime.bytes);
    }
    (offsets, size)
}

/// Adds a buffer to `placed`, which stays sorted by offset.
pub(super) fn insert_by_offset(placed: &mut Vec<(usize, Lifetime)>, offset: usize, lifetime: Lifetime) {
    let position = placed.partition_point(|&(other_offset, _)| other_offset < offset);
    placed.insert(position, (offset, lifetime));
}

/// `placed` has the offsets of other buffers, lowest first.
pub(super) fn lowest_gap(placed: &[(usize, Lifetime)], lifetime: &Lifetime) -> usize {
    let mut offset = 0;
    for (other_offset, other) in placed.iter().filter(|(_, other)| other.overlaps(lifetime)) {
        if offset + lifetime.bytes <= *other_offset {
            break;
        }
        offset = offset.max(other_offset + other.bytes);
    }
    offset
}
