use crate::ops::{BatchNormSilu, Linear};
use crate::tape::Pass;
use crate::testing::twin::{self, Exact, Weights};
use crate::testing::{Checks, Numbers, Operand, on_each_device};
use crate::{Precision, Scope, Tensor};

on_each_device!(after_a_product_matches_its_twin, between_products_matches_its_twin, keeps_the_same_statistics);

/// Each pair of fused kernels with all of its lanes and with some idle, several tiles to a block, and two widths that
/// have no fused kernels.
const CASES: [([usize; 4], usize); 12] = [
    ([2, 19, 21, 32], 32),
    ([3, 1, 5, 8], 24),
    ([2, 13, 18, 32], 64),
    ([1, 9, 7, 24], 40),
    ([1, 17, 23, 64], 32),
    ([1, 17, 23, 64], 64),
    ([2, 6, 10, 48], 56),
    ([2, 13, 18, 64], 128),
    ([1, 9, 7, 40], 72),
    ([1, 17, 11, 128], 64),
    ([1, 9, 7, 12], 20),
    ([1, 9, 7, 128], 136),
];

fn layers(scope: &Scope, channels: usize, hidden: usize) -> (Linear, BatchNormSilu) {
    (Linear::conv1x1(&scope.sub("first"), channels, hidden), BatchNormSilu::new(scope, hidden))
}

fn twin_of_first_two(x: &Exact, weights: &Weights) -> twin::Result {
    twin::batch_norm_silu(&twin::project(x, &weights["first.weight"])?, weights)
}

fn after_a_product_matches_its_twin(checks: &Checks) {
    for (index, (shape, outputs)) in CASES.into_iter().enumerate() {
        let operands = [Operand::Spread(shape, 0.5, 2.0), Operand::normal([shape[0], shape[1], shape[2], outputs])];
        checks.op(
            &format!("a product to {outputs} and a norm"),
            &operands[..1 + index % 2],
            |scope| layers(scope, shape[3], outputs),
            |(linear, norm), mut inputs| norm.forward_after(&linear, inputs.remove(0), inputs.pop()),
            |inputs, weights| twin::plus(twin_of_first_two(&inputs[0], weights)?, inputs.get(1)),
        );
    }
}

fn between_products_matches_its_twin(checks: &Checks) {
    for (shape, hidden) in CASES {
        checks.op(
            &format!("a residual through {hidden} channels"),
            &[Operand::Spread(shape, 0.5, 2.0)],
            |scope| (layers(scope, shape[3], hidden), Linear::biased_conv1x1(&scope.sub("second"), hidden, shape[3])),
            |((first, norm), second), mut x: Vec<Tensor>| {
                norm.forward_between([&first, &second], x[0].clone(), x.pop())
            },
            |inputs, weights| {
                let product = twin::project(&twin_of_first_two(&inputs[0], weights)?, &weights["second.weight"])?;
                product.broadcast_add(&weights["second.bias"])? + &inputs[0]
            },
        );
    }
}

/// The running statistics after a training pass, and what evaluation then gives, are those of the layers one by one.
fn keeps_the_same_statistics(checks: &Checks) {
    let (shape, hidden, precision) = ([2, 19, 21, 32], 64, Precision::F16);
    let x = Numbers::new(1).normal(shape.iter().product(), 3.0, 2.0);
    let build = |scope: &Scope| (layers(scope, 32, hidden), Linear::biased_conv1x1(&scope.sub("second"), hidden, 32));
    let mut unfused: Vec<Vec<f64>> = Vec::new();
    for is_fused in [false, true] {
        checks.case("training and then evaluating", precision, build, |case, ((first, norm), second)| {
            let run = || match (is_fused, case.tensor(&x, shape)?) {
                (true, x) => norm.forward_between([&first, &second], x, None),
                (false, x) => second.forward(&norm.forward(first.forward(&x, None)?, None)?, None),
            };
            case.device.tape().during(Pass::Forget, run)?;
            let evaluated = case.device.tape().during(Pass::Evaluate, run)?.array;
            let found = [norm.running_mean.value(), norm.running_var.value(), evaluated];
            for (index, what) in ["the running mean", "the running variance", "the output"].into_iter().enumerate() {
                match case.read(&found[index])? {
                    values if is_fused => case.expect_close(what, &values, &unfused[index], precision),
                    values => unfused.push(values),
                }
            }
            Ok(())
        });
    }
}
