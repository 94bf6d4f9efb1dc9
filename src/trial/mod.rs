//! What a trial showed. The search, the advice and every output format read these records and nothing else.

mod activity;
pub(crate) mod console;
pub(crate) mod death;
pub(crate) mod exit;
#[cfg(test)]
pub(crate) mod fake;
mod guess;
mod job;
mod later_work;
mod makeup;
mod runner;
mod script;
pub(crate) mod statistics;
pub(crate) mod warning;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::rc::Rc;

pub(crate) use activity::{Activity, Coverage, Kind, most_demanding};
pub(crate) use guess::{Guess, GuessEnd, GuessKey, GuessKind};
pub(crate) use job::{Job, JobPlan, RehearsedLength, RunLength};
pub(crate) use later_work::{BetweenSteps, LaterWork, Occurrence};
pub(crate) use makeup::{Makeup, TrainingLoop};
pub(crate) use runner::Runner;
pub(crate) use script::{Loader, ScriptTrial, Undelivered};
use serde::{Deserialize, Serialize};

use crate::host::size::show;
use crate::timing::Bound;
use crate::trace::Trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Ok,
    /// The device under test ran out of memory. That device may be the CPU.
    Oom,
    HostOom,
    SizeLimit,
    TooSmall,
    NonFinite,
    Timeout,
    Error,
}

impl Status {
    /// Whether the trial went wrong in a way that says nothing about memory.
    pub fn is_fault(self) -> bool {
        matches!(self, Self::NonFinite | Self::Timeout | Self::Error)
    }

    /// Whether a trial that ended like this rules out every larger batch.
    pub fn is_upper_bound(self) -> bool {
        !matches!(self, Self::Ok | Self::TooSmall)
    }

    /// The word in tables and sentences.
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Oom => "OOM",
            Self::HostOom => "HOST OOM",
            Self::SizeLimit => "SIZE LIMIT",
            Self::TooSmall => "TOO SMALL",
            Self::NonFinite => "NON-FINITE",
            Self::Timeout => "TIMEOUT",
            Self::Error => "ERROR",
        }
    }
}

impl From<&sweep_engine::Error> for Status {
    fn from(error: &sweep_engine::Error) -> Self {
        use sweep_engine::Error;
        match error {
            Error::OutOfMemory(_) => Self::Oom,
            Error::HostOutOfMemory(_) => Self::HostOom,
            Error::SizeLimit(_) => Self::SizeLimit,
            Error::TooSmall(_) => Self::TooSmall,
            Error::NonFinite(_) => Self::NonFinite,
            _ => Self::Error,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Measured,
    /// Read from outside the process at intervals, so that a short peak can be missed.
    Sampled,
    Estimated,
}

impl Source {
    pub fn label(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Sampled => "sampled",
            Self::Estimated => "estimated",
        }
    }
}

/// One row of a report. What was not obtained is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Trial {
    pub batch: usize,
    /// The value of the key of `--maximize`.
    #[serde(skip)]
    pub value: Option<usize>,
    pub status: Status,
    /// That of each figure that `sources` does not name.
    pub source: Source,
    /// The figures that were obtained in another way, by their fields' names.
    pub sources: BTreeMap<&'static str, Source>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// The least limit under which the trial runs. A trial that ran out of memory may have an estimate of it.
    pub needed_bytes: Option<u64>,
    /// These two are at the low end of the emulator's guesses, and the others at the high end. `None` if that is the same.
    pub allocated_bytes_low: Option<u64>,
    pub needed_bytes_low: Option<u64>,
    /// Only for PyTorch on a GPU, real or emulated, with its allocator's default settings.
    #[serde(skip)]
    pub trace: Option<Rc<Trace>>,
    /// Only a trial for advice has it.
    #[serde(skip)]
    pub makeup: Option<Makeup>,
    /// The CUDA context and libraries, which lie outside the allocator.
    pub context_bytes: Option<u64>,
    /// The peak of the host's memory, over all of the trial's processes and with shared pages counted once.
    pub host_bytes: Option<u64>,
    /// The median of the steady steps.
    pub step_seconds: Option<f64>,
    /// The low and the high end of an estimated one.
    pub step_seconds_range: Option<[f64; 2]>,
    /// What an estimated step mostly waits for.
    pub step_bound: Option<Bound>,
    /// The GPU from whose measurements its time was scaled. `None` if its own GPU was measured.
    pub times_scaled_from: Option<String>,
    pub first_step_seconds: Option<f64>,
    pub losses: Option<Vec<f64>>,
    /// The cause on its first line, then what the worker last printed.
    pub message: Option<String>,
    #[serde(flatten)]
    pub script: Option<ScriptTrial>,
}

impl Trial {
    /// A record with no figures.
    pub fn new(batch: usize, status: Status, source: Source) -> Self {
        Self {
            batch,
            value: None,
            status,
            source,
            sources: BTreeMap::new(),
            allocated_bytes: None,
            reserved_bytes: None,
            needed_bytes: None,
            allocated_bytes_low: None,
            needed_bytes_low: None,
            trace: None,
            makeup: None,
            context_bytes: None,
            host_bytes: None,
            step_seconds: None,
            step_seconds_range: None,
            step_bound: None,
            times_scaled_from: None,
            first_step_seconds: None,
            losses: None,
            message: None,
            script: None,
        }
    }

    pub fn failed(self, status: Status, message: String) -> Self {
        Self { status, message: Some(message), ..self }
    }

    /// Notes how the figure in this field was obtained.
    pub fn set_source(&mut self, field: &'static str, source: Source) {
        self.sources.extend((source != self.source).then_some((field, source)));
    }

    pub fn without_figures(self) -> Self {
        Self { value: self.value, script: self.script, ..Self::new(self.batch, self.status, self.source) }
    }

    /// What the sweep changes from trial to trial: the value of `--maximize`, or else the batch.
    pub fn size(&self) -> usize {
        self.value.unwrap_or(self.batch)
    }

    pub fn passed(&self) -> bool {
        self.status == Status::Ok
    }

    /// Whether it would have the memory that it needs under this limit. That is assumed if it has no figures.
    pub fn runs_under(&self, limit_bytes: u64) -> bool {
        match &self.trace {
            Some(trace) if self.reserved_bytes > Some(limit_bytes) => trace.reserved_under(limit_bytes).is_some(),
            _ => self.needed_bytes <= Some(limit_bytes),
        }
    }

    /// Whether it ran out of memory, but might not have if the emulator had guessed otherwise.
    pub fn fails_by_guess(&self, limit_bytes: Option<u64>) -> bool {
        let is_unbounded = |guess: &Guess| guess.kind.is_some() && guess.bytes.is_none();
        let may_fit = match self.needed_bytes_low {
            Some(bytes) => Some(bytes) <= limit_bytes,
            None => self.script().guesses.iter().any(is_unbounded),
        };
        self.status == Status::Oom && may_fit
    }

    /// Whether it is an estimate that stood for several ranks.
    pub fn is_emulated_job(&self) -> bool {
        self.source == Source::Estimated && self.script().ranks > Some(1)
    }

    /// What becomes of an estimate that had no limit, under this one.
    pub fn under(&self, limit_bytes: u64) -> Self {
        if self.runs_under(limit_bytes) {
            let replayed = self.trace.as_ref().filter(|_| self.reserved_bytes > Some(limit_bytes));
            let Some(peaks) = replayed.and_then(|trace| trace.peaks_under(limit_bytes)) else { return self.clone() };
            // cuDNN does without the workspaces for which the limit has no room.
            let allocated_bytes = self.allocated_bytes.map(|bytes| match bytes > peaks.reserved_bytes {
                true => peaks.allocated_bytes,
                false => bytes,
            });
            return Self { allocated_bytes, reserved_bytes: Some(peaks.reserved_bytes), ..self.clone() };
        }
        let message = match self.needed_bytes.unwrap_or(0).saturating_sub(limit_bytes) {
            0 => "fragmentation leaves it no room under this limit".into(),
            excess_bytes => format!("{} over the limit", show(excess_bytes)),
        };
        let script = self.script();
        let first_over = script.activities.iter().find(|activity| activity.needed_bytes > limit_bytes);
        let message = match (first_over, most_demanding(&script.activities)) {
            (Some(activity), _) => format!("{activity}: {} over the limit", show(activity.needed_bytes - limit_bytes)),
            (None, Some(activity)) => format!("{activity}: {message}"),
            (None, None) => message,
        };
        self.clone().failed(Status::Oom, message)
    }

    /// The activity that allocates more than the first steps did, and the most.
    pub fn later_peak(&self) -> Option<&Activity> {
        let script = self.script.as_ref()?;
        let highest = script.activities.iter().rev().max_by_key(|activity| activity.allocated_bytes)?;
        (Some(&highest.allocated_bytes) > script.peak_bytes_by_step.last()).then_some(highest)
    }

    /// What `cudnn.benchmark` has added to the allocated peak, to try algorithms that the run can do without.
    pub fn benchmark_bytes(&self) -> u64 {
        let figures = self.allocated_bytes.zip(self.needed_bytes).filter(|_| self.script().has_cudnn_benchmark);
        figures.map_or(0, |(allocated_bytes, needed_bytes)| allocated_bytes.saturating_sub(needed_bytes))
    }

    /// Its trace, if that can be scaled to other sizes.
    pub fn predicting_trace(&self) -> Option<&Trace> {
        self.trace.as_deref().filter(|trace| !trace.is_for_its_size_alone)
    }

    /// What a script's trial has. For a built-in model, every field is at its default.
    pub fn script(&self) -> Cow<'_, ScriptTrial> {
        self.script.as_ref().map_or_else(Cow::default, Cow::Borrowed)
    }

    pub fn images_per_second(&self) -> Option<f64> {
        let is_known = self.script.as_ref().is_none_or(|script| script.trains_on_one_batch_a_step(self.batch));
        self.step_seconds.filter(|&seconds| is_known && seconds > 0.0).map(|seconds| self.batch as f64 / seconds)
    }

    /// Whether batch norm refused this size itself, and not just the one sample that it leaves at the end of an epoch.
    pub fn is_too_small(&self) -> bool {
        self.status == Status::TooSmall && !self.script().loader.is_some_and(|loader| loader.leaves_one_sample)
    }

    pub fn last_loss(&self) -> Option<f64> {
        self.losses.as_ref()?.last().copied()
    }

    /// The first line of the message.
    pub fn cause(&self) -> Option<&str> {
        self.message.as_ref()?.lines().next()
    }

    /// The cause without the state of PyTorch's allocator, which adds 500 characters to an out-of-memory error.
    pub(crate) fn short_cause(&self) -> Option<&str> {
        let cause = self.cause()?;
        match cause.split_once(" GPU ") {
            Some((request, _)) if request.contains("Tried to allocate") => Some(request),
            _ => Some(cause),
        }
    }
}

/// The smallest size that ended in a way that bounds the answer from above.
pub(crate) fn lowest_failure(trials: &[Trial]) -> Option<&Trial> {
    trials.iter().filter(|trial| trial.status.is_upper_bound()).min_by_key(|trial| trial.size())
}

/// The first trial that showed that the emulator cannot run the script truly. There is then no estimate at all.
pub(crate) fn not_emulated(trials: &[Trial]) -> Option<&Trial> {
    trials.iter().find(|trial| trial.script().is_not_emulated)
}

/// Why a user's module cannot be trained at any size, if one of its trials has said so.
pub(crate) fn refusal(trials: &[Trial]) -> Option<String> {
    trials.iter().find_map(|trial| trial.script().refusal.clone())
}

/// The trials that passed below every failure, smallest first.
pub(crate) fn trusted_passes(trials: &[Trial]) -> Vec<&Trial> {
    let failure = lowest_failure(trials).map_or(usize::MAX, Trial::size);
    let mut passes: Vec<_> = trials.iter().filter(|trial| trial.passed() && trial.size() < failure).collect();
    passes.sort_by_key(|trial| trial.size());
    passes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_cause_ends_after_the_request_that_ran_out_of_memory() {
        let short_cause = |message: &str| {
            let trial = Trial { message: Some(message.into()), ..Trial::new(8, Status::Oom, Source::Measured) };
            trial.short_cause().map(str::to_owned).unwrap()
        };
        let request = "CUDA out of memory. Tried to allocate 2.00 GiB.";
        assert_eq!(short_cause(&format!("{request} GPU 0 has a total capacity of 14.56 GiB")), request);
        assert_eq!(short_cause("the GPU fell off the bus"), "the GPU fell off the bus");
    }
}
