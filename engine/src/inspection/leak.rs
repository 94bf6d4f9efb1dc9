//! Runs the steps of one stage of training, and reads the memory figures after each. `sweep leak` judges the readings.
//!
//! A step that leaks is one that no plan holds for. So each buffer is an allocation of its own here, and the device's
//! counters show every one that stays.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::{Inspected, Inspection};
use crate::cpu::allocator::uncounted;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Meters;
use crate::history::{Block, Event, Site};
use crate::ops::Matrix;
use crate::train::Trainer;
use crate::{Hardware, Target, TrialPlan, Workload, cpu};

/// The memory figures at the end of one step. A figure that could not be obtained is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// The free memory of the whole GPU. It is `None` on the CPU.
    pub device_free_bytes: Option<u64>,
    /// The resident memory of the process.
    pub host_bytes: Option<u64>,
    /// The live bytes, by the source line that allocated them. The keys are `file:line`.
    pub lines: BTreeMap<String, u64>,
}

/// How much of training each step runs. Each variant includes the one before it. The number of steps, and settings
/// such as the precision, come from the [`TrialPlan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Leak {
    Forward,
    Backward,
    Optimizer,
    /// This adds a fresh batch before each step, and a validation pass after it.
    Pipeline,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    /// There is one reading for each step that finished.
    pub steps: Vec<Reading>,
    /// For each source line, the modules in which its live bytes grew between the first step and the last.
    pub modules: BTreeMap<String, Vec<String>>,
    /// The most that was reserved during the last step.
    pub peak_bytes: Option<u64>,
    /// The host's free memory at the end of the run.
    pub host_free_bytes: Option<u64>,
    /// How many of the host's threads did the arithmetic.
    pub threads: usize,
}

impl Inspection for Leak {
    type Findings = Readings;

    fn run(&self, hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Inspected<Readings> {
        let mut log = Log::default();
        let result = hardware.open_meter(plan.cap_bytes).and_then(|()| self.train(hardware, workload, plan, &mut log));
        let reusable = hardware.close_meter();
        Inspected { findings: log.into_readings(), error: result.err(), reusable }
    }
}

impl Leak {
    fn train(self, hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan, log: &mut Log) -> Result<()> {
        hardware.check_precision(plan.precision)?;
        let device = Device::new(hardware, plan.precision);
        if device.target() == Target::Cpu {
            log.threads = warm_up_threads();
        }
        device.ledger().open_journal();
        let mut trainer = Trainer::on(device.clone(), workload, plan)?;
        for step in 1..=plan.steps {
            hardware.reset_peaks()?;
            if self == Self::Pipeline {
                trainer.redraw(workload, plan, plan.seed.wrapping_add(step as u64))?;
            }
            let loss = self.step(&trainer);
            device.tape().clear();
            // With a loss that is not finite, loss scaling would skip every update and the stage would pass untested.
            if let Some(loss) = loss?.into_iter().find(|loss| !loss.is_finite()) {
                return Err(Error::NonFinite(format!("the loss is {loss} at step {step}")));
            }
            log.peak_bytes = Some(hardware.peaks()?.reserved);
            let meters = hardware.meters()?;
            uncounted(|| log.read(meters, device.ledger().drain()));
        }
        Ok(())
    }

    fn step(self, trainer: &Trainer) -> Result<Vec<f32>> {
        let loss = trainer.forward()?.loss;
        if self >= Self::Backward {
            trainer.backward(&loss)?;
        }
        if self >= Self::Optimizer {
            trainer.update()?;
        }
        if self == Self::Pipeline {
            trainer.validate()?;
        }
        trainer.device.download(&loss.array)
    }
}

/// Runs a matrix product on every thread, and returns the number of threads. A thread allocates a buffer at its first
/// product and keeps it. On a host with many cores that could happen many steps into the run, and look like a leak.
fn warm_up_threads() -> usize {
    const DIMENSION: usize = 128;
    let zeros = vec![0.0; DIMENSION * DIMENSION];
    rayon::broadcast(|_| drop(Matrix::new(&zeros, DIMENSION).times(Matrix::new(&zeros, DIMENSION)))).len()
}

/// Where a block was allocated: a source line, and the module that the line ran in.
type Origin = (Option<Site>, Option<String>);

/// The readings so far. Each line and module name is stored only once, so that the log itself adds too little to the
/// host's memory in a step to look like a leak.
#[derive(Default)]
struct Log {
    alive: HashMap<u64, Block>,
    origins: Vec<Origin>,
    rows: Vec<Row>,
    peak_bytes: Option<u64>,
    threads: usize,
}

struct Row {
    meters: Meters,
    host_bytes: Option<u64>,
    /// The live bytes of each entry that [`Log::origins`] had at that step.
    held: Vec<u64>,
}

impl Log {
    fn read(&mut self, meters: Meters, events: Vec<Event>) {
        for event in events {
            match event {
                Event::Made(block) => drop(self.alive.insert(block.id, block)),
                Event::Freed { id, .. } => drop(self.alive.remove(&id)),
                Event::Began { .. } | Event::OutOfMemory { .. } => {}
            }
        }
        let mut held = vec![0; self.origins.len()];
        for Block { site, module, bytes, .. } in self.alive.values() {
            if let Some(index) = self.origins.iter().position(|origin| (&origin.0, &origin.1) == (site, module)) {
                held[index] += bytes;
            } else {
                self.origins.push((site.clone(), module.clone()));
                held.push(*bytes);
            }
        }
        self.rows.push(Row { meters, host_bytes: cpu::resident_bytes(), held });
    }

    fn into_readings(self) -> Readings {
        let lines: Vec<_> = self.origins.iter().map(|(site, _)| site.as_ref().map(Site::to_string)).collect();
        let reading = |Row { meters, host_bytes, held }: &Row| {
            let mut by_line = BTreeMap::new();
            for (line, bytes) in lines.iter().zip(held).filter_map(|(line, bytes)| Some((line.clone()?, bytes))) {
                *by_line.entry(line).or_default() += bytes;
            }
            Reading {
                allocated_bytes: Some(meters.allocated),
                reserved_bytes: Some(meters.reserved),
                device_free_bytes: meters.free,
                host_bytes: *host_bytes,
                lines: by_line,
            }
        };
        let mut modules = BTreeMap::<_, Vec<_>>::new();
        for (index, (line, (_, module))) in lines.iter().zip(&self.origins).enumerate() {
            let held = |row: Option<&Row>| row.and_then(|row| row.held.get(index).copied()).unwrap_or(0);
            if let Some(line) = line.clone().filter(|_| held(self.rows.last()) > held(self.rows.first())) {
                modules.entry(line).or_default().extend(module.clone());
            }
        }
        modules.values_mut().for_each(|names| names.sort());
        Readings {
            steps: self.rows.iter().map(reading).collect(),
            modules,
            peak_bytes: self.peak_bytes,
            threads: self.threads,
            host_free_bytes: cpu::describe_host().ok().map(|host| host.free_bytes),
        }
    }
}
