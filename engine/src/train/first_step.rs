//! What the first step that is not skipped computes, for `--dump` and `sweep compare`.

use std::path::Path;

use super::TrialPlan;
use super::files::{self, Named};
use super::planned::PlannedTrainer;
use super::planner::Routine;
use super::trainer::Trainer;
use crate::error::{Error, Result};
use crate::hardware::Hardware;
use crate::params::{Placed, Role};
use crate::workload::Workload;

/// Each skip halves the loss scale, and f16 has no use for one below 2⁻²⁴.
const MOST_SKIPS: usize = 40;

/// What one step computed, unscaled and in PyTorch's layouts.
pub(crate) struct FirstStep {
    pub loss: f32,
    pub outputs: Vec<Named>,
    /// Of each trained parameter, and of each input that asks for one.
    pub gradients: Vec<Named>,
}

impl FirstStep {
    pub fn take(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        let PlannedTrainer { trainer, memory } = PlannedTrainer::new(hardware, workload, plan, &[Routine::ReadStep])?;
        let device = &trainer.device;
        for _ in 0..=MOST_SKIPS {
            let scale = device.download(&trainer.updater.scale())?[0];
            let step = memory.follow(&trainer, &Routine::ReadStep, || trainer.read_step())?;
            if trainer.updater.steps_taken(device)? == 0 {
                continue;
            }
            let mut gradients = parameter_gradients(&trainer)?;
            gradients.extend(step.input_gradients);
            gradients.iter_mut().flat_map(|(_, _, values)| values).for_each(|value| *value /= scale);
            return Ok(Self { loss: device.download(&step.loss)?[0], outputs: step.outputs, gradients });
        }
        Err(Error::NonFinite("the gradients overflow at every loss scale".into()))
    }
}

fn parameter_gradients(trainer: &Trainer) -> Result<Vec<Named>> {
    let flat = trainer.device.download(&trainer.store.flat().gradients)?;
    let named = |Placed { spec, offset }: &Placed| {
        let values = spec.to_file_order(flat[*offset..][..spec.len()].into());
        (spec.name.clone(), spec.shape.clone(), values)
    };
    Ok(trainer.store.entries().iter().filter(|entry| entry.spec.role == Role::Trained).map(named).collect())
}

/// Writes the step's outputs and gradients.
pub(super) fn dump(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan, path: &Path) -> Result<()> {
    match FirstStep::take(hardware, workload, plan) {
        Ok(step) => files::save(path, [step.outputs, step.gradients].concat()),
        Err(Error::NonFinite(cause)) => {
            Err(Error::NonFinite(format!("{cause}, so {} was not written", path.display())))
        }
        Err(error) => Err(error),
    }
}
