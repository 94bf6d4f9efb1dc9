//! The search for the largest size. It ends when one size has passed and the next has failed.
//!
//! The [`Curve`] proposes each size. A proposal that is right ends the search in two more trials. Each one that misses
//! doubles the smallest step that is allowed, so that a bad curve turns the search into a plain bisection.

#[cfg(test)]
mod tests;

use super::curve::is_near;
use super::{Curve, Policy};
use crate::trial::{Status, Trial, Undelivered, lowest_failure, not_emulated, refusal, trusted_passes};

/// It is small enough to fit, and a prime, so that the requests that grow with the batch stand out in its trace.
const FIRST_BATCH: usize = 13;
/// While memory does not grow with the batch, each trial is so many times as large as the last.
const GROWTH_WHILE_FLAT: usize = 16;
/// Memory may grow as the cube of a value of `--maximize`, so a step multiplies that by no more than this.
const MOST_GROWTH_OF_VALUE: usize = 4;
/// Near its limit, fragmentation in PyTorch passes and fails sizes as if by chance, over about one part in so many.
const FRAGMENTATION_NOISE: usize = 500;
/// So many trials may pass, and fail, before the steps begin to double.
const EXPECTED_PASSES: usize = 4;
const EXPECTED_FAILURES: usize = 2;

/// The size with which a search starts if nothing is known of the subject.
fn first_size(policy: &Policy) -> Option<usize> {
    let sizes = policy.sizes;
    let wanted = if policy.is_about_values { sizes.floor } else { FIRST_BATCH };
    sizes.nearest(wanted, 1..=sizes.ceiling)
}

/// The size to try next, or `None` once the largest size below every failure is known.
pub(super) fn next_size(policy: &Policy, trials: &[Trial]) -> Option<usize> {
    if not_emulated(trials).is_some() || (refusal(trials).is_some() && !policy.is_about_values) {
        return None;
    }
    let sizes = policy.sizes.narrowed_by(trials);
    let failure = lowest_failure(trials);
    // Only the sizes strictly between these two are still open.
    let above = failure.map_or(usize::MAX, Trial::size).min(sizes.ceiling + 1);
    let below = trials.iter().map(Trial::size).filter(|&size| size < above).max().unwrap_or(0);
    let largest_open = sizes.largest_up_to(above - 1)?;
    if largest_open <= below {
        // If `below` turned out not to be allowed, the answer is the allowed size under it, which must be run too.
        return trials.iter().all(|trial| trial.size() != largest_open).then_some(largest_open);
    }
    let open = below + 1..=largest_open;
    let passes = trusted_passes(trials);
    let curve = Curve::new(trials, &policy.estimates);
    let mut predicted = curve.largest_within(policy.limit_bytes);
    // Traces that have fallen short again and again, by more than fragmentation explains, give way to a line.
    if let Some(on_line) = curve.largest_on_line(policy.limit_bytes).filter(|_| passes.len() >= EXPECTED_PASSES) {
        predicted = predicted.map(|size| if on_line < above && on_line > size + size / 50 { on_line } else { size });
    }

    // The data has run out, and memory has not: the largest size that the loader can fill may well fit.
    let has_failure_of_its_own = failure.is_some_and(|failure| failure.size() == above && !is_beyond_the_data(failure));
    if trials.iter().any(is_beyond_the_data) && !has_failure_of_its_own && predicted.is_none_or(|size| size >= above) {
        return Some(largest_open);
    }
    if let (Some(failure), []) = (failure, &passes[..]) {
        let is_script_broken = failure.status == Status::Error
            && failure.script.as_ref().is_some_and(|script| !script.perhaps_memory)
            && Some(failure.size()) <= first_size(policy);
        if is_script_broken {
            return None;
        }
        // If the smallest size fails too, that ends the search.
        if failure.status.is_fault() || predicted.is_none() {
            return sizes.smallest_from(below + 1);
        }
    }

    let is_wide = below > 0 && above > MOST_GROWTH_OF_VALUE * below;
    let middle = if is_wide { (below * above).isqrt() } else { below.midpoint(above) };
    let is_bounded = failure.is_some() || policy.is_about_values;
    let ignored = passes.last().filter(|pass| pass.script().undelivered == Some(Undelivered::NeverReachedScript));
    let target = match predicted {
        // A failure has shown the prediction wrong. It is still close, unless it was made from afar.
        Some(size) if failure.is_some() && size >= above => match is_near(size, above) && curve.is_known_near(above) {
            true if curve.has_trace() => below.midpoint(above).max(above - 1 - above / FRAGMENTATION_NOISE),
            true => above - 1,
            false => middle,
        },
        Some(size) if policy.is_about_values && below > 0 => size.min(MOST_GROWTH_OF_VALUE * below),
        Some(size) => size,
        None if trials.is_empty() => return first_size(policy),
        None if is_bounded => middle,
        // Without a loader, these sizes may just be too small to show. A loader's batch would have shown it.
        None if ignored.is_some_and(|pass| pass.script().loader.is_some()) => return None,
        None if ignored.is_some() => GROWTH_WHILE_FLAT * below,
        None => 2 * below,
    };

    let failures = trials.iter().filter(|trial| trial.status.is_upper_bound()).count();
    let least_step = |trials: usize, expected: usize| match trials.saturating_sub(expected) {
        0 => sizes.multiple_of,
        misses => sizes.multiple_of.max(below / FRAGMENTATION_NOISE / 4) << misses.min(24),
    };
    let lowest = below.midpoint(above).min(below + least_step(passes.len(), EXPECTED_PASSES));
    let highest = below.midpoint(above).max(above.saturating_sub(least_step(failures, EXPECTED_FAILURES)));
    let target = target.clamp(lowest, if failure.is_some() { highest } else { above });
    sizes.within(*open.start()..=target.min(largest_open)).next_back().or(sizes.nearest(target, open))
}

fn is_beyond_the_data(trial: &Trial) -> bool {
    let why = trial.script().undelivered.filter(|_| trial.value.is_none());
    matches!(why, Some(Undelivered::TooFewSamples { .. } | Undelivered::LoaderStops { delivered: 1.., .. }))
}
