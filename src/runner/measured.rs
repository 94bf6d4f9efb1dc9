//! Runs a trial for real, in the worker, and makes a record of what came back.

use std::time::Duration;

use sweep_engine::Target;

use crate::config::job::Job;
use crate::host::interrupt::Interrupted;
use crate::host::size::show;
use crate::runner::placement::Placement;
use crate::trial::console::Console;
use crate::trial::statistics::median;
use crate::trial::{Runner, Source, Status, Trial};
use crate::worker::{Outcome, Supervisor};

pub(crate) struct MeasuredRunner<'a> {
    pub supervisor: &'a mut Supervisor,
    pub job: &'a Job,
    pub placement: &'a Placement,
    pub timeout: Duration,
    pub console: &'a Console,
}

impl Runner for MeasuredRunner<'_> {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        let plan = self.job.plan_for(batch, self.placement.enforced_bytes());
        let outcome = self.supervisor.run_trial(&self.job.spec, plan, self.timeout, self.console)?;
        let (first_step_seconds, step_seconds) = split_times(&outcome.step_seconds, self.job.plan.warmup);
        let failure = failure(&outcome, self.job, self.placement);
        // The worker cannot tell its own context from other processes' memory.
        let has_known_context = self.placement.device.target == Target::Cuda && !self.placement.shared;
        let trial = Trial {
            allocated_bytes: outcome.allocated_bytes,
            reserved_bytes: outcome.reserved_bytes,
            needed_bytes: outcome.reserved_bytes.filter(|_| failure.is_none()),
            context_bytes: outcome.outside_pool_bytes.filter(|&bytes| bytes > 0 && has_known_context),
            host_bytes: outcome.host_bytes,
            step_seconds,
            first_step_seconds,
            losses: Some(outcome.losses).filter(|losses| !losses.is_empty()),
            ..Trial::new(batch, Status::Ok, Source::Measured)
        };
        Ok(match failure {
            Some((status, message)) => trial.failed(status, message),
            None => trial,
        })
    }
}

fn failure(outcome: &Outcome, job: &Job, placement: &Placement) -> Option<(Status, String)> {
    match &outcome.failure {
        // Stock candle aborts when an allocation is refused, so at the cap its worker dies with this message.
        Some((Status::HostOom, log)) if job.is_stock && log.contains("memory allocation of") => {
            match placement.limit_bytes.filter(|_| placement.device.target == Target::Cpu) {
                Some(cap) => Some(
                    placement
                        .reclassify_host_oom((Status::Oom, format!("out of memory under the cap of {}", show(cap)))),
                ),
                None => outcome.failure.clone(),
            }
        }
        Some(failure) => Some(placement.reclassify_host_oom(failure.clone())),
        None => spilled_to_host(outcome.reserved_bytes? + outcome.outside_pool_bytes.unwrap_or(0), placement),
    }
}

/// Fails a peak above the device's capacity. Some drivers spill into host memory instead of refusing an allocation.
pub(super) fn spilled_to_host(peak: u64, placement: &Placement) -> Option<(Status, String)> {
    let capacity = placement.device.capacity_bytes.filter(|&capacity| peak > capacity)?;
    let (peak, capacity) = (show(peak), show(capacity));
    Some((Status::Oom, format!("the peak of {peak} is above the device's {capacity}: it spilled into host memory")))
}

/// Gives the time of the first step, unless a warm-up came before it, and the median of the other steps.
fn split_times(seconds: &[f64], warmed_up: bool) -> (Option<f64>, Option<f64>) {
    let first = seconds.first().copied().filter(|_| !warmed_up);
    let steady = if first.is_some() { &seconds[1..] } else { seconds };
    (first, median(steady))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_step_is_kept_out_of_the_median() {
        assert_eq!(split_times(&[9.0, 1.0, 2.0], false), (Some(9.0), Some(1.5)));
        assert_eq!(split_times(&[9.0, 1.0, 2.0], true), (None, Some(2.0)));
        assert_eq!(split_times(&[9.0], false), (Some(9.0), None));
        assert_eq!(split_times(&[], false), (None, None));
    }
}
