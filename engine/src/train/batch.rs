//! A batch of one input on the device: a few samples from a file or a seeded generator, repeated to its size.

use rand::Rng;
use rand_distr::StandardNormal;

use crate::Precision;
use crate::array::{MAX_RANK, Shape};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::input::{Input, Maker, Values};
use crate::ledger::{Kind, Owner};
use crate::tape::Grad;
use crate::tensor::Tensor;

/// Drawing every sample of a large batch would take the host longer than the trial takes a GPU.
pub(crate) const SYNTHETIC_SAMPLES: usize = 8;

pub(crate) fn synthetic_sample(input: &Input, index: usize, rng: &mut impl Rng) -> Vec<f32> {
    if let Some(Maker(make)) = &input.maker {
        let mut sample: Vec<f32> = (0..input.len()).map(|_| rng.random()).collect();
        make(index, &mut sample);
        return sample;
    }
    let draw = |_| match input.values {
        Values::Real => rng.sample(StandardNormal),
        Values::Probability => f32::from(rng.random::<bool>()),
        Values::Class(count) => rng.random_range(0..count) as f32,
        Values::Ascending => rng.random(),
        Values::SampleId => index as f32,
    };
    let mut sample: Vec<f32> = (0..input.len()).map(draw).collect();
    if input.values == Values::Ascending {
        sample.chunks_mut(input.row_len()).for_each(|row| row.sort_by(f32::total_cmp));
    }
    sample
}

/// Refuses an input that no array can hold.
pub(super) fn check(input: &Input) -> Result<()> {
    let Input { name, sides, values, .. } = input;
    if sides.len() >= MAX_RANK || sides.contains(&0) {
        return Err(Error::Failed(format!(
            "input {name} has sides {sides:?}; a sample has at most {} sides, each at least 1",
            MAX_RANK - 1
        )));
    }
    // Past 2²⁴, f32 skips whole numbers.
    match values {
        Values::Class(count) if !(1..=1 << f32::MANTISSA_DIGITS).contains(count) => {
            Err(Error::Failed(format!("input {name} has {count} classes; it can have from 1 to 2^24")))
        }
        _ => Ok(()),
    }
}

/// `sample(index)` gives each of the first `distinct` samples in turn, in the model's order.
pub(crate) fn fill(
    device: &Device,
    input: &Input,
    batch: usize,
    distinct: usize,
    mut sample: impl FnMut(usize) -> Result<Vec<f32>>,
) -> Result<Tensor> {
    check(input)?;
    device.set_owner(Owner { module: input.name.into(), line: input.line });
    let array = device.empty(Shape::new(&[&[batch], &input.sides[..]].concat()), Precision::F32, Kind::Activation)?;
    if device.has_data() {
        let mut filled = distinct.min(batch);
        for index in 0..filled {
            let sample = sample(index)?;
            // Kernels index by classes, and a workload's own samples have passed no other check.
            if let Some(objection) = sample.chunks(input.row_len()).find_map(|row| input.values.objection_to(row)) {
                return Err(Error::Failed(format!("sample {index} of input {} {objection}", input.name)));
            }
            device.upload(&sample, &array.narrow(index..index + 1))?;
        }
        while filled < batch {
            let count = filled.min(batch - filled);
            device.copy(&array.narrow(0..count), &array.narrow(filled..filled + count))?;
            filled += count;
        }
    }
    Ok(Tensor::new(device, array, if input.wants_gradient { Grad::wanted() } else { Grad::unwanted() }))
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;
    use crate::Hardware;

    fn batch_of(input: &Input, batch: usize) -> Result<Vec<f32>> {
        let (device, mut rng) = (Device::new(&Hardware::cpu(), Precision::F16), rand_pcg::Pcg64Mcg::seed_from_u64(0));
        let tensor = fill(&device, input, batch, 3, |index| Ok(synthetic_sample(input, index, &mut rng)))?;
        device.download(&tensor.array)
    }

    #[test]
    fn synthetic_samples_are_what_the_input_says() -> Result<()> {
        assert_eq!(batch_of(&Input::new("id", &[], Values::SampleId), 5)?, [0.0, 1.0, 2.0, 0.0, 1.0]);
        let rows = batch_of(&Input::new("rows", &[2, 9], Values::Ascending), 1)?;
        assert!(rows.chunks(9).all(<[f32]>::is_sorted) && !rows.is_sorted(), "{rows:?}");
        let own = Input::new("own", &[2], Values::Real).with_samples(|index, values| values.fill(-(index as f32)));
        assert_eq!(batch_of(&own, 2)?, [0.0, 0.0, -1.0, -1.0]);
        Ok(())
    }

    #[test]
    fn bad_inputs_are_refused() {
        let labels = Input::new("x", &[2], Values::Class(2)).with_samples(|index, values| values.fill(index as f32));
        for (input, words) in [
            (Input::new("x", &[1; 5], Values::Real), "at most 4 sides"),
            (Input::new("x", &[3, 0], Values::Real), "each at least 1"),
            (Input::new("x", &[3], Values::Class(0)), "has 0 classes"),
            (Input::new("x", &[usize::MAX, 2], Values::Real), "more bytes than can be addressed"),
            (labels, "sample 2 of input x holds 2"),
        ] {
            let message = batch_of(&input, 4).unwrap_err().to_string();
            assert!(message.contains(words), "{words:?} is not in {message:?}");
        }
    }
}
