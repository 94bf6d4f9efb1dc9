//! The selective scan of a state-space model, along rows and along columns, each both ways.
//!
//! For each direction, channel and state, with `dt = softplus(dt_proj · low + dt_bias)` and `A = -exp(a_log)`:
//!
//! ```text
//! h[t] = exp(dt[t] · A) · h[t - 1] + dt[t] · B[t] · x[t]        y[t] = Σ over states of C[t] · h[t] + d · x[t]
//! ```
//!
//! `low`, `B` and `C` are a projection of `x` at each pixel. The output is the sum of the four directions.
//! Saves `x`, its projection, and a few states; the kernels index the directions and expand `dt` themselves.

mod cpu;
mod gpu;
mod segments;
mod sizes;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use super::{Linear, sum};
use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::ledger::Kind;
use crate::params::{Param, Scope, Spec};
use crate::tensor::Tensor;

const DIRECTIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanKind {
    Fused,
    /// One step at a time, and every state saved.
    Plain,
}

#[derive(Clone, Copy, Debug)]
pub struct ScanSettings {
    pub channels: usize,
    pub states: usize,
    /// Of the projection from which `dt` is expanded.
    pub rank: usize,
    pub kind: ScanKind,
    /// Keeps the scan's operands and each direction's output in f32. The state always is.
    pub in_f32: bool,
}

impl ScanSettings {
    /// The values that each pixel is projected to for one direction: `low`, then `B`, then `C`.
    fn projected_width(&self) -> usize {
        self.rank + 2 * self.states
    }
}

#[derive(Clone)]
pub struct SelectiveScan {
    module: Rc<str>,
    settings: ScanSettings,
    x_proj: Linear,
    /// `dt_proj` as `[4, rank, channels]`, `dt_bias`, `a_log` as `[4, channels, states]`, and `d`.
    weights: [Param; 4],
}

struct Operands {
    settings: ScanSettings,
    x: Array,
    projected: Array,
    weights: [Array; 4],
}

/// Gradients in parts, which are still to be added up.
struct Parts {
    dx: [Array; DIRECTIONS],
    dprojected: Array,
}

/// An array for each direction. One for all four would be twice the size of any other in a step, and so could never
/// reuse their memory in a pool.
fn for_each_direction(device: &Device, parts: usize, x: &Array, dtype: Precision) -> Result<[Array; DIRECTIONS]> {
    let array = || device.empty([parts, x.len()], dtype, Kind::Scratch);
    Ok([array()?, array()?, array()?, array()?])
}

impl SelectiveScan {
    pub fn new(scope: &Scope, settings: ScanSettings) -> Self {
        let ScanSettings { channels, states, rank, .. } = settings;
        let all = DIRECTIONS * channels;
        let x_proj = Spec::uniform("x_proj", &[DIRECTIONS, settings.projected_width(), channels], channels);
        let x_proj = Linear::with_weight(scope, x_proj, channels);
        // The first steps are log-uniform from 0.001 to 0.1, before softplus.
        let first_step = |_, drawn: f32| (1e-3 * 100f32.powf(drawn)).exp_m1().ln();
        let weights = [
            Spec::uniform("dt_proj", &[DIRECTIONS, channels, rank], rank).transposed(channels, rank),
            Spec::new("dt_bias", &[all], first_step),
            Spec::new("a_log", &[all, states], move |index, _| ((index % states + 1) as f32).ln()),
            Spec::constant("d", all, 1.0),
        ];
        Self { module: scope.path.clone(), settings, x_proj, weights: weights.map(|spec| scope.declare(spec)) }
    }

    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (device, projected) = (&x.device, self.x_proj.forward(x, None)?);
        device.charge(&self.module);
        x.expect_images()?;
        let operands = self.operands(device, x.array.clone(), projected.array.clone())?;
        let (parts, kept) = match device.target() {
            Target::Cpu => cpu::forward(device, &operands),
            Target::Cuda => gpu::forward(device, &operands),
        }?;
        let y = device.empty_like(&x.array, Kind::Activation)?;
        sum::add_up_all(device, parts, None, &y)?;

        let (layer, [x_saved, projected_saved]) = (self.clone(), [x, &projected].map(Tensor::save));
        let (x_grad, projected_grad) = (x.grad.clone(), projected.grad.clone());
        Ok(device.record(y, move |device, dy| {
            let operands = layer.operands(device, x_saved.load(device)?, projected_saved.load(device)?)?;
            let (dtype, x_shape, projected_shape) = (dy.dtype(), operands.x.shape(), operands.projected.shape());
            let dy = sum::converted(device, dy, operands.x.dtype(), Kind::Scratch)?;
            let gradients = layer.weights.each_ref().map(Param::grad);
            let Parts { dx, dprojected } = match device.target() {
                Target::Cpu => cpu::backward(device, &operands, kept.as_ref(), &dy, &gradients),
                Target::Cuda => gpu::backward(device, &operands, kept.as_ref(), &dy, &gradients),
            }?;
            let is_narrowed = device.target() == Target::Cuda && gpu::narrows_in_place(&operands);
            drop((operands, dy));
            x_grad.accumulate(device, x_shape, dtype, |so_far, total| {
                if is_narrowed {
                    gpu::merge(device, dx, so_far, total)
                } else {
                    sum::add_up_all(device, dx, so_far, total)
                }
            })?;
            if dprojected.shape()[0] == 1 && dprojected.dtype() == dtype {
                return projected_grad.add(device, dprojected.part(0, projected_shape));
            }
            projected_grad.accumulate(device, projected_shape, dtype, |so_far, total| {
                sum::add_up(device, &dprojected, so_far, total)
            })
        }))
    }

    fn operands(&self, device: &Device, x: Array, projected: Array) -> Result<Operands> {
        let dtype = if self.settings.in_f32 { Precision::F32 } else { x.dtype() };
        Ok(Operands {
            settings: self.settings,
            x: sum::converted(device, x, dtype, Kind::Scratch)?,
            projected: sum::converted(device, projected, dtype, Kind::Scratch)?,
            weights: self.weights.each_ref().map(Param::value),
        })
    }
}
