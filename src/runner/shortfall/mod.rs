//! For a batch that does not fit: by how much, and what would help.

mod accumulation;
mod change;
mod input;
mod parts;
mod remedies;
mod remedy;
mod wording;

pub(crate) use parts::Cause;
use remedies::Search;
pub(crate) use remedy::Remedy;
use remedy::{Dismissal, headroom_percent};
use serde::Serialize;
use sweep_engine::{Precision, Target};

use super::{Subject, SubjectRunner, engine};
use crate::host::available;
use crate::host::gpus::{AMPERE, GpuModel};
use crate::host::interrupt::Interrupted;
use crate::search::Policy;
use crate::trial::{Activity, Status, Trial, lowest_failure, most_demanding};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Shortfall {
    /// `None` for a script that sets its own.
    pub batch: Option<usize>,
    /// An estimate. `None` if there is none, or if it does not explain the failure.
    pub needed_bytes: Option<u64>,
    /// At the low end of the emulator's guesses, if that is less.
    pub needed_bytes_low: Option<u64>,
    pub missing_bytes: Option<u64>,
    /// The activity that needs the most, if the run was rehearsed.
    pub activity: Option<Activity>,
    /// Whether that activity is too large even at the smallest batch.
    #[serde(skip)]
    pub fails_at_any_batch: bool,
    pub cause: Option<Cause>,
    /// The time of its step as it is, if the GPU held it.
    pub step_seconds: Option<f64>,
    /// Those that save memory, best first.
    pub remedies: Vec<Remedy>,
    pub dismissed: Vec<Dismissal>,
    /// The smallest known GPU that holds the batch as it is.
    #[serde(rename = "card")]
    pub smallest_gpu: Option<String>,
    /// That GPU, and then the smallest that keeps the headroom if that is another.
    #[serde(rename = "cards")]
    pub larger_gpus: Vec<LargerGpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct LargerGpu {
    pub name: String,
    /// What its allocator can have.
    pub limit_bytes: u64,
    pub headroom_percent: u64,
}

impl Shortfall {
    /// One for each of `asked` that ran out of memory, and for the smallest batch if none fits. Smallest batch first.
    pub fn of_sweep(
        asked: &[usize],
        trials: &[Trial],
        policy: &Policy,
        runner: &mut SubjectRunner,
    ) -> Result<Vec<Self>, Interrupted> {
        let mut batches: Vec<_> = asked.iter().copied().filter(|&batch| is_too_large(batch, trials)).collect();
        batches.extend(smallest_that_ran_out(trials, policy));
        batches.sort_unstable();
        batches.dedup();

        let mut shortfalls = Vec::new();
        for batch in batches {
            let need = runner.need_above(Some(batch), policy.limit_bytes)?;
            let mut shortfall = Self::new(Some(batch), need.as_ref(), policy, runner);
            if shortfall.activity.as_ref().is_some_and(|it| !it.name.shrinks_with_batch())
                && !trials.iter().any(Trial::passed)
            {
                let smallest = if batch == 1 { need.clone() } else { runner.need_of(Some(1))? };
                let is_same = |it: &Activity| Some(it.name) == shortfall.activity.as_ref().map(|own| own.name);
                let activities = smallest.map(|trial| trial.script().activities.clone()).unwrap_or_default();
                shortfall.fails_at_any_batch =
                    activities.iter().any(|it| is_same(it) && it.needed_bytes > policy.limit_bytes);
            }
            match &need {
                Some(need) => {
                    let mut search = Search::new(need, policy, runner);
                    if !shortfall.fails_at_any_batch {
                        search.try_accumulation(trials)?;
                    }
                    // A script's trials take seconds, and the smallest batch shows what each change is good for.
                    if need.script.is_none() || shortfalls.is_empty() {
                        search.try_other_changes()?;
                    }
                    (shortfall.remedies, shortfall.dismissed) = (search.remedies, search.dismissed);
                    remedies::rank(&mut shortfall.remedies);
                }
                // No estimate is to be trusted, so only the sweep's own trials are used.
                None => {
                    let smaller = accumulation::among_passes(batch, trials, policy.budget_bytes());
                    let remedy = |it: &Trial| runner.remedy(&[accumulation::down_to(it.batch, batch)], it, it, policy);
                    shortfall.remedies.extend(smaller.and_then(remedy));
                }
            }
            if need.is_some() || !shortfall.remedies.is_empty() {
                shortfalls.push(shortfall);
            }
        }
        Ok(shortfalls)
    }

    /// For a script that ran out of GPU memory at this batch, or with `None` at its own.
    pub fn of_script_at(batch: Option<usize>, runner: &mut SubjectRunner) -> Result<Option<Self>, Interrupted> {
        let Some(limit_bytes) = runner.placement.limit_bytes else { return Ok(None) };
        let mut policy = Policy::without_margin(limit_bytes);
        policy.cluster.gpus = runner.placement.emulation.as_ref().map_or(1, |emulation| emulation.ranks);
        Ok(runner.need_above(batch, limit_bytes)?.map(|need| Self::new(batch, Some(&need), &policy, runner)))
    }

    fn new(batch: Option<usize>, need: Option<&Trial>, policy: &Policy, runner: &SubjectRunner) -> Self {
        let needed_bytes = need.and_then(|need| need.needed_bytes);
        let larger_gpus = need.map(|need| larger_gpus(need, policy, runner)).unwrap_or_default();
        Self {
            batch,
            needed_bytes,
            needed_bytes_low: need.and_then(|need| need.needed_bytes_low),
            missing_bytes: needed_bytes.map(|bytes| bytes - policy.limit_bytes),
            activity: need.and_then(|need| most_demanding(&need.script().activities).cloned()),
            fails_at_any_batch: false,
            cause: need.and_then(Cause::of),
            step_seconds: need.and_then(|need| need.step_seconds),
            remedies: Vec::new(),
            dismissed: Vec::new(),
            smallest_gpu: larger_gpus.first().map(|gpu| gpu.name.clone()),
            larger_gpus,
        }
    }
}

impl SubjectRunner<'_> {
    /// The estimate of a batch that does not fit. `None` if there is none, or if it does not explain the failure.
    fn need_above(&mut self, batch: Option<usize>, limit_bytes: u64) -> Result<Option<Trial>, Interrupted> {
        Ok(self.need_of(batch)?.filter(|need| need.needed_bytes > Some(limit_bytes)))
    }

    /// With its time. `None` if the subject cannot be estimated, or fails even with no limit.
    fn need_of(&mut self, batch: Option<usize>) -> Result<Option<Trial>, Interrupted> {
        if self.subject.script().is_some() && !self.facts.uses("pytorch") {
            return Ok(None);
        }
        self.console.begin("finding what the batch needs".into());
        let need = self.trial_for_advice(self.subject, batch, true)?.filter(Trial::passed);
        Ok(need.map(|need| self.timed_update(self.subject, &need, 1)))
    }

    /// An estimate with its makeup. That of the unchanged subject also has the low end of the emulator's guesses.
    fn trial_for_advice(
        &mut self,
        subject: &Subject,
        batch: Option<usize>,
        is_unchanged: bool,
    ) -> Result<Option<Trial>, Interrupted> {
        match subject.clone() {
            Subject::Engine { job, .. } => {
                Ok(self.unlimited(subject, batch, false)?.map(|it| Trial { makeup: engine::makeup(&job), ..it }))
            }
            Subject::Script(mut settings) => {
                settings.changes.get_or_insert_default();
                match is_unchanged {
                    true => self.at_both_ends(&settings, batch, |it| it.need_of_script(&settings, batch)),
                    false => self.emulate_unlimited(&settings, batch, false),
                }
            }
        }
    }

    /// Whether that GPU could run the subject, if it had the memory.
    fn runs_on(&self, gpu: &GpuModel) -> bool {
        let is_new_enough = match self.subject {
            Subject::Engine { .. } => {
                self.placement.device.target == Target::Cuda && gpu.too_old_for_engine().is_none()
            }
            // Before Ampere, PyTorch has neither bf16 nor FlashAttention, and may need more than it did here.
            Subject::Script(_) => gpu.chip.architecture >= self.placement.architecture().min(AMPERE),
        };
        is_new_enough && gpu.has(self.subject.precision().or(self.facts.precision).unwrap_or(Precision::F32))
    }
}

/// A search has seldom tried the very size that was asked for.
fn is_too_large(batch: usize, trials: &[Trial]) -> bool {
    let below = lowest_failure(trials).filter(|failure| failure.batch < batch);
    trials.iter().find(|trial| trial.batch == batch).or(below).is_some_and(|trial| trial.status == Status::Oom)
}

/// `None` if a batch fits, or if the memory that is asked about is not the reason.
fn smallest_that_ran_out(trials: &[Trial], policy: &Policy) -> Option<usize> {
    let failure = lowest_failure(trials).filter(|_| !trials.iter().any(Trial::passed))?;
    let is_about_device = failure.status == Status::Oom || (failure.status == Status::HostOom && policy.is_about_host);
    is_about_device.then_some(failure.batch)
}

fn larger_gpus(need: &Trial, policy: &Policy, runner: &SubjectRunner) -> Vec<LargerGpu> {
    let placement = runner.placement.after(need);
    let gpus = available::for_advice();
    let if_suitable = |gpu: &GpuModel| {
        let limit_bytes = placement.limit_on(gpu, policy.cluster.gpus);
        let headroom_percent = headroom_percent(need.needed_bytes?, limit_bytes);
        let is_suitable = need.needed_bytes <= Some(limit_bytes) && need.runs_under(limit_bytes) && runner.runs_on(gpu);
        is_suitable.then(|| LargerGpu { name: gpu.name.clone(), limit_bytes, headroom_percent })
    };
    let keeps_headroom =
        |gpu: &LargerGpu| need.runs_under(Policy { limit_bytes: gpu.limit_bytes, ..policy.clone() }.budget_bytes());
    let mut suitable = gpus.iter().filter_map(if_suitable).peekable();
    let smallest = suitable.peek().cloned();
    let smallest_with_headroom = suitable.find(keeps_headroom);
    let mut chosen: Vec<_> = smallest.into_iter().chain(smallest_with_headroom).collect();
    chosen.dedup();
    chosen
}
