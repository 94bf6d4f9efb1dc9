//! One pass over all parameters that unscales their gradients, steps them, and rounds them for the next forward pass.
//!
//! The loss scaler lives on the device, so a step that it skips needs no word from the host. All state is made before
//! the first step, so skipped steps cannot keep it out of a peak.

mod cpu;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::Launch;
use crate::ledger::Kind;
use crate::params::Flat;

/// As in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    AdamW { lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64 },
    Adam { lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64 },
    Sgd { lr: f64, momentum: f64, nesterov: bool, weight_decay: f64 },
}

// The defaults of PyTorch's GradScaler, which also halves on overflow and doubles on growth.
const FIRST_SCALE: f32 = 65536.0;
const GROWTH_INTERVAL: f32 = 2000.0;
const EMA_DECAY: f32 = 0.999;

/// Places in the scaler's array: `Scaler` in the kernels, which alone use its last place.
mod scaler {
    pub const SCALE: usize = 0;
    pub const STEPS_SINCE_CHANGE: usize = 1;
    pub const STEPS_TAKEN: usize = 2;
    pub const LEN: usize = 4;
}

/// All three optimizers as one rule. Which moments exist tells SGD from Adam. `Rule` in the kernels.
#[derive(Clone, Copy)]
struct Rule {
    lr: f32,
    /// Weight decay that is added to the gradient, and the share of a weight that decays apart from it.
    penalty: f32,
    shrink: f32,
    /// One less each beta, which f32 holds better than the beta. For SGD, the first is one less the momentum.
    forget: [f32; 2],
    eps: f32,
    nesterov: bool,
}

impl Optimizer {
    /// The rule, and how many moments it keeps.
    fn rule(self) -> (Rule, usize) {
        let rule = |lr: f64, penalty: f64, shrink: f64, betas: [f64; 2], eps: f64, nesterov| {
            let forget = betas.map(|beta| (1.0 - beta) as f32);
            Rule { lr: lr as f32, penalty: penalty as f32, shrink: shrink as f32, forget, eps: eps as f32, nesterov }
        };
        match self {
            Self::AdamW { lr, betas, eps, weight_decay } => (rule(lr, 0.0, lr * weight_decay, betas, eps, false), 2),
            Self::Adam { lr, betas, eps, weight_decay } => (rule(lr, weight_decay, 0.0, betas, eps, false), 2),
            Self::Sgd { lr, momentum, nesterov, weight_decay } => {
                (rule(lr, weight_decay, 0.0, [momentum, 0.0], 0.0, nesterov), usize::from(momentum != 0.0))
            }
        }
    }
}

pub(crate) struct Updater {
    rule: Rule,
    moments: Vec<Array>,
    /// A moving average of the weights.
    average: Option<Array>,
    scaler: Array,
    scales_the_loss: bool,
}

impl Updater {
    pub fn new(device: &Device, optimizer: Optimizer, ema: bool, weights: &Flat) -> Result<Self> {
        let (rule, count) = optimizer.rule();
        let state = || device.zeros(weights.trained.shape(), Precision::F32, Kind::OptimizerState);
        let moments = (0..count).map(|_| state()).collect::<Result<_>>()?;
        let average = ema.then(state).transpose()?;
        average.iter().try_for_each(|average| device.copy(&weights.trained, average))?;
        let scales_the_loss = device.precision().scales_the_loss();
        let scaler = device.empty([scaler::LEN], Precision::F32, Kind::OptimizerState)?;
        device.upload(&[if scales_the_loss { FIRST_SCALE } else { 1.0 }, 0.0, 0.0, 0.0], &scaler)?;
        Ok(Self { rule, moments, average, scaler, scales_the_loss })
    }

    /// What the loss is multiplied by, and so the gradient that backward starts from.
    pub fn scale(&self) -> Array {
        self.scaler.part(scaler::SCALE, [1])
    }

    /// The steps that were not skipped. It waits for the device.
    pub fn steps_taken(&self, device: &Device) -> Result<usize> {
        Ok(device.download(&self.scaler)?.get(scaler::STEPS_TAKEN).map_or(0, |&steps| steps as usize))
    }

    pub fn average(&self) -> Option<&Array> {
        self.average.as_ref()
    }

    /// Leaves the gradients as they are.
    pub fn step(&self, device: &Device, weights: &Flat) -> Result<()> {
        self.step_on_sum(device, weights, 1.0)
    }

    /// The same where the gradients are a sum over this many batches, whose mean it takes.
    pub fn step_on_sum(&self, device: &Device, weights: &Flat, batches: f32) -> Result<()> {
        let rounded = Some(&weights.rounded).filter(|rounded| rounded.dtype() != Precision::F32);
        if device.target() == Target::Cpu {
            return device.on_cpu(|| cpu::step(self, weights, rounded, batches));
        }
        let (len, dtype, Rule { lr, penalty, shrink, forget, eps, nesterov }) =
            (weights.trained.len(), device.precision(), self.rule);
        if self.scales_the_loss {
            Launch::over("optimizer_find_overflow", dtype, len / 4)
                .run(device, &[&weights.gradients, &len, &self.scaler])?;
        }
        let rule = [lr, penalty, shrink, forget[0], forget[1], eps, f32::from(nesterov), 1.0 - EMA_DECAY, batches];
        let (first, second, average) = (self.moments.first(), self.moments.get(1), self.average.as_ref());
        Launch::over("optimizer_step", dtype, len / 4).run(
            device,
            &[&rule, &self.scaler, &len, &weights.gradients, &weights.trained, &first, &second, &average, &rounded],
        )?;
        Launch::grid("optimizer_advance", dtype, [1; 3], 1)
            .run(device, &[&self.scaler, &self.scales_the_loss, &GROWTH_INTERVAL])
    }
}
