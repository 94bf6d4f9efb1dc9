//! Checks the caller's samples and writes them into the batch that is already on the device.

use crate::error::{Error, Result};
use crate::input::{Input, Values};
use crate::params::transpose;
use crate::tensor::Tensor;

pub(super) struct Feed {
    /// Each input, with room for a full batch.
    inputs: Vec<(Input, Tensor)>,
    batch: usize,
}

impl Feed {
    pub fn new(inputs: Vec<Input>, tensors: &[Tensor], batch: usize) -> Self {
        Self { inputs: inputs.into_iter().zip(tensors.iter().cloned()).collect(), batch }
    }

    /// How many full batches this many samples make.
    pub fn in_batches(&self, samples: usize) -> f32 {
        (samples as f64 / self.batch as f64) as f32
    }

    /// Returns how many samples there were.
    pub fn upload(&self, samples: impl IntoIterator<Item: AsRef<[Vec<f32>]>>) -> Result<usize> {
        let given: Vec<_> = self.inputs.iter().filter(|(input, _)| input.values != Values::SampleId).collect();
        let mut count = 0;
        for sample in samples {
            let sample = sample.as_ref();
            if count == self.batch {
                let problem = format!("a batch holds at most the plan's {count} samples; pass the rest as another");
                return Err(Error::Failed(problem));
            }
            let fault = |problem| Error::Failed(format!("sample {count} of the batch: {problem}"));
            if sample.len() != given.len() {
                let names: Vec<_> = given.iter().map(|(input, _)| input.name).collect();
                return Err(fault(format!("it has {} part(s), but the model takes {names:?}", sample.len())));
            }
            for ((input, tensor), values) in given.iter().zip(sample) {
                let values = in_model_order(input, values).map_err(|flaw| fault(format!("{} {flaw}", input.name)))?;
                tensor.device.upload(&values, &tensor.array.narrow(count..count + 1))?;
            }
            count += 1;
        }
        if count == 0 {
            return Err(Error::TooSmall("a batch holds at least one sample".into()));
        }
        Ok(count)
    }

    /// Views of the first `count` samples.
    pub fn first(&self, count: usize) -> Vec<Tensor> {
        let first = |full: &Tensor| Tensor::new(&full.device, full.array.narrow(0..count), full.grad.clone());
        self.inputs.iter().map(|(_, full)| first(full)).collect()
    }
}

/// Kernels index by a label without checking it, so none may get past here unchecked.
fn in_model_order(input: &Input, values: &[f32]) -> Result<Vec<f32>, String> {
    let (len, row_len) = (input.len(), input.row_len());
    if values.len() != len {
        let mut sides = input.sides.clone();
        sides.rotate_right(usize::from(input.is_image));
        return Err(format!("has {} values, but its sides {sides:?} make {len}", values.len()));
    }
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        return Err(format!("holds {value}, but its values must be finite"));
    }
    let values = if input.is_image { transpose(values, row_len, len / row_len) } else { values.to_vec() };
    match values.chunks(row_len).find_map(|row| input.values.objection_to(row)) {
        Some(objection) => Err(objection),
        None => Ok(values),
    }
}
