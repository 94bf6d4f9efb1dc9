//! Spreads the launches of a recorded step over several streams, so that those which share no memory can overlap.
//!
//! A launch waits for each earlier one that writes what it touches, or reads what it writes. Every launch therefore
//! sees the values that it would see on one stream.

#[cfg(test)]
mod tests;

use std::ops::Range;

/// On Hopper a third stream saves up to 1% at batch 8, and costs about as much at batch 32.
pub(crate) const STREAMS: usize = 2;

/// The addresses that a launch touches through one of its arrays.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub addresses: Range<usize>,
    pub writes: bool,
}

impl Access {
    /// Conflicts with every other access, so that a launch with it has the GPU to itself.
    pub const EVERYTHING: Self = Self { addresses: 0..usize::MAX, writes: true };

    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = self.addresses.start < other.addresses.end && other.addresses.start < self.addresses.end;
        overlap && (self.writes || other.writes)
    }
}

/// Where a launch goes.
pub(crate) struct Turn {
    pub stream: usize,
    /// Launches on other streams, by their number.
    pub waits_for: Vec<usize>,
}

/// For each stream, the number of one launch on it.
type PerStream = [Option<usize>; STREAMS];

struct Launched {
    stream: usize,
    accesses: Vec<Access>,
    /// The last launch of each stream that has ended when this one has.
    ended: PerStream,
}

#[derive(Default)]
pub(crate) struct Schedule {
    launches: Vec<Launched>,
    last: PerStream,
}

impl Schedule {
    /// Places the next launch. Launches are numbered from zero.
    pub fn add(&mut self, accesses: Vec<Access>) -> Turn {
        let (mut waits_for, mut ended) = (Vec::new(), PerStream::default());
        for (number, earlier) in self.launches.iter().enumerate().rev() {
            let has_ended = ended[earlier.stream] >= Some(number);
            let conflicts = |access| earlier.accesses.iter().any(|other| other.conflicts_with(access));
            if !has_ended && accesses.iter().any(conflicts) {
                waits_for.push(number);
                ended = later_of(ended, earlier.ended);
            }
        }

        let stream = self.stream_after(ended);
        waits_for.retain(|&number| self.launches[number].stream != stream);
        if let Some(before) = self.last[stream] {
            ended = later_of(ended, self.launches[before].ended);
        }
        self.last[stream] = Some(self.launches.len());
        ended[stream] = self.last[stream];
        self.launches.push(Launched { stream, accesses, ended });
        Turn { stream, waits_for }
    }

    /// The last launch of each stream that has any.
    pub fn last_launches(&self) -> impl Iterator<Item = usize> {
        self.last.into_iter().flatten()
    }

    /// A stream that is idle once these launches have ended, or else the one that was given work longest ago.
    fn stream_after(&self, ended: PerStream) -> usize {
        let idle = (0..STREAMS).filter(|&stream| self.last[stream] == ended[stream]);
        let stalest = || (0..STREAMS).min_by_key(|&stream| self.last[stream]);
        idle.max_by_key(|&stream| self.last[stream]).or_else(stalest).expect("there is a stream")
    }
}

fn later_of(one: PerStream, other: PerStream) -> PerStream {
    std::array::from_fn(|stream| one[stream].max(other[stream]))
}
