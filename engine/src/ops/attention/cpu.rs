//! A thread keeps a tile of one head's positions, and walks over the tiles that they may meet. Logarithms are to base 2.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use multiversion::multiversion;

use super::Sides;
use crate::array::Array;
use crate::cpu::{self, View, math};
use crate::ops::linear::cpu::{Matrix, Window};

const POSITIONS: usize = 128;
const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;

/// Some positions of one head of one sample.
#[derive(Clone, Copy)]
struct Tile {
    sides: Sides,
    sample: usize,
    head: usize,
    first: usize,
}

impl Tile {
    fn count(sides: Sides) -> usize {
        sides.batch * sides.heads * sides.length.div_ceil(POSITIONS)
    }

    fn nth(sides: Sides, index: usize) -> Self {
        let tiles = sides.length.div_ceil(POSITIONS);
        let (head, first) = (index / tiles, index % tiles * POSITIONS);
        Self { sides, sample: head / sides.heads, head: head % sides.heads, first }
    }

    fn len(self) -> usize {
        POSITIONS.min(self.sides.length - self.first)
    }

    /// The same head's tiles that start within `positions`.
    fn others(self, positions: Range<usize>) -> impl Iterator<Item = Self> {
        positions.step_by(POSITIONS).map(move |first| Self { first, ..self })
    }

    fn in_qkv(self, part: usize) -> Window {
        self.window(3 * self.sides.width(), part * self.sides.width())
    }

    fn in_output(self) -> Window {
        self.window(self.sides.width(), 0)
    }

    fn window(self, stride: usize, skipped: usize) -> Window {
        let (top, size) = (self.sample * self.sides.length + self.first, self.sides.head_size);
        let left = skipped + self.head * size;
        Window::new(stride, &(top..top + self.len()), &(left..left + size))
    }

    /// In an array with one number for each query.
    fn queries(self) -> Range<usize> {
        let start = (self.sample * self.sides.heads + self.head) * self.sides.padded_length() + self.first;
        start..start + self.len()
    }

    /// How many of `keys` the query in `row` sees.
    fn visible(self, row: usize, keys: Self) -> usize {
        keys.len().min(self.first + row + 1 - keys.first)
    }
}

fn dots(left: &[f32], right: &[f32], size: usize) -> Vec<f32> {
    Matrix::new(left, size).times(Matrix::new(right, size).transposed())
}

#[inline(always)]
fn highest_of(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    for chunk in values.chunks(16) {
        lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = if value > *lane { value } else { *lane });
    }
    lanes.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// Turns a query's scores into `2^(scale × score - offset)`, or zero where it does not see the key.
#[inline(always)]
fn to_weights(scores: &mut [f32], visible: usize, scale: f32, offset: f32) {
    for score in &mut scores[..visible] {
        *score = math::exp2(*score * scale - offset);
    }
    scores[visible..].fill(0.0);
}

#[inline(always)]
fn scale_by(values: &mut [f32], scale: f32) {
    for value in values {
        *value *= scale;
    }
}

/// The softmax is taken on the way: when a row meets a higher score, what it has gathered shrinks.
#[multiversion(targets = "simd")]
pub(super) fn forward(sides: Sides, qkv: &Array, y: &Array, log_totals: &Array) {
    let (qkv, y, log_totals) = (qkv.view(), y.view(), log_totals.view());
    let (size, scale) = (sides.head_size, sides.scale() * LOG2_E);
    cpu::for_each_tile(Tile::count(sides), 1, |index| {
        let own = Tile::nth(sides, index.start);
        let (queries, mut gathered) = (own.in_qkv(QUERIES).read(qkv), vec![0.0; own.len() * size]);
        let (mut highest, mut totals) = (vec![f32::NEG_INFINITY; own.len()], vec![0.0; own.len()]);
        for other in own.others(0..own.first + 1) {
            let mut scores = dots(&queries, &other.in_qkv(KEYS).read(qkv), size);
            for (row, scores) in scores.chunks_exact_mut(other.len()).enumerate() {
                let visible = own.visible(row, other);
                let top = highest[row].max(scale * highest_of(&scores[..visible]));
                let shrink = (std::mem::replace(&mut highest[row], top) - top).exp2();
                to_weights(scores, visible, scale, top);
                totals[row] = totals[row] * shrink + math::dot(scores, &[1.0; POSITIONS][..other.len()]);
                scale_by(&mut gathered[row * size..][..size], shrink);
            }
            let values = other.in_qkv(VALUES).read(qkv);
            Matrix::new(&scores, other.len()).add_times(Matrix::new(&values, size), &mut gathered);
        }
        for ((row, highest), total) in gathered.chunks_exact_mut(size).zip(&mut highest).zip(totals) {
            scale_by(row, total.recip());
            *highest += total.log2();
        }
        own.in_output().write(y, &gathered);
        log_totals.write(own.queries().start, &highest);
    });
}

/// What backward needs of a tile of queries.
struct Queries {
    tile: Tile,
    queries: Vec<f32>,
    dy: Vec<f32>,
    log_totals: Vec<f32>,
    /// `y · dy`, which is the mean gradient of a query's weights.
    means: Vec<f32>,
}

impl Queries {
    fn read(tile: Tile, [qkv, dy, log_totals, means]: [View<'_>; 4]) -> Self {
        let [log_totals, means] = [log_totals, means].map(|numbers| numbers.read(tile.queries()));
        Self { tile, queries: tile.in_qkv(QUERIES).read(qkv), dy: tile.in_output().read(dy), log_totals, means }
    }

    /// The weights that they give to `other`, and the gradients of their dot products with its keys.
    #[inline(always)]
    fn meet(&self, other: Tile, keys: &[f32], values: &[f32]) -> [Vec<f32>; 2] {
        let (size, scale) = (other.sides.head_size, other.sides.scale());
        let (mut weights, mut back) = (dots(&self.queries, keys, size), dots(&self.dy, values, size));
        let rows = weights.chunks_exact_mut(other.len()).zip(back.chunks_exact_mut(other.len()));
        for (row, (weights, back)) in rows.enumerate() {
            to_weights(weights, self.tile.visible(row, other), scale * LOG2_E, self.log_totals[row]);
            let mean = self.means[row];
            for (back, weight) in back.iter_mut().zip(&*weights) {
                *back = (*back - mean) * weight * scale;
            }
        }
        [weights, back]
    }
}

/// One walk for the queries and one for the keys and values, so that no two threads add to one place.
#[multiversion(targets = "simd")]
pub(super) fn backward(sides: Sides, saved: [&Array; 3], dy: &Array, means: &Array, dqkv: &Array) {
    let ([qkv, y, log_totals], [dy, means, dqkv]) = (saved.map(Array::view), [dy, means, dqkv].map(Array::view));
    let size = sides.head_size;
    cpu::for_each_tile(Tile::count(sides), 1, |index| {
        let own = Tile::nth(sides, index.start);
        let [outputs, slopes] = [y, dy].map(|rows| own.in_output().read(rows));
        let rows = outputs.chunks_exact(size).zip(slopes.chunks_exact(size));
        means.write(own.queries().start, &rows.map(|(y, dy)| math::dot(y, dy)).collect::<Vec<_>>());
        let (queries, mut dqueries) = (Queries::read(own, [qkv, dy, log_totals, means]), vec![0.0; own.len() * size]);
        for other in own.others(0..own.first + 1) {
            let [keys, values] = [KEYS, VALUES].map(|part| other.in_qkv(part).read(qkv));
            let [_, back] = queries.meet(other, &keys, &values);
            Matrix::new(&back, other.len()).add_times(Matrix::new(&keys, size), &mut dqueries);
        }
        own.in_qkv(QUERIES).write(dqkv, &dqueries);
    });
    cpu::for_each_tile(Tile::count(sides), 1, |index| {
        let own = Tile::nth(sides, index.start);
        let [keys, values] = [KEYS, VALUES].map(|part| own.in_qkv(part).read(qkv));
        let (mut dkeys, mut dvalues) = (vec![0.0; keys.len()], vec![0.0; keys.len()]);
        for other in own.others(own.first..sides.length) {
            let queries = Queries::read(other, [qkv, dy, log_totals, means]);
            let [weights, back] = queries.meet(own, &keys, &values);
            Matrix::new(&back, own.len()).transposed().add_times(Matrix::new(&queries.queries, size), &mut dkeys);
            Matrix::new(&weights, own.len()).transposed().add_times(Matrix::new(&queries.dy, size), &mut dvalues);
        }
        own.in_qkv(KEYS).write(dqkv, &dkeys);
        own.in_qkv(VALUES).write(dqkv, &dvalues);
    });
}
