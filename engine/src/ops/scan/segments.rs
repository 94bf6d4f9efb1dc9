//! How the fused scan cuts its sequences on CUDA.
//!
//! One block walks one segment of a sequence. A small batch leaves most of a GPU idle unless its sequences are cut, but
//! a cut adds work: forward walks most positions twice, and backward does more at each. So each pass cuts in the way
//! that its measured costs favour.

use super::sizes::TILE;

// Sequences are cut for an H100 on every GPU, so that memory does not depend on the GPU.
const MULTIPROCESSORS: usize = 132;
const MOST_BLOCKS: usize = 4 * MULTIPROCESSORS;
const MOST_SEGMENTS: usize = 64;

/// With more sequences than this, none is cut.
pub(super) const MOST_SEQUENCES_TO_CUT: usize = MOST_BLOCKS / 2;

#[derive(Clone, Copy)]
pub(super) struct Segments {
    pub count: usize,
    /// The positions in each but the last, which may have fewer.
    pub length: usize,
}

impl Segments {
    /// The costs are cycles, measured on Hopper.
    pub fn of_forward(sequences: usize, positions: usize) -> Self {
        const CYCLES_TO_START_A_KERNEL: usize = 8000;
        Self::cheapest(sequences, positions, TILE, |segments| {
            let cycles_of_a_kernel = |segments_walked: usize| {
                let blocks = blocks_per_multiprocessor(sequences * segments_walked);
                let cycles_per_position = (165 * blocks + 70).max(285);
                CYCLES_TO_START_A_KERNEL + segments.length * cycles_per_position
            };
            // With cuts, two kernels each walk all segments but one.
            if segments.count == 1 { cycles_of_a_kernel(1) } else { 2 * cycles_of_a_kernel(segments.count - 1) }
        })
    }

    /// Each segment holds whole chunks. The costs are the cycles of both backward kernels, measured on Hopper.
    pub fn of_backward(sequences: usize, positions: usize, chunk: usize) -> Self {
        Self::cheapest(sequences, positions, chunk, |segments| {
            let blocks = blocks_per_multiprocessor(sequences * segments.count);
            let cycles_per_position = 520 * blocks + 600;
            let cycles = segments.length * cycles_per_position;
            // Passing gradients across the cuts adds a tenth.
            if segments.count == 1 { cycles } else { cycles + cycles / 10 }
        })
    }

    pub fn cuts(self) -> usize {
        self.count - 1
    }

    /// The segments of least `cost` whose length is a multiple of `unit`.
    fn cheapest(sequences: usize, positions: usize, unit: usize, cost: impl Fn(&Self) -> usize) -> Self {
        let counts = 1..=(MOST_BLOCKS / sequences).clamp(1, MOST_SEGMENTS);
        let lengths = counts.map(|count| positions.div_ceil(count).next_multiple_of(unit));
        let choices = lengths.map(|length| Self { count: positions.div_ceil(length), length });
        choices.min_by_key(cost).expect("one segment is a choice")
    }
}

/// The blocks on the busiest multiprocessor.
fn blocks_per_multiprocessor(blocks: usize) -> usize {
    blocks.div_ceil(MULTIPROCESSORS)
}

#[cfg(test)]
mod tests {
    use super::Segments;

    /// The scan's tests on a GPU reach each way of cutting through these sizes.
    #[test]
    fn fewer_sequences_are_cut_more() {
        let lengths = |sequences, positions| {
            [Segments::of_forward(sequences, positions).length, Segments::of_backward(sequences, positions, 64).length]
        };
        assert_eq!(lengths(8, 437), [16, 64]);
        assert_eq!(lengths(84, 621), [160, 128]);
        assert_eq!(lengths(160, 135), [144, 64]);
        assert_eq!(lengths(332, 135), [144, 192]);
    }
}
