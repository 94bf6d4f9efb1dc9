//! The search for a script. The trials so far give the window in which the answer lies.
//!
//! For example, under 24 GiB batch 8 passes with 1421 MiB allocated. A line through the origin reaches the limit at
//! 138, which is tried next. With a second pass there are two lines. The one through allocated memory gives the top of
//! the window, and the same line scaled by the last ratio of reserved to allocated memory gives the bottom. That window
//! is then bisected.

use super::{Bisection, Sizes, Strategy, Window};
use crate::trial::{Source, Status, Trial, Undelivered, lowest_failure, not_emulated, own_limit, trusted_passes};

/// Large enough that a line through the origin is a fair guess, and small enough to fit.
pub(crate) const FIRST_BATCH: usize = 8;
/// Four trials can bisect 14 sizes, so this near to a pass the linear fit is not trusted.
const NEAR_A_PASS: usize = 14;
/// An estimate tries its last open sizes in order, once they are this few.
const SIZES_TRIED_FROM_BELOW: usize = 3;
/// While memory does not grow with the batch, each trial is so many times as large as the last.
const GROWTH_WHILE_FLAT: usize = 16;
/// The first two trials only find the window.
const TRIALS_TO_FIND_THE_WINDOW: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct ScriptSearch {
    pub limit_bytes: u64,
    /// What a recommended batch may take.
    pub budget_bytes: u64,
    pub sizes: Sizes,
}

impl Strategy for ScriptSearch {
    fn allowance(&self) -> usize {
        self.bisection(None).allowance() + TRIALS_TO_FIND_THE_WINDOW
    }

    fn next(&self, trials: &[Trial]) -> Option<usize> {
        match trials {
            [] => self.sizes.nearest(FIRST_BATCH, 1..=self.sizes.ceiling),
            _ if not_emulated(trials).is_some() => None,
            // A script that is broken would fail at every size.
            [first] if first.status == Status::Error && !first.script().perhaps_memory => None,
            _ => {
                let search = self.within_own_limit(trials);
                search.next_toward_largest(trials).or_else(|| search.small_batch_for_interpolation(trials))
            }
        }
    }
}

impl ScriptSearch {
    /// The same search under the script's own limit, if that is lower. The budget falls by as many bytes.
    fn within_own_limit(&self, trials: &[Trial]) -> Self {
        let lost_bytes = own_limit(trials).map_or(0, |limit| self.limit_bytes.saturating_sub(limit.bytes));
        let budget_bytes = self.budget_bytes.saturating_sub(lost_bytes);
        Self { limit_bytes: self.limit_bytes - lost_bytes, budget_bytes, ..*self }
    }

    fn bisection(&self, window: Option<Window>) -> Bisection {
        Bisection { limit_bytes: self.limit_bytes, sizes: self.sizes, window }
    }

    fn next_toward_largest(&self, trials: &[Trial]) -> Option<usize> {
        let sizes = self.sizes.narrowed_by(trials);
        let passes = trusted_passes(trials);
        let failure = lowest_failure(trials).filter(|trial| trial.batch <= sizes.ceiling);
        let window = self.window(&passes, failure);
        let by_bisection = self.bisection(window).next(trials)?;

        // The data has run out, and memory has not: the largest size that the loader can fill may well fit.
        let is_loader_limit = |trial: &Trial| {
            let why = trial.script().undelivered;
            matches!(why, Some(Undelivered::TooFewSamples { .. } | Undelivered::LoaderStops { delivered: 1.., .. }))
        };
        if failure.is_none() && trials.iter().any(is_loader_limit) {
            let untried = |&batch: &usize| trials.iter().all(|trial| trial.batch != batch);
            return sizes.largest_up_to(sizes.ceiling).filter(untried).or(Some(by_bisection));
        }
        let Some(largest_pass) = passes.last() else {
            // Nothing has passed. If the smallest batch fails too, the search is over.
            let is_one_too_small = trials.iter().any(|trial| trial.status == Status::TooSmall);
            return if failure.is_some() && !is_one_too_small { sizes.smallest_from(1) } else { Some(by_bisection) };
        };
        if let Some(batch) = failure.and_then(|failure| next_from_below(trials, sizes, largest_pass, failure)) {
            return Some(batch);
        }
        let has_bound = failure.is_some() || sizes.ceiling < self.sizes.ceiling;
        let larger_than_tried = trials.iter().map(|trial| trial.batch).max()? + 1..=sizes.ceiling;
        let is_flat = largest_pass.script().undelivered == Some(Undelivered::NeverReachedScript);
        let bold_step = match window {
            _ if has_bound => None,
            // Without a loader, these sizes may just be too small to show. A loader's batch would have shown it.
            _ if is_flat && largest_pass.script().loader.is_some() => return None,
            _ if is_flat => Some(largest_pass.batch * GROWTH_WHILE_FLAT),
            // One point gives too steep a slope, and fragmentation about cancels that: try the upper bound.
            Some(window) if passes.len() == 1 => Some(window.high),
            _ => None,
        };
        bold_step.and_then(|batch| sizes.nearest(batch, larger_than_tried)).or(Some(by_bisection))
    }

    /// Near its limit PyTorch gives its cache back, so the answer lies between what reserved and allocated memory allow.
    fn window(&self, passes: &[&Trial], failure: Option<&Trial>) -> Option<Window> {
        let largest_pass = passes.last()?;
        let line = AllocatedLine::through_last_two(passes)?;
        let limit_bytes = self.limit_bytes as f64;
        let allocated_at_limit = limit_bytes * line.bytes / largest_pass.footprint_bytes()? as f64;
        let mut low = line.batch_at(allocated_at_limit);
        let mut high = line.batch_at(limit_bytes);

        if let Some(failure) = failure {
            if failure.batch <= low {
                // Fragmentation is worse than it looked. About as much can be allocated as the failed trial had.
                let allocated_at_failure = failure.script().reached_bytes? as f64;
                low = line.batch_at(allocated_at_failure).max(largest_pass.batch);
                // The trial had more than the line allows at its size, so the line is too flat to give a window.
                if low > failure.batch + NEAR_A_PASS {
                    return None;
                }
                high = low + low / 8;
            }
            high = high.min(failure.batch - 1);
        }
        if high <= largest_pass.batch + NEAR_A_PASS {
            low = largest_pass.batch + 1;
        }
        Some(Window { low: low.min(high), high })
    }

    /// The recommendation is interpolated between a pass that leaves the headroom and one that does not. If no pass
    /// leaves it, this gives the smallest batch that may.
    fn small_batch_for_interpolation(&self, trials: &[Trial]) -> Option<usize> {
        let smallest_pass = *trusted_passes(trials).first()?;
        let above_too_small = trials.iter().filter(|trial| trial.is_too_small()).map(|trial| trial.batch + 1).max();
        let batch = self.sizes.narrowed_by(trials).smallest_from(above_too_small.unwrap_or(1))?;
        let lacks_headroom = smallest_pass.footprint_bytes() > Some(self.budget_bytes);
        (lacks_headroom && batch < smallest_pass.batch && trials.iter().all(|trial| trial.batch != batch))
            .then_some(batch)
    }
}

/// Near the limit, fragmentation can fail a size below one that passes, and bisection may step over that failure. An
/// emulated trial is quick, so an estimate can afford to try its last few sizes from below.
fn next_from_below(trials: &[Trial], sizes: Sizes, largest_pass: &Trial, failure: &Trial) -> Option<usize> {
    let is_emulated_oom = failure.source == Source::Estimated && failure.status == Status::Oom;
    let is_near = failure.batch - largest_pass.batch <= (SIZES_TRIED_FROM_BELOW + 1) * sizes.multiple_of;
    let next = sizes.smallest_from(largest_pass.batch + 1)?;
    let is_open = next < failure.batch && trials.iter().all(|trial| trial.batch != next);
    (is_emulated_oom && is_near && is_open).then_some(next)
}

/// Allocated memory as a line in the batch.
struct AllocatedLine {
    /// The largest pass, and what it allocated.
    batch: f64,
    bytes: f64,
    bytes_per_sample: f64,
}

impl AllocatedLine {
    /// The origin stands in for a missing second pass. `None` if memory was not read, or does not rise.
    fn through_last_two(passes: &[&Trial]) -> Option<Self> {
        let point = |trial: &&Trial| Some((trial.batch as f64, trial.allocated_bytes? as f64));
        let (largest, smaller) = passes.split_last()?;
        let (batch, bytes) = point(largest)?;
        let (smaller_batch, smaller_bytes) = smaller.last().and_then(point).unwrap_or((0.0, 0.0));
        let bytes_per_sample = (bytes - smaller_bytes) / (batch - smaller_batch);
        (bytes_per_sample > 0.0).then_some(Self { batch, bytes, bytes_per_sample })
    }

    fn batch_at(&self, allocated_bytes: f64) -> usize {
        (self.batch + (allocated_bytes - self.bytes) / self.bytes_per_sample) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::interrupt::Interrupted;
    use crate::host::size::{GIB, MIB};
    use crate::trial::fake::FakeRunner;
    use crate::trial::{Runner, ScriptTrial};

    const LIMIT: u64 = 24 * GIB;
    const SEARCH: ScriptSearch = ScriptSearch { limit_bytes: LIMIT, budget_bytes: LIMIT / 10 * 9, sizes: Sizes::ANY };

    fn reserved(batch: usize) -> Option<u64> {
        Some(((120 + 181 * batch as u64) * MIB).min(LIMIT))
    }

    /// A model in eager PyTorch on a GPU. PyTorch frees its cache before it fails.
    fn pytorch(largest: usize, reading: fn(usize) -> Option<u64>) -> impl FnMut(usize) -> Result<Trial, Interrupted> {
        let allocated = |batch: usize| (109 + 164 * batch as u64) * MIB;
        let mut fake = FakeRunner { reading, ..FakeRunner::new(largest) };
        move |batch| {
            let trial = fake.run(batch)?;
            let reached_bytes = (!trial.passed()).then(|| allocated(largest.saturating_sub(2)));
            let script = Some(ScriptTrial { reached_bytes, ..ScriptTrial::default() });
            Ok(Trial { allocated_bytes: trial.passed().then(|| allocated(batch)), script, ..trial })
        }
    }

    fn run(mut runner: impl Runner) -> (Option<usize>, Vec<usize>) {
        let mut trials = Vec::new();
        SEARCH.run(&mut runner, &mut trials).unwrap();
        let largest = trusted_passes(&trials).last().map(|trial| trial.batch);
        let is_exact = lowest_failure(&trials).is_some_and(|failure| Some(failure.batch - 1) == largest);
        (largest.filter(|_| is_exact), trials.iter().map(|trial| trial.batch).collect())
    }

    #[test]
    fn whatever_fragmentation_leaves_of_24_gib_takes_six_trials() {
        // Allocated memory alone would allow 149, and reserved memory 135.
        let readings: [fn(usize) -> Option<u64>; 2] = [reserved, |batch| reserved(batch).min(Some(LIMIT - GIB / 2))];
        for (largest, reading) in (125..=149).flat_map(|largest| readings.map(|reading| (largest, reading))) {
            let (found, tried) = run(pytorch(largest, reading));
            assert!(found == Some(largest) && tried.len() <= 6, "{largest} took {tried:?}");
        }
    }

    #[test]
    fn an_estimate_tries_its_last_three_sizes_from_below() {
        let mut runner = pytorch(140, reserved);
        let trials = [8, 140, 144].map(|batch| Trial { source: Source::Estimated, ..runner(batch).unwrap() });
        assert_eq!(SEARCH.next(&trials), Some(141));
    }

    #[test]
    fn an_out_of_memory_trial_aims_the_next_when_the_lines_are_wrong() {
        for largest in 9..125 {
            let (found, tried) = run(pytorch(largest, reserved));
            assert!(found == Some(largest) && tried.len() <= 10, "{largest} took {tried:?}");
        }
    }

    #[test]
    fn the_answer_is_exact_with_sampled_flat_or_no_readings() {
        let readings: [fn(usize) -> Option<u64>; 3] = [|batch| Some(FakeRunner::bytes(batch)), |_| Some(GIB), |_| None];
        for (largest, reading) in (1..300).zip(readings.into_iter().cycle()) {
            assert_eq!(run(FakeRunner { reading, ..FakeRunner::new(largest) }).0, Some(largest));
        }
    }

    #[test]
    fn a_plain_error_ends_the_search_at_once_and_a_lack_of_memory_after_batch_one() {
        assert_eq!(run(FakeRunner { beyond: Status::Error, ..FakeRunner::new(0) }).1, [8]);
        assert_eq!(run(FakeRunner::new(0)).1, [8, 1]);
    }
}
