//! One trial: a few train steps at one batch size, under a meter.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Optimizer;
use super::first_step::dump;
use super::planned::PlannedTrainer;
use super::planner::{Planner, Routine};
use super::replay::Replay;
use crate::Precision;
use crate::error::{Error, Result};
use crate::hardware::{Backend, Hardware};
use crate::workload::Workload;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrialPlan {
    pub batch: usize,
    pub precision: Precision,
    pub optimizer: Optimizer,
    pub steps: usize,
    /// One more step first, which is neither measured nor timed.
    pub warmup: bool,
    pub seed: u64,
    /// A real cap on reserved memory. The engine sets none by itself, and a run of shapes ignores it.
    pub cap_bytes: Option<u64>,
    /// Runs the parts that the model marks with [`checkpoint`](crate::ops::checkpoint) again in backward.
    pub checkpointing: bool,
    /// Keeps a moving average of the weights.
    pub ema: bool,
    /// Ends the trial with a validation pass at the same batch.
    pub validate: bool,
    /// Holds data-parallel gradient buckets: a second f32 copy of the gradients.
    pub gradient_buckets: bool,
    /// A state dict. A run of shapes ignores this file and the next two.
    pub weights: Option<PathBuf>,
    /// Samples, which are repeated or cut to the batch.
    pub inputs: Option<PathBuf>,
    /// Where to write the outputs and gradients of the first step that is not skipped. That step is run again after
    /// the measurement.
    pub dump: Option<PathBuf>,
}

impl TrialPlan {
    /// Three steps from seed 0, and nothing optional.
    pub fn new(batch: usize, precision: Precision, optimizer: Optimizer) -> Self {
        Self {
            batch,
            precision,
            optimizer,
            steps: 3,
            warmup: false,
            seed: 0,
            cap_bytes: None,
            checkpointing: false,
            ema: false,
            validate: false,
            gradient_buckets: false,
            weights: None,
            inputs: None,
            dump: None,
        }
    }

    /// The warm-up is step 0.
    pub(crate) fn step_numbers(&self) -> RangeInclusive<usize> {
        usize::from(!self.warmup)..=self.steps
    }
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct TrialOutcome {
    /// The peak of a trial whose steps all ran, with the padding between its buffers. In a run of shapes, this is the
    /// estimate.
    pub allocated_bytes: Option<u64>,
    /// Likewise, but `None` in a run of shapes.
    pub reserved_bytes: Option<u64>,
    /// On CUDA, what the GPU held outside the pool at the end: the context, libraries and other processes. On the CPU, the
    /// peak of the heap outside reserved memory.
    pub outside_pool_bytes: Option<u64>,
    /// For each measured step that finished, with the device synchronised. Empty in a run of shapes. Without a warm-up,
    /// the first also pays for loading kernels and for recording the step.
    pub step_seconds: Vec<f64>,
    /// Likewise, unscaled. A loss that is not finite ends the trial with [`Error::NonFinite`] instead.
    pub losses: Vec<f64>,
    pub error: Option<Error>,
    /// False if memory was not given back or the device no longer works, so that the process should be replaced.
    pub reusable: bool,
}

impl TrialOutcome {
    /// Notes a step that has finished. The warm-up leaves no trace.
    pub(crate) fn count_step(&mut self, hardware: &Hardware, step: usize, loss: f32, start: Instant) -> Result<()> {
        if !loss.is_finite() {
            let when = if step == 0 { "the warm-up step".into() } else { format!("step {step}") };
            return Err(Error::NonFinite(format!("the loss is {loss} at {when}")));
        }
        if step == 0 {
            return hardware.reset_peaks();
        }
        self.step_seconds.push(start.elapsed().as_secs_f64());
        self.losses.push(loss.into());
        Ok(())
    }
}

pub fn run_trial(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> TrialOutcome {
    let mut outcome = TrialOutcome::default();
    if let Backend::ShapesOnly(_) = hardware.backend {
        let estimated = estimate(hardware, workload, plan);
        return TrialOutcome {
            allocated_bytes: estimated.as_ref().ok().copied(),
            error: estimated.err(),
            reusable: true,
            ..outcome
        };
    }
    let (mut result, mut reusable) = under_meter(hardware, plan.cap_bytes, || {
        measure(hardware, &PlannedTrainer::for_trial(hardware, workload, plan)?, plan, &mut outcome)
    });
    if let (Ok(()), Some(path)) = (&result, &plan.dump) {
        let (dumped, still_reusable) = under_meter(hardware, None, || dump(hardware, workload, plan, path));
        (result, reusable) = (dumped, reusable && still_reusable);
    }
    TrialOutcome { error: result.err(), reusable, ..outcome }
}

/// Also says whether the hardware is as it was before.
pub(crate) fn under_meter<T>(
    hardware: &Hardware,
    cap: Option<u64>,
    run: impl FnOnce() -> Result<T>,
) -> (Result<T>, bool) {
    let result = hardware.open_meter(cap).and_then(|()| run());
    (result, hardware.close_meter())
}

/// A trial allocates what its plan says, so the plan is the estimate.
fn estimate(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<u64> {
    let (_, needs) = Planner::new(hardware, workload, plan, Routine::of_trial(plan))?;
    Ok((needs.arena_bytes + needs.kept_bytes) as u64)
}

fn measure(hardware: &Hardware, planned: &PlannedTrainer, plan: &TrialPlan, outcome: &mut TrialOutcome) -> Result<()> {
    take_steps(hardware, planned, plan, outcome)?;
    if plan.validate {
        planned.validate()?;
    }
    let peaks = hardware.peaks()?;
    outcome.allocated_bytes = Some(peaks.allocated);
    outcome.reserved_bytes = Some(peaks.reserved);
    outcome.outside_pool_bytes = peaks.outside_pool;
    Ok(())
}

/// On CUDA, the first step runs launch by launch and the rest are replayed.
fn take_steps(
    hardware: &Hardware,
    planned: &PlannedTrainer,
    plan: &TrialPlan,
    outcome: &mut TrialOutcome,
) -> Result<()> {
    let device = &planned.trainer.device;
    let mut replay = None::<Replay>;
    let mut has_tried_to_record = false;
    device.synchronize()?;
    for step in plan.step_numbers() {
        let start = Instant::now();
        let loss_on_device = match &replay {
            Some(replay) => replay.launch()?,
            None => planned.launch_step()?,
        };
        let loss = device.download(&loss_on_device)?[0];
        drop(loss_on_device);
        let has_next_step = step < plan.steps && loss.is_finite();
        if has_next_step && !has_tried_to_record && planned.memory.has_fixed_addresses(&Routine::Step) {
            has_tried_to_record = true;
            replay = Replay::record(planned)?;
        }
        outcome.count_step(hardware, step, loss, start)?;
    }
    Ok(())
}
