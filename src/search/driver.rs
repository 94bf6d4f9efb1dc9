//! The one path of every sweep: lists or searches sizes over a runner, and gives the answer.
//!
//! An estimated search of a script usually takes four trials. The first has no limit, and its trace predicts the
//! recommended batch, which is the second. The two traces predict the largest batch, and it and the next are run.
//! Beside a real device, estimates take the place of the first two.

#[cfg(test)]
mod tests;

use super::judging::{judged, with_memory_blamed};
use super::next_size::next_size;
use super::{Answer, Curve, Policy, script_warnings};
use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::host::size::GIB;
use crate::trial::console::Console;
use crate::trial::warning::Warning;
use crate::trial::{Runner, Source, Status, Trial, not_emulated, refusal};

/// A recommended size that turns out too large is followed by a smaller one this many times at most.
const MOST_RECOMMENDATIONS_RUN: usize = 4;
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
    /// For the trials of `--confirm`, the short ones. Those have shown which sizes are delivered.
    shorter: Option<Vec<Trial>>,
}

impl Driver<'_> {
    /// `policy` is `None` if no memory limit is known.
    pub fn run(&mut self, policy: Option<Policy>) -> SweepOutcome {
        let gpus = policy.as_ref().map_or(1, |policy| policy.cluster.gpus);
        let (mut short, mut long) = (Trials::default(), Trials::default());
        let answer = self.find_answer(policy, &mut short, &mut long);
        let mut trials = short.judged;
        if self.batches.is_search() {
            trials.sort_by_key(Trial::size);
        }
        self.warn(script_warnings::of(&trials, self.steps, gpus));
        trials.append(&mut long.judged);
        SweepOutcome { trials, interrupted: answer.as_ref().err().copied(), answer: answer.unwrap_or(None) }
    }

    /// Estimates with no limit, from which the answer under each of `policies` can be predicted. Those come from the
    /// lowest limit to the highest.
    pub fn estimate_for(&mut self, policies: &[Policy]) -> Result<Vec<Trial>, Interrupted> {
        let mut estimates = Trials::default();
        match (self.batches.clone(), policies.first().zip(policies.last())) {
            (Batches::Listed(sizes), _) => {
                for size in sizes {
                    if !is_hopeless(&estimates.judged) {
                        self.estimate(size, &mut estimates)?;
                    }
                }
            }
            (Batches::Searched, Some((lowest, highest))) => {
                self.estimate_up_to_limit(highest, &mut estimates)?;
                if !estimates.judged.iter().any(|it| it.passed() && it.runs_under(lowest.budget_bytes())) {
                    self.estimate_up_to_limit(lowest, &mut estimates)?;
                }
                estimates.judged.sort_by_key(Trial::size);
            }
            (Batches::Searched, None) => {}
        }
        self.warn(script_warnings::of(&estimates.judged, self.steps, policies.first().map_or(1, |it| it.cluster.gpus)));
        Ok(estimates.judged)
    }

    fn find_answer(
        &mut self,
        policy: Option<Policy>,
        short: &mut Trials,
        long: &mut Trials,
    ) -> Result<Option<Answer>, Interrupted> {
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

        let (Some(steps), Some(size)) = (self.confirm_steps, answer.recommended_batch()) else {
            return Ok(Some(answer));
        };
        if !self.runner.set_steps(steps) {
            self.warn([Warning::NoStepsToConfirm]);
            return Ok(Some(answer));
        }
        long.shorter = Some(short.judged.clone());
        // What the short trials have ruled out holds for the long ones too, but what they needed does not.
        policy.sizes = policy.sizes.narrowed_by(&short.judged);
        let policy = Policy { at_most: size, estimates: Vec::new(), ..policy };
        let mut answer = self.confirm(answer, size, policy, long)?;
        self.warn(answer.warnings.drain(..));
        self.warn(script_warnings::ended_early(&long.judged, steps));
        Ok(Some(answer))
    }

    /// Gives `policy` the estimates that tell a search where to look. They never decide a measured answer.
    fn start_from_estimates(&mut self, policy: &mut Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        let mut estimates = Trials::default();
        if self.source != Source::Estimated {
            self.estimate_up_to_limit(policy, &mut estimates)?;
            if estimates.raw.iter().any(|trial| trial.status.is_fault() || trial.status == Status::HostOom) {
                self.console.note("the estimate has failed, so the GPU searches alone");
                return Ok(());
            }
        } else if let Some(size) = next_size(policy, &[]).filter(|_| self.is_script) {
            self.estimate(size, &mut estimates)?;
            self.follow_limit(policy);
            // A trial that never met the limit would have been the same under it.
            if estimates.raw.iter().all(|trial| trial.reserved_bytes <= Some(policy.limit_bytes)) {
                *trials = std::mem::take(&mut estimates);
            }
        }
        policy.estimates = estimates.judged;

        // The recommended batch must be run anyway, and its trace is near enough to predict the largest.
        if self.source == Source::Estimated && Curve::new(&trials.judged, &policy.estimates).has_trace() {
            let size = policy.prediction(&trials.judged).recommended_batch();
            if let Some(size) = size.filter(|&size| trials.raw.iter().all(|trial| trial.size() != size)) {
                self.try_size(size, trials)?;
            }
        }
        Ok(())
    }

    /// Searches on estimates, which are held against the limit afterwards. For a script it stops when it is near.
    fn estimate_up_to_limit(&mut self, policy: &Policy, estimates: &mut Trials) -> Result<(), Interrupted> {
        loop {
            let limit_bytes = self.runner.limit_bytes().filter(|_| self.source != Source::Estimated);
            let policy = Policy { limit_bytes: limit_bytes.unwrap_or(policy.limit_bytes), ..policy.clone() };
            let under_limit: Vec<_> = estimates.judged.iter().map(|it| it.under(policy.limit_bytes)).collect();
            let Some(size) = next_size(&policy, &under_limit) else { return Ok(()) };
            let is_done = self.is_script && under_limit.len() > 1 && Curve::new(&under_limit, &[]).is_known_near(size);
            if is_done || !self.estimate(size, estimates)? {
                return Ok(());
            }
        }
    }

    /// Finds the largest size and runs the recommended one, above which `policy` then recommends none.
    fn search(&mut self, policy: &mut Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        for recommendations_run in 0.. {
            self.follow_limit(policy);
            while let Some(size) = next_size(policy, &trials.judged) {
                self.try_size(size, trials)?;
                self.follow_limit(policy);
            }
            let Some(recommendation) = policy.answer(&trials.judged).recommendation else { break };
            if recommendation.tried || recommendations_run == MOST_RECOMMENDATIONS_RUN {
                policy.at_most = recommendation.batch;
                break;
            }
            self.try_size(recommendation.batch, trials)?;
            if trials.judged.last().is_some_and(|trial| !trial.is_too_small()) {
                policy.at_most = recommendation.batch;
            }
        }
        Ok(())
    }

    /// A trial of a built-in model is quick, so its search may take four, or eight where the limit is large.
    fn time_smaller_batches(&mut self, policy: &Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        let is_timed = self.source == Source::Measured && !self.is_script && !policy.is_about_values;
        let most_trials = if policy.limit_bytes <= 24 * GIB { 4 } else { 8 };
        let Some(recommended) = policy.answer(&trials.judged).recommended_batch() else { return Ok(()) };
        for batch in TIMING_DIVISORS.iter().filter_map(|divisor| policy.sizes.largest_up_to(recommended / divisor)) {
            let is_new = trials.raw.iter().all(|trial| trial.batch != batch);
            if is_timed && batch > 1 && is_new && trials.raw.len() < most_trials {
                self.try_size(batch, trials)?;
            }
        }
        Ok(())
    }

    /// `--confirm`: runs the recommended batch for longer, and lowers it if it fails then.
    fn confirm(
        &mut self,
        short: Answer,
        batch: usize,
        mut policy: Policy,
        long: &mut Trials,
    ) -> Result<Answer, Interrupted> {
        self.try_size(batch, long)?;
        self.follow_limit(&mut policy);
        let passed = long.judged[0].passed();
        // A size from the user's own list is kept as long as it passes.
        let is_confirmed = passed && (!policy.after_search || long.judged[0].runs_under(policy.budget_bytes()));
        if !is_confirmed {
            (policy.after_search, policy.sizes) = (true, policy.sizes.up_to(batch));
            self.search(&mut policy, long)?;
        }

        let mut answer = policy.answer(&long.judged);
        if answer.recommended_batch() != Some(batch) {
            answer.warnings.push(Warning::Lowered { batch, passed });
        }
        if passed && answer.host_bound.is_none() {
            answer.max_batch = short.max_batch;
        }
        answer.saturation_batch = short.saturation_batch.filter(|_| is_confirmed);
        Ok(answer)
    }

    /// A script's trials can change the limit.
    fn follow_limit(&self, policy: &mut Policy) {
        policy.limit_bytes = self.runner.limit_bytes().unwrap_or(policy.limit_bytes);
    }

    fn try_size(&mut self, size: usize, trials: &mut Trials) -> Result<(), Interrupted> {
        self.console.begin(self.runner.name_of(size));
        let trial = self.runner.run(size)?;
        self.add(trial, trials);
        Ok(())
    }

    /// Returns false if the subject cannot be estimated.
    fn estimate(&mut self, size: usize, estimates: &mut Trials) -> Result<bool, Interrupted> {
        self.console.begin(self.runner.name_of(size));
        Ok(self.runner.estimate(size)?.map(|estimate| self.add(estimate, estimates)).is_some())
    }

    fn add(&self, trial: Trial, trials: &mut Trials) {
        let name = self.runner.name_of(trial.size());
        trials.raw.push(trial);
        trials.judged = match &trials.shorter {
            None => judged(&trials.raw, self.batches.is_search()),
            Some(shorter) => {
                let all = [&shorter[..], &trials.raw].concat();
                trials.raw.iter().map(|trial| with_memory_blamed(trial, &all)).collect()
            }
        };
        self.console.finished(&name, &trials.judged[trials.raw.len() - 1]);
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
