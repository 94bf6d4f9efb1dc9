//! A training run on the caller's samples, in the memory that a trial of the same plan measured.

mod feed;
mod state_dict;
#[cfg(test)]
mod tests;

use std::path::Path;

use super::TrialPlan;
use super::files::check_weights;
use super::planned::PlannedMemory;
use super::planner::Routine;
use super::trainer::{Trainer, in_file_order};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::{Backend, Hardware};
use crate::workload::Workload;
use feed::Feed;

/// A model on a device, trained on your own samples with the step that [`run_trial`](crate::run_trial) measures.
///
/// A *sample* holds one `Vec<f32>` for each of the workload's [inputs](Workload::inputs), in their order and in
/// PyTorch's layout: an image is channels × height × width. Inputs of [`SampleId`](crate::Values::SampleId) are left
/// out. A *batch* has from one sample up to the plan's `batch`.
///
/// ```no_run
/// # use sweep_engine::{Hardware, Result, Session, TrialPlan, Workload};
/// # fn train(workload: &dyn Workload, plan: &TrialPlan, samples: &[[Vec<f32>; 2]]) -> Result<()> {
/// let mut hardware = Hardware::cpu();
/// let mut session = Session::open(&mut hardware, workload, plan)?;
/// for samples in samples.chunks(4 * plan.batch) {
///     for batch in samples.chunks(plan.batch) {
///         session.accumulate(batch)?;
///     }
///     session.step()?;
/// }
/// session.save("model.safetensors".as_ref())
/// # }
/// ```
pub struct Session<'a> {
    trainer: Trainer,
    memory: PlannedMemory,
    feed: Feed,
    /// The samples whose gradients wait for a step.
    pending: usize,
    /// The batches that the running statistics have seen.
    batches_tracked: u64,
    /// Last, so that every buffer has gone when it closes.
    meter: Meter<'a>,
}

/// The most memory that a [`Session`] has held, as the allocator counted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionPeaks {
    /// The engine's buffers, with the padding between them.
    pub allocated_bytes: u64,
    /// What a cap limits. It does not include your own data.
    pub reserved_bytes: u64,
}

struct Meter<'a>(&'a Hardware);

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.0.close_meter();
    }
}

impl<'a> Session<'a> {
    /// Places the model and its optimizer under the plan's cap, with the plan's `weights` or else its `seed`.
    /// It also takes the memory for a step, in which short batches and predictions run too.
    /// The plan's `steps`, `warmup`, `validate`, `inputs` and `dump` play no part.
    pub fn open(hardware: &'a mut Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        if let Backend::ShapesOnly(_) = hardware.backend {
            return Err(Error::Unavailable("shapes alone cannot be trained; open the CPU or a GPU".into()));
        }
        let mut batches_tracked = 0;
        if let Some(path) = &plan.weights {
            check_weights(workload, path)?;
            batches_tracked = state_dict::batches_tracked(path)?;
        }
        let meter = Meter(hardware);
        meter.0.open_meter(plan.cap_bytes)?;
        let plan = &TrialPlan { inputs: None, ..plan.clone() };
        let reserve = |routines: &[Routine]| PlannedMemory::reserve(meter.0, workload, plan, routines);
        // A session that cannot train on a full batch may still predict, or train on short ones. A buffer for which
        // the arena has no room is allocated by itself, and fails then if it must.
        let memory = reserve(&[Routine::Accumulate { samples: plan.batch }])
            .or_else(|_| reserve(&[Routine::Validate]))
            .or_else(|_| reserve(&[]))?;
        let trainer = memory.set_up(&Device::new(meter.0, plan.precision), workload, plan)?;
        let feed = Feed::new(workload.inputs(), &trainer.inputs, plan.batch);
        Ok(Self { trainer, memory, feed, pending: 0, batches_tracked, meter })
    }

    /// Runs a batch forward and backward, keeps its gradients for the next [`step`](Self::step), and returns its loss.
    /// Samples given by value are dropped before the model runs.
    ///
    /// A batch that is refused changes nothing. After any other error, such as [`Error::NonFinite`], the gradients
    /// kept so far are gone and the running statistics may be spoilt.
    pub fn accumulate(&mut self, batch: impl IntoIterator<Item: AsRef<[Vec<f32>]>>) -> Result<f32> {
        let samples = self.feed.upload(batch)?;
        let pending = std::mem::take(&mut self.pending);
        let trainer = &self.trainer;
        if pending == 0 {
            trainer.device.fill_bytes(&trainer.store.flat().gradients, 0)?;
        }
        let loss = self.memory.follow(trainer, &Routine::Accumulate { samples }, || trainer.accumulate(samples))?;
        let loss = trainer.device.download(&loss)?[0];
        self.batches_tracked = self.batches_tracked.saturating_add(1);
        if !loss.is_finite() {
            return Err(Error::NonFinite(format!("the loss is {loss}; try a lower learning rate, or bf16 or f32")));
        }
        self.pending = pending + samples;
        Ok(loss)
    }

    /// Updates the weights with the mean gradient of the batches since the last step, each weighed by its samples.
    ///
    /// Returns false if the gradients overflowed in f16, so that the loss scale was lowered instead. That is usual in
    /// the first few steps.
    pub fn step(&mut self) -> Result<bool> {
        if self.pending == 0 {
            return Err(Error::Failed("there are no gradients to step with; accumulate a batch first".into()));
        }
        let batches = self.trainer.in_batches(std::mem::take(&mut self.pending));
        let Trainer { device, store, updater, .. } = &self.trainer;
        let scale = || Ok::<_, Error>(device.download(&updater.scale())?[0]);
        let scale_before = scale()?;
        updater.step_on_sum(device, store.flat(), batches)?;
        Ok(scale()? >= scale_before)
    }

    /// The model's `output` for each sample, in PyTorch's layout and in evaluation mode. It changes nothing.
    ///
    /// A model computes its loss on the way, so a sample needs labels here too. Any valid ones will do.
    pub fn predict(
        &mut self,
        batch: impl IntoIterator<Item: AsRef<[Vec<f32>]>>,
        output: &str,
    ) -> Result<Vec<Vec<f32>>> {
        let count = self.feed.upload(batch)?;
        let (trainer, device) = (&self.trainer, &self.trainer.device);
        let routine = Routine::Predict { samples: count, output: output.into() };
        let found = self.memory.follow(trainer, &routine, || trainer.predict(count, output))?;
        if found.shape().first() != Some(&count) {
            return Err(Error::Failed(format!("{output} is {:?}, which is not a batch of {count}", found.shape())));
        }
        (0..count).map(|index| Ok(in_file_order(device, String::new(), &found.narrow(index..index + 1))?.2)).collect()
    }

    /// Writes the state dict as a safetensors file that PyTorch loads strictly. A file at `path` is replaced whole or
    /// not at all. The optimizer's state is not part of it.
    pub fn save(&self, path: &Path) -> Result<()> {
        state_dict::write(path, &self.trainer, &self.trainer.store.flat().trained, self.batches_tracked)
    }

    /// The same with the moving average of the weights, which a plan with `ema` keeps. The running statistics are
    /// those of the model itself.
    pub fn save_ema(&self, path: &Path) -> Result<()> {
        let average = self.trainer.updater.average();
        let average =
            average.ok_or_else(|| Error::Failed("no moving average is kept; set `ema` in the plan".into()))?;
        state_dict::write(path, &self.trainer, average, self.batches_tracked)
    }

    /// Measured since the session was opened.
    pub fn peaks(&self) -> Result<SessionPeaks> {
        let peaks = self.meter.0.peaks()?;
        Ok(SessionPeaks { allocated_bytes: peaks.allocated, reserved_bytes: peaks.reserved })
    }
}
