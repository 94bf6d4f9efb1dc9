//! A trainer whose buffers all lie in one arena, at the places that a rehearsal gave them.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;

use super::TrialPlan;
use super::planner::{Needs, Planner, Routine};
use super::trainer::Trainer;
use crate::arena::{Arena, Cursor};
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Hardware;
use crate::workload::Workload;

/// The arena of one run, and the means of finding each buffer's place in it.
pub(crate) struct PlannedMemory {
    pub arena: Rc<Arena>,
    pub needs: Needs,
    planner: RefCell<Planner>,
}

impl PlannedMemory {
    /// Allocates an arena that is large enough for each of `routines`. This is where a batch that is too large fails.
    pub fn reserve(
        hardware: &Hardware,
        workload: &dyn Workload,
        plan: &TrialPlan,
        routines: &[Routine],
    ) -> Result<Self> {
        hardware.check_precision(plan.precision)?;
        let (planner, needs) = Planner::new(hardware, workload, plan, routines)?;
        hardware.meter_buffers_only();
        let arena = Arena::new(&hardware.backend, needs.arena_bytes, || needs.describe())?;
        Ok(Self { arena, needs, planner: planner.into() })
    }

    /// Makes the model, its optimizer and its batch at the start of the arena.
    pub fn set_up(&self, device: &Device, workload: &dyn Workload, plan: &TrialPlan) -> Result<Trainer> {
        let cursor = Cursor::new(&self.arena, &self.planner.borrow().setup, 0);
        device.following(cursor, || Trainer::on(device.clone(), workload, plan))
    }

    /// Calls `run`, which must make and drop buffers as `routine` does. Its result must be dropped before the next call.
    pub fn follow<T>(&self, trainer: &Trainer, routine: &Routine, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let layout = self.planner.borrow_mut().layout(routine)?;
        let cursor = Cursor::new(&self.arena, &layout, self.planner.borrow().setup.bytes);
        let result = trainer.device.following(cursor, run);
        trainer.drop_leftovers();
        result
    }

    /// Whether every further run of `routine` has the same addresses, and allocates nothing.
    pub fn has_fixed_addresses(&self, routine: &Routine) -> bool {
        let planner = self.planner.borrow();
        let room_bytes = self.needs.arena_bytes - planner.setup.bytes;
        planner.repeating_layout(routine).is_some_and(|layout| layout.bytes <= room_bytes)
    }
}

pub(crate) struct PlannedTrainer {
    pub trainer: Trainer,
    pub memory: PlannedMemory,
}

impl PlannedTrainer {
    /// With room for each of `routines`.
    pub fn new(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan, routines: &[Routine]) -> Result<Self> {
        let memory = PlannedMemory::reserve(hardware, workload, plan, routines)?;
        let trainer = memory.set_up(&Device::new(hardware, plan.precision), workload, plan)?;
        Ok(Self { trainer, memory })
    }

    /// With room for the steps of a trial, and for its validation pass if it has one.
    pub fn for_trial(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        Self::new(hardware, workload, plan, Routine::of_trial(plan))
    }

    /// Launches one train step, and returns where its loss will be.
    pub fn launch_step(&self) -> Result<Array> {
        self.memory.follow(&self.trainer, &Routine::Step, || self.trainer.launch_step())
    }

    pub fn validate(&self) -> Result<()> {
        self.memory.follow(&self.trainer, &Routine::Validate, || self.trainer.validate())
    }
}
