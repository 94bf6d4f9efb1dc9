use multiversion::multiversion;

use super::{EMA_DECAY, GROWTH_INTERVAL, Rule, Updater, scaler};
use crate::array::Array;
use crate::cpu::{self, math};
use crate::params::Flat;

pub(super) fn step(updater: &Updater, weights: &Flat, rounded: Option<&Array>, batches: f32) {
    let mut state = updater.scaler.view().read_all();
    if updater.scales_the_loss && overflowed(&weights.gradients) {
        state[scaler::SCALE] /= 2.0;
        state[scaler::STEPS_SINCE_CHANGE] = 0.0;
    } else {
        state[scaler::STEPS_TAKEN] += 1.0;
        update(updater, weights, rounded, state[scaler::SCALE] * batches, state[scaler::STEPS_TAKEN]);
        state[scaler::STEPS_SINCE_CHANGE] += 1.0;
        if updater.scales_the_loss && state[scaler::STEPS_SINCE_CHANGE] >= GROWTH_INTERVAL {
            state[scaler::SCALE] *= 2.0;
            state[scaler::STEPS_SINCE_CHANGE] = 0.0;
        }
    }
    updater.scaler.view().write(0, &state);
}

fn overflowed(gradients: &Array) -> bool {
    let gradients = gradients.view();
    let counts = cpu::sum_over_tiles(gradients.len(), cpu::rows_per_tile(1), 1, |range, count| {
        count[0] = gradients.read(range).iter().filter(|value| !value.is_finite()).count() as f32;
    });
    counts[0] > 0.0
}

#[multiversion(targets = "simd")]
fn update(updater: &Updater, weights: &Flat, rounded: Option<&Array>, scale: f32, step: f32) {
    let Rule { lr, penalty, shrink, forget, eps, nesterov } = updater.rule;
    let [first_share, second_share] = forget.map(|forget| -(step * (-forget).ln_1p()).exp_m1());
    let (master, gradients) = (weights.trained.view(), weights.gradients.view());
    let (rounded, average) = (rounded.map(Array::view), updater.average.as_ref().map(Array::view));
    let moments: Vec<_> = updater.moments.iter().map(Array::view).collect();
    cpu::for_each_tile(master.len(), cpu::rows_per_tile(1), |range| {
        let (mut values, mut direction) = (master.read(range.clone()), gradients.read(range.clone()));
        for (gradient, value) in direction.iter_mut().zip(&mut values) {
            *gradient = *gradient / scale + penalty * *value;
            *value -= shrink * *value;
        }
        let mut tiles: Vec<_> = moments.iter().map(|moment| moment.read(range.clone())).collect();
        match &mut tiles[..] {
            [first, second] => {
                for ((gradient, first), second) in direction.iter_mut().zip(first).zip(second) {
                    *first += forget[0] * (*gradient - *first);
                    *second += forget[1] * (*gradient * *gradient - *second);
                    *gradient = *first / first_share / ((*second / second_share).sqrt() + eps);
                }
            }
            [velocity] => {
                let momentum = 1.0 - forget[0];
                for (gradient, velocity) in direction.iter_mut().zip(velocity) {
                    *velocity = momentum * *velocity + *gradient;
                    *gradient = if nesterov { *gradient + momentum * *velocity } else { *velocity };
                }
            }
            _ => {}
        }
        math::add_scaled(&mut values, -lr, &direction);
        moments.iter().zip(&tiles).for_each(|(moment, tile)| moment.write(range.start, tile));
        [Some(master), rounded].into_iter().flatten().for_each(|copy| copy.write(range.start, &values));
        if let Some(average) = average {
            let mut tile = average.read(range.clone());
            tile.iter_mut()
                .zip(&values)
                .for_each(|(average, value)| *average += (1.0 - EMA_DECAY) * (value - *average));
            average.write(range.start, &tile);
        }
    });
}
