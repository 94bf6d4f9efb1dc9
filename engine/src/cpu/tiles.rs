//! Splits an op into tiles that fit in the cache, and runs them on every core.
//!
//! A tile works on f32 copies of its values. They are ordinary heap blocks, outside a trial's planned memory.

use std::ops::Range;

use rayon::prelude::*;

const TILE_VALUES: usize = 16 * 1024;

pub(crate) fn rows_per_tile(width: usize) -> usize {
    (TILE_VALUES / width).max(1)
}

fn nth_tile(index: usize, tile: usize, count: usize) -> Range<usize> {
    index * tile..count.min((index + 1) * tile)
}

/// Calls `work` on `0..count` in ranges of `tile`.
pub(crate) fn for_each_tile(count: usize, tile: usize, work: impl Fn(Range<usize>) + Sync) {
    (0..count.div_ceil(tile)).into_par_iter().for_each(|index| work(nth_tile(index, tile, count)));
}

/// The same where each tile also yields `width` sums, which start at zero. Their totals do not depend on the number
/// of threads, so a seed gives the same losses on any host of one kind.
pub(crate) fn sum_over_tiles(
    count: usize,
    tile: usize,
    width: usize,
    work: impl Fn(Range<usize>, &mut [f32]) + Sync,
) -> Vec<f64> {
    const PARTIAL_TOTALS: usize = 256 * 1024;
    let tiles = count.div_ceil(tile);
    let shares = (PARTIAL_TOTALS / width).clamp(4, 64).min(tiles);
    let total_of = |share| {
        let (mut totals, mut sums) = (vec![0.0; width], vec![0.0; width]);
        for index in (share..tiles).step_by(shares) {
            work(nth_tile(index, tile, count), &mut sums);
            for (total, sum) in totals.iter_mut().zip(&mut sums) {
                *total += f64::from(std::mem::take(sum));
            }
        }
        totals
    };
    let partial: Vec<Vec<f64>> = (0..shares).into_par_iter().map(total_of).collect();
    let add = |mut totals: Vec<f64>, more: Vec<f64>| {
        totals.iter_mut().zip(more).for_each(|(total, more)| *total += more);
        totals
    };
    partial.into_iter().reduce(add).unwrap_or_else(|| vec![0.0; width])
}
