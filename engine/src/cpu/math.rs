//! Arithmetic without branches or calls, so that the loops around it vectorise.

use std::f32::consts::{LN_2, LOG2_E};

/// 2 to the power of `x`, within 2e-7 for `x` within ±126 and clamped outside.
#[inline(always)]
pub(crate) fn exp2(x: f32) -> f32 {
    // Adding 1.5 · 2²³ rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = x.clamp(-126.0, 126.0);
    let shifted = x + ROUNDER;
    let r = (x - (shifted - ROUNDER)) * LN_2;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
pub(crate) fn silu_slope(x: f32) -> f32 {
    let s = sigmoid(x);
    s * (1.0 + x * (1.0 - s))
}

/// ln(1 + eˣ), through ln(1 + e) = 2 artanh(e / (2 + e)) for e at most 1.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    let e = exp(-x.abs());
    let s = e / (2.0 + e);
    let q = s * s;
    let series =
        1.0 + q * (1.0 / 3.0 + q * (0.2 + q * (1.0 / 7.0 + q * (1.0 / 9.0 + q * (1.0 / 11.0 + q * (1.0 / 13.0))))));
    x.max(0.0) + 2.0 * s * series
}

/// `total += scale * values`.
#[inline(always)]
pub(crate) fn add_scaled(total: &mut [f32], scale: f32, values: &[f32]) {
    for (total, value) in total.iter_mut().zip(values) {
        *total += scale * value;
    }
}

/// `total += a * b`, value by value.
#[inline(always)]
pub(crate) fn add_products(total: &mut [f32], a: &[f32], b: &[f32]) {
    for ((total, a), b) in total.iter_mut().zip(a).zip(b) {
        *total += a * b;
    }
}

/// Sums in lanes, since the compiler may not reorder a sum of floats by itself.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut lanes = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        add_products(&mut lanes, a, b);
    }
    add_products(&mut lanes, a_rest, b_rest);
    let halved: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
    halved.iter().sum()
}

/// Adds to each value `start` and all the values before it, and returns the total. Eight are summed among themselves
/// first, so that only one addition in eight waits for the last.
#[inline(always)]
pub(crate) fn running_sums(values: &mut [f32], start: f32) -> f32 {
    let ((eights, rest), mut total) = (values.as_chunks_mut::<8>(), start);
    for eight in eights {
        let mut sums = *eight;
        for at in 1..8 {
            sums[at] += sums[at - 1];
        }
        *eight = sums.map(|sum| sum + total);
        total += sums[7];
    }
    for value in rest {
        total += *value;
        *value = total;
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approximations_match_f64() {
        for step in -4000..=4000 {
            let x = step as f32 / 200.0;
            let exact = f64::from(x);
            let close = |found: f32, exact: f64, limit| (f64::from(found) / exact - 1.0).abs() < limit;
            assert!(close(exp2(x), exact.exp2(), 4e-7), "exp2({x})");
            assert!(close(sigmoid(x), 1.0 / (1.0 + (-exact).exp()), 2e-6), "sigmoid({x})");
            assert!(close(softplus(x), exact.exp().ln_1p(), 2e-6), "softplus({x})");
        }
    }

    #[test]
    fn a_nan_stays_one() {
        assert!([exp2, sigmoid, silu, silu_slope, softplus].iter().all(|function| function(f32::NAN).is_nan()));
    }
}
