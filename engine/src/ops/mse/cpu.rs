use std::ops::Range;

use crate::array::Array;
use crate::cpu::{self, View, math};

fn errors(y: View<'_>, target: View<'_>, range: Range<usize>) -> Vec<f32> {
    let mut errors = y.read(range.clone());
    math::add_scaled(&mut errors, -1.0, &target.read(range));
    errors
}

pub(super) fn forward(y: &Array, target: &Array, loss: &Array) {
    let (y, target) = (y.view(), target.view());
    let totals = cpu::sum_over_tiles(y.len(), cpu::rows_per_tile(1), 1, |range, sums| {
        let errors = errors(y, target, range);
        sums[0] = math::dot(&errors, &errors);
    });
    loss.view().write(0, &[(totals[0] / y.len() as f64) as f32]);
}

pub(super) fn backward(y: &Array, target: &Array, dloss: &Array, dy: &Array) {
    let (y, target, dy) = (y.view(), target.view(), dy.view());
    let scale = 2.0 * dloss.view().read_all()[0] / y.len() as f32;
    cpu::for_each_tile(y.len(), cpu::rows_per_tile(1), |range| {
        let mut tile = errors(y, target, range.clone());
        tile.iter_mut().for_each(|error| *error *= scale);
        dy.write(range.start, &tile);
    });
}
