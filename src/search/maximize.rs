//! `--maximize`: the search for the largest value of a key, at one batch size.
//!
//! The searches and the recommendation were written for batch sizes. They see each trial with its value in that place.

use std::borrow::Cow;

use super::find_max::{ExtraTrials, find_max};
use super::{Batches, Policy, Sizes, Strategy, SweepOutcome};
use crate::host::interrupt::Interrupted;
use crate::trial::{Runner, ScriptTrial, Status, Trial, lowest_failure};

/// `runner` takes a value where others take a batch size, and gives a trial that has this `value`.
pub(crate) fn maximize(values: &Batches, policy: Option<Policy>, runner: &mut dyn Runner) -> SweepOutcome {
    let mut trials: Vec<Trial> = Vec::new();
    let mut run_value = |value: usize| -> Result<Trial, Interrupted> {
        let trial = judged(runner.run(value)?, &trials);
        trials.push(trial.clone());
        Ok(with_value_as_batch(&trial))
    };
    let mut policy = policy.filter(|_| *values == Batches::Searched);
    let searched = match (values, &mut policy) {
        (Batches::Surveyed(survey), _) => survey.run(&mut run_value, &mut Vec::new()),
        (Batches::One(value), _) => run_value(*value).map(drop),
        (_, Some(policy)) => {
            let bisection = ValueBisection { values: policy.sizes };
            // A model may refuse some values, so the recommended one is always run.
            find_max(&bisection, policy, ExtraTrials::RecommendedBatch, &mut run_value, &mut Vec::new())
        }
        (_, None) => Ok(()),
    };
    trials.sort_by_key(Trial::size);
    let interrupted = searched.err();
    let answer = policy.filter(|_| interrupted.is_none()).map(|policy| policy.answer(&trials));
    SweepOutcome { trials, answer, interrupted }
}

/// A plain bisection. Memory may grow with any power of the value, so the trials so far say little about the next.
struct ValueBisection {
    values: Sizes,
}

impl Strategy for ValueBisection {
    fn allowance(&self) -> usize {
        (self.values.ceiling / self.values.multiple_of).ilog2() as usize + 3
    }

    fn next(&self, trials: &[Trial]) -> Option<usize> {
        let above = lowest_failure(trials).map_or(self.values.ceiling + 1, |failure| failure.batch);
        let Some(below) = trials.iter().map(|trial| trial.batch).filter(|&value| value < above).max() else {
            return self.values.within(1..=above - 1).next();
        };
        // A wide range is halved by ratio, which avoids trials that are far too large.
        let middle = if above > 4 * below { (below * above).isqrt() } else { below.midpoint(above) };
        self.values.nearest(middle, below + 1..=above - 1)
    }
}

/// The trials as a search reads them.
pub(super) fn with_sizes_as_batches(trials: &[Trial]) -> Cow<'_, [Trial]> {
    if trials.iter().all(|trial| trial.value.is_none()) {
        return trials.into();
    }
    trials.iter().map(with_value_as_batch).collect()
}

/// The speed and what a script's loader showed are left out, since they are about the real batch.
fn with_value_as_batch(trial: &Trial) -> Trial {
    let own_limit = trial.script().own_limit;
    let script = own_limit.map(|_| ScriptTrial { own_limit, ..ScriptTrial::default() });
    Trial { batch: trial.size(), script, step_seconds: None, ..trial.clone() }
}

fn judged(trial: Trial, earlier: &[Trial]) -> Trial {
    let script = trial.script().into_owned();
    // An error that a lack of memory can cause is taken for that once a smaller value has passed.
    if script.perhaps_memory && earlier.iter().any(|other| other.passed() && other.value < trial.value) {
        return Trial { status: Status::Oom, ..trial };
    }
    // A pass at a smaller batch than was asked for says nothing of the value.
    match script.undelivered.filter(|why| trial.passed() && why.ceiling().is_some()) {
        Some(why) => trial.failed(Status::SizeLimit, why.to_string()),
        None => trial,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::size::{GIB, MIB};
    use crate::trial::Source;

    #[test]
    fn the_answer_passes_and_its_next_step_fails_however_memory_grows() {
        for (power, multiple_of, ceiling) in [(1, 1, 100_000), (2, 1, 8192), (2, 32, 8192), (3, 8, 512), (3, 1, 4096)] {
            for limit_bytes in (1..80).map(|gib| gib * GIB) {
                let bytes_per_unit = [MIB, 4096, 1024][power as usize - 1];
                let bytes = |value: usize| 300 * MIB + bytes_per_unit * (value as u64).pow(power);
                let mut runner = |value| {
                    let status = if bytes(value) <= limit_bytes { Status::Ok } else { Status::Oom };
                    let reserved_bytes = (status == Status::Ok).then(|| bytes(value));
                    Ok(Trial { value: Some(value), reserved_bytes, ..Trial::new(2, status, Source::Measured) })
                };
                let sizes = Sizes { floor: 32, ceiling, multiple_of, epoch: None };
                let policy = Policy { sizes, round: false, ..Policy::for_tests(limit_bytes) };
                let SweepOutcome { trials, answer, .. } = maximize(&Batches::Searched, Some(policy), &mut runner);

                let answer = answer.unwrap();
                let largest = answer.max_batch.unwrap();
                assert!(bytes(largest) <= limit_bytes && largest.is_multiple_of(multiple_of));
                assert!(trials.iter().any(|trial| trial.value == Some(largest + multiple_of) && !trial.passed()));
                assert!(bytes(answer.recommended_batch().unwrap()) <= limit_bytes - limit_bytes / 10);
                let most_trials = (ceiling / multiple_of).ilog2() as usize + 5;
                assert!(trials.len() <= most_trials, "{:?}", Vec::from_iter(trials.iter().map(Trial::size)));
            }
        }
    }
}
