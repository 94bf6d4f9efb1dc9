use super::Linear;
use crate::testing::{Checks, Operand, SHAPES, on_each_device, twin};
use crate::{Scope, Tensor};

on_each_device!(
    matches_its_twin,
    a_narrow_weight_matches_its_twin,
    a_large_weight_matches_its_twin,
    a_pair_shares_one_weight
);

fn check(checks: &Checks, build: fn(&Scope, usize, usize) -> Linear, shape: [usize; 4], outputs: usize, adds: bool) {
    let operands = [shape, [shape[0], shape[1], shape[2], outputs]].map(Operand::normal);
    checks.op(
        &format!("linear to {outputs}"),
        &operands[..1 + usize::from(adds)],
        |scope| build(scope, shape[3], outputs),
        |layer, mut inputs| layer.forward(&inputs.remove(0), inputs.pop()),
        |inputs, weights| {
            let y = twin::plus(twin::project(&inputs[0], &weights["weight"])?, inputs.get(1))?;
            weights.get("bias").map_or_else(|| Ok(y.clone()), |bias| y.broadcast_add(bias))
        },
    );
}

fn matches_its_twin(checks: &Checks) {
    for (shape, outputs) in SHAPES.into_iter().zip([5, 300, 16, 12, 3, 40, 72, 1]) {
        for adds in [false, true] {
            check(checks, Linear::new, shape, outputs, adds);
            check(checks, Linear::biased_conv1x1, shape, outputs, adds);
        }
    }
}

/// In half precision on CUDA, one kernel finds all the gradients of these.
fn a_narrow_weight_matches_its_twin(checks: &Checks) {
    for (inputs, outputs) in [(8, 32), (32, 64), (64, 24), (56, 64), (64, 128), (128, 64), (72, 8)] {
        check(checks, Linear::biased, [2, 13, 11, inputs], outputs, inputs > outputs);
    }
}

/// The CPU takes these in blocks, of which the last on each side is short.
fn a_large_weight_matches_its_twin(checks: &Checks) {
    check(checks, Linear::biased, [1, 3, 90, 264], 520, true);
    check(checks, Linear::biased, [1, 1, 5, 513], 257, false);
}

/// The second half of a weight starts at any address.
fn a_pair_shares_one_weight(checks: &Checks) {
    for (inputs, outputs) in [(3, 5), (6, 9), (12, 1), (16, 32)] {
        checks.op(
            &format!("a pair to {outputs}"),
            &[Operand::normal([2, 5, 7, inputs]); 2],
            |scope| Linear::pair(scope, inputs, outputs),
            |[first, second], x: Vec<Tensor>| second.forward(&x[1], Some(first.forward(&x[0], None)?)),
            |x, weights| {
                twin::sum(x.iter().zip(weights["weight"].chunk(2, 0)?).map(|(x, half)| twin::project(x, &half)))
            },
        );
    }
}
