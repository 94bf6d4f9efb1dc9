//! What a run does beside steps like its first ones, and how much time that adds.

use serde::{Deserialize, Serialize};

use super::Kind;
use crate::timing::{Feed, OpRecord, Prices, Time};

/// What a rehearsal has recorded. hook/sweep_hook/rehearsal/later_work.py sends it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LaterWork {
    pub occurrences: Vec<Occurrence>,
    pub records: Vec<OpRecord>,
}

/// All the work of one activity between two steps, or a training step that is unlike those before it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Occurrence {
    pub name: Kind,
    /// How many steps were over by then.
    step: usize,
    /// Its index among the records.
    record: usize,
    /// Whether the rehearsal has seen all of it, or knows how much it has left out.
    is_whole: bool,
    #[serde(default)]
    pub feed: Option<Feed>,
}

/// All the occurrences in a run of an activity between steps.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct BetweenSteps {
    pub name: Kind,
    pub count: usize,
    pub seconds: f64,
    pub seconds_range: [f64; 2],
}

/// Seconds at the low end of a range, in the estimate and at the high end.
pub(super) type Ends = [f64; 3];

fn ends_of(Time { seconds, range: [low, high], .. }: Time) -> Ends {
    [low, seconds, high]
}

impl LaterWork {
    pub fn is_empty(&self) -> bool {
        self.occurrences.is_empty()
    }

    fn of_kind(&self, name: Kind) -> impl Iterator<Item = &Occurrence> + Clone {
        self.occurrences.iter().filter(move |it| it.name == name)
    }

    pub(super) fn has(&self, name: Kind) -> bool {
        self.of_kind(name).next().is_some()
    }

    pub fn occurs_after_a_step(&self, name: Kind) -> bool {
        self.of_kind(name).any(|it| it.step > 0)
    }

    fn ends_of(&self, occurrence: &Occurrence, prices: &Prices) -> Option<Ends> {
        Some(ends_of(self.records.get(occurrence.record)?.time(prices, occurrence.feed)))
    }

    /// `None` unless it was seen whole. The rehearsed run has `own_steps`, and the one that is asked about `steps`.
    pub(super) fn between_steps(
        &self,
        name: Kind,
        own_steps: Option<usize>,
        steps: usize,
        prices: &Prices,
    ) -> Option<BetweenSteps> {
        // A rehearsal may end within an occurrence that it has seen whole before.
        let whole: Vec<_> = self.of_kind(name).filter(|it| it.is_whole).collect();
        let is_inner = |step: usize| step > 1 && own_steps.is_none_or(|last| step < last);
        let (inner, outer): (Vec<&Occurrence>, Vec<_>) = whole.iter().partition(|it| is_inner(it.step));
        if whole.is_empty() || (inner.is_empty() && self.of_kind(name).any(|it| is_inner(it.step))) {
            return None;
        }
        let mut inner_steps: Vec<_> = inner.iter().map(|it| it.step).collect();
        inner_steps.dedup();
        let repeats = period(&inner_steps).map_or(0, |period| steps.saturating_sub(1) / period);
        let weights = inner.iter().map(|it| (it, repeats as f64 / inner_steps.len() as f64));

        let (mut known, mut total) = (Vec::new(), Ends::default());
        for (occurrence, weight) in weights.chain(outer.iter().map(|it| (it, 1.0))) {
            let key = (occurrence.record, occurrence.feed);
            if !known.iter().any(|(other, _)| *other == key) {
                known.push((key, self.ends_of(occurrence, prices)?));
            }
            let (_, ends) = known.iter().find(|(other, _)| *other == key)?;
            total = [0, 1, 2].map(|end| total[end] + weight * ends[end]);
        }
        let [low, seconds, high] = total;
        Some(BetweenSteps { name, count: repeats + outer.len(), seconds, seconds_range: [low, high] })
    }

    /// By what the time of the first steps is multiplied, on average over the run.
    ///
    /// Thawed layers and a new optimizer stay. Other shapes and the largest batch may not, and raise only the high end.
    pub(super) fn slowdown(&self, first: &OpRecord, feed: Option<Feed>, steps: usize, prices: &Prices) -> Ends {
        let first = ends_of(first.time(prices, feed));
        let (mut factors, mut sum, mut since) = ([1.0_f64; 3], Ends::default(), 0);
        let changes = self.occurrences.iter().filter(|it| it.is_whole && !it.name.is_always_listed());
        for change in changes.filter(|it| it.step < steps) {
            let Some(own) = self.ends_of(&Occurrence { feed, ..change.clone() }, prices) else { continue };
            sum = [0, 1, 2].map(|end| sum[end] + factors[end] * change.step.saturating_sub(since) as f64);
            since = since.max(change.step);
            let [low, middle, high] = [0, 1, 2].map(|end| own[end] / first[end]);
            factors = match change.name {
                Kind::ThawedLayers | Kind::NewOptimizer => [low, middle, high.max(factors[2])],
                _ => [factors[0], factors[1], high.max(factors[2])],
            };
        }
        [0, 1, 2].map(|end| (sum[end] + factors[end] * (steps - since) as f64) / steps.max(1) as f64)
    }
}

/// The steps between two occurrences. A rehearsal leaps over many, so the long gaps between those it saw tell nothing.
fn period(steps: &[usize]) -> Option<usize> {
    let mut gaps: Vec<_> = steps.windows(2).map(|pair| pair[1].saturating_sub(pair[0]).max(1)).collect();
    gaps.sort_unstable();
    let first = *steps.first()?;
    Some(gaps.get(gaps.len().saturating_sub(1) / 2).map_or(first, |&gap| gap.min(first)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_found_through_the_leaps_of_a_rehearsal() {
        let cases: [&[usize]; 5] = [&[], &[5000], &[100, 200, 300, 9000], &[500, 510, 520], &[2, 3, 4]];
        assert_eq!(cases.map(period), [None, Some(5000), Some(100), Some(10), Some(1)]);
    }
}
