//! `--confirm`: runs the recommended batch for longer, and lowers it if it fails then.

use super::find_max::{ExtraTrials, find_max};
use super::script::ScriptSearch;
use super::{Answer, Policy};
use crate::host::interrupt::Interrupted;
use crate::trial::warning::Warning;
use crate::trial::{Runner, Trial};

/// Gives the answer that holds for long trials. `runner` runs those, and `long_trials`, empty at first, receives them.
pub(super) fn confirm(
    short_answer: Answer,
    policy: &Policy,
    runner: &mut dyn Runner,
    long_trials: &mut Vec<Trial>,
) -> Result<Answer, Interrupted> {
    let Some(batch) = short_answer.recommended_batch() else { return Ok(short_answer) };
    let mut policy = Policy { at_most: batch, ..policy.clone() };

    runner.add_trial(batch, long_trials)?;
    let trial = &long_trials[0];
    let budget_bytes = policy.under_limit_of(long_trials).budget_bytes();
    let passed = trial.passed();
    // A size from the user's own list is kept as long as it passes.
    let keeps_headroom = !policy.after_search || trial.footprint_bytes() <= Some(budget_bytes);
    let is_confirmed = passed && keeps_headroom;

    if !is_confirmed {
        // What short trials showed no longer counts, so the search starts again below this batch.
        policy.after_search = true;
        let search = ScriptSearch { limit_bytes: policy.limit_bytes, budget_bytes, sizes: policy.sizes.up_to(batch) };
        find_max(&search, &mut policy, ExtraTrials::RecommendedBatch, runner, long_trials)?;
    }

    let mut answer = policy.answer(long_trials);
    if answer.recommended_batch() != Some(batch) {
        answer.warnings.push(Warning::Lowered { batch, passed });
    }
    if passed && answer.host_bound.is_none() {
        answer.max_batch = short_answer.max_batch;
    }
    answer.saturation_batch = short_answer.saturation_batch.filter(|_| is_confirmed);
    Ok(answer)
}
