use super::Conv3x3;
use crate::testing::{Case, Checks, Numbers, Operand, SHAPES, on_each_device, twin};
use crate::{Precision, Result, Scope};

on_each_device!(matches_its_twin, narrow_ones_match_their_twin, a_large_batch_repeats_a_small_one);

fn check(checks: &Checks, kind: fn([usize; 4]) -> Operand, shape: [usize; 4], outputs: usize, stride: usize) {
    checks.op(
        &format!("conv to {outputs} with stride {stride}"),
        &[kind(shape)],
        |scope| Conv3x3::new(scope, shape[3], outputs, stride),
        |layer, inputs| layer.forward(&inputs[0]),
        |inputs, weights| {
            let pick =
                |side: usize| twin::matrix(side.div_ceil(stride), side, |to, from| f64::from(from == to * stride));
            let everywhere = twin::over_taps(&inputs[0], &weights["weight"], twin::project)?;
            twin::separable(&everywhere, &pick(shape[1])?, &pick(shape[2])?)
        },
    );
}

fn matches_its_twin(checks: &Checks) {
    for stride in [1, 2] {
        for (shape, outputs) in SHAPES.into_iter().zip([5, 12, 8, 16, 1, 24, 20, 40]) {
            check(checks, Operand::normal, shape, outputs, stride);
        }
    }
    check(checks, Operand::Image, [2, 37, 34, 3], 24, 2);
    check(checks, Operand::Image, [3, 6, 5, 1], 5, 2);
    check(checks, Operand::Image, [2, 7, 10, 12], 8, 1);
}

/// In half precision on CUDA these have kernels of their own, which take slabs of 32 channels and tiles of 16 × 16.
fn narrow_ones_match_their_twin(checks: &Checks) {
    for (shape, outputs) in [([2, 17, 33, 24], 32), ([1, 16, 16, 64], 32), ([3, 5, 18, 32], 56), ([1, 19, 3, 40], 64)] {
        check(checks, Operand::normal, shape, outputs, 1);
    }
}

/// Where cuDNN pads or transposes its operands, these do not fit in its workspace, and the batch is split.
fn a_large_batch_repeats_a_small_one(checks: &Checks) {
    const SHAPE: [usize; 4] = [3, 24, 24, 12];
    const COPIES: usize = 301;
    let pass = |case: &Case<'_>, layer: &Conv3x3, copies: usize| -> Result<_> {
        let (mut numbers, shape) = (Numbers::new(1), [copies * SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[3]]);
        let [x, dy] = [1.0, 0.03].map(|spread| numbers.normal(SHAPE.iter().product(), 0.0, spread).repeat(copies));
        case.device.fill_bytes(&layer.weight.grad(), 0)?;
        let x = case.tensor(&x, shape)?;
        let y = layer.forward(&x)?;
        y.grad.add(&case.device, case.tensor(&dy, shape)?.array)?;
        case.device.rewind(0)?;
        let dx = x.grad.take().expect("the input has a gradient");
        let mean = case.read(&layer.weight.grad())?.iter().map(|total| total / copies as f64).collect();
        Ok([case.read(&y.array)?, case.read(&dx)?, mean])
    };
    for precision in [Precision::F32, Precision::F16] {
        let build = |scope: &Scope| Conv3x3::new(scope, SHAPE[3], SHAPE[3], 1);
        checks.case("a large batch", precision, build, |case, layer| {
            let ([y, dx, dweight], large) = (pass(case, &layer, 1)?, pass(case, &layer, COPIES)?);
            case.expect_close("the output", &large[0], &y.repeat(COPIES), precision);
            case.expect_close("the input's gradient", &large[1], &dx.repeat(COPIES), precision);
            // Half a million terms that repeat also repeat their rounding errors.
            case.expect_close("the weight's gradient", &large[2], &dweight, Precision::F16);
            Ok(())
        });
    }
}
