//! Moves packed buffers apart where there is room, so that a place stays vacant for a while before its next buffer.
//!
//! Packing hands a place on as soon as it is free. On a GPU, the launch that writes the new buffer must then wait for
//! all that read the old one, although it needs nothing from them. Away from the peak, the arena has room to spare.

use super::packing::{Lifetime, insert_by_offset, lowest_gap};

/// For how many moments before and after its life a buffer has its place to itself. The first that fits is taken.
const MARGINS: [usize; 4] = [8, 4, 2, 1];

/// Changes the `offsets` of a packing, but not its `size`. No two lifetimes may start together.
pub(super) fn spread(lifetimes: &[Lifetime], offsets: &mut [usize], size: usize) {
    let mut placed: Vec<_> = offsets.iter().copied().zip(lifetimes.iter().copied()).collect();
    placed.sort_by_key(|&(offset, _)| offset);
    for (lifetime, offset) in lifetimes.iter().zip(offsets) {
        placed.retain(|(_, other)| other.start != lifetime.start);
        let mut gaps = MARGINS.iter().map(|&margin| lowest_gap(&placed, &lengthened(lifetime, margin)));
        if let Some(gap) = gaps.find(|gap| gap + lifetime.bytes <= size) {
            *offset = gap;
        }
        insert_by_offset(&mut placed, *offset, *lifetime);
    }
}

fn lengthened(lifetime: &Lifetime, margin: usize) -> Lifetime {
    Lifetime { bytes: lifetime.bytes, start: lifetime.start.saturating_sub(margin), end: lifetime.end + margin }
}
