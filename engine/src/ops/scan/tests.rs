use super::{ScanKind, ScanSettings, SelectiveScan};
use crate::testing::twin::{self, Exact, Weights};
use crate::testing::{Checks, Operand, on_each_device};

on_each_device!(
    short_scans_match_their_twin,
    long_scans_match_their_twin,
    wide_scans_match_their_twin,
    plain_scans_match_their_twin
);

/// The steps of a sequence `[batch, length, ..]`. Halving it keeps autograd from padding each step to its length.
fn steps(sequence: &Exact) -> twin::Result<Vec<Exact>> {
    if sequence.dim(1)? == 1 {
        return Ok(vec![sequence.squeeze(1)?]);
    }
    Ok(sequence.chunk(2, 1)?.iter().map(steps).collect::<twin::Result<Vec<_>>>()?.concat())
}

/// One direction, which visits the pixels of `x`, `[batch, pixels, channels]`, in this order.
fn one_way(settings: ScanSettings, x: &Exact, weights: &Weights, direction: usize, order: &[usize]) -> twin::Result {
    let ScanSettings { channels, states, rank, .. } = settings;
    let [dt_bias, a_log, d] =
        ["dt_bias", "a_log", "d"].map(|name| weights[name].narrow(0, direction * channels, channels));
    let projected = twin::project(x, &weights["x_proj"].get(direction)?)?;
    let dt = twin::project(&projected.narrow(2, 0, rank)?, &weights["dt_proj"].get(direction)?)?;
    let (dt, a) = (twin::softplus(&dt.broadcast_add(&dt_bias?)?)?, a_log?.exp()?.neg()?);
    let (dts, drives) = (steps(&dt.unsqueeze(3)?)?, steps(&(&dt * x)?.unsqueeze(3)?)?);
    let bs = steps(&projected.narrow(2, rank, states)?.unsqueeze(2)?)?;
    let cs = steps(&projected.narrow(2, rank + states, states)?.unsqueeze(2)?)?;

    let mut state = drives[0].broadcast_mul(&bs[0])?.zeros_like()?;
    let mut outputs = vec![state.clone(); order.len()];
    for &pixel in order {
        state = ((dts[pixel].broadcast_mul(&a)?.exp()? * state)? + drives[pixel].broadcast_mul(&bs[pixel])?)?;
        outputs[pixel] = state.broadcast_mul(&cs[pixel])?.sum(2)?;
    }
    Exact::stack(&outputs, 1)? + x.broadcast_mul(&d?)?
}

fn four_ways(settings: ScanSettings, x: &Exact, weights: &Weights) -> twin::Result {
    let (_, height, width, _) = x.dims4()?;
    let by_rows: Vec<_> = (0..height * width).collect();
    let by_columns: Vec<_> = by_rows.iter().map(|step| step % height * width + step / height).collect();
    let backwards = |order: &[usize]| order.iter().rev().copied().collect();
    let orders = [by_rows.clone(), by_columns.clone(), backwards(&by_rows), backwards(&by_columns)];
    let pixels = x.flatten(1, 2)?;
    twin::sum((0..4).map(|direction| one_way(settings, &pixels, weights, direction, &orders[direction])))?
        .reshape(x.shape())
}

fn check(checks: &Checks, kind: ScanKind, shape: [usize; 4], states: usize, rank: usize, in_f32: bool) {
    let settings = ScanSettings { channels: shape[3], states, rank, kind, in_f32 };
    checks.op(
        &format!("{settings:?}"),
        // At this size the states' part of the output is as large as the input's own.
        &[Operand::Spread(shape, 0.0, 3.0)],
        |scope| SelectiveScan::new(scope, settings),
        |layer, inputs| layer.forward(&inputs[0]),
        |inputs, weights| four_ways(settings, &inputs[0], weights),
    );
}

fn short_scans_match_their_twin(checks: &Checks) {
    check(checks, ScanKind::Fused, [7, 1, 1, 3], 2, 1, false);
    check(checks, ScanKind::Fused, [2, 1, 9, 20], 16, 2, false);
    check(checks, ScanKind::Fused, [2, 17, 1, 8], 1, 1, true);
    check(checks, ScanKind::Fused, [3, 5, 7, 1], 5, 1, false);
    check(checks, ScanKind::Fused, [1, 8, 8, 72], 17, 3, true);
    check(checks, ScanKind::Fused, [1, 3, 6, 300], 33, 19, false);
    check(checks, ScanKind::Fused, [1, 4, 5, 384], 16, 12, false);
}

fn long_scans_match_their_twin(checks: &Checks) {
    // On CUDA these are cut into the shortest segments.
    check(checks, ScanKind::Fused, [2, 23, 19, 12], 16, 1, false);
    check(checks, ScanKind::Fused, [1, 13, 11, 140], 20, 5, false);
    check(checks, ScanKind::Fused, [1, 8, 16, 128], 16, 4, false);
    check(checks, ScanKind::Fused, [1, 5, 13, 20], 4, 2, true);
    // These are cut in other places for forward than for backward, then for backward alone, then not at all.
    check(checks, ScanKind::Fused, [21, 27, 23, 2], 3, 1, false);
    check(checks, ScanKind::Fused, [40, 9, 15, 2], 2, 1, false);
    check(checks, ScanKind::Fused, [83, 9, 15, 2], 2, 1, false);
}

/// The scans of blocks with 384, 520, 784 and 1024 channels. A GPU is held to the shared memory of the smallest.
fn wide_scans_match_their_twin(checks: &Checks) {
    check(checks, ScanKind::Fused, [1, 3, 4, 768], 16, 24, false);
    check(checks, ScanKind::Fused, [1, 2, 5, 1038], 16, 33, false);
    check(checks, ScanKind::Fused, [1, 5, 2, 1568], 16, 49, true);
    check(checks, ScanKind::Fused, [1, 3, 6, 2048], 16, 64, false);
}

fn plain_scans_match_their_twin(checks: &Checks) {
    check(checks, ScanKind::Plain, [7, 1, 1, 3], 2, 1, false);
    check(checks, ScanKind::Plain, [2, 11, 9, 12], 5, 2, true);
    check(checks, ScanKind::Plain, [1, 3, 6, 140], 20, 5, false);
}
