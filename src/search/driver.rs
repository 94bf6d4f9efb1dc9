//! The one path of every sweep: lists or searches batch sizes over a runner, and gives the answer.

#[cfg(test)]
mod tests;

use super::confirm::confirm;
use super::find_max::{ExtraTrials, find_max};
use super::judging::JudgingRunner;
use super::proposal::{Proposal, ProposalSearch};
use super::script::ScriptSearch;
use super::{Answer, Bisection, Policy, Sizes, Strategy, Survey, Window, script_warnings};
use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::trial::console::Console;
use crate::trial::warning::Warning;
use crate::trial::{Runner, Source, Trial, not_emulated, refusal};

/// Which batch sizes are tried.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Batches {
    Listed(Vec<usize>),
    Searched,
    /// Searched with no limit, on behalf of several GPUs.
    Surveyed(Survey),
    /// A single trial for a larger search, which gets no answer of its own.
    One(usize),
}

impl Batches {
    pub fn is_search(&self) -> bool {
        matches!(self, Self::Searched | Self::Surveyed(_))
    }

    pub fn only(&self) -> Option<usize> {
        if let Self::One(size) = self { Some(*size) } else { None }
    }

    /// How many trials a list has. `None` for a search.
    pub fn count(&self) -> Option<usize> {
        if let Self::Listed(sizes) = self { Some(sizes.len()) } else { None }
    }
}

/// Estimates of the subject that is swept. They propose sizes, and never decide a measured answer.
pub(crate) trait Estimator {
    /// The largest batch that should fit, or 0 if none should. `None` if the subject cannot be estimated.
    fn largest_batch(&self, search: Bisection) -> Result<Option<usize>, Interrupted>;

    /// The estimate of the smallest of `sizes` that the subject can train on, if it can be estimated.
    fn smallest_batch(&self, sizes: Sizes) -> Result<Option<Trial>, Interrupted>;
}

/// Sweeps one variant of one subject.
pub(crate) struct Driver<'a> {
    pub batches: &'a Batches,
    /// `None` if no memory limit is known.
    pub policy: Option<Policy>,
    /// Whether the runner measures or estimates.
    pub source: Source,
    pub estimator: Option<&'a dyn Estimator>,
    /// How many steps each trial takes.
    pub steps: usize,
    /// How many steps the recommended batch is then run for, if `--confirm` asks.
    pub confirm_steps: Option<usize>,
    pub variant: &'a Variant,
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

impl Driver<'_> {
    pub fn run(&self, runner: &mut dyn Runner) -> SweepOutcome {
        let (mut trials, mut long_trials) = (Vec::new(), Vec::new());
        let answer = self.ask_emulator(runner).and_then(|proposal| {
            self.find_answer(&mut JudgingRunner::new(runner, self), proposal, &mut trials, &mut long_trials)
        });

        let gpus = self.policy.as_ref().map_or(1, |policy| policy.cluster.gpus);
        self.warn(script_warnings::of(&trials, self.steps, gpus));
        trials.append(&mut long_trials);
        match answer {
            Ok(answer) => SweepOutcome { trials, answer, interrupted: None },
            Err(interrupted) => SweepOutcome { trials, answer: None, interrupted: Some(interrupted) },
        }
    }

    /// Searches on the runner's emulator, if it has one. Its trials are no part of the report.
    fn ask_emulator(&self, runner: &mut dyn Runner) -> Result<Option<Proposal>, Interrupted> {
        let Some(policy) = self.policy.as_ref().filter(|_| self.batches.is_search()) else { return Ok(None) };
        let Some(mut emulator) = runner.emulator() else { return Ok(None) };
        let proposal = Proposal::find(&script_search(policy), policy, &mut JudgingRunner::new(&mut *emulator, self))?;
        if proposal.is_none() {
            self.console.note("the emulator proposes no batch, so the GPU searches alone");
        }
        Ok(proposal)
    }

    fn find_answer(
        &self,
        runner: &mut dyn Runner,
        proposal: Option<Proposal>,
        trials: &mut Vec<Trial>,
        long_trials: &mut Vec<Trial>,
    ) -> Result<Option<Answer>, Interrupted> {
        if let Batches::Listed(sizes) = self.batches {
            for &batch in sizes {
                runner.add_trial(batch, trials)?;
                if not_emulated(trials).is_some() || refusal(trials).is_some() {
                    break;
                }
            }
        }
        if let Some(batch) = self.batches.only() {
            return runner.add_trial(batch, trials).map(|()| None);
        }
        if let Batches::Surveyed(survey) = self.batches {
            survey.run(runner, trials)?;
            trials.sort_by_key(|trial| trial.batch);
        }
        // With no memory limit there is no largest batch.
        let Some(mut policy) = self.policy.clone() else { return Ok(None) };

        let may_recommend_untried_size = self.batches.is_search() || policy.cluster.effective_batch.is_some();
        if let Some(estimator) = self.estimator.filter(|_| may_recommend_untried_size) {
            policy.smallest_estimate = estimator.smallest_batch(policy.sizes)?;
        }
        if self.batches.is_search() {
            self.search(&mut policy, proposal, runner, trials)?;
        }

        let mut answer = policy.answer(trials);
        self.warn(answer.warnings.drain(..));

        let Some(confirm_steps) = self.confirm_steps else { return Ok(Some(answer)) };
        if !runner.set_steps(confirm_steps) {
            self.warn([Warning::NoStepsToConfirm]);
            return Ok(Some(answer));
        }
        // What the short trials have ruled out holds for the long ones too.
        policy.sizes = policy.sizes.narrowed_by(trials);
        let mut answer = confirm(answer, &policy, runner, long_trials)?;
        self.warn(answer.warnings.drain(..));
        self.warn(script_warnings::ended_early(long_trials, confirm_steps));
        Ok(Some(answer))
    }

    fn search(
        &self,
        policy: &mut Policy,
        proposal: Option<Proposal>,
        runner: &mut dyn Runner,
        trials: &mut Vec<Trial>,
    ) -> Result<(), Interrupted> {
        let Policy { limit_bytes, sizes, .. } = *policy;
        let mut bisection = Bisection { limit_bytes, sizes, window: None };
        let is_estimate = self.source == Source::Estimated;
        match (self.estimator, proposal) {
            (Some(_), _) if is_estimate => find_max(&bisection, policy, ExtraTrials::RecommendedBatch, runner, trials)?,
            (Some(estimator), _) => {
                bisection.window = estimator.largest_batch(bisection)?.map(Window::only);
                find_max(&bisection, policy, ExtraTrials::WithinAllowance, runner, trials)?;
            }
            (None, Some(proposal)) => {
                let search = ProposalSearch { proposed: proposal.largest, fallback: script_search(policy) };
                search.run(runner, trials)?;
                if search.agrees_with(trials) {
                    policy.emulated_passes = proposal.passes;
                }
                find_max(&search, policy, ExtraTrials::Untimed, runner, trials)?;
            }
            (None, None) => {
                let extra_trials = if is_estimate { ExtraTrials::Untimed } else { ExtraTrials::WithinAllowance };
                find_max(&script_search(policy), policy, extra_trials, runner, trials)?;
            }
        }
        trials.sort_by_key(|trial| trial.batch);
        Ok(())
    }

    fn warn(&self, warnings: impl IntoIterator<Item = Warning>) {
        for warning in warnings {
            self.console.warn(warning.in_variant(self.variant));
        }
    }
}

fn script_search(policy: &Policy) -> ScriptSearch {
    ScriptSearch { limit_bytes: policy.limit_bytes, budget_bytes: policy.budget_bytes(), sizes: policy.sizes }
}
