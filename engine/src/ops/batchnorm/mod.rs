//! Batch norm, then SiLU, then an optional residual.
//!
//! Saves its input and four numbers a channel. Without a residual, its output is made again rather than saved.

mod cpu;
mod fused;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use super::pointwise::{Norm, NormGradient};
use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Target;
use crate::launch::{Launch, VECTOR};
use crate::ledger::Kind;
use crate::params::{Param, Role, Scope, Spec};
use crate::tape::Pass;
use crate::tensor::{Saved, Tensor, addend_parts};

const EPSILON: f32 = 1e-5;
const MOMENTUM: f32 = 0.1;

#[derive(Clone)]
pub struct BatchNormSilu {
    module: Rc<str>,
    weight: Param,
    bias: Param,
    running_mean: Param,
    running_var: Param,
    channels: usize,
}

impl BatchNormSilu {
    pub fn new(scope: &Scope, channels: usize) -> Self {
        let declare = |name, value, role| scope.declare(Spec::constant(name, channels, value).role(role));
        Self {
            module: scope.path.clone(),
            weight: declare("weight", 1.0, Role::Trained),
            bias: declare("bias", 0.0, Role::Trained),
            running_mean: declare("running_mean", 0.0, Role::Statistic),
            running_var: declare("running_var", 1.0, Role::Statistic),
            channels,
        }
    }

    /// `silu(norm(x)) + addend`.
    #[track_caller]
    pub fn forward(&self, x: Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let device = &x.device;
        device.charge(&self.module);
        x.expect_channels(self.channels)?;
        let (addend, addend_grad) = addend_parts(addend, x.array.shape())?;
        let y = device.overwriting(addend.as_ref(), x.array.shape(), x.array.dtype(), Kind::Activation)?;
        let statistics = self.statistics(device, &x.array)?;
        self.normalise(device, &x.array, &statistics, addend.as_ref(), &y)?;

        let y = device.record(y, {
            let (layer, saved, x_grad, statistics) = (self.clone(), x.save(), x.grad.clone(), statistics.clone());
            move |device, dy| {
                let x = saved.load(device)?;
                let dx = device.overwriting(
                    (!addend_grad.is_wanted()).then_some(&dy),
                    x.shape(),
                    x.dtype(),
                    Kind::Gradient,
                )?;
                layer.backward(device, &x, &statistics, &dy, &dx)?;
                x_grad.add(device, dx)?;
                addend_grad.add(device, dy)
            }
        });
        Ok(if addend.is_some() { y } else { remade_from(y, x.save(), statistics) })
    }

    /// Room for four rows of statistics over `x`: the mean, the reciprocal of the deviation, and the scale and shift
    /// that the norm amounts to.
    fn statistics(&self, device: &Device, x: &Array) -> Result<Array> {
        if x.rows() == 1 && device.tape().pass() != Pass::Evaluate {
            return Err(Error::TooSmall(format!(
                "batch norm in {} sees one value a channel and needs two; raise the batch or the image size",
                self.module
            )));
        }
        device.empty([4, self.channels], Precision::F32, Kind::Activation)
    }

    /// Writes `y` and the statistics.
    fn normalise(
        &self,
        device: &Device,
        x: &Array,
        statistics: &Array,
        addend: Option<&Array>,
        y: &Array,
    ) -> Result<()> {
        if device.target() == Target::Cpu {
            return device.on_cpu(|| {
                let (mean, variance) = (self.running_mean.value(), self.running_var.value());
                let running = [mean.view(), variance.view()];
                let moments = match device.tape().pass() {
                    Pass::Evaluate => running.map(|view| view.read_all()),
                    pass => cpu::moments(x, running, momentum(pass)),
                };
                cpu::write_statistics(moments, &self.weight.value(), &self.bias.value(), statistics);
                cpu::apply(x, statistics, addend, y);
            });
        }
        let norm = Norm { pivot: Some(x.part(0, [self.channels])), ..self.on_cuda(device, statistics)? };
        if let Some(totals) = &norm.totals {
            Launch::slabs("batchnorm_sums", x, VECTOR, x.rows().div_ceil(8))
                .run(device, &[x, &x.rows(), &self.channels, totals])?;
        }
        finish_on_cuda(device, x, &norm, addend, y)
    }

    /// The norm as kernels take it. Its totals are still to be summed.
    fn on_cuda(&self, device: &Device, statistics: &Array) -> Result<Norm> {
        let pass = device.tape().pass();
        let [weight, bias, mean, variance] =
            [&self.weight, &self.bias, &self.running_mean, &self.running_var].map(Param::value);
        Ok(Norm {
            totals: (pass != Pass::Evaluate).then(|| device.totals(2 * self.channels)).transpose()?,
            pivot: None,
            by_channel: Some([weight, bias, mean, variance, statistics.clone()]),
            epsilon: EPSILON,
            momentum: momentum(pass),
        })
    }

    /// The same for backward.
    fn gradient_on_cuda(&self, device: &Device, statistics: &Array) -> Result<NormGradient> {
        Ok([statistics.clone(), device.totals(2 * self.channels)?, self.weight.grad(), self.bias.grad()])
    }

    /// The same with its totals summed.
    fn summed_gradient(&self, device: &Device, x: &Array, statistics: &Array, dy: &Array) -> Result<NormGradient> {
        let gradient = self.gradient_on_cuda(device, statistics)?;
        let [_, totals, ..] = &gradient;
        Launch::slabs("batchnorm_backward_sums", x, VECTOR, x.rows().div_ceil(4))
            .run(device, &[x, dy, &x.rows(), &self.channels, statistics, totals])?;
        Ok(gradient)
    }

    /// `dx` may be `dy`.
    fn backward(&self, device: &Device, x: &Array, statistics: &Array, dy: &Array, dx: &Array) -> Result<()> {
        if device.target() == Target::Cpu {
            return device.on_cpu(|| cpu::backward(x, statistics, dy, &self.weight.grad(), &self.bias.grad(), dx));
        }
        let gradient = self.summed_gradient(device, x, statistics, dy)?;
        Launch::lanes("batchnorm_backward", x, VECTOR, x.rows().div_ceil(2))
            .run(device, &[x, dy, &x.rows(), &self.channels, &gradient, dx])
    }
}

/// A checkpoint's second run must not move the running statistics again.
fn momentum(pass: Pass) -> f32 {
    if pass == Pass::Replay { 0.0 } else { MOMENTUM }
}

/// Writes `y` and the statistics, once the norm's totals are summed.
fn finish_on_cuda(device: &Device, x: &Array, norm: &Norm, addend: Option<&Array>, y: &Array) -> Result<()> {
    Launch::lanes("batchnorm_forward", x, VECTOR, x.rows().div_ceil(4))
        .run(device, &[x, &x.rows(), &x.channels(), norm, &addend, y])
}

/// Declares that `y` can be made again from the norm's input.
fn remade_from(y: Tensor, input: Saved, statistics: Array) -> Tensor {
    y.recomputed_by(move |device| {
        let x = input.clone().load(device)?;
        let y = device.empty_like(&x, Kind::Activation)?;
        remake(device, &x, &statistics, &y).map(|()| y)
    })
}

fn remake(device: &Device, x: &Array, statistics: &Array, y: &Array) -> Result<()> {
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::apply(x, statistics, None, y)),
        Target::Cuda => Launch::lanes("batchnorm_remake", x, VECTOR, x.rows().div_ceil(4))
            .run(device, &[x, &x.rows(), &x.channels(), statistics, y]),
    }
}
