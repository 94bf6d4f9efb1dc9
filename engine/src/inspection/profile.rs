//! Runs train steps while the journal records every allocation, and reads the allocator before and after each phase.
//! Every step runs op by op; none is replayed as a CUDA graph.
//!
//! The steps run in the same arena as a trial's. The allocator counts all of it from the start, so a reading leaves out
//! the places that are vacant. What is vacant even at the peak stays in, as one block of padding.

#[cfg(test)]
mod tests;

use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::{Inspected, Inspection};
use crate::cpu::allocator::uncounted;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::history::{Block, Event, History, Kind, PADDING, Phase, Reading};
use crate::params::Store;
use crate::train::{PlannedMemory, Routine, Trainer, under_meter};
use crate::{Hardware, TrialPlan, Workload};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile;

impl Inspection for Profile {
    type Findings = History;

    fn run(&self, hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Inspected<History> {
        let mut history = History::default();
        let (result, reusable) = under_meter(hardware, plan.cap_bytes, || {
            match PlannedMemory::reserve(hardware, workload, plan, Routine::of_trial(plan)) {
                Ok(memory) => Recorder::new(hardware, plan, Some(&memory), &mut history).train(workload, plan),
                Err(error @ Error::Unavailable(_)) => Err(error),
                // Without an arena the run goes as far as it can, which shows what is alive where it fails.
                Err(error) => Recorder::new(hardware, plan, None, &mut history).train(workload, plan).and(Err(error)),
            }
        });
        if let Ok(store) = Trainer::layout(workload) {
            uncounted(|| share_out(&mut history.events, &store));
        }
        Inspected { findings: history, error: result.err(), reusable }
    }
}

struct Recorder<'a> {
    hardware: &'a Hardware,
    device: Device,
    memory: Option<&'a PlannedMemory>,
    history: &'a mut History,
}

impl<'a> Recorder<'a> {
    fn new(
        hardware: &'a Hardware,
        plan: &TrialPlan,
        memory: Option<&'a PlannedMemory>,
        history: &'a mut History,
    ) -> Self {
        let device = Device::new(hardware, plan.precision);
        device.ledger().open_journal();
        Self { hardware, device, memory, history }
    }

    /// Keeps the same tensors alive as a trial does, and for as long, so that the peak is the same as a trial's.
    fn train(mut self, workload: &dyn Workload, plan: &TrialPlan) -> Result<()> {
        let (device, memory) = (self.device.clone(), self.memory);
        let trainer = self.phase(Phase::Setup, 0, || match memory {
            Some(memory) => {
                note_padding(&device, memory.needs.padding_bytes as u64);
                memory.set_up(&device, workload, plan)
            }
            None => Trainer::on(device.clone(), workload, plan),
        })?;
        let follow = |routine, run: &mut dyn FnMut() -> Result<()>| match memory {
            Some(memory) => memory.follow(&trainer, &routine, run),
            None => run(),
        };
        for step in 1..=plan.steps {
            follow(Routine::Step, &mut || self.step(&trainer, step))?;
        }
        if plan.validate {
            follow(Routine::Validate, &mut || self.phase(Phase::Validation, plan.steps, || trainer.validate()))?;
        }
        Ok(())
    }

    fn step(&mut self, trainer: &Trainer, step: usize) -> Result<()> {
        let loss = self.phase(Phase::Forward, step, || Ok(trainer.forward()?.loss))?;
        self.phase(Phase::Backward, step, || trainer.backward(&loss))?;
        self.phase(Phase::Optimizer, step, || {
            trainer.update()?;
            let values = trainer.device.download(&loss.array)?;
            drop(loss);
            trainer.drop_leftovers();
            match values.first() {
                Some(loss) if !loss.is_finite() => Err(Error::NonFinite(format!("the loss is {loss} at step {step}"))),
                _ => Ok(()),
            }
        })
    }

    /// Runs and records one phase. If the allocator cannot be read after a measured phase, the phase's events are left
    /// out too, so that their sum is never reported as a measurement.
    fn phase<T>(&mut self, phase: Phase, step: usize, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let hardware = self.hardware;
        let start = self.device.has_data().then(|| hardware.reset_peaks().and_then(|()| hardware.meters()));
        let start = start.transpose()?;
        self.device.ledger().note(|| Event::Began { phase, step });
        let result = run();
        if let Some(start) = start {
            let (now, peaks) = match hardware.meters().and_then(|now| Ok((now, hardware.peaks()?))) {
                Ok(read) => read,
                Err(error) => return result.and(Err(error)),
            };
            // After a reset, a CUDA pool reports a peak of zero until something is allocated.
            let (mut peak_bytes, mut held_bytes) = (peaks.allocated.max(start.allocated), now.allocated);
            if let Some(PlannedMemory { arena, needs, .. }) = self.memory {
                let padding_bytes = needs.padding_bytes as u64;
                peak_bytes = (peak_bytes + padding_bytes).saturating_sub(arena.take_least_vacant_bytes());
                held_bytes = (held_bytes + padding_bytes).saturating_sub(arena.vacant_bytes());
            }
            let reading = Reading {
                peak_bytes,
                held_bytes: result.is_ok().then_some(held_bytes),
                reserved_bytes: Some(peaks.reserved),
            };
            uncounted(|| self.history.readings.push(reading));
        }
        uncounted(|| self.history.events.extend(self.device.ledger().drain()));
        result
    }
}

/// Adds the arena's padding to the journal, as a block that is never freed.
fn note_padding(device: &Device, bytes: u64) {
    let padding = Block {
        // The ledger counts its ids up from zero.
        id: u64::MAX,
        bytes,
        kind: Kind::Scratch,
        module: Some(PADDING.into()),
        site: Some(Location::caller().into()),
        ..Block::default()
    };
    if bytes > 0 {
        device.ledger().note(|| Event::Made(padding));
    }
}

/// Records which parameters' values lie in each of the flat arrays that were allocated during setup.
fn share_out(events: &mut [Event], store: &Store) {
    let setup = events.iter_mut().take_while(|event| !matches!(event, Event::Began { step: 1.., .. }));
    for event in setup {
        if let Event::Made(block) = event
            && matches!(block.kind, Kind::Parameter | Kind::Gradient | Kind::OptimizerState)
            && let Some(&[len @ (1..)]) = block.shape.as_deref()
        {
            block.shares = store.shares(len, block.bytes / len as u64);
        }
    }
}
