//! The one path of every sweep: lists or searches sizes over a runner, and gives the answer.
//!
//! An estimated search of a script usually takes four trials. The first has no limit, and its trace predicts the
//! recommended batch, which is the second. The two traces predict the largest batch, and it and the next are run.
//! Beside a real device, estimates take the place of the first two.

mod confirm;
mod estimates;
#[cfg(test)]
mod tests;

use super::judging::{judged, with_memory_blamed};
use super::next_size::next_size;
use super::{Answer, EmulatedJob, Policy, Sizes, script_warnings};
use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::host::size::GIB;
use crate::trial::console::Console;
use crate::trial::warning::Warning;
use crate::trial::{Runner, Source, Trial, not_emulated, refusal};

/// A recommended size that turns out too large is followed by a smaller one this many times at most.
const MOST_RECOMMENDATIONS_RUN: usize = 4;
/// Every usual number of GPUs on a node divides this.
const USUAL_MULTIPLE: usize = 8;
/// The recommended batch of a built-in model is divided by these to see where its speed stops rising.
const TIMING_DIVISORS: [usize; 2] = [4, 16];

/// Which sizes are tried.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Batches {
    Listed(Vec<usize>),
    Searched,
}

impl Batches {
    pub fn is_search(&self) -> bool {
        *self == Self::Searched
    }

    /// How many trials a list has. `None` for a search.
    pub fn count(&self) -> Option<usize> {
        if let Self::Listed(sizes) = self { Some(sizes.len()) } else { None }
    }
}

/// Sweeps one variant of one subject.
pub(crate) struct Driver<'a> {
    pub runner: &'a mut dyn Runner,
    pub batches: Batches,
    /// Whether the runner measures or estimates.
    pub source: Source,
    pub is_script: bool,
    /// How many steps each trial takes.
    pub steps: usize,
    /// How many steps the recommended batch is then run for, if `--confirm` asks.
    pub confirm_steps: Option<usize>,
    pub variant: Variant,
    pub console: &'a Console,
}

#[derive(Default)]
pub(crate) struct SweepOutcome {
    /// After an interrupt, those that had finished.
    pub trials: Vec<Trial>,
    /// `None` after an interrupt, and with no memory limit.
    pub answer: Option<Answer>,
    pub interrupted: Option<Interrupted>,
}

/// Trials of one length.
#[derive(Default)]
struct Trials {
    /// As the runner returned them.
    raw: Vec<Trial>,
    judged: Vec<Trial>,
    /// The first trial, if the script refused its size. It is reported, but bounds no search.
    set_aside: Option<Trial>,
    /// For the trials of `--confirm`, the short ones. Those have shown which sizes are delivered.
    shorter: Option<Vec<Trial>>,
}

impl Trials {
    /// Many scripts that refuse the odd first size take a multiple of their ranks, so the search goes on with those.
    fn turn_to_multiples_if_refused(&mut self, policy: &mut Policy) {
        let multiples = Sizes { multiple_of: USUAL_MULTIPLE, ..policy.sizes };
        let may_turn = policy.sizes.multiple_of == 1 && !policy.is_about_values && multiples.smallest_from(1).is_some();
        let is_first =
            self.raw.len() == 1 && self.shorter.is_none() && !self.raw[0].batch.is_multiple_of(USUAL_MULTIPLE);
        if may_turn && is_first && script_warnings::refused_size(&self.judged).is_some() {
            policy.sizes = multiples;
            *self = Self { set_aside: self.judged.pop(), ..Self::default() };
        }
    }
}

impl Driver<'_> {
    /// `policy` is `None` if no memory limit is known.
    pub fn run(&mut self, policy: Option<Policy>) -> SweepOutcome {
        let gpus = policy.as_ref().map_or(1, |policy| policy.cluster.gpus);
        let (mut short, mut long) = (Trials::default(), Trials::default());
        let answer = self.find_answer(policy, &mut short, &mut long);
        let mut trials = short.judged;
        trials.extend(short.set_aside);
        if self.batches.is_search() {
            trials.sort_by_key(Trial::size);
        }
        self.warn(script_warnings::of(&trials, self.steps, gpus));
        trials.append(&mut long.judged);
        SweepOutcome { trials, interrupted: answer.as_ref().err().copied(), answer: answer.unwrap_or(None) }
    }

    fn find_answer(
        &mut self,
        policy: Option<Policy>,
        short: &mut Trials,
        long: &mut Trials,
    ) -> Result<Option<Answer>, Interrupted> {
        self.runner.accumulate_to(policy.as_ref().and_then(|policy| policy.cluster.batch_per_gpu()));
        if let Batches::Listed(sizes) = self.batches.clone() {
            for size in sizes {
                if !is_hopeless(&short.judged) {
                    self.try_size(size, short)?;
                }
            }
        }
        let Some(mut policy) = policy else { return Ok(None) };
        if self.batches.is_search() {
            self.start_from_estimates(&mut policy, short)?;
            self.search(&mut policy, short)?;
            self.time_smaller_batches(&policy, short)?;
        } else if policy.cluster.effective_batch.is_some() && !self.is_script {
            // A batch that was not listed may be recommended, and batch norm may refuse a batch of one.
            policy.estimates.extend(self.runner.estimate(1)?);
        }
        self.follow_limit(&mut policy);
        let mut answer = policy.answer(&short.judged);
        self.warn(answer.warnings.drain(..));
        self.confirm(answer, policy, short, long).map(Some)
    }

    /// Finds the largest size and runs the recommended one, above which `policy` then recommends none.
    fn search(&mut self, policy: &mut Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        for recommendations_run in 0.. {
            loop {
                self.follow_limit(policy);
                self.follow_job(policy, trials);
                trials.turn_to_multiples_if_refused(policy);
                let Some(size) = next_size(policy, &trials.judged) else { break };
                self.try_size(size, trials)?;
            }
            let Some(recommendation) = policy.answer(&trials.judged).recommendation else { break };
            if recommendation.tried || recommendations_run == MOST_RECOMMENDATIONS_RUN {
                policy.at_most = recommendation.size;
                break;
            }
            self.try_size(recommendation.size, trials)?;
            if trials.judged.last().is_some_and(|trial| !trial.is_too_small()) {
                policy.at_most = recommendation.size;
            }
        }
        Ok(())
    }

    /// A trial of a built-in model is quick, so its search may take four, or eight where the limit is large.
    fn time_smaller_batches(&mut self, policy: &Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        if self.source != Source::Measured || self.is_script || policy.is_about_values {
            return Ok(());
        }
        let most_trials = if policy.limit_bytes <= 24 * GIB { 4 } else { 8 };
        let Some(recommended) = policy.answer(&trials.judged).recommended_size() else { return Ok(()) };
        for batch in TIMING_DIVISORS.iter().filter_map(|divisor| policy.sizes.largest_up_to(recommended / divisor)) {
            let is_new = trials.raw.iter().all(|trial| trial.batch != batch);
            if batch > 1 && is_new && trials.raw.len() < most_trials {
                self.try_size(batch, trials)?;
            }
        }
        Ok(())
    }

    /// A script's trials can change the limit.
    fn follow_limit(&self, policy: &mut Policy) {
        policy.limit_bytes = self.runner.limit_bytes().unwrap_or(policy.limit_bytes);
    }

    /// A script's own launcher can change the number of GPUs that share the effective batch.
    fn follow_job(&mut self, policy: &Policy, trials: &Trials) {
        let job = EmulatedJob::of(trials.judged.iter().chain(&policy.estimates));
        if let Some(Ok(cluster)) = job.map(|job| job.cluster(policy.cluster.effective_batch)) {
            self.runner.accumulate_to(cluster.batch_per_gpu());
        }
    }

    fn try_size(&mut self, size: usize, trials: &mut Trials) -> Result<(), Interrupted> {
        self.console.begin(self.runner.name_of(size));
        let trial = self.runner.run(size)?;
        self.add(trial, trials, "");
        Ok(())
    }

    /// `condition` follows the status on the console.
    fn add(&self, trial: Trial, trials: &mut Trials, condition: &str) {
        let name = self.runner.name_of(trial.size());
        trials.raw.push(trial);
        trials.judged = match &trials.shorter {
            None => judged(&trials.raw, self.batches.is_search()),
            Some(shorter) => {
                let all = [&shorter[..], &trials.raw].concat();
                trials.raw.iter().map(|trial| with_memory_blamed(trial, &all)).collect()
            }
        };
        self.console.finished(&name, &trials.judged[trials.raw.len() - 1], condition);
    }

    fn warn(&self, warnings: impl IntoIterator<Item = Warning>) {
        for warning in warnings {
            self.console.warn(warning.in_variant(&self.variant));
        }
    }
}

/// Whether a trial has shown that no size can be run.
fn is_hopeless(trials: &[Trial]) -> bool {
    not_emulated(trials).is_some() || refusal(trials).is_some()
}

/// A measured sweep, and its warnings.
#[cfg(test)]
pub(super) fn sweep_for_tests(
    batches: Batches,
    policy: Policy,
    runner: &mut dyn Runner,
) -> (SweepOutcome, Vec<Warning>) {
    let console = &Console::new(true, None);
    let (source, variant) = (Source::Measured, Variant::default());
    let mut driver =
        Driver { runner, batches, source, is_script: true, steps: 3, confirm_steps: None, variant, console };
    (driver.run(Some(policy)), console.warnings())
}
