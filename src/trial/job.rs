//! The whole job that a trial stands for: its steps, its time and its memory on the host.

use serde::Serialize;

use super::{BetweenSteps, Kind, LaterWork, Loader, Source, Trial};
use crate::host::gpus::GPUS_IN_NODE;
use crate::timing::Prices;

/// How long a run is, from `--total-steps` or `--epochs`, or from a rehearsal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RunLength {
    Steps(usize),
    Epochs(usize),
}

/// The length that a rehearsal has found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RehearsedLength {
    pub batch: usize,
    pub steps: usize,
    /// At other batches. `None` without a loader, since the script may then divide its data by the batch itself.
    pub in_general: Option<RunLength>,
}

/// What the flags and the recommendation say of the job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JobPlan {
    pub gpus: usize,
    pub accumulation_steps: usize,
    /// From the flags. It overrides the length that a rehearsal has found.
    pub length: Option<RunLength>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Job {
    pub gpus: usize,
    pub total_steps: Option<usize>,
    pub seconds: Option<f64>,
    pub seconds_range: Option<[f64; 2]>,
    /// The part of `seconds` that is no training.
    pub between_steps: Vec<BetweenSteps>,
    /// What the run also does, and `seconds` leaves out.
    pub not_timed: Vec<Kind>,
    /// For each node.
    pub host_bytes: Option<u64>,
    #[serde(skip)]
    pub host_bytes_for_gpu: Option<u64>,
}

/// The factors for the ends of a run's time, from a measured step. The real run is longer, and may get another node.
const RANGE_OF_MEASURED_STEP: [f64; 2] = [0.9, 1.2];

impl RehearsedLength {
    /// A run is taken to count epochs if it ends with one.
    pub fn of(trial: &Trial, steps: usize) -> Self {
        let in_general = steps_in_epoch(trial).map(|lengths| {
            let epochs = lengths.into_iter().find(|&length| length > 0 && steps.is_multiple_of(length));
            epochs.map_or(RunLength::Steps(steps), |length| RunLength::Epochs(steps / length))
        });
        Self { batch: trial.batch, steps, in_general }
    }
}

/// The steps in an epoch of the trial's loader, with and without a last step that has fewer samples.
fn steps_in_epoch(trial: &Trial) -> Option<[usize; 2]> {
    let script = trial.script();
    let Loader { samples, delivered, .. } = script.loader.filter(|loader| loader.delivered > 0)?;
    let (samples, in_step) = (samples?, delivered * script.batches_in_step.max(1));
    Some([samples.div_ceil(in_step), samples / in_step])
}

impl Job {
    pub fn gpu_hours(&self) -> Option<f64> {
        Some(self.seconds? * self.gpus as f64 / 3600.0)
    }

    pub fn of(trial: &Trial, plan: JobPlan, rehearsed: Option<RehearsedLength>) -> Self {
        let JobPlan { gpus, accumulation_steps, length: given } = plan;
        // Where the user is still to add accumulation, each update of the run takes several steps like the trial's.
        let steps_in_update = accumulation_steps.div_ceil(trial.script().batches_in_step.max(1));
        let of_script = |it: RehearsedLength| match it.batch == trial.batch && steps_in_update == 1 {
            true => Some(RunLength::Steps(it.steps)),
            false => it.in_general,
        };
        let total_steps = given.or(rehearsed.and_then(of_script)).and_then(|length| match length {
            RunLength::Steps(updates) => updates.checked_mul(steps_in_update),
            RunLength::Epochs(epochs) => epochs.checked_mul(steps_in_epoch(trial)?[0]),
        });
        let of_run = |seconds: f64| Some(seconds * total_steps? as f64);
        let measured_range = trial.step_seconds.map(|seconds| RANGE_OF_MEASURED_STEP.map(|factor| factor * seconds));
        let range = trial.step_seconds_range.or(measured_range);
        // A measurement has all the ranks that the command has started, and an estimate has one.
        let counted_ranks =
            if trial.source == Source::Estimated { 1 } else { trial.script().ranks.unwrap_or(1).max(1) };
        let host_bytes_for_gpu = trial.host_bytes.map(|bytes| bytes / counted_ranks as u64);
        Self {
            gpus,
            total_steps,
            seconds: trial.step_seconds.and_then(of_run),
            seconds_range: range.and_then(|[low, high]| Some([of_run(low)?, of_run(high)?])),
            between_steps: Vec::new(),
            not_timed: Vec::new(),
            host_bytes: host_bytes_for_gpu.map(|bytes| bytes * gpus.min(GPUS_IN_NODE) as u64),
            host_bytes_for_gpu,
        }
    }

    /// `rehearsed` has found this work in a run of `own_steps`. Without `prices`, it is only named.
    pub fn add_later_work(
        &mut self,
        work: &LaterWork,
        rehearsed: &Trial,
        own_steps: Option<usize>,
        prices: Option<&Prices>,
    ) {
        let timed = self.total_steps.zip(prices).filter(|_| self.seconds.is_some());
        let script = rehearsed.script();
        if let (Some((steps, prices)), Some(first)) = (timed, &script.step_record) {
            let factors = work.slowdown(first, script.feed, steps, prices);
            self.change_time(|end, seconds| seconds * factors[end]);
        }
        for name in [Kind::Validation, Kind::Sampling, Kind::Checkpoint].into_iter().filter(|&name| work.has(name)) {
            match timed.and_then(|(steps, prices)| work.between_steps(name, own_steps, steps, prices)) {
                Some(part) => {
                    self.change_time(|end, seconds| {
                        seconds + [part.seconds_range[0], part.seconds, part.seconds_range[1]][end]
                    });
                    self.between_steps.push(part);
                }
                None => self.not_timed.push(name),
            }
        }
    }

    /// `change` gets 0 for the low end, 1 for the estimate and 2 for the high end.
    fn change_time(&mut self, change: impl Fn(usize, f64) -> f64) {
        self.seconds = self.seconds.map(|seconds| change(1, seconds));
        self.seconds_range = self.seconds_range.map(|[low, high]| [change(0, low), change(2, high)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trial::{ScriptTrial, Status};

    const PLAN: JobPlan = JobPlan { gpus: 1, accumulation_steps: 1, length: None };

    fn trial(batch: usize, samples: Option<usize>) -> Trial {
        let loader = samples.map(|_| Loader { samples, delivered: batch, ..Loader::default() });
        let script = Some(ScriptTrial { loader, ..ScriptTrial::default() });
        Trial { script, step_seconds: Some(2.0), ..Trial::new(batch, Status::Ok, Source::Estimated) }
    }

    #[test]
    fn a_length_is_carried_to_another_batch_only_where_a_loader_shows_how() {
        let steps_at_100 = |samples, steps_at_13| {
            let rehearsed = RehearsedLength::of(&trial(13, samples), steps_at_13);
            Job::of(&trial(100, samples), PLAN, Some(rehearsed)).total_steps
        };
        assert_eq!(steps_at_100(Some(1000), 5 * 77), Some(50));
        assert_eq!(steps_at_100(Some(1000), 5 * 76), Some(50));
        assert_eq!(steps_at_100(Some(1000), 400), Some(400));
        assert_eq!(steps_at_100(None, 400), None);
    }

    #[test]
    fn accumulation_lengthens_a_run_that_counts_updates_and_not_one_that_counts_epochs() {
        let steps = |length| {
            Job::of(&trial(10, Some(100)), JobPlan { accumulation_steps: 4, length, ..PLAN }, None).total_steps
        };
        assert_eq!([RunLength::Steps(30), RunLength::Epochs(3)].map(Some).map(steps), [Some(120), Some(30)]);
    }

    #[test]
    fn the_flags_hold_before_the_script() {
        let (trial, rehearsed) = (trial(10, Some(95)), RehearsedLength { batch: 10, steps: 7, in_general: None });
        let seconds = |length| Job::of(&trial, JobPlan { length, ..PLAN }, Some(rehearsed)).seconds;
        let lengths = [None, Some(RunLength::Steps(4)), Some(RunLength::Epochs(3))];
        assert_eq!(lengths.map(seconds), [Some(14.0), Some(8.0), Some(60.0)]);
    }
}
