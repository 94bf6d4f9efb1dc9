//! Finds the smaller batch that, with gradient accumulation, makes up one that does not fit.

use super::change::Change;
use crate::host::interrupt::Interrupted;
use crate::runner::SubjectRunner;
use crate::search::Curve;
use crate::trial::{Trial, lowest_failure, trusted_passes};

/// A trial of the largest good part of `need`'s batch that runs within the budget, or else of the smallest that was
/// tried. For a script, each size that is tried costs an emulated trial.
pub(super) fn search(
    need: &Trial,
    trials: &[Trial],
    budget_bytes: u64,
    runner: &mut SubjectRunner,
) -> Result<Option<Trial>, Interrupted> {
    // A script that did not accumulate has freed its gradients before each forward pass, and so took less.
    let is_comparable = |trial: &&Trial| trial.script.as_ref().is_none_or(|script| script.keeps_gradients);
    let comparable: Vec<_> = trials.iter().filter(is_comparable).cloned().collect();
    let passes = passes_below(need.batch, &comparable);
    let mut estimates = vec![need.clone()];
    // No estimate overrules a trial that failed.
    let mut too_large = lowest_failure(trials).map_or(need.batch, |failure| failure.batch.min(need.batch));
    let mut last_tried = None;
    while too_large > 1 {
        let most = Curve::new(&comparable, &estimates).largest_within(budget_bytes).unwrap_or(0);
        let size = part_of(need.batch, most.clamp(1, too_large - 1));
        let trial = match passes.iter().find(|trial| trial.batch == size) {
            Some(&pass) => Some(pass.clone()),
            None => runner.try_changes(&[down_to(size, need.batch)], need)?.ok(),
        };
        let Some(trial) = trial.filter(|trial| trial.needed_bytes.is_some()) else { break };
        if trial.runs_under(budget_bytes) {
            return Ok(Some(trial));
        }
        estimates.push(trial.clone());
        (too_large, last_tried) = (size, Some(trial));
    }
    Ok(among_passes(need.batch, &comparable, budget_bytes).cloned().or(last_tried))
}

/// The best of the sizes that passed: within the budget, then a divisor of `batch`, and then large.
pub(super) fn among_passes(batch: usize, trials: &[Trial], budget_bytes: u64) -> Option<&Trial> {
    let merit = |trial: &&Trial| (trial.runs_under(budget_bytes), batch.is_multiple_of(trial.batch), trial.batch);
    passes_below(batch, trials).into_iter().max_by_key(merit)
}

fn passes_below(batch: usize, trials: &[Trial]) -> Vec<&Trial> {
    let is_usable = |trial: &&Trial| trial.batch < batch && trial.script().undelivered.is_none();
    trusted_passes(trials).into_iter().filter(is_usable).collect()
}

pub(super) fn down_to(part: usize, batch: usize) -> Change {
    Change::Accumulation { batch: part, steps: batch.div_ceil(part) }
}

/// The batch itself, and its good parts down to 1, each about half of the last or more.
pub(super) fn all_parts_of(batch: usize) -> Vec<usize> {
    std::iter::successors(Some(batch), |&part| (part > 1).then(|| part_of(batch, (2 * part / 3).max(1)))).collect()
}

/// The largest divisor of `batch` up to `most`. If that would more than double the steps, they only just exceed it.
fn part_of(batch: usize, most: usize) -> usize {
    let fewest_steps = batch.div_ceil(most);
    let exact_steps = (fewest_steps..=2 * fewest_steps).find(|&steps| batch.is_multiple_of(steps));
    batch.div_ceil(exact_steps.unwrap_or(fewest_steps))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_split_exactly_unless_that_takes_far_more_steps() {
        let parts = [(256, 200), (256, 100), (100, 24), (257, 200), (3, 2)].map(|(batch, most)| part_of(batch, most));
        assert_eq!(parts, [128, 64, 20, 129, 1]);
    }
}
