use std::ops::Range;

use multiversion::multiversion;

use super::{SPAN, Samples};
use crate::array::Array;
use crate::cpu::{self, View, math};

/// Whole rays.
struct Tile {
    start: usize,
    weights: Vec<f32>,
    midpoints: Vec<f32>,
    intervals: Vec<f32>,
    rays: Vec<Range<usize>>,
}

/// The first ray that starts within `range`, or its end.
fn first_start(ids: View<'_>, mut range: Range<usize>) -> usize {
    let end = range.end;
    range.find(|&at| at == 0 || ids.get(at) != ids.get(at - 1)).unwrap_or(end)
}

/// Calls `work` with each range of items and the rays that belong to it.
fn for_each_tile(samples: &Samples, work: impl Fn(Range<usize>, Tile) + Sync) {
    let (len, row) = (samples.weights.len(), samples.weights.channels());
    let [weights, midpoints, intervals] = [&samples.weights, &samples.midpoints, &samples.intervals].map(Array::view);
    let ids = samples.ids.as_ref().map(Array::view);
    cpu::for_each_tile(samples.items(), cpu::rows_per_tile(if ids.is_some() { SPAN } else { row }), |items| {
        let (range, rays) = if let Some(ids) = ids {
            let limit = len.min(items.end * SPAN);
            let start = first_start(ids, items.start * SPAN..limit);
            let range = start..if start < limit { first_start(ids, limit..len) } else { start };
            let (ids, mut end) = (ids.read(range.clone()), 0);
            let rays = ids.chunk_by(|a, b| a == b).map(|ray| {
                end += ray.len();
                end - ray.len()..end
            });
            (range, rays.collect())
        } else {
            (items.start * row..items.end * row, (0..items.len()).map(|ray| ray * row..(ray + 1) * row).collect())
        };
        let [weights, midpoints, intervals] = [weights, midpoints, intervals].map(|view| view.read(range.clone()));
        work(items, Tile { start: range.start, weights, midpoints, intervals, rays });
    });
}

/// For each sample, the running sums of `w` and of `wm` along its ray.
#[inline(always)]
fn running_sums(tile: &Tile) -> [Vec<f32>; 2] {
    let (mut mass, mut moment) = (tile.weights.clone(), vec![0.0; tile.weights.len()]);
    math::add_products(&mut moment, &tile.weights, &tile.midpoints);
    for ray in &tile.rays {
        math::running_sums(&mut mass[ray.clone()], 0.0);
        math::running_sums(&mut moment[ray.clone()], 0.0);
    }
    [mass, moment]
}

/// A tile's whole loss goes to its first item.
pub(super) fn forward(samples: &Samples, losses: &Array) {
    let losses = losses.view();
    for_each_tile(samples, |items, tile| {
        let mut of_items = vec![0.0; items.len()];
        of_items[0] = loss_of(&tile);
        losses.write(items.start, &of_items);
    });
}

#[multiversion(targets = "simd")]
fn loss_of(tile: &Tile) -> f32 {
    let [mut terms, moment] = running_sums(tile);
    let samples = tile.weights.iter().zip(&tile.midpoints).zip(&tile.intervals);
    for ((term, moment), ((w, m), interval)) in terms.iter_mut().zip(&moment).zip(samples) {
        *term = 2.0 * (m * *term - moment) + interval * w * (1.0 / 3.0);
    }
    math::dot(&terms, &tile.weights)
}

pub(super) fn backward(samples: &Samples, share: f32, dloss: &Array, so_far: Option<&Array>, dweights: &Array) {
    let (scale, so_far, dweights) = (2.0 * share * dloss.view().get(0), so_far.map(Array::view), dweights.view());
    for_each_tile(samples, |_, tile| dweights.write_sum(tile.start, gradient_of(&tile, scale), so_far));
}

#[multiversion(targets = "simd")]
fn gradient_of(tile: &Tile, scale: f32) -> Vec<f32> {
    let [mut terms, moment] = running_sums(tile);
    for ray in &tile.rays {
        let (whole_mass, whole_moment) = (terms[ray.end - 1], moment[ray.end - 1]);
        let [moment, w, m, interval] =
            [&moment, &tile.weights, &tile.midpoints, &tile.intervals].map(|values| &values[ray.clone()]);
        for (at, term) in terms[ray.clone()].iter_mut().enumerate() {
            let distance = m[at] * (2.0 * *term - whole_mass) - (2.0 * moment[at] - whole_moment);
            *term = scale * (distance + interval[at] * w[at] * (1.0 / 3.0));
        }
    }
    terms
}
