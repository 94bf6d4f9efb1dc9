use super::{SMOOTHING, Terms};
use crate::array::Array;
use crate::cpu::{self, math};

const TILE_PIXELS: usize = 1024;

/// Turns a pixel's logits into probabilities, and returns its cross-entropy.
fn to_probabilities(z: &mut [f32], mask: f32) -> f32 {
    if let [z] = z {
        let entropy = math::softplus(*z) - *z * mask;
        *z = math::sigmoid(*z);
        return entropy;
    }
    // A class that the model lacks gives a loss that is not a number.
    let own = z.get(mask as isize as usize).copied().unwrap_or(f32::NAN);
    let highest = z.iter().copied().fold(f32::MIN, f32::max);
    z.iter_mut().for_each(|z| *z = math::exp(*z - highest));
    let total: f32 = z.iter().sum();
    z.iter_mut().for_each(|z| *z /= total);
    total.ln() + (highest - own)
}

fn target(mask: f32, class: usize, classes: usize) -> f32 {
    if classes == 1 { mask } else { f32::from(mask as usize == class) }
}

pub(super) fn forward(terms: Terms, logits: &Array, mask: &Array, sums: &Array, loss: &Array) {
    let [batch, height, width, classes] = logits.nhwc();
    let (pixels, logits, mask) = (height * width, logits.view(), mask.view());
    let mut total = 0.0;
    for image in 0..batch {
        let totals = cpu::sum_over_tiles(pixels, TILE_PIXELS, 2 * classes + 1, |range, sums| {
            let range = image * pixels + range.start..image * pixels + range.end;
            for (z, mask) in logits.read_rows(&range, classes).chunks_exact_mut(classes).zip(mask.read(range)) {
                let entropy = to_probabilities(z, mask);
                sums[2 * classes] += entropy * (terms.entropy + terms.focal * (1.0 - math::exp(-entropy)).powi(2));
                for (class, &probability) in z.iter().enumerate() {
                    sums[class] += probability * target(mask, class, classes);
                    sums[classes + class] += probability + target(mask, class, classes);
                }
            }
        });
        let smoothing = f64::from(SMOOTHING);
        let dice: f64 = (0..classes)
            .map(|class| 1.0 - (2.0 * totals[class] + smoothing) / (totals[classes + class] + smoothing))
            .sum();
        total += totals[2 * classes] / pixels as f64 + f64::from(terms.dice) * dice / classes as f64;
        sums.narrow(image..image + 1).view().add(&totals);
    }
    loss.view().write(0, &[(total / batch as f64) as f32]);
}

pub(super) fn backward(terms: Terms, logits: &Array, mask: &Array, sums: &Array, dloss: &Array, dlogits: &Array) {
    let [batch, height, width, classes] = logits.nhwc();
    let (pixels, sums, scale) = (height * width, sums.view().read_all(), dloss.view().read_all()[0] / batch as f32);
    let (logits, mask, dlogits) = (logits.view(), mask.view(), dlogits.view());
    cpu::for_each_tile(batch * pixels, TILE_PIXELS, |range| {
        let (mut tile, mut dprobabilities) = (logits.read_rows(&range, classes), vec![0.0; classes]);
        for ((pixel, z), mask) in range.clone().zip(tile.chunks_exact_mut(classes)).zip(mask.read(range.clone())) {
            let entropy = to_probabilities(z, mask);
            let miss = 1.0 - math::exp(-entropy);
            let dentropy = (terms.entropy + terms.focal * miss * (miss + 2.0 * (1.0 - miss) * entropy)) / pixels as f32;
            let sums = &sums[pixel / pixels * (2 * classes + 1)..];
            for (class, dprobability) in dprobabilities.iter_mut().enumerate() {
                let (above, below) = (2.0 * sums[class] + SMOOTHING, sums[classes + class] + SMOOTHING);
                *dprobability =
                    terms.dice * (above / below - 2.0 * target(mask, class, classes)) / (below * classes as f32);
            }
            let expected: f32 = z.iter().zip(&dprobabilities).map(|(probability, d)| probability * d).sum();
            for (class, (z, dprobability)) in z.iter_mut().zip(&dprobabilities).enumerate() {
                *z = scale * (*z * (dprobability - expected) + dentropy * (*z - target(mask, class, classes)));
            }
        }
        dlogits.write(range.start * classes, &tile);
    });
}
