use super::Loss;
use crate::Precision;
use crate::tape::Grad;
use crate::tensor::Tensor;
use crate::testing::twin::{self, Exact};
use crate::testing::{Checks, Operand, on_each_device};

on_each_device!(matches_its_twin, a_class_out_of_range_is_not_a_number);

/// Each class's probability and target, and each pixel's cross-entropy.
fn per_pixel(logits: &Exact, mask: &Exact) -> twin::Result<[Exact; 3]> {
    let classes = logits.dim(3)?;
    if classes == 1 {
        return Ok([twin::sigmoid(logits)?, mask.clone(), (twin::softplus(logits)? - (logits * mask)?)?]);
    }
    let labels = twin::values(mask)?;
    let target = twin::matrix(labels.len(), classes, |pixel, class| f64::from(labels[pixel] == class as f64))?;
    let (target, total) = (target.reshape(logits.shape())?, logits.exp()?.sum_keepdim(3)?);
    let entropy = (total.log()? - (logits * &target)?.sum_keepdim(3)?)?;
    Ok([logits.exp()?.broadcast_div(&total)?, target, entropy])
}

fn plain(loss: Loss, logits: &Exact, mask: &Exact) -> twin::Result {
    let [probability, target, entropy] = per_pixel(logits, mask)?;
    let (overlap, total) = ((&probability * &target)?.sum((1, 2))?, (probability + target)?.sum((1, 2))?);
    let dice = (1.0 - (overlap.affine(2.0, 1e-5)? / (total + 1e-5)?)?)?.mean_all()?;
    let value = match loss {
        Loss::DiceCe => dice + entropy.mean_all()?,
        Loss::Dice => Ok(dice),
        Loss::Ce => entropy.mean_all(),
        Loss::Focal => ((1.0 - entropy.neg()?.exp()?)?.sqr()? * entropy)?.mean_all(),
    };
    value?.reshape(1)
}

fn check(checks: &Checks, loss: Loss, [batch, height, width, classes]: [usize; 4], spread: f64) {
    checks.op(
        &format!("{loss:?}"),
        &[
            Operand::Spread([batch, height, width, classes], 0.0, spread),
            Operand::Mask([batch, height, width, 1], classes),
        ],
        |_| loss,
        |loss, inputs| loss.of(&inputs[0], &inputs[1]),
        |inputs, _| plain(loss, &inputs[0], &inputs[1]),
    );
}

fn matches_its_twin(checks: &Checks) {
    for loss in [Loss::DiceCe, Loss::Dice, Loss::Ce, Loss::Focal] {
        for shape in
            [[1, 1, 1, 1], [3, 1, 5, 2], [2, 53, 47, 1], [2, 47, 45, 3], [3, 9, 7, 20], [1, 5, 4, 300], [300, 1, 2, 3]]
        {
            check(checks, loss, shape, 2.0);
        }
        // Logits whose exponentials overflow in f32.
        check(checks, loss, [2, 19, 17, 1], 50.0);
        check(checks, loss, [2, 19, 17, 4], 50.0);
    }
}

fn a_class_out_of_range_is_not_a_number(checks: &Checks) {
    for class in [3.0, -1.0, 1e9] {
        checks.case(
            &format!("class {class}"),
            Precision::F32,
            |_| Loss::DiceCe,
            |case, loss| {
                let mask = case.array(&[0.0, class], [1, 1, 2, 1], Precision::F32)?;
                let mask = Tensor::new(&case.device, mask, Grad::unwanted());
                let found = case.read(&loss.of(&case.tensor(&[0.0; 6], [1, 1, 2, 3])?, &mask)?.array)?;
                if found.iter().any(|loss| !loss.is_nan()) {
                    case.fault(format_args!("the loss is {found:?}"));
                }
                Ok(())
            },
        );
    }
}
