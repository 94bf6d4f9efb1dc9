//! Plans memory by rehearsal: a second copy of the model runs on shapes alone, and its journal is packed into layouts.
//!
//! The copy shares nothing with the model that trains, so a rehearsal cannot change a weight, a statistic or a counter.

use std::collections::HashMap;
use std::rc::Rc;

use super::TrialPlan;
use super::trainer::Trainer;
use crate::arena::Layout;
use crate::device::Device;
use crate::error::{Result, mebibytes};
use crate::hardware::Hardware;
use crate::history::Block;
use crate::workload::Workload;

/// Something that a trainer does, which makes the same buffers each time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Routine {
    Step,
    /// A step whose outputs are copied to the host.
    ReadStep,
    Validate,
    Accumulate {
        samples: usize,
    },
    Predict {
        samples: usize,
        output: String,
    },
}

impl Routine {
    pub fn of_trial(plan: &TrialPlan) -> &'static [Self] {
        if plan.validate { &[Self::Step, Self::Validate] } else { &[Self::Step] }
    }

    fn run(&self, trainer: &Trainer) -> Result<()> {
        match self {
            Self::Step => trainer.launch_step().map(drop),
            Self::ReadStep => trainer.read_step().map(drop),
            Self::Validate => trainer.validate(),
            Self::Accumulate { samples } => trainer.accumulate(*samples).map(drop),
            Self::Predict { samples, output } => trainer.predict(*samples, output).map(drop),
        }
    }
}

/// What a run needs. The arena begins with the buffers of the setup, and the routines take turns in the rest.
pub(crate) struct Needs {
    setup_bytes: usize,
    pub arena_bytes: usize,
    /// The part of the arena that is vacant even at the peak, because of alignment and gaps between places.
    pub padding_bytes: usize,
    /// What the model keeps from one step to the next, outside the arena.
    pub kept_bytes: usize,
    largest_at_peak: Option<Block>,
}

impl Needs {
    /// Says what the arena is for, when there is no room for it.
    pub fn describe(&self) -> String {
        let step = mebibytes((self.arena_bytes - self.setup_bytes) as u64);
        let share = format!("of which a step takes {step}");
        match &self.largest_at_peak {
            Some(Block {
                bytes,
                kind,
                module: Some(module),
                site: Some(site),
                shape: Some(shape),
                dtype: Some(dtype),
                ..
            }) => {
                let size = mebibytes(*bytes);
                format!("{share}; its largest buffer is {size}, {kind} of {shape:?} {dtype} in {module} ({site})")
            }
            _ => share,
        }
    }
}

pub(crate) struct Planner {
    /// The copy that runs on shapes.
    trainer: Trainer,
    pub setup: Rc<Layout>,
    /// The layouts of the routines that need no further rehearsal.
    repeating: HashMap<Routine, Rc<Layout>>,
}

impl Planner {
    /// Also gives what it takes to run each of `routines`.
    pub fn new(
        hardware: &Hardware,
        workload: &dyn Workload,
        plan: &TrialPlan,
        routines: &[Routine],
    ) -> Result<(Self, Needs)> {
        let mut planner = Self::set_up(hardware, workload, plan)?;
        let layouts = routines.iter().map(|routine| planner.layout(routine)).collect::<Result<Vec<_>>>()?;
        let setup = &planner.setup;
        let arena_bytes = setup.bytes + layouts.iter().map(|layout| layout.bytes).max().unwrap_or(0);
        let fullest = layouts.iter().max_by_key(|layout| layout.peak_bytes);
        let needs = Needs {
            setup_bytes: setup.bytes,
            arena_bytes,
            padding_bytes: arena_bytes - setup.peak_bytes - fullest.map_or(0, |layout| layout.peak_bytes),
            kept_bytes: layouts.iter().map(|layout| layout.kept_bytes).sum(),
            largest_at_peak: fullest.and_then(|layout| layout.largest_at_peak.clone()),
        };
        // A model that keeps tensors has been changed by those rehearsals, and must start level with the real one.
        if layouts.iter().any(|layout| !layout.repeats) {
            planner = Self::set_up(hardware, workload, plan)?;
        }
        Ok((planner, needs))
    }

    fn set_up(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Self> {
        let shapes = Hardware::shapes_only_on(hardware.target(), hardware.architecture);
        let device = Device::new(&shapes, plan.precision);
        device.ledger().open_journal();
        let trainer = Trainer::on(device, workload, plan)?;
        let setup = Layout::of_setup(&trainer.device.ledger().drain())?;
        Ok(Self { trainer, setup: Rc::new(setup), repeating: HashMap::new() })
    }

    /// The layout for the next run of `routine`. A model that keeps tensors is rehearsed before each run until it stops.
    pub fn layout(&mut self, routine: &Routine) -> Result<Rc<Layout>> {
        if let Some(layout) = self.repeating.get(routine) {
            return Ok(layout.clone());
        }
        let rehearsed = routine.run(&self.trainer);
        self.trainer.drop_leftovers();
        let events = self.trainer.device.ledger().drain();
        rehearsed?;
        let layout = Rc::new(Layout::of_step(&events)?);
        if layout.repeats {
            self.repeating.insert(routine.clone(), layout.clone());
        } else {
            self.repeating.clear();
        }
        Ok(layout)
    }

    /// The layout that every further run of `routine` has, if that is known.
    pub fn repeating_layout(&self, routine: &Routine) -> Option<&Layout> {
        self.repeating.get(routine).map(Rc::as_ref)
    }
}
