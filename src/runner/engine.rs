//! Trials of a built-in model: measured in the worker, or estimated here by running the model on shapes alone.

use std::time::Duration;

use sweep_engine::{
    Hardware, LaunchWork, Optimizer, Target, TrialOutcome, launches_of_step, parameter_count, run_trial,
};

use super::placement::{Method, Placement};
use crate::config::job::Job;
use crate::host::interrupt::{self, Interrupted};
use crate::host::overhead;
use crate::host::size::show;
use crate::trial::console::Console;
use crate::trial::statistics::median;
use crate::trial::{Makeup, Source, Status, Trial};
use crate::worker::Supervisor;

/// Refuses what cannot be done without a real run.
pub(super) fn check(job: &Job, method: &Method) -> Result<(), String> {
    match method {
        Method::Estimated if job.plan.dump.is_some() => {
            Err("--dump needs a real run, and this --gpu can only be estimated here".into())
        }
        Method::Estimated if job.is_stock => {
            Err("a model in stock candle cannot be estimated; measure it where there is a large enough device".into())
        }
        _ => Ok(()),
    }
}

/// The plan that a trial would follow, with no limit. A launch that the GPU would refuse fails it.
pub(super) fn estimate(job: &Job, batch: usize, placement: &Placement) -> Result<Trial, Interrupted> {
    interrupt::check()?;
    let hardware = Hardware::shapes_only_on(placement.device.target, placement.limiting_architecture());
    let plan = job.plan_for(batch, None);
    Ok(match job.workload().map(|workload| run_trial(&hardware, &*workload, &plan)) {
        Err(error) | Ok(TrialOutcome { error: Some(error), .. }) => {
            Trial::new(batch, Status::Error, Source::Estimated).failed((&error).into(), error.to_string())
        }
        Ok(outcome) => placement.estimate_of(batch, outcome.allocated_bytes),
    })
}

/// What a step would launch on a GPU. `None` for a model in stock candle.
pub(super) fn launches(job: &Job, batch: usize) -> Option<Vec<LaunchWork>> {
    let workload = job.workload().ok().filter(|_| !job.is_stock)?;
    launches_of_step(&*workload, &job.plan_for(batch, None)).ok()
}

/// The engine keeps weights, gradients and state in f32.
pub(super) fn makeup(job: &Job) -> Option<Makeup> {
    let bytes = 4 * parameter_count(&*job.workload().ok()?).ok()?;
    let moments = match job.plan.optimizer {
        Optimizer::Sgd { momentum, .. } => u64::from(momentum != 0.0),
        _ => 2,
    };
    let (weight_bytes, state_bytes) = (bytes * (1 + u64::from(job.plan.ema)), bytes * moments);
    let resting_bytes = weight_bytes + bytes + state_bytes;
    Some(Makeup { resting_bytes, weight_bytes, gradient_bytes: bytes, state_bytes, ..Makeup::default() })
}

impl Placement {
    /// The record of a built-in model's estimated peak, which is rounded up as the allocator would.
    pub fn estimate_of(&self, batch: usize, allocated_bytes: Option<u64>) -> Trial {
        let reserved_bytes = allocated_bytes.map(|bytes| self.device.target.reserved_bytes(bytes));
        Trial {
            allocated_bytes,
            reserved_bytes,
            needed_bytes: reserved_bytes,
            context_bytes: (self.device.target == Target::Cuda).then_some(overhead::CONTEXT_BYTES),
            ..Trial::new(batch, Status::Ok, Source::Estimated)
        }
    }
}

pub(super) fn measure(
    job: &Job,
    batch: usize,
    timeout: Duration,
    placement: &Placement,
    supervisor: &mut Supervisor,
    console: &Console,
) -> Result<Trial, Interrupted> {
    let outcome = supervisor.run_trial(&job.spec, job.plan_for(batch, placement.enforced_bytes()), timeout, console)?;
    let (first_step_seconds, step_seconds) = split_times(&outcome.step_seconds, job.plan.warmup);
    // The worker cannot tell its own context from other processes' memory.
    let has_known_context = placement.device.target == Target::Cuda && !placement.shared;
    let trial = Trial {
        allocated_bytes: outcome.allocated_bytes,
        reserved_bytes: outcome.reserved_bytes,
        needed_bytes: outcome.reserved_bytes.filter(|_| outcome.failure.is_none()),
        context_bytes: outcome.outside_pool_bytes.filter(|&bytes| bytes > 0 && has_known_context),
        host_bytes: outcome.host_bytes,
        step_seconds,
        first_step_seconds,
        losses: Some(outcome.losses).filter(|losses| !losses.is_empty()),
        ..Trial::new(batch, Status::Ok, Source::Measured)
    };
    let cap_on_cpu = placement.limit_bytes.filter(|_| placement.device.target == Target::Cpu);
    let trial = match (outcome.failure, cap_on_cpu) {
        // Stock candle aborts when an allocation is refused, so at the cap its worker dies with this message.
        (Some((Status::HostOom, log)), Some(cap)) if job.is_stock && log.contains("memory allocation of") => {
            trial.failed(Status::Oom, format!("out of memory under the cap of {}", show(cap)))
        }
        (Some((status, message)), _) => trial.failed(status, message),
        (None, _) => trial,
    };
    Ok(placement.with_blame_placed(trial, outcome.outside_pool_bytes.unwrap_or(0)))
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
