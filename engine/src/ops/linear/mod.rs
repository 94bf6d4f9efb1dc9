//! A matrix product along the channels: a linear layer, which on channels-last data is also a 1×1 convolution.
//!
//! Saves its input.

pub(super) mod cpu;
mod product;
#[cfg(test)]
mod tests;

use std::rc::Rc;

#[cfg(feature = "gpu")]
pub(crate) use product::Form;
pub(crate) use product::Product;
pub(super) use product::{add_weight_gradient, backproject, mix, project};

use super::pointwise::{Backward, Pointwise};
use super::sum;
use crate::array::Shape;
use crate::device::Device;
use crate::error::Result;
use crate::ledger::Kind;
use crate::params::{Param, Scope, Spec};
use crate::tensor::{Tensor, addend_parts};

/// `x × weightᵀ + bias` along the last side.
#[derive(Clone)]
pub struct Linear {
    module: Rc<str>,
    /// `[outputs, inputs]`.
    weight: Param,
    bias: Option<Param>,
    inputs: usize,
    outputs: usize,
}

impl Linear {
    /// A linear layer without a bias.
    pub fn new(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::with_weight(scope, Spec::uniform("weight", &[outputs, inputs], inputs), inputs)
    }

    /// A linear layer with a bias.
    pub fn biased(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::new(scope, inputs, outputs).with_bias(scope)
    }

    /// A 1×1 convolution without a bias. Only the shape of its weight in a file differs from a linear layer's.
    pub fn conv1x1(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::with_weight(scope, Spec::uniform("weight", &[outputs, inputs, 1, 1], inputs), inputs)
    }

    /// A 1×1 convolution with a bias.
    pub fn biased_conv1x1(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::conv1x1(scope, inputs, outputs).with_bias(scope)
    }

    /// Two layers without biases that share one weight, each with half of its rows. Each gives a contiguous tensor.
    pub fn pair(scope: &Scope, inputs: usize, outputs_each: usize) -> [Self; 2] {
        let both = Self::new(scope, inputs, 2 * outputs_each);
        both.weight.halves().map(|weight| Self { weight, outputs: outputs_each, ..both.clone() })
    }

    pub(super) fn with_weight(scope: &Scope, weight: Spec, inputs: usize) -> Self {
        let outputs = weight.len() / inputs;
        Self { module: scope.path.clone(), weight: scope.declare(weight), bias: None, inputs, outputs }
    }

    fn with_bias(self, scope: &Scope) -> Self {
        Self { bias: Some(scope.declare(Spec::uniform("bias", &[self.outputs], self.inputs))), ..self }
    }

    /// The layer as kernels that can be fused with a batch norm, if there are any for it.
    pub(super) fn pointwise(&self, device: &Device) -> Option<Pointwise> {
        Pointwise::new(device, [self.inputs, self.outputs], &self.weight, self.bias.as_ref())
    }

    /// Charges what follows to this layer, checks its input, and returns the shape of its output.
    #[track_caller]
    pub(super) fn begin(&self, x: &Tensor) -> Result<Shape> {
        x.device.charge(&self.module);
        x.expect_channels(self.inputs)?;
        Ok(x.array.shape().with_channels(self.outputs))
    }

    /// The layer's output, plus `addend`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let (device, shape) = (&x.device, self.begin(x)?);
        let (x_shape, dtype) = (x.array.shape(), x.array.dtype());
        let (addend, addend_grad) = addend_parts(addend, shape)?;
        let y = device.overwriting(addend.as_ref(), shape, dtype, Kind::Activation)?;
        let bias = self.bias.as_ref().map(Param::rounded);
        project(device, &x.array, &self.weight.rounded(), bias.as_ref(), addend.as_ref(), &y)?;

        let (layer, saved, x_grad) = (self.clone(), x.save(), x.grad.clone());
        Ok(device.record(y, move |device, dy| {
            if let Some(pointwise) = layer.pointwise(device).filter(|_| x_grad.is_wanted()) {
                let x = &saved.load(device)?;
                x_grad.accumulate(device, x_shape, dtype, |so_far, dx| {
                    pointwise.backward(device, Backward { dy: &dy, norm_after: None, x, norm_before: None, so_far, dx })
                })?;
                return addend_grad.add(device, dy);
            }
            add_weight_gradient(device, &dy, &saved.load(device)?, &layer.weight.grad())?;
            if let Some(bias) = &layer.bias {
                sum::add_rows_to(device, &dy, &bias.grad())?;
            }
            x_grad.accumulate(device, x_shape, dtype, |so_far, dx| {
                backproject(device, &dy, &layer.weight.rounded(), so_far, dx)
            })?;
            addend_grad.add(device, dy)
        }))
    }
}
