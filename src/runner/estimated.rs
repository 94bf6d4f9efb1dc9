//! Memory without running: the plan that a trial would follow, made by the real model code on shapes alone.

use sweep_engine::{Hardware, Target, TrialOutcome, run_trial};

use super::placement::{MemoryEstimate, Placement};
use crate::config::job::Job;
use crate::host::interrupt::{self, Interrupted};
use crate::host::overhead;
use crate::search::{Bisection, Estimator, Sizes, Strategy};
use crate::trial::{Runner, Source, Status, Trial, trusted_passes};

/// The runner behind `--estimate`, which also tells a measured search where to look.
#[derive(Clone, Copy)]
pub(crate) struct EstimatedRunner<'a> {
    pub job: &'a Job,
    pub target: Target,
    /// A launch that this architecture would refuse fails the estimate.
    pub architecture: Option<u32>,
    /// Without a limit every batch fits.
    pub limit_bytes: Option<u64>,
}

impl Runner for EstimatedRunner<'_> {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        self.estimate(batch)
    }
}

impl Estimator for EstimatedRunner<'_> {
    fn largest_batch(&self, search: Bisection) -> Result<Option<usize>, Interrupted> {
        let mut trials = Vec::new();
        search.run(&mut |batch| self.estimate(batch), &mut trials)?;
        if trials.iter().any(|trial| trial.status.is_fault()) {
            return Ok(None);
        }
        Ok(Some(trusted_passes(&trials).last().map_or(0, |trial| trial.batch)))
    }

    fn smallest_batch(&self, sizes: Sizes) -> Result<Option<Trial>, Interrupted> {
        let mut smallest = None;
        // Batch norm refuses no size but 1.
        for batch in sizes.within(1..=sizes.ceiling).take(2).filter(|_| !self.job.is_stock) {
            let trial = smallest.insert(self.estimate(batch)?);
            if trial.status != Status::TooSmall {
                break;
            }
        }
        Ok(smallest)
    }
}

impl<'a> EstimatedRunner<'a> {
    pub fn new(job: &'a Job, placement: &Placement) -> Self {
        Self {
            job,
            target: placement.device.target,
            architecture: placement.limiting_architecture(),
            limit_bytes: placement.limit_bytes,
        }
    }

    fn estimate(&self, batch: usize) -> Result<Trial, Interrupted> {
        interrupt::check()?;
        let hardware = Hardware::shapes_only_on(self.target, self.architecture);
        let plan = self.job.plan_for(batch, None);
        let trial = Trial::new(batch, Status::Ok, Source::Estimated);
        let outcome = match self.job.workload().map(|workload| run_trial(&hardware, &*workload, &plan)) {
            Err(error) | Ok(TrialOutcome { error: Some(error), .. }) => {
                return Ok(trial.failed((&error).into(), error.to_string()));
            }
            Ok(outcome) => outcome,
        };
        let reserved_bytes = outcome.allocated_bytes.map(|allocated| self.target.reserved_bytes(allocated));
        let trial = Trial {
            allocated_bytes: outcome.allocated_bytes,
            reserved_bytes,
            needed_bytes: reserved_bytes,
            context_bytes: (self.target == Target::Cuda).then_some(overhead::CONTEXT_BYTES),
            ..trial
        };
        let estimate =
            reserved_bytes.map(|reserved_bytes| MemoryEstimate { reserved_bytes, limit_bytes: self.limit_bytes });
        Ok(match estimate.and_then(|estimate| estimate.failure()) {
            Some((status, message)) => trial.failed(status, message),
            None => trial,
        })
    }
}
