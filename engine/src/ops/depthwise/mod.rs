//! A depthwise 3×3 convolution with padding 1: plain, or with a bias and SiLU.
//!
//! Saves its input. With SiLU, its output is made again rather than saved.

pub(super) mod cpu;
mod sizes;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use sizes::{COMPUTED_BYTES, COPIED_BYTES, SLAB_BYTES, TILE_COLUMNS, TILE_ROWS};

use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Launch, THREADS};
use crate::ledger::Kind;
use crate::params::{Param, Scope, Spec};
use crate::tensor::Tensor;

#[derive(Clone)]
pub struct Depthwise3x3 {
    module: Rc<str>,
    /// `[9, channels]`.
    weight: Param,
    /// SiLU comes with it.
    bias: Option<Param>,
    channels: usize,
}

impl Depthwise3x3 {
    pub fn new(scope: &Scope, channels: usize) -> Self {
        let weight = scope.declare(Spec::uniform("weight", &[channels, 1, 3, 3], 9).transposed(channels, 9));
        Self { module: scope.path.clone(), weight, bias: None, channels }
    }

    pub fn with_bias_and_silu(scope: &Scope, channels: usize) -> Self {
        let layer = Self::new(scope, channels);
        Self { bias: Some(scope.declare(Spec::uniform("bias", &[channels], 9))), ..layer }
    }

    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let device = &x.device;
        device.charge(&self.module);
        x.expect_images()?;
        x.expect_channels(self.channels)?;
        let y = self.output(device, &x.array)?;

        let (layer, saved) = (self.clone(), x.save());
        let x_grad = x.grad.or_discarded();
        let y = device.record(y, move |device, mut dy| {
            let x = saved.load(device)?;
            if layer.bias.is_some() {
                let before_silu = device.overwriting(Some(&dy), x.shape(), x.dtype(), Kind::Gradient)?;
                layer.convolve(device, &x, Some(&dy), &before_silu)?;
                dy = before_silu;
            }
            x_grad.accumulate(device, x.shape(), x.dtype(), |so_far, dx| layer.backward(device, &x, &dy, so_far, dx))
        });
        if self.bias.is_none() {
            return Ok(y);
        }
        let (layer, saved) = (self.clone(), x.save());
        Ok(y.recomputed_by(move |device| layer.output(device, &saved.clone().load(device)?)))
    }

    fn output(&self, device: &Device, x: &Array) -> Result<Array> {
        let y = device.empty_like(x, Kind::Activation)?;
        self.convolve(device, x, None, &y).map(|()| y)
    }

    /// Writes the output or, given its gradient `dy`, the gradient before SiLU.
    fn convolve(&self, device: &Device, x: &Array, dy: Option<&Array>, out: &Array) -> Result<()> {
        let (weight, bias) = (self.weight.value(), self.bias.as_ref().map(Param::value));
        match device.target() {
            Target::Cpu => device.on_cpu(|| cpu::forward(x, &weight.view().read_all(), bias.as_ref(), dy, out)),
            Target::Cuda => {
                by_tiles("depthwise_forward", x).run(device, &[x, &x.nhwc(), &weight, &bias.as_ref(), &dy, out])
            }
        }
    }

    fn backward(&self, device: &Device, x: &Array, dy: &Array, so_far: Option<&Array>, dx: &Array) -> Result<()> {
        let (weight, dweight, dbias) = (self.weight.value(), self.weight.grad(), self.bias.as_ref().map(Param::grad));
        match device.target() {
            Target::Cpu => device.on_cpu(|| {
                let totals = cpu::backward(x, &weight.view().read_all(), dy, so_far, dx);
                let (for_weight, for_bias) = totals.split_at(dweight.len());
                dweight.view().add(for_weight);
                dbias.inspect(|dbias| dbias.view().add(for_bias));
            }),
            Target::Cuda => by_tiles("depthwise_backward", x)
                .run(device, &[x, dy, &x.nhwc(), &weight, &so_far, dx, &dweight, &dbias.as_ref()]),
        }
    }
}

fn by_tiles(name: &'static str, x: &Array) -> Launch {
    let [batch, height, width, channels] = x.nhwc();
    let tiles = batch * height.div_ceil(TILE_ROWS) * width.div_ceil(TILE_COLUMNS);
    let pixel_bytes = channels * x.dtype().size();
    let launch = Launch::grid(name, x.dtype(), [tiles, pixel_bytes.div_ceil(SLAB_BYTES), 1], THREADS);
    Launch { block: [SLAB_BYTES / COMPUTED_BYTES, TILE_COLUMNS], strides: true, ..launch }
        .aligned(pixel_bytes.is_multiple_of(COPIED_BYTES))
}
