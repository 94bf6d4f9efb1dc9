//! The Dice score of predicted masks.

/// A mean over each image and each class in it, true or predicted. The background does not count.
#[derive(Default)]
pub struct Dice {
    total: f64,
    count: usize,
}

impl Dice {
    pub fn add(&mut self, predicted: &[usize], truth: &[f32], labels: usize) {
        let (mut overlaps, mut areas) = (vec![0usize; labels], vec![0usize; labels]);
        for (&predicted, &truth) in predicted.iter().zip(truth) {
            areas[predicted] += 1;
            areas[truth as usize] += 1;
            overlaps[predicted] += usize::from(predicted == truth as usize);
        }
        for (overlap, area) in overlaps.into_iter().zip(areas).skip(1).filter(|&(_, area)| area > 0) {
            self.total += 2.0 * overlap as f64 / area as f64;
            self.count += 1;
        }
    }

    /// 1 if there was nothing to find and nothing was found.
    pub fn mean(&self) -> f64 {
        if self.count == 0 { 1.0 } else { self.total / self.count as f64 }
    }
}
