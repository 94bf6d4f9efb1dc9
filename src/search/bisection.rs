//! A bisection that is guided by an estimate and by the memory of the trials so far.
//!
//! 1. The largest batch should lie in a [`Window`]. A built-in model's estimate narrows that to one size, so that a pass
//!    there and a failure at the next size end the search. A script's earlier trials give a wider one.
//! 2. The memory of the passing trials is extrapolated to the limit, to choose the next size. That size is kept close
//!    enough to the middle of the window that the trials left can still finish by bisection.
//! 3. If the answer lies outside the window, or there is none, the extrapolation alone chooses the next size. Each miss
//!    doubles the smallest step that is allowed, so a bad extrapolation turns into a plain bisection.
//!
//! For example, with a window of 394 to 407 the sizes 394 to 408 are open, and four trials can bisect those 15 only if
//! the first is 401. If that passes, 405 is next, then 403 or 407, and then the one size that is left.

#[cfg(test)]
mod tests;

use super::{Sizes, Strategy};
use crate::host::size::GIB;
use crate::trial::{Trial, lowest_failure, trusted_passes};

/// The range in which the largest batch is expected, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    /// The largest batch whose predicted reserved memory fits.
    pub low: usize,
    /// The largest batch whose allocated memory fits.
    pub high: usize,
}

impl Window {
    pub fn only(batch: usize) -> Self {
        Self { low: batch, high: batch }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bisection {
    pub limit_bytes: u64,
    pub sizes: Sizes,
    pub window: Option<Window>,
}

/// What the trials have shown: only the sizes strictly between these two are still open.
#[derive(Clone, Copy)]
struct Bracket {
    /// The largest size that was tried below every failure, or 0.
    below: usize,
    /// The lowest failure, or one more than the ceiling.
    above: usize,
}

impl Strategy for Bisection {
    /// Four trials bisect a window of 14 sizes, and eight one of 254. What a narrower window leaves of them is spent on
    /// the recommendation.
    fn allowance(&self) -> usize {
        if self.limit_bytes <= 24 * GIB { 4 } else { 8 }
    }

    fn next(&self, trials: &[Trial]) -> Option<usize> {
        let sizes = self.sizes.narrowed_by(trials);
        let failure = lowest_failure(trials);
        let above = failure.map_or(usize::MAX, |trial| trial.batch).min(sizes.ceiling + 1);
        let below = trials.iter().map(|trial| trial.batch).filter(|&batch| batch < above).max().unwrap_or(0);
        let largest_open = sizes.largest_up_to(above - 1)?;
        if largest_open <= below {
            // If `below` turned out not to be allowed, the answer is the allowed size under it, which must be run too.
            let is_untried = trials.iter().all(|trial| trial.batch != largest_open);
            return is_untried.then_some(largest_open);
        }
        let bracket = Bracket { below, above };

        let passes = trusted_passes(trials);
        // A fault may have nothing to do with the size. If the smallest batch shows it too, that ends the search.
        if passes.is_empty() && failure.is_some_and(|trial| trial.status.is_fault()) {
            return sizes.smallest_from(below + 1);
        }
        let extrapolated = self.extrapolate(&passes);
        let in_window = self.next_in_window(bracket, extrapolated, trials.len());
        let proposal = in_window.unwrap_or_else(|| next_without_window(bracket, extrapolated, trials));
        sizes.nearest(proposal, below + 1..=largest_open)
    }
}

impl Bisection {
    /// The size nearest to the extrapolation after which the trials left can still bisect the window, whatever this
    /// one shows. `None` if there is no window, or the trials have shown that the answer lies outside it.
    fn next_in_window(&self, bracket: Bracket, extrapolated: Option<usize>, trials_done: usize) -> Option<usize> {
        let window = self.window?;
        let first_candidate = window.low.max(1);
        let last_candidate = window.high + 1;
        let first_open = first_candidate.max(bracket.below + 1);
        let last_open = last_candidate.min(bracket.above - 1);
        if first_open > last_open {
            return None;
        }

        // A window that is too wide for the allowance gets two spare trials, with which to follow the extrapolation.
        let trials_for_window = trials_to_bisect(last_candidate + 1 - first_candidate);
        let trials_in_all =
            if trials_for_window <= self.allowance() { self.allowance() } else { trials_for_window + 2 };
        let trials_for_open_sizes = trials_to_bisect(last_open + 1 - first_open);
        let trials_left = trials_in_all.saturating_sub(trials_done).max(trials_for_open_sizes);

        // After this trial, at most so many sizes may stay open on either side of it.
        let most_on_one_side = sizes_bisected_by(trials_left - 1);
        let lowest_allowed = first_open.max(last_open.saturating_sub(most_on_one_side));
        let highest_allowed = last_open.min(first_open + most_on_one_side);
        Some(extrapolated.unwrap_or(first_candidate).clamp(lowest_allowed, highest_allowed))
    }

    /// The batch at which the memory of the passes so far would reach the limit. `None` if it does not rise.
    fn extrapolate(&self, passes: &[&Trial]) -> Option<usize> {
        let point = |trial: &&Trial| Some((trial.batch as f64, trial.footprint_bytes()? as f64));
        let (batch, bytes) = passes.last().and_then(point)?;
        // Between close sizes the allocator's steps would swamp the slope, so the other point is at most half as
        // large. The origin serves if there is no such pass.
        let smaller_pass = passes.iter().filter_map(point).rfind(|&(other, _)| 2.0 * other <= batch);
        let (smaller_batch, smaller_bytes) = smaller_pass.unwrap_or((0.0, 0.0));
        if smaller_bytes >= bytes {
            return None;
        }
        let spare_bytes = self.limit_bytes as f64 - bytes;
        let more_samples = spare_bytes * (batch - smaller_batch) / (bytes - smaller_bytes);
        Some((batch + more_samples) as usize)
    }
}

fn next_without_window(Bracket { below, above }: Bracket, extrapolated: Option<usize>, trials: &[Trial]) -> usize {
    /// So many passes are expected before an extrapolation is good.
    const EXPECTED_PASSES: usize = 3;
    const EXPECTED_FAILURES: usize = 1;

    let failures = trials.iter().filter(|trial| trial.status.is_upper_bound()).count();
    let middle = below.midpoint(above);
    let target = match extrapolated {
        // The extrapolation is over 12% above a batch that failed: ignore it and bisect.
        Some(batch) if failures > 0 && batch > above + above / 8 => middle,
        Some(batch) => batch,
        None if failures == 0 => 2 * below,
        // Only failures so far: step down from the lowest, since it was probably close.
        None if below == 0 => above,
        None => middle,
    };

    let smallest_step = |misses: usize| 1 << misses.min(24);
    let smallest_step_up = smallest_step(trusted_passes(trials).len().saturating_sub(EXPECTED_PASSES));
    let smallest_step_down = smallest_step(failures.saturating_sub(EXPECTED_FAILURES));
    let lowest_allowed = middle.min(below + smallest_step_up);
    let highest_allowed = middle.max(above.saturating_sub(smallest_step_down));
    target.clamp(lowest_allowed, highest_allowed)
}

/// How many untried sizes so many trials can decide, at worst.
fn sizes_bisected_by(trials: usize) -> usize {
    (1 << trials) - 1
}

fn trials_to_bisect(sizes: usize) -> usize {
    sizes.ilog2() as usize + 1
}
