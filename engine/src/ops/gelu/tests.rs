use std::f64::consts::FRAC_1_SQRT_2;

use super::{cpu, gelu};
use crate::testing::twin::{self, Exact};
use crate::testing::{Checks, Operand, SHAPES, on_each_device};

on_each_device!(matches_its_twin);

fn normal_below(x: &Exact) -> twin::Result {
    (x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)
}

fn matches_its_twin(checks: &Checks) {
    for (shape, spread) in SHAPES.into_iter().zip([1.0, 3.0, 100.0].into_iter().cycle()) {
        checks.op(
            "gelu",
            &[Operand::Spread(shape, 0.0, spread)],
            |_| (),
            |(), inputs| gelu(&inputs[0]),
            |inputs, _| &inputs[0] * normal_below(&inputs[0])?,
        );
    }
}

#[test]
fn the_approximation_matches_f64() {
    let points: Vec<_> = (-3000..=3000).map(|step| f64::from(step) / 256.0).collect();
    let exact = twin::values(&normal_below(&twin::exact(&points, &[points.len()]).unwrap()).unwrap()).unwrap();
    for (x, exact) in points.into_iter().zip(exact) {
        assert!((f64::from(cpu::normal(x as f32).0) - exact).abs() < 4e-7, "at {x}");
    }
}
