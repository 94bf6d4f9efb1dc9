//! Checks the caller's samples and writes them into the batch that is already on the device.

use rayon::prelude::*;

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

    /// Returns how many samples there were.
    pub fn upload(&self, batch: impl IntoIterator<Item: AsRef<[Vec<f32>]>>) -> Result<usize> {
        let batch: Vec<_> = batch.into_iter().take(self.batch.saturating_add(1)).collect();
        if batch.is_empty() {
            return Err(Error::TooSmall("a batch holds at least one sample".into()));
        }
        if batch.len() > self.batch {
            let problem = format!("a batch holds at most the plan's {} samples; pass the rest as another", self.batch);
            return Err(Error::Failed(problem));
        }
        let given = self.inputs.iter().filter(|(input, _)| input.values != Values::SampleId);
        let (inputs, tensors): (Vec<_>, Vec<_>) = given.map(|(input, tensor)| (input, tensor)).unzip();
        let samples: Vec<_> = batch.iter().map(AsRef::as_ref).enumerate().collect();
        // One thread would take longer over a sample than a GPU takes to train on it.
        for few in samples.chunks(rayon::current_num_threads()) {
            let prepared: Vec<_> = few.par_iter().map(|&(index, sample)| (index, prepare(&inputs, sample))).collect();
            for (index, parts) in prepared {
                let parts = parts.map_err(|flaw| Error::Failed(format!("sample {index} of the batch: {flaw}")))?;
                for (tensor, values) in tensors.iter().zip(parts) {
                    tensor.device.upload(&values, &tensor.array.narrow(index..index + 1))?;
                }
            }
        }
        Ok(batch.len())
    }
}

fn prepare(inputs: &[&Input], sample: &[Vec<f32>]) -> Result<Vec<Vec<f32>>, String> {
    if sample.len() != inputs.len() {
        let names: Vec<_> = inputs.iter().map(|input| input.name).collect();
        return Err(format!("it has {} part(s), but the model takes {names:?}", sample.len()));
    }
    let parts = inputs.iter().zip(sample);
    parts
        .map(|(input, values)| in_model_order(input, values).map_err(|flaw| format!("{} {flaw}", input.name)))
        .collect()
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
