//! Predicts from the trials so far which sizes run under a limit.
//!
//! With traces, the nearest one is scaled to the size and replayed. Without, memory is taken to lie on a line.

use super::LARGEST_BATCH;
use crate::trace::{Growth, Trace};
use crate::trial::{Source, Status, Trial, trusted_passes};

/// How many sizes in a row may fail before no larger one is looked at.
const WIDEST_HOLE: usize = 3;

/// Whether two sizes are so close that a trial at one predicts the other well.
pub(super) fn is_near(one: usize, other: usize) -> bool {
    one.abs_diff(other) <= 1 + one.max(other) / 6
}

pub(crate) struct Curve<'a> {
    /// The trials that show what their size needs, smallest first.
    points: Vec<&'a Trial>,
    trials: &'a [Trial],
}

impl<'a> Curve<'a> {
    /// `estimates` stand in at the sizes that `trials` do not show.
    pub fn new(trials: &'a [Trial], estimates: &'a [Trial]) -> Self {
        let over_limit = trials.iter().filter(|trial| trial.status == Status::Oom);
        let mut points: Vec<_> =
            trusted_passes(trials).into_iter().chain(over_limit).chain(trusted_passes(estimates)).collect();
        points.retain(|trial| trial.needed_bytes.is_some() && trial.script().undelivered.is_none());
        points.sort_by_key(|trial| trial.size());
        points.dedup_by_key(|trial| trial.size());
        Self { points, trials }
    }

    pub fn has_trace(&self) -> bool {
        self.points.iter().any(|trial| trial.predicting_trace().is_some())
    }

    /// Whether the smallest size that is known runs under the limit.
    pub fn smallest_runs_under(&self, limit_bytes: u64) -> bool {
        self.points
            .first()
            .is_some_and(|first| !self.rules_out(first.size(), limit_bytes) && first.runs_under(limit_bytes))
    }

    pub fn is_known_near(&self, size: usize) -> bool {
        self.points.iter().any(|trial| is_near(trial.size(), size))
    }

    /// Whether a trace shows that this size fails under the limit.
    pub fn rules_out(&self, size: usize, limit_bytes: u64) -> bool {
        self.growth_near(size).is_some_and(|growth| !self.runs(&growth, size, limit_bytes))
    }

    /// The largest size that should run under the limit, or 0 if none should. `None` if memory is not seen to grow.
    pub fn largest_within(&self, limit_bytes: u64) -> Option<usize> {
        let on_line = self.largest_on_line(limit_bytes);
        let start = on_line.or(self.points.last().map(|trial| trial.size()))?.clamp(1, LARGEST_BATCH);
        let growth = self.growth_near(start);
        let on_trace =
            growth.and_then(|it| boundary_near(start, |size| size == 0 || self.runs(&it, size, limit_bytes)));
        on_trace.or(on_line)
    }

    /// The same, but past the few sizes in a row that fragmentation may fail below one that runs.
    pub fn largest_past_holes(&self, limit_bytes: u64) -> Option<usize> {
        let mut largest = self.largest_within(limit_bytes)?;
        let Some(growth) = self.growth_near(largest.max(1)) else { return Some(largest) };
        let beyond = |size: usize| (size + 2..=size + 1 + WIDEST_HOLE).filter(|&size| size <= LARGEST_BATCH);
        while let Some(size) = beyond(largest).rfind(|&size| self.runs(&growth, size, limit_bytes)) {
            largest = size;
        }
        Some(largest)
    }

    /// Whether a point is a trial, and not an estimate that stands in for one.
    fn was_tried(&self, point: &Trial) -> bool {
        self.trials.iter().any(|trial| std::ptr::eq(trial, point))
    }

    fn runs(&self, growth: &Growth, size: usize, limit_bytes: u64) -> bool {
        match self.points.iter().find(|trial| trial.size() == size && self.was_tried(trial)) {
            Some(trial) => trial.runs_under(limit_bytes),
            None => growth.trace_at(size).reserved_under(limit_bytes).is_some(),
        }
    }

    /// How the requests of the trace that is nearest to `size` grow, going by the trace that is furthest from it. A trial
    /// is better than a nearer estimate, which may be of another GPU, unless it was measured far from `size`.
    fn growth_near(&self, size: usize) -> Option<Growth<'a>> {
        let traces = self.points.iter().filter_map(|trial| Some((*trial, trial.predicting_trace()?)));
        let distance = |trial: &Trial, size: usize| 1000 * trial.size().max(size) / trial.size().min(size);
        let is_preferred =
            |trial: &Trial| self.was_tried(trial) && (trial.source == Source::Estimated || is_near(trial.size(), size));
        let (nearest, trace) = traces.clone().min_by_key(|(trial, _)| (!is_preferred(trial), distance(trial, size)))?;
        let (furthest, other) = traces.max_by_key(|(trial, _)| distance(trial, nearest.size()))?;
        if nearest.size() == furthest.size() {
            return nearest.value.is_none().then(|| Growth::of_batch(trace, nearest.batch));
        }
        let growth = Growth::between(trace, nearest.size(), other, furthest.size(), nearest.value.is_none());
        // A script that allocates for each sample makes more requests, not larger ones, and so follows a line.
        let change_to = |it: &Trace| it.least_bytes().abs_diff(trace.least_bytes());
        (2 * change_to(&growth.trace_at(furthest.size())) >= change_to(other)).then_some(growth)
    }

    /// Between two trials this is safe: the peak is the largest of several lines, so a chord never lies below it. For
    /// `--maximize`, where memory may grow as a square or a cube, the same holds on logarithmic axes.
    pub fn largest_on_line(&self, limit_bytes: u64) -> Option<usize> {
        let first_over = self.points.iter().position(|trial| trial.needed_bytes > Some(limit_bytes));
        let (upper, lower) = match first_over {
            Some(0) => (self.points[0], self.points.get(1)),
            Some(index) => (self.points[index], self.points.get(index - 1)),
            // Between close sizes the allocator's steps would swamp the slope.
            None => {
                let (last, earlier) = self.points.split_last()?;
                (*last, earlier.iter().rfind(|trial| !is_near(trial.size(), last.size())).or(earlier.first()))
            }
        };
        let is_logarithmic = upper.value.is_some();
        let scaled = |number: f64| if is_logarithmic { number.ln() } else { number };
        let point = |trial: &Trial| (scaled(trial.size() as f64), scaled(trial.needed_bytes.unwrap_or(0) as f64));
        let (size, bytes) = point(upper);
        let (other_size, other_bytes) = lower.map(|trial| point(trial)).or((!is_logarithmic).then_some((0.0, 0.0)))?;
        let slope = Some((bytes - other_bytes) / (size - other_size)).filter(|&slope| slope > 0.0)?;
        let at_limit = size + (scaled(limit_bytes as f64) - bytes) / slope;
        // The small addend keeps rounding from losing a size that needs the very limit.
        Some((if is_logarithmic { at_limit.exp() } else { at_limit } + 1e-6) as usize)
    }
}

/// A size that runs while the next does not, found by steps that double from `start`. `None` if every size runs.
fn boundary_near(start: usize, runs: impl Fn(usize) -> bool) -> Option<usize> {
    let (mut below, mut above, mut step) = (start, start, 1 + start / 64);
    if runs(start) {
        while below == above || runs(above) {
            (below, above, step) = (above, Some(above + step).filter(|_| above <= LARGEST_BATCH)?, 2 * step);
        }
    } else {
        while below == above || !runs(below) {
            (above, below, step) = (below, below.saturating_sub(step), 2 * step);
        }
    }
    while below + 1 < above {
        let middle = below.midpoint(above);
        *(if runs(middle) { &mut below } else { &mut above }) = middle;
    }
    Some(below)
}
