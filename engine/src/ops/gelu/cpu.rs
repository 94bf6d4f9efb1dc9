use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use multiversion::multiversion;

use crate::array::Array;
use crate::cpu::{self, math};

/// The share of a standard normal distribution below `x`, and its density there. The error function is formula 7.1.26
/// of Abramowitz and Stegun, which has no branch.
#[inline(always)]
pub(super) fn normal(x: f32) -> (f32, f32) {
    // Further out the bell would make subnormal numbers, which are slow.
    let bell = if x.abs() > 10.0 { 0.0 } else { math::exp(-0.5 * x * x) };
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * bell;
    (if x > 0.0 { 1.0 - tail } else { tail }, 0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI * bell)
}

#[multiversion(targets = "simd")]
pub(super) fn forward(x: &Array, y: &Array) {
    let (x, y) = (x.view(), y.view());
    cpu::for_each_tile(x.len(), cpu::rows_per_tile(1), |range| {
        let mut tile = x.read(range.clone());
        for value in &mut tile {
            *value *= normal(*value).0;
        }
        y.write(range.start, &tile);
    });
}

#[multiversion(targets = "simd")]
pub(super) fn backward(x: &Array, dy: &Array, dx: &Array) {
    let (x, dy, dx) = (x.view(), dy.view(), dx.view());
    cpu::for_each_tile(x.len(), cpu::rows_per_tile(1), |range| {
        let mut tile = dy.read(range.clone());
        for (back, &x) in tile.iter_mut().zip(&x.read(range.clone())) {
            let (below, density) = normal(x);
            *back *= below + x * density;
        }
        dx.write(range.start, &tile);
    });
}
