//! The distortion loss of Mip-NeRF 360, from samples straight to one number, in f32.
//!
//! With midpoints in order, a sample's weighted distance to those before it is `m·Σw − Σwm`, from two running sums. The
//! loss needs that, and its gradient needs the same from the other end too. It saves its inputs and nothing else.

mod cpu;
mod sizes;
#[cfg(test)]
mod tests;

use sizes::{SAMPLES_PER_THREAD, SPAN};

use super::general::{reduce, result};
use crate::Precision::F32;
use crate::array::Array;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Target;
use crate::launch::{Argument, Launch, THREADS, Words, longs};
use crate::ledger::Kind;
use crate::tensor::Tensor;

/// The mean over rays of `Σ interval·w² / 3 + Σᵢⱼ wᵢwⱼ|mᵢ − mⱼ|`, in time and memory linear in the samples.
///
/// The tensors are f32 and have one shape, whose last side runs along a ray. The midpoints must ascend along it. Only
/// the weights get a gradient.
#[track_caller]
pub fn distortion(weights: &Tensor, midpoints: &Tensor, intervals: &Tensor) -> Result<Tensor> {
    loss(weights, [midpoints, intervals], None, weights.array.rows())
}

/// [`distortion`] for rays of different lengths, whose samples follow one another.
///
/// A ray is a run of equal `ray_ids`. An id need only differ from the one before it, so ids may repeat where f32 would
/// run out of whole numbers. The mean is over `rays`, which counts those without a sample too.
#[track_caller]
pub fn flat_distortion(
    weights: &Tensor,
    midpoints: &Tensor,
    intervals: &Tensor,
    ray_ids: &Tensor,
    rays: usize,
) -> Result<Tensor> {
    loss(weights, [midpoints, intervals], Some(ray_ids), rays)
}

#[track_caller]
fn loss(weights: &Tensor, [midpoints, intervals]: [&Tensor; 2], ids: Option<&Tensor>, rays: usize) -> Result<Tensor> {
    let device = &weights.device;
    device.charge(&"loss".into());
    let refusal = |reason: String| Err(Error::Failed(format!("distortion in {}: {reason}", device.owner())));
    let named = [("weights", weights), ("midpoints", midpoints), ("intervals", intervals)];
    for (name, tensor) in named.into_iter().chain(ids.map(|ids| ("ray ids", ids))) {
        tensor.expect_contiguous()?;
        let (shape, dtype) = (tensor.shape(), tensor.array.dtype());
        if shape != weights.shape() || dtype != F32 {
            return refusal(format!("the {name} are {shape:?} {dtype}, not {:?} f32", weights.shape()));
        }
        if name != "weights" && tensor.grad.is_wanted() {
            return refusal(format!("the {name} want a gradient, but only the weights get one"));
        }
    }
    if rays == 0 {
        return refusal("the mean is over at least one ray".into());
    }

    let samples = Samples {
        weights: weights.array.clone(),
        midpoints: midpoints.array.clone(),
        intervals: intervals.array.clone(),
        ids: ids.map(|ids| ids.array.clone()),
    };
    let (share, grad) = ((rays as f64).recip() as f32, weights.grad.clone());
    let losses = device.empty([samples.items()], F32, Kind::Scratch)?;
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::forward(&samples, &losses)),
        Target::Cuda => samples.launch(device, ["distortion_rays", "distortion_flat"], &[&losses]),
    }?;
    let loss = device.empty([1], F32, Kind::Activation)?;
    reduce(device, (&losses, None), share, None, &loss)?;

    Ok(result(device, loss, grad.is_wanted(), move |device, dloss| {
        grad.accumulate(device, samples.weights.shape(), F32, |so_far, dweights| match device.target() {
            Target::Cpu => device.on_cpu(|| cpu::backward(&samples, share, &dloss, so_far, dweights)),
            Target::Cuda => {
                let kernels = ["distortion_rays_backward", "distortion_flat_backward"];
                samples.launch(device, kernels, &[&share, &dloss, &so_far, dweights])
            }
        })
    }))
}

struct Samples {
    weights: Array,
    midpoints: Array,
    intervals: Array,
    /// Without them, a ray is a row.
    ids: Option<Array>,
}

impl Samples {
    /// Rays or, of flattened samples, spans.
    fn items(&self) -> usize {
        if self.ids.is_some() { self.weights.len().div_ceil(SPAN) } else { self.weights.rows() }
    }

    /// Up to a warp shares an item, and a thread takes four samples at a time.
    fn launch(&self, device: &Device, [of_rows, flat]: [&'static str; 2], rest: &[&dyn Argument]) -> Result<()> {
        let (name, width) = match self.ids {
            Some(_) => (flat, 32),
            None => (of_rows, self.weights.channels().div_ceil(SAMPLES_PER_THREAD).min(32).next_power_of_two()),
        };
        let launch = Launch { block: [width, THREADS / width], ..Launch::over(name, F32, self.items() * width) };
        launch.run(device, &[&[self as &dyn Argument], rest].concat())
    }
}

impl Argument for Samples {
    fn words(&self) -> Words {
        let Self { weights, midpoints, intervals, ids } = self;
        let addresses = [Some(weights), Some(midpoints), Some(intervals), ids.as_ref()];
        let addresses = addresses.map(|array| array.map_or(0, Array::address));
        longs(addresses.into_iter().chain([weights.len(), weights.channels(), self.items()]))
    }

    fn arrays(&self) -> Vec<&Array> {
        [&self.weights, &self.midpoints, &self.intervals].into_iter().chain(&self.ids).collect()
    }
}
