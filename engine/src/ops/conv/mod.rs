//! A dense 3×3 convolution with padding 1 and no bias.
//!
//! Saves its input.

mod cpu;
mod narrow;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use super::{linear, sum};
use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Launch, LaunchWork, VECTOR};
use crate::ledger::Kind;
use crate::params::{Param, Scope, Spec};
use crate::tensor::Tensor;

/// Which of a convolution's three arrays is written, from the other two. For `Input` and `Weight`, the array written
/// and `output` are gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wanted {
    Output,
    Input,
    Weight,
}

#[derive(Clone, Copy)]
pub(crate) struct Convolution<'a> {
    pub wanted: Wanted,
    pub stride: usize,
    pub input: &'a Array,
    pub weight: &'a Array,
    pub output: &'a Array,
}

impl Convolution<'_> {
    fn operations(&self) -> usize {
        2 * self.output.len() * 9 * self.input.channels()
    }

    fn by_cudnn(&self, device: &Device, workspace: &Array) -> Result<()> {
        let Self { wanted, stride, input, weight, output } = *self;
        let name = match wanted {
            Wanted::Output => "cudnn_forward",
            Wanted::Input => "cudnn_input_gradient",
            Wanted::Weight => "cudnn_weight_gradient",
        };
        let work = || LaunchWork {
            is_aligned: [input, output].iter().all(|array| array.channels().is_multiple_of(VECTOR)),
            operations: self.operations(),
            sizes: vec![input.channels(), output.channels(), stride.pow(3)],
            ..LaunchWork::on(name, input.dtype(), [input, weight, output])
        };
        device.launch(work, |gpu| gpu.convolve(self, workspace))
    }
}

#[derive(Clone)]
pub struct Conv3x3 {
    module: Rc<str>,
    /// `[outputs, 3, 3, inputs]`.
    weight: Param,
    inputs: usize,
    outputs: usize,
    stride: usize,
}

impl Conv3x3 {
    pub fn new(scope: &Scope, inputs: usize, outputs: usize, stride: usize) -> Self {
        let weight = Spec::uniform("weight", &[outputs, inputs, 3, 3], 9 * inputs).transposed(inputs, 9);
        Self { module: scope.path.clone(), weight: scope.declare(weight), inputs, outputs, stride }
    }

    /// `x` may also be a model's input, which is f32 in every precision.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let device = &x.device;
        device.charge(&self.module);
        let [batch, height, width, channels] = x.expect_images()?;
        let is_input = !x.grad.is_wanted() && x.array.dtype() == Precision::F32 && channels == self.inputs;
        if !is_input {
            x.expect_channels(self.inputs)?;
        }
        let (stride, dtype) = (self.stride, device.precision());
        let y = device.empty(
            [batch, height.div_ceil(stride), width.div_ceil(stride), self.outputs],
            dtype,
            Kind::Activation,
        )?;
        run(
            device,
            Convolution { wanted: Wanted::Output, stride, input: &x.array, weight: &self.weight.rounded(), output: &y },
        )?;

        let (weight, saved, x_grad, x_shape) = (self.weight.clone(), x.save(), x.grad.clone(), x.array.shape());
        Ok(device.record(y, move |device, dy| {
            let output = &dy;
            run(
                device,
                Convolution {
                    wanted: Wanted::Weight,
                    stride,
                    input: &saved.load(device)?,
                    weight: &weight.grad(),
                    output,
                },
            )?;
            if x_grad.is_wanted() {
                let dx = device.empty(x_shape, dtype, Kind::Gradient)?;
                run(
                    device,
                    Convolution { wanted: Wanted::Input, stride, input: &dx, weight: &weight.rounded(), output },
                )?;
                x_grad.add(device, dx)?;
            }
            Ok(())
        }))
    }
}

/// A weight's gradient is f32, and is added to.
fn run(device: &Device, convolution: Convolution<'_>) -> Result<()> {
    let Convolution { wanted, input, weight, output, .. } = convolution;
    if device.target() == Target::Cpu {
        return device.on_cpu(|| cpu::run(convolution));
    }
    if narrow::suits(convolution) {
        return narrow::run(device, convolution);
    }
    // cuDNN would pad an image's few channels to eight, and cannot round f32 on the way in.
    if wanted != Wanted::Input && (input.channels() < 8 || input.dtype() != output.dtype()) {
        return through_patches(device, convolution);
    }
    let workspace = workspace(device, convolution)?;
    if wanted != Wanted::Weight {
        return convolution.by_cudnn(device, &workspace);
    }
    let part = device.empty(weight.shape(), output.dtype(), Kind::Scratch)?;
    Convolution { weight: &part, ..convolution }.by_cudnn(device, &workspace)?;
    sum::add_up(device, &part, Some(weight), weight)
}

/// Where cuDNN has no kernel for the layout, it pads or transposes its operands into the workspace. The batch can be
/// split until those fit, but an image cannot.
fn workspace(device: &Device, Convolution { input, weight, output, .. }: Convolution<'_>) -> Result<Array> {
    let is_native =
        output.dtype() != Precision::F32 && [input, output].iter().all(|array| array.channels().is_multiple_of(8));
    let padded_image = |array: &Array| array.rows() / array.shape()[0] * array.channels().next_multiple_of(8);
    let floats = 4 * weight.len() + if is_native { 0 } else { 2 * (padded_image(input) + padded_image(output)) };
    let shared = device.workspace()?;
    if floats <= shared.len() { Ok(shared) } else { device.empty([floats], Precision::F32, Kind::Scratch) }
}

/// Lays each pixel's 3×3 patch out as a row, which makes the convolution a linear layer. Rows of patches and of
/// weights are padded with zeros to whole vectors, which cuBLAS's fast kernels need.
fn through_patches(
    device: &Device,
    Convolution { wanted, stride, input, weight, output }: Convolution<'_>,
) -> Result<()> {
    let ([_, height, width, channels], [_, out_height, out_width, outputs]) = (input.nhwc(), output.nhwc());
    let (dtype, len, padded_len) = (output.dtype(), 9 * channels, (9 * channels).next_multiple_of(8));
    let patches = device.empty([output.rows(), padded_len], dtype, Kind::Scratch)?;
    let name = if input.dtype() == Precision::F32 { "conv_patches_of_input" } else { "conv_patches" };
    let geometry = [height, width, channels, out_height, out_width, stride];
    Launch::lanes(name, &patches, VECTOR, output.rows())
        .run(device, &[input, &geometry, &output.rows(), &padded_len, &patches])?;

    let padded = device.zeros([outputs, padded_len], weight.dtype(), Kind::Scratch)?;
    let repack = |name, from: &Array, to: &Array| {
        Launch::over(name, dtype, weight.len()).run(device, &[from, &weight.len(), &len, &padded_len, to])
    };
    if wanted == Wanted::Weight {
        linear::add_weight_gradient(device, output, &patches, &padded)?;
        return repack("conv_add_unpadded", &padded, weight);
    }
    repack("conv_pad", weight, &padded)?;
    linear::project(device, &patches, &padded, None, None, output)
}
