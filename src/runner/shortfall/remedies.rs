//! Finds the remedies for one batch: each change alone, and where none is enough the cheapest combination.

use itertools::Itertools;

use super::accumulation;
use super::change::{Candidate, Change};
use super::input::Resizing;
use super::parts::{Parts, with_expandable_segments};
use super::remedy::{Dismissal, Remedy, name_of};
use crate::host::interrupt::Interrupted;
use crate::runner::SubjectRunner;
use crate::search::Policy;
use crate::trial::Trial;

/// For one combination, or one size of the input. A script's trial takes seconds, and a built-in model's no time.
const MOST_TRIALS_OF_SCRIPT: usize = 3;
const MOST_TRIALS_OF_ENGINE: usize = 16;
/// Expandable segments are named alone if they leave at most this share of the need.
const NOTABLY_LESS: f64 = 0.99;
/// What each step of accumulation is taken to add to the time, until a trial has shown that.
const COST_OF_ACCUMULATION: f64 = 0.02;

pub(super) struct Search<'a, 'b> {
    runner: &'a mut SubjectRunner<'b>,
    policy: &'a Policy,
    /// The estimate without any change, with its time.
    need: &'a Trial,
    parts: Parts,
    effects: Vec<Effect>,
    pub remedies: Vec<Remedy>,
    pub dismissed: Vec<Dismissal>,
}

/// What a trial has shown of some changes.
struct Effect {
    changes: Vec<Change>,
    parts: Parts,
    /// The share by which they lengthen a step.
    cost: f64,
}

impl<'a, 'b> Search<'a, 'b> {
    pub fn new(need: &'a Trial, policy: &'a Policy, runner: &'a mut SubjectRunner<'b>) -> Self {
        let parts = Parts::of(need);
        Self { runner, policy, need, parts, effects: Vec::new(), remedies: Vec::new(), dismissed: Vec::new() }
    }

    fn budget(&self) -> f64 {
        self.policy.budget_bytes() as f64
    }

    fn most_trials(&self) -> usize {
        if self.need.script.is_some() { MOST_TRIALS_OF_SCRIPT } else { MOST_TRIALS_OF_ENGINE }
    }

    /// `trials` are the sweep's own.
    pub fn try_accumulation(&mut self, trials: &[Trial]) -> Result<(), Interrupted> {
        let is_too_large = |part| self.parts.with_only(part) > self.budget();
        let has_hope = self.parts.with_only(self.parts.gradients) < self.policy.limit_bytes as f64;
        if has_hope
            && (is_too_large(self.parts.passes) || is_too_large(self.parts.between_steps))
            && let Some(trial) = accumulation::search(self.need, trials, self.policy.budget_bytes(), self.runner)?
        {
            self.add(vec![accumulation::down_to(trial.batch, self.need.batch)], &trial);
        }
        Ok(())
    }

    /// What cannot be enough alone is tried only for a combination, and more GPUs only if nothing else is enough.
    pub fn try_other_changes(&mut self) -> Result<(), Interrupted> {
        let saves_much = |it: &Trial| it.needed_bytes.is_some_and(|it| it as f64 <= NOTABLY_LESS * self.parts.total());
        if let Some(trial) = with_expandable_segments(self.need).filter(saves_much) {
            let remedy = self.runner.remedy(&[Change::ExpandableSegments], &trial, self.need, self.policy);
            self.remedies.extend(remedy.filter(|it| it.fits));
        }
        let candidates = self.runner.candidates(self.need, &self.parts, self.policy.budget_bytes());
        let (on_more_gpus, others): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|it| matches!(it.changes.last(), Some(Change::Gpus(_))));
        let (alone, helpers): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|it| it.least_bytes <= self.policy.limit_bytes as f64);
        alone.into_iter().try_for_each(|it| self.try_candidate(it.changes))?;
        if !self.remedies.iter().any(|it| it.keeps_headroom && it.keeps_results) {
            let is_any_welcome = !self.has_remedy_with_headroom();
            for Candidate { changes, .. } in helpers {
                if is_any_welcome || changes.iter().all(|change| change.keeps_results()) {
                    self.try_candidate(changes)?;
                }
            }
            self.try_combinations(|_| true)?;
        }
        for Candidate { changes, .. } in on_more_gpus {
            if self.need.script().ranks > Some(1) || !self.has_remedy_with_headroom() {
                self.try_candidate(changes)?;
                if !self.has_remedy_with_headroom() {
                    self.try_combinations(|change| matches!(change, Change::Gpus(_)))?;
                }
            }
        }
        self.try_smaller_inputs()
    }

    fn has_remedy_with_headroom(&self) -> bool {
        self.remedies.iter().any(|it| it.keeps_headroom)
    }

    fn try_candidate(&mut self, mut changes: Vec<Change>) -> Result<(), Interrupted> {
        let mut outcome = self.runner.try_changes(&changes, self.need)?;
        // These two numbers were only foreseen, so each gets a second try if that should be enough.
        if outcome.as_ref().is_ok_and(|trial| self.is_just_short(&changes, trial))
            && let Some(Change::Gpus(number) | Change::ValidationBatch { divisor: number }) = changes.last_mut()
        {
            *number *= 2;
            outcome = self.runner.try_changes(&changes, self.need)?;
        }
        match outcome {
            Ok(trial) => self.add(changes, &trial),
            Err(reason) => self.dismissed.push(Dismissal { change: name_of(&changes), reason }),
        }
        Ok(())
    }

    /// The remedy of these changes, and of the same with expandable segments if those make it fit or keep the headroom.
    fn remedies_of(&self, changes: &[Change], trial: &Trial) -> Vec<Remedy> {
        let remedy = |changes: &[Change], trial: &Trial| self.runner.remedy(changes, trial, self.need, self.policy);
        let Some(plain) = remedy(changes, trial) else { return Vec::new() };
        let expanded = Some(trial).filter(|_| !plain.keeps_headroom).and_then(with_expandable_segments);
        let expanded = expanded.and_then(|trial| remedy(&[changes, &[Change::ExpandableSegments]].concat(), &trial));
        let expanded = expanded.filter(|it| it.keeps_headroom || (it.fits && !plain.fits));
        [plain].into_iter().chain(expanded).collect()
    }

    fn is_just_short(&self, changes: &[Change], trial: &Trial) -> bool {
        let parts = Parts::of(trial);
        let if_doubled = match changes.last() {
            Some(Change::Gpus(_)) => Parts { kept: parts.kept / 2.0, update: parts.update / 2.0, ..parts },
            Some(Change::ValidationBatch { .. }) => Parts { between_steps: parts.between_steps / 2.0, ..parts },
            _ => return false,
        };
        parts.total() > self.budget() && if_doubled.total() <= self.budget()
    }

    fn add(&mut self, changes: Vec<Change>, trial: &Trial) {
        let remedies = self.remedies_of(&changes, trial);
        let Some(remedy) = remedies.first() else { return };
        let cost = remedy.step_seconds.zip(self.need.step_seconds).map_or(0.0, |(own, before)| own / before - 1.0);
        if Some(remedy.needed_bytes) < self.need.needed_bytes {
            self.remedies.extend(remedies);
        } else {
            self.dismissed.push(Dismissal { change: name_of(&changes), reason: "alone it saves nothing".into() });
        }
        self.effects.push(Effect { changes, parts: Parts::of(trial), cost });
    }

    /// Each must have a change that `is_wanted`.
    ///
    /// If a change is enough but alters the results, it looks only for a combination that does not.
    fn try_combinations(&mut self, is_wanted: fn(&Change) -> bool) -> Result<(), Interrupted> {
        let (has_remedy, mut combinations) = (self.has_remedy_with_headroom(), self.combinations());
        combinations.retain(|it| it.changes.iter().any(is_wanted));
        combinations.retain(|it| !has_remedy || it.changes.iter().all(|change| change.keeps_results()));
        let (mut best, mut correction) = (None::<Remedy>, 1.0_f64);
        for _ in 0..self.most_trials() {
            let first_within = |bytes: f64| combinations.iter().position(|it| correction * it.parts.total() <= bytes);
            let has_fit = self.remedies.iter().chain(&best).any(|it| it.fits);
            let without_headroom = || first_within(self.policy.limit_bytes as f64).filter(|_| !has_fit);
            let Some(index) = first_within(self.budget()).or_else(without_headroom) else { break };
            let Effect { changes, parts, .. } = combinations.remove(index);
            let Ok(trial) = self.runner.try_changes(&changes, self.need)? else { continue };
            let Some(remedy) = self.remedies_of(&changes, &trial).pop() else { continue };
            correction = correction.max(remedy.needed_bytes as f64 / parts.total());
            best = best.into_iter().chain([remedy]).min_by_key(|it| (!it.keeps_headroom, it.needed_bytes));
            if best.as_ref().is_some_and(|it| it.keeps_headroom) {
                break;
            }
        }
        self.remedies.extend(best);
        Ok(())
    }

    /// What each should do. Those that keep the results come first, and then the fastest and the simplest.
    fn combinations(&self) -> Vec<Effect> {
        let steps_of = |it: &Effect| if let [Change::Accumulation { steps, .. }] = it.changes[..] { steps } else { 1 };
        let (accumulated, others): (Vec<_>, Vec<_>) = self.effects.iter().partition(|it| steps_of(it) > 1);
        let cost_of_step =
            accumulated.first().map_or(COST_OF_ACCUMULATION, |it| it.cost.max(0.0) / steps_of(it) as f64);
        let divides_validation = accumulated.iter().any(|it| it.parts.between_steps < 0.9 * self.parts.between_steps);

        let mut combinations = Vec::new();
        let all_steps = accumulation::all_parts_of(self.need.batch);
        for (chosen, &batch) in others.into_iter().powerset().cartesian_product(&all_steps) {
            let accumulation = Some(accumulation::down_to(batch, self.need.batch)).filter(|_| batch < self.need.batch);
            let changes: Vec<_> = chosen.iter().flat_map(|it| it.changes.clone()).chain(accumulation).collect();
            // The others take the place of the optimizer that is fused.
            let optimizers = [Change::FusedOptimizer, Change::EightBitOptimizer, Change::Sgd];
            if chosen.len() + usize::from(accumulation.is_some()) < 2
                || changes.iter().filter(|it| optimizers.contains(it)).count() > 1
            {
                continue;
            }
            let mut parts = chosen.iter().fold(self.parts, |parts, it| parts.changed_like(&self.parts, &it.parts));
            let mut cost: f64 = chosen.iter().map(|it| it.cost.max(0.0)).sum();
            if let Some(Change::Accumulation { steps, .. }) = accumulation {
                (parts, cost) = (parts.accumulated(steps, divides_validation), cost + cost_of_step * steps as f64);
            }
            // Expandable segments can take the fragmentation away.
            let slack = if self.need.trace.is_some() { 1.0 } else { parts.slack };
            combinations.push(Effect { changes, parts: Parts { slack, ..parts }, cost });
        }
        let rank = |it: &Effect| {
            let altering = it.changes.iter().filter(|change| !change.keeps_results()).count();
            (altering, (100.0 * it.cost) as usize, it.changes.len())
        };
        combinations.sort_by_key(rank);
        combinations
    }

    /// Memory is taken to follow the input's elements, between the largest size that fits and the smallest that does not.
    fn try_smaller_inputs(&mut self) -> Result<(), Interrupted> {
        let sides = self.runner.input_sides();
        let (mut sizes, mut best) = (Resizing::all_of(&sides), None);
        let (mut low, mut high) = ((0.0, self.parts.with_only(self.parts.gradients)), (1.0, self.parts.total()));
        for _ in 0..self.most_trials() {
            let share = low.0 + (high.0 - low.0) * (self.budget() - low.1) / (high.1 - low.1);
            let foreseen = sizes.iter().rfind(|size| size.share_of(&sides) <= share);
            let next_larger = sizes.first().filter(|_| self.need.script.is_none() && low.1 < self.budget());
            let Some(&size) = foreseen.or(next_larger) else { break };
            let changes = [Change::Input(size)];
            let trial = self.runner.try_changes(&changes, self.need)?.ok();
            match trial.and_then(|trial| self.runner.remedy(&changes, &trial, self.need, self.policy)) {
                // The network may need a rounder size.
                None => sizes.retain(|other| other.to.trailing_zeros() > size.to.trailing_zeros()),
                Some(remedy) if remedy.keeps_headroom => {
                    sizes.retain(|other| other.to > size.to);
                    (low, best) = ((size.share_of(&sides), remedy.needed_bytes as f64), Some(remedy));
                }
                Some(remedy) => {
                    sizes.retain(|other| other.to < size.to);
                    high = (size.share_of(&sides), remedy.needed_bytes as f64);
                    best = best.filter(|it: &Remedy| it.keeps_headroom).or(Some(remedy));
                }
            }
        }
        self.remedies.extend(best);
        Ok(())
    }
}

/// Those that fit come first, of those the ones that keep the results, and then the fastest.
pub(super) fn rank(remedies: &mut [Remedy]) {
    let rank = |it: &Remedy| (!it.fits, !it.keeps_results, it.step_seconds.unwrap_or(f64::INFINITY));
    remedies.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).expect("a time is a number"));
}
