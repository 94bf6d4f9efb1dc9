//! The forward and backward pass of one variant, for `sweep compare`: what they cost, and what they compute.
//!
//! While the cost is measured, each buffer is an allocation of its own, so that the device's counters show the peak of
//! each pass.

mod sketch;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
pub use sketch::Sketch;

use super::{Inspected, Inspection};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Backend;
use crate::history::Event;
use crate::train::{FirstStep, Trainer, under_meter};
use crate::{Hardware, TrialPlan, Workload};

/// The passes run untimed for this long first, which is enough for a GPU to raise its clock speed.
const WARM_UP: Duration = Duration::from_millis(100);
const FEWEST_REPEATS: usize = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Passes {
    /// Measures the peaks, warms up, and times. Once the budget is spent, no more repeats begin.
    Cost { repeats: usize, budget: Option<Duration> },
    /// Takes one step, and keeps its loss and a sketch of each gradient.
    Result,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Passed {
    /// The bytes that stay allocated between steps.
    pub resting_bytes: Option<u64>,
    pub forward: Pass,
    pub backward: Pass,
    pub loss: Option<f64>,
    pub gradients: Vec<Sketch>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pass {
    /// The most that was allocated during the pass, including what was already allocated when it began.
    pub peak_bytes: Option<u64>,
    /// The time of each repeat.
    pub seconds: Vec<f64>,
}

impl Inspection for Passes {
    type Findings = Passed;

    fn run(&self, hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Inspected<Passed> {
        let mut findings = Passed::default();
        let (result, reusable) = match hardware.backend {
            Backend::ShapesOnly(_) => (findings.estimate(Device::new(hardware, plan.precision), workload, plan), true),
            _ => under_meter(hardware, plan.cap_bytes, || match *self {
                Self::Cost { repeats, budget } => {
                    let trainer = Trainer::new(hardware, workload, plan)?;
                    findings.measure(hardware, &trainer)?;
                    findings.time(&trainer, repeats, budget)
                }
                Self::Result => findings.sketch(FirstStep::take(hardware, workload, plan)?),
            }),
        };
        Inspected { findings, error: result.err(), reusable }
    }
}

impl Passed {
    fn estimate(&mut self, device: Device, workload: &dyn Workload, plan: &TrialPlan) -> Result<()> {
        device.ledger().open_journal();
        let (mut alive, mut total) = (HashMap::new(), 0);
        // Each call returns the bytes that are allocated now, and their peak since the call before.
        let mut follow = || {
            let mut peak = total;
            for event in device.ledger().drain() {
                match event {
                    Event::Made(block) => total += *alive.entry(block.id).or_insert(block.bytes),
                    Event::Freed { id, .. } => total -= alive.remove(&id).unwrap_or(0),
                    Event::Began { .. } | Event::OutOfMemory { .. } => {}
                }
                peak = total.max(peak);
            }
            (Some(total), Some(peak))
        };
        let trainer = Trainer::on(device.clone(), workload, plan)?;
        self.resting_bytes = follow().0;
        let loss = trainer.forward()?.loss;
        self.forward.peak_bytes = follow().1;
        trainer.backward(&loss)?;
        self.backward.peak_bytes = follow().1;
        Ok(())
    }

    fn measure(&mut self, hardware: &Hardware, trainer: &Trainer) -> Result<()> {
        // After a reset, a CUDA pool reports a peak of zero until something is allocated, so the bytes that were held
        // at the start of the pass are a lower bound on its peak.
        let begin = || hardware.reset_peaks().and_then(|()| Ok(hardware.meters()?.allocated));
        let peak = |held: u64| hardware.peaks().map(|peaks| Some(peaks.allocated.max(held)));
        let held = begin()?;
        self.resting_bytes = Some(held);
        let loss = trainer.forward()?.loss;
        self.forward.peak_bytes = peak(held)?;
        let held = begin()?;
        trainer.backward(&loss)?;
        self.backward.peak_bytes = peak(held)?;
        self.keep_loss(trainer.device.download(&loss.array)?[0])
    }

    /// The weights are never updated, so every repeat does the same work.
    fn time(&mut self, trainer: &Trainer, repeats: usize, budget: Option<Duration>) -> Result<()> {
        let both = || -> Result<_> {
            let start = Instant::now();
            let loss = trainer.forward()?.loss;
            trainer.device.synchronize()?;
            let middle = Instant::now();
            trainer.backward(&loss)?;
            trainer.device.synchronize()?;
            Ok((middle - start, middle.elapsed()))
        };
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            both()?;
        }
        let start = Instant::now();
        for done in 0..repeats {
            if done >= FEWEST_REPEATS && budget.is_some_and(|budget| start.elapsed() > budget) {
                break;
            }
            let (forward, backward) = both()?;
            self.forward.seconds.push(forward.as_secs_f64());
            self.backward.seconds.push(backward.as_secs_f64());
        }
        Ok(())
    }

    fn sketch(&mut self, step: FirstStep) -> Result<()> {
        self.keep_loss(step.loss)?;
        for (name, _, values) in step.gradients {
            let sketch = Sketch::of(&name, &values);
            self.gradients
                .push(sketch.ok_or_else(|| Error::NonFinite(format!("the gradient of {name} is not finite")))?);
        }
        Ok(())
    }

    fn keep_loss(&mut self, loss: f32) -> Result<()> {
        self.loss = loss.is_finite().then_some(loss.into());
        self.loss.map(drop).ok_or_else(|| Error::NonFinite(format!("the loss is {loss}")))
    }
}
