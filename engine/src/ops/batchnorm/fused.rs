//! Batch norm together with the 1×1 products around it. Where there are no fused kernels, the layers run one by one.
//!
//! Saves the first product's input and output. Neither the gradient before the norm nor, between two products, the
//! norm's output is ever written.

#[cfg(test)]
mod tests;

use super::{BatchNormSilu, finish_on_cuda, remade_from};
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::ledger::Kind;
use crate::ops::Linear;
use crate::ops::pointwise::{Backward, Norm, NormGradient, Pointwise};
use crate::tape::Grad;
use crate::tensor::{Saved, Tensor, addend_parts};

/// The product before a norm, with what its backward pass needs.
struct FirstProduct {
    pointwise: Pointwise,
    x: Saved,
    x_grad: Grad,
    /// The norm's input.
    output: Array,
    statistics: Array,
}

impl FirstProduct {
    /// `dy` is the gradient of the norm's output, and `gradient` has its sums.
    fn backward(self, device: &Device, dy: &Array, gradient: &NormGradient) -> Result<()> {
        let (x, norm_after) = (&self.x.load(device)?, Some((&self.output, gradient)));
        self.x_grad.accumulate(device, x.shape(), x.dtype(), |so_far, dx| {
            self.pointwise.backward(device, Backward { dy, norm_after, x, norm_before: None, so_far, dx })
        })
    }
}

impl BatchNormSilu {
    /// `silu(norm(linear(x))) + addend`.
    #[doc(hidden)]
    #[track_caller]
    pub fn forward_after(&self, linear: &Linear, x: Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let device = &x.device.clone();
        let Some(pointwise) = linear.pointwise(device) else {
            let product = linear.forward(&x, None)?;
            drop(x);
            return self.forward(product, addend);
        };
        let (first, norm) = self.multiply(linear, pointwise, x)?;
        let (input, statistics) = (first.output.clone(), first.statistics.clone());
        let (addend, addend_grad) = addend_parts(addend, input.shape())?;
        let y = device.overwriting(addend.as_ref(), input.shape(), input.dtype(), Kind::Activation)?;
        finish_on_cuda(device, &input, &norm, addend.as_ref(), &y)?;

        let layer = self.clone();
        let y = device.record(y, move |device, dy| {
            let gradient = layer.summed_gradient(device, &first.output, &first.statistics, &dy)?;
            first.backward(device, &dy, &gradient)?;
            addend_grad.add(device, dy)
        });
        Ok(if addend.is_some() { y } else { remade_from(y, Saved::Kept(input), statistics) })
    }

    /// `second(silu(norm(first(x)))) + addend`.
    #[doc(hidden)]
    #[track_caller]
    pub fn forward_between(&self, [first, second]: [&Linear; 2], x: Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let device = &x.device.clone();
        let (Some(first_pointwise), Some(pointwise)) = (first.pointwise(device), second.pointwise(device)) else {
            return second.forward(&self.forward_after(first, x, None)?, addend);
        };
        let (first, norm) = self.multiply(first, first_pointwise, x)?;
        let shape = second.begin(&Tensor::new(device, first.output.clone(), Grad::unwanted()))?;
        let (addend, addend_grad) = addend_parts(addend, shape)?;
        let y = device.overwriting(addend.as_ref(), shape, first.output.dtype(), Kind::Activation)?;
        pointwise.forward(device, (&first.output, &norm), addend.as_ref(), (&y, None))?;

        let layer = self.clone();
        Ok(device.record(y, move |device, dy| {
            let gradient = layer.gradient_on_cuda(device, &first.statistics)?;
            let (x, dx) = (&first.output, &device.empty_like(&first.output, Kind::Gradient)?);
            let norm_before = Some(&gradient);
            pointwise.backward(device, Backward { dy: &dy, norm_after: None, x, norm_before, so_far: None, dx })?;
            addend_grad.add(device, dy)?;
            first.backward(device, dx, &gradient)
        }))
    }

    /// Runs the product before the norm, which sums the norm's totals on the way.
    #[track_caller]
    fn multiply(&self, linear: &Linear, pointwise: Pointwise, x: Tensor) -> Result<(FirstProduct, Norm)> {
        let device = &x.device;
        let output = device.empty(linear.begin(&x)?, x.array.dtype(), Kind::Activation)?;
        device.charge(&self.module);
        Tensor::new(device, output.clone(), Grad::unwanted()).expect_channels(self.channels)?;
        let statistics = self.statistics(device, &output)?;
        let norm = self.on_cuda(device, &statistics)?;
        pointwise.forward(device, (&x.array, &Norm::default()), None, (&output, norm.totals.as_ref()))?;
        Ok((FirstProduct { pointwise, x: x.save(), x_grad: x.grad.or_discarded(), output, statistics }, norm))
    }
}
