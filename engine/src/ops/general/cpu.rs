use std::ops::Range;

use multiversion::multiversion;

use super::layout::LAST;
use super::map::Function;
use super::reduce::Pass;
use crate::array::{Array, MAX_RANK};
use crate::cpu::{self, View, math};

/// Values that are worked on at once, few enough to stay in the nearest cache.
const PIECE: usize = 2048;

/// An array of five sides, as threads see it.
#[derive(Clone, Copy)]
struct Grid<'a> {
    values: View<'a>,
    sides: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl<'a> Grid<'a> {
    fn of(array: &'a Array) -> Self {
        let sides = (*array.shape()).try_into().expect("the array was given five sides");
        Self { values: array.span_view(), sides, strides: array.strides() }
    }

    /// Where a row of the last side starts.
    #[inline(always)]
    fn start_of(&self, mut row: usize) -> usize {
        let mut offset = 0;
        for side in (0..LAST).rev() {
            if row < self.sides[side] {
                return offset + row * self.strides[side];
            }
            offset += row % self.sides[side] * self.strides[side];
            row /= self.sides[side];
        }
        offset
    }

    /// Values along `side`, from an offset on.
    #[inline(always)]
    fn read_along(&self, side: usize, offset: usize, out: &mut [f32]) {
        match self.strides[side] {
            0 => {
                let value = self.values.get(offset);
                out.fill(value);
            }
            1 => self.values.read_into(offset, out),
            stride => out.iter_mut().zip(0..).for_each(|(out, at)| *out = self.values.get(offset + at * stride)),
        }
    }

    /// Values in the order of the sides, from the one at `start` on.
    #[inline(always)]
    fn read(&self, start: usize, out: &mut [f32]) {
        for (row, at, run) in runs(start, out.len(), self.sides[LAST]) {
            self.read_along(LAST, self.start_of(row) + at * self.strides[LAST], &mut out[run]);
        }
    }

    fn write(&self, start: usize, values: &[f32]) {
        let stride = self.strides[LAST];
        for (row, at, run) in runs(start, values.len(), self.sides[LAST]) {
            let offset = self.start_of(row) + at * stride;
            if stride == 1 {
                self.values.write(offset, &values[run]);
            } else {
                values[run].iter().zip(0..).for_each(|(&value, at)| self.values.write(offset + at * stride, &[value]));
            }
        }
    }
}

/// Cuts `len` values from `start` on at the ends of rows. Each run has its row, its place in that, and its own range.
#[inline(always)]
fn runs(start: usize, len: usize, width: usize) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    let first = (start / width, start % width, 0..len.min(width - start % width));
    std::iter::successors(Some(first), move |(row, _, run)| {
        (run.end < len).then(|| (row + 1, 0, run.end..len.min(run.end + width)))
    })
}

fn pieces(range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    range.clone().step_by(PIECE).map(move |start| (start, PIECE.min(range.end - start)))
}

pub(super) fn map(function: Function, (a, b): (&Array, Option<&Array>), addend: Option<&Array>, out: &Array) {
    let (len, a, b, addend, out) = (out.len(), Grid::of(a), b.map(Grid::of), addend.map(Grid::of), Grid::of(out));
    cpu::for_each_tile(len, cpu::rows_per_tile(1), |range| map_tile(function, &a, b, addend, &out, range));
}

#[multiversion(targets = "simd")]
fn map_tile(function: Function, a: &Grid, b: Option<Grid>, addend: Option<Grid>, out: &Grid, range: Range<usize>) {
    #[inline(always)]
    fn each(x: &mut [f32], y: &[f32], function: impl Fn(f32, f32) -> f32) {
        x.iter_mut().zip(y).for_each(|(x, &y)| *x = function(*x, y));
    }
    let (mut x, mut y) = ([0.0; PIECE], [0.0; PIECE]);
    for (start, len) in pieces(range) {
        let (x, y) = (&mut x[..len], &mut y[..len]);
        a.read(start, x);
        if let Some(b) = &b {
            b.read(start, y);
        }
        match function {
            Function::Scale(factor) => each(x, y, |x, _| factor * x),
            Function::Abs => each(x, y, |x, _| x.abs()),
            Function::Relu => each(x, y, |x, _| if x < 0.0 { 0.0 } else { x }),
            Function::Add => each(x, y, |x, y| x + y),
            Function::Sub => each(x, y, |x, y| x - y),
            Function::Mul => each(x, y, |x, y| x * y),
            Function::AbsSlope => each(x, y, |x, y| {
                if y > 0.0 {
                    x
                } else if y < 0.0 {
                    -x
                } else {
                    0.0
                }
            }),
            Function::ReluSlope => each(x, y, |x, y| if y > 0.0 { x } else { 0.0 }),
        }
        if let Some(addend) = &addend {
            addend.read(start, y);
            math::add_scaled(x, 1.0, y);
        }
        out.write(start, x);
    }
}

pub(super) fn sum(pass: &Pass<'_>, scale: f32, addend: Option<&Array>, out: &Array) {
    let Pass { a, b, chunk, is_along } = *pass;
    let (rows, len, a, b) = (a.rows(), a.channels(), Grid::of(a), b.map(Grid::of));
    let (addend, out) = (addend.map(Array::view), out.view());
    let tile = if is_along { cpu::rows_per_tile(chunk) } else { PIECE };
    cpu::for_each_tile(out.len(), tile, |range| {
        let mut sums = vec![0.0; range.len()];
        for (part, row, run) in runs(range.start, range.len(), rows) {
            let summed = part * chunk..len.min((part + 1) * chunk);
            (if is_along { sum_along } else { sum_across })(&a, b, row, summed, &mut sums[run]);
        }
        sums.iter_mut().for_each(|sum| *sum *= scale);
        out.write_sum(range.start, sums, addend);
    });
}

#[multiversion(targets = "simd")]
fn sum_along(a: &Grid, b: Option<Grid>, first_row: usize, summed: Range<usize>, sums: &mut [f32]) {
    let (mut x, mut y) = ([0.0; PIECE], [1.0; PIECE]);
    for (sum, row) in sums.iter_mut().zip(first_row..) {
        let mut total = 0.0;
        for (at, len) in pieces(summed.clone()) {
            a.read_along(LAST, a.start_of(row) + at * a.strides[LAST], &mut x[..len]);
            if let Some(b) = &b {
                b.read_along(LAST, b.start_of(row) + at * b.strides[LAST], &mut y[..len]);
            }
            total += f64::from(math::dot(&x[..len], &y[..len]));
        }
        *sum = total as f32;
    }
}

#[multiversion(targets = "simd")]
fn sum_across(a: &Grid, b: Option<Grid>, first_row: usize, summed: Range<usize>, sums: &mut [f32]) {
    let (mut x, mut y) = ([0.0; PIECE], [1.0; PIECE]);
    for (_, _, run) in runs(first_row, sums.len(), a.sides[LAST - 1]) {
        let (row, x, y) = (first_row + run.start, &mut x[..run.len()], &mut y[..run.len()]);
        let (a_start, b_start) = (a.start_of(row), b.map_or(0, |b| b.start_of(row)));
        for at in summed.clone() {
            a.read_along(LAST - 1, a_start + at * a.strides[LAST], x);
            if let Some(b) = &b {
                b.read_along(LAST - 1, b_start + at * b.strides[LAST], y);
            }
            math::add_products(&mut sums[run.clone()], x, y);
        }
    }
}

pub(super) fn cumsum(x: &Array, is_reversed: bool, addend: Option<&Array>, out: &Array) {
    let (rows, len, x, addend, out) = (x.rows(), x.channels(), Grid::of(x), addend.map(Array::view), out.view());
    cpu::for_each_tile(rows, cpu::rows_per_tile(len), |rows| {
        // A tile is whole rows, or one row a piece at a time.
        let (width, mut carried) = (len.min(cpu::rows_per_tile(1)), 0.0);
        let count = len.div_ceil(width);
        for piece in (0..count).map(|piece| if is_reversed { count - 1 - piece } else { piece }) {
            let start = rows.start * len + piece * width;
            let mut values = vec![0.0; (rows.len() * width).min(rows.end * len - start)];
            x.read(start, &mut values);
            carried = cumsum_rows(&mut values, width, is_reversed, carried);
            out.write_sum(start, values, addend);
        }
    });
}

/// Each row starts from `carried`. Returns the last one's total.
#[multiversion(targets = "simd")]
fn cumsum_rows(values: &mut [f32], width: usize, is_reversed: bool, carried: f32) -> f32 {
    let mut total = carried;
    for row in values.chunks_mut(width) {
        if is_reversed {
            row.reverse();
        }
        total = math::running_sums(row, carried);
        if is_reversed {
            row.reverse();
        }
    }
    total
}
