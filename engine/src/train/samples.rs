//! Samples from a safetensors file.

use std::path::Path;

use super::batch;
use super::files::TensorFile;
use crate::error::Result;
use crate::input::{Input, Values};
use crate::params::transpose;
use crate::workload::Workload;

impl TensorFile<'_> {
    /// At most `most` samples of an input, each in the model's order.
    pub fn samples(&self, input: &Input, most: usize) -> Result<Vec<Vec<f32>>> {
        batch::check(input)?;
        let (name, len, row_len) = (input.name, input.len(), input.row_len());
        if input.values == Values::SampleId {
            return Ok((0..batch::SYNTHETIC_SAMPLES.min(most)).map(|index| vec![index as f32; len]).collect());
        }
        let (count, all) = (self.count(input)?, self.values(name)?);
        let sample = |index: usize| {
            let mut sample: Vec<f32> = all.narrow(0, index * len, len)?.to_vec1()?;
            if input.is_image {
                sample = transpose(&sample, row_len, len / row_len);
            }
            match sample.chunks(row_len).find_map(|row| input.values.objection_to(row)) {
                Some(objection) => Err(self.fault(name, objection)),
                None => Ok(sample),
            }
        };
        (0..count.min(most)).map(sample).collect()
    }

    /// How many samples there are, if they have the input's shape. An image may leave out its only channel.
    fn count(&self, input: &Input) -> Result<usize> {
        let mut sides = input.sides.clone();
        if input.is_image {
            sides.rotate_right(1);
        }
        match self.shape(input.name)? {
            [count @ (1..), rest @ ..] if rest == sides || (input.is_image && sides[0] == 1 && rest == &sides[1..]) => {
                Ok(*count)
            }
            shape => {
                let sides: String = sides.iter().flat_map(|side| [", ".into(), side.to_string()]).collect();
                Err(self.fault(input.name, format_args!("has shape {shape:?}, but this config needs [N{sides}]")))
            }
        }
    }
}

impl Values {
    /// What is wrong with the values along one last side.
    pub(super) fn objection_to(self, row: &[f32]) -> Option<String> {
        match self {
            Self::Probability => {
                let value = row.iter().find(|value| !(0.0..=1.0).contains(*value))?;
                Some(format!("holds {value}, but with one class its values run from 0 to 1"))
            }
            Self::Class(count) => {
                let value = row.iter().find(|value| !((0.0..count as f32).contains(*value) && value.fract() == 0.0))?;
                Some(format!("holds {value}, but its classes are the whole numbers from 0 to {}", count - 1))
            }
            Self::Ascending => {
                let pair = row.windows(2).find(|pair| !pair.is_sorted())?;
                Some(format!("holds {} after {}, but its values must ascend along the last side", pair[1], pair[0]))
            }
            Self::Real | Self::SampleId => None,
        }
    }
}

/// Fails with [`Error::File`](crate::Error::File) unless the file holds as many valid samples of each input. It
/// touches no device.
pub fn check_inputs(workload: &dyn Workload, path: &Path) -> Result<()> {
    let (file, mut first) = (TensorFile::open(path)?, None);
    for input in workload.inputs().into_iter().filter(|input| input.values != Values::SampleId) {
        let count = file.samples(&input, usize::MAX)?.len();
        let (first_name, first_count) = *first.get_or_insert((input.name, count));
        if count != first_count {
            return Err(file.fault(input.name, format_args!("has {count} samples, but {first_name} has {first_count}")));
        }
    }
    Ok(())
}
