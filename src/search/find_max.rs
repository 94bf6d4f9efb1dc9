//! A whole `--find-max`: the search, and then the trials that back up the recommendation.

use super::{Policy, Strategy};
use crate::host::interrupt::Interrupted;
use crate::trial::{Runner, Trial};

/// A recommended size that fails is followed by a smaller one this many times at most.
const MOST_RECOMMENDATIONS_RUN: usize = 4;
/// The recommended batch is divided by these to see where images/s stops rising.
const TIMING_DIVISORS: [usize; 2] = [4, 16];

/// Which trials are run once the largest batch is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExtraTrials {
    /// What the search has left of its allowance runs the recommended batch, and then times smaller ones.
    WithinAllowance,
    /// The recommended batch is always run, and nothing is run only to be timed.
    RecommendedBatch,
    /// What the search has left of its allowance runs the recommended batch, and nothing is run only to be timed.
    Untimed,
}

/// Finds the largest batch and runs the recommended one, above which `policy` then recommends none.
pub(super) fn find_max(
    search: &dyn Strategy,
    policy: &mut Policy,
    extra_trials: ExtraTrials,
    runner: &mut dyn Runner,
    trials: &mut Vec<Trial>,
) -> Result<(), Interrupted> {
    search.run(runner, trials)?;
    if let Some(batch) = smallest_batch_to_check(policy, trials) {
        runner.add_trial(batch, trials)?;
    }

    let mut must_run_recommendation = extra_trials == ExtraTrials::RecommendedBatch;
    for _ in 0..MOST_RECOMMENDATIONS_RUN {
        let Some(recommendation) = policy.answer(trials).recommendation else { return Ok(()) };
        policy.at_most = recommendation.batch;
        let may_run = must_run_recommendation || trials.len() < search.allowance();
        if recommendation.tried || !may_run {
            break;
        }
        runner.add_trial(recommendation.batch, trials)?;
        // A batch below the maximum failed, so every later recommendation must be run.
        must_run_recommendation |= !trials.last().is_some_and(Trial::passed);
        search.run(runner, trials)?;
    }

    if extra_trials == ExtraTrials::WithinAllowance {
        let sizes = policy.sizes.narrowed_by(trials);
        for batch in TIMING_DIVISORS.iter().filter_map(|divisor| sizes.largest_up_to(policy.at_most / divisor)) {
            let is_new = trials.iter().all(|trial| trial.batch != batch);
            if batch > 1 && is_new && trials.len() < search.allowance() {
                runner.add_trial(batch, trials)?;
            }
        }
    }
    Ok(())
}

/// If the estimate says that even the smallest batch leaves no headroom, that batch is run.
fn smallest_batch_to_check(policy: &Policy, trials: &[Trial]) -> Option<usize> {
    let smallest = policy.smallest_estimate.as_ref()?;
    let lacks_headroom = smallest.reserved_bytes > Some(policy.budget_bytes());
    let is_untried = trials.iter().all(|trial| trial.batch > smallest.batch);
    (lacks_headroom && is_untried).then_some(smallest.batch)
}
