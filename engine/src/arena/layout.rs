//! The places of the buffers that one stretch of a run makes, found from the journal of its rehearsal.

use std::collections::HashMap;

use super::packing::{Lifetime, bytes_over_time, pack};
use super::spreading::spread;
use crate::error::{Error, Result};
use crate::history::{Block, Event};

/// Every place starts at a multiple of this, which suits every load and every library.
pub(super) const ALIGNMENT: usize = 256;

pub(super) struct Place {
    pub bytes: usize,
    /// `None` for a buffer that has no place in the arena.
    pub offset: Option<usize>,
}

pub(crate) struct Layout {
    /// In the order in which the buffers are made.
    pub(super) places: Vec<Place>,
    /// Where the last place ends.
    pub bytes: usize,
    /// The most that the buffers with places hold together. The rest of `bytes` is padding.
    pub peak_bytes: usize,
    /// What the buffers without places hold.
    pub kept_bytes: usize,
    /// Whether the same buffers are alive after the stretch as before it, so that the next can be expected to match.
    pub repeats: bool,
    /// The largest buffer among those that are alive at the peak.
    pub largest_at_peak: Option<Block>,
}

/// One buffer of a journal. Time is counted in buffers made.
struct Record<'a> {
    block: &'a Block,
    freed_at: Option<usize>,
}

impl Layout {
    /// For the weights, the optimizer's state and whatever else stays for the whole run.
    pub fn of_setup(events: &[Event]) -> Result<Self> {
        Self::new(events, |_| true)
    }

    /// A buffer that the model keeps beyond the step gets no place, since the next step needs all of them again.
    pub fn of_step(events: &[Event]) -> Result<Self> {
        Self::new(events, |record| record.freed_at.is_some())
    }

    fn new(events: &[Event], may_have_place: impl Fn(&Record<'_>) -> bool) -> Result<Self> {
        let (records, frees_older_buffer) = read_journal(events);
        let mut places: Vec<_> =
            records.iter().map(|record| Place { bytes: record.block.bytes as usize, offset: None }).collect();

        let mut lifetimes = Vec::new();
        let mut kept_bytes = 0;
        for (index, record) in records.iter().enumerate() {
            let bytes = places[index].bytes;
            if bytes > 0 && may_have_place(record) {
                lifetimes.push(Lifetime { bytes, start: index, end: record.freed_at.unwrap_or(records.len()) });
            } else {
                kept_bytes += bytes;
            }
        }
        let aligned = align(&lifetimes)?;
        let (mut offsets, bytes) = pack(&aligned);
        spread(&aligned, &mut offsets, bytes);
        for (lifetime, offset) in lifetimes.iter().zip(offsets) {
            places[lifetime.start].offset = Some(offset);
        }

        let peak = bytes_over_time(&lifetimes).into_iter().enumerate().max_by_key(|&(_, bytes)| bytes);
        let (peak_time, peak_bytes) = peak.unwrap_or_default();
        let at_peak = lifetimes.iter().filter(|lifetime| lifetime.is_alive_at(peak_time));
        let largest = at_peak.max_by_key(|lifetime| lifetime.bytes);
        Ok(Self {
            places,
            bytes,
            peak_bytes,
            kept_bytes,
            repeats: kept_bytes == 0 && !frees_older_buffer,
            largest_at_peak: largest.map(|lifetime| records[lifetime.start].block.clone()),
        })
    }
}

/// The buffers that were made, and whether any was freed that had been made before the journal began.
fn read_journal(events: &[Event]) -> (Vec<Record<'_>>, bool) {
    let mut records = Vec::new();
    let mut index_by_id = HashMap::new();
    let mut frees_older_buffer = false;
    for event in events {
        let now = records.len();
        match event {
            Event::Made(block) => {
                index_by_id.insert(block.id, now);
                records.push(Record { block, freed_at: None });
            }
            Event::Freed { id, .. } => match index_by_id.remove(id) {
                Some(index) => records[index].freed_at = Some(now),
                None => frees_older_buffer = true,
            },
            Event::Began { .. } | Event::OutOfMemory { .. } => {}
        }
    }
    (records, frees_older_buffer)
}

/// Rounds each size up. The total is kept so low that no offset can overflow, even in a layout that follows another.
fn align(lifetimes: &[Lifetime]) -> Result<Vec<Lifetime>> {
    const MOST_BYTES: usize = usize::MAX / 4;
    let round_up = |lifetime: &Lifetime| Lifetime { bytes: lifetime.bytes.next_multiple_of(ALIGNMENT), ..*lifetime };
    let aligned: Vec<_> = lifetimes.iter().map(round_up).collect();
    let total_bytes = aligned.iter().fold(0, |total, lifetime| usize::saturating_add(total, lifetime.bytes));
    if total_bytes > MOST_BYTES {
        return Err(Error::SizeLimit("the buffers of one step have more bytes than can be addressed".into()));
    }
    Ok(aligned)
}
