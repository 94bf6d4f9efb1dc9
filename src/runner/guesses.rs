//! Finds out how much memory hangs on each of the emulator's guesses, and gives a trial its figures at both ends.
//!
//! A *probe* is an emulated trial that holds some guesses at an end. Most of what a script reads is only logged, and one
//! probe of all new guesses shows that. Otherwise they are split until each that matters stands alone. Every later trial
//! holds those at the end that takes the most memory, and is followed by a probe of the ends that take the least.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::SubjectRunner;
use crate::host::interrupt::Interrupted;
use crate::script::ScriptSettings;
use crate::trial::{Guess, GuessEnd, GuessKey, GuessKind, Status, Trial};

/// Beyond so many probes in a sweep, a guess is listed without a size.
const MOST_PROBES: usize = 40;
/// Where one guess matters, several mostly do, so halving would take more probes.
const PARTS_OF_A_GROUP: usize = 8;
/// A figure has changed if it differs by more than one part in so many.
const NOTABLE_CHANGE: u64 = 200;
/// An end can keep a script from ever taking a step, so a probe may take only so many times as long as its trial.
const PROBE_PATIENCE: u32 = 10;
const LEAST_PROBE_TIMEOUT: Duration = Duration::from_secs(20);

type Ends = Vec<(GuessKey, GuessEnd)>;

/// What a sweep's probes have shown, which holds at any size.
#[derive(Default)]
pub(crate) struct Guesses {
    examined: Vec<Guess>,
    /// Those that matter, and those of which that is not known.
    effects: Vec<Effect>,
    probes: usize,
}

struct Effect {
    guess: Guess,
    /// The ends that take more and less memory than the emulator's own guess does.
    highest: Option<GuessEnd>,
    lowest: Option<GuessEnd>,
    /// How far the figures lie apart at those two. `None` if that could not be found.
    span: Option<Figures>,
    /// The part of a trial's whole range that hangs on this guess. It is worked out at the size that was probed.
    share: Option<f64>,
}

/// At a small batch the peak may lie in the optimizer's step, so what a guess changes may show only in the requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Figures {
    peak_bytes: u64,
    requested_bytes: u64,
}

impl Figures {
    /// `None` unless the trial took all its steps. Only `is_whole` counts what was rehearsed after them.
    fn of(trial: &Trial, is_whole: bool) -> Option<Self> {
        let script = trial.script();
        let peak_bytes = if is_whole { trial.allocated_bytes } else { script.peak_bytes_by_step.last().copied() };
        Some(Self { peak_bytes: peak_bytes?, requested_bytes: script.requested_bytes })
    }

    /// With each figure that hardly differs from `base` made equal to it.
    fn rounded_to(self, base: Self) -> Self {
        let round = |own: u64, base: u64| if own.abs_diff(base) > base / NOTABLE_CHANGE { own } else { base };
        Self {
            peak_bytes: round(self.peak_bytes, base.peak_bytes),
            requested_bytes: round(self.requested_bytes, base.requested_bytes),
        }
    }

    fn distance_to(self, other: Self) -> Self {
        Self {
            peak_bytes: self.peak_bytes.abs_diff(other.peak_bytes),
            requested_bytes: self.requested_bytes.abs_diff(other.requested_bytes),
        }
    }
}

/// What the probes of one size have in common.
#[derive(Clone, Copy)]
struct Probing<'a> {
    settings: &'a ScriptSettings,
    batch: Option<usize>,
    timeout: Duration,
    /// Whether they rehearse the run too.
    is_whole: bool,
}

/// What the probes of some new guesses have in common.
#[derive(Clone, Copy)]
struct Examining<'a> {
    probing: Probing<'a>,
    held: &'a Ends,
    /// The figures of a trial that holds `held`, and leaves the new guesses to the emulator.
    base: Figures,
}

fn first_end(guess: &Guess) -> GuessEnd {
    match guess.kind {
        Some(GuessKind::Mask | GuessKind::Choice) => GuessEnd::Low,
        _ => GuessEnd::Alternating,
    }
}

impl Guesses {
    pub(super) fn highest_ends(&self) -> Ends {
        self.ends(|effect| effect.highest)
    }

    fn ends(&self, end_of: fn(&Effect) -> Option<GuessEnd>) -> Ends {
        self.effects.iter().filter_map(|effect| Some((effect.guess.key(), end_of(effect)?))).collect()
    }

    /// Late numbers are mostly a validation's scores. What a late mask selects matters only if the peak is late too.
    fn take_new(&mut self, trial: &Trial) -> Vec<Guess> {
        let is_due = |guess: &&Guess| match guess.kind {
            Some(GuessKind::Number) => !guess.is_late,
            Some(GuessKind::Mask | GuessKind::Choice) => !guess.is_late || trial.later_peak().is_some(),
            _ => true,
        };
        let is_new = |guess: &&Guess| !self.examined.iter().any(|other| other.is_same_as(guess));
        let new: Vec<_> = trial.script().guesses.iter().filter(is_due).filter(is_new).cloned().collect();
        self.examined.extend(new.iter().cloned());
        new
    }

    fn add_without_size(&mut self, guesses: &[Guess]) {
        let effect = |guess: &Guess| {
            let lowest = (guess.kind == Some(GuessKind::Mask)).then_some(GuessEnd::Low);
            Effect { guess: guess.clone(), highest: None, lowest, span: None, share: None }
        };
        self.effects.extend(guesses.iter().map(effect));
    }

    /// Those that matter to a trial whose ends lie this far apart, largest first.
    fn listed(&mut self, high: Figures, low: Option<Figures>) -> Vec<Guess> {
        let range = low.map(|low| high.distance_to(low));
        let mut listed = Vec::new();
        for Effect { guess, span, share, .. } in &mut self.effects {
            let share_of = |(span, range): (Figures, Figures)| match range.peak_bytes {
                0 => span.requested_bytes as f64 / range.requested_bytes.max(1) as f64,
                _ => span.peak_bytes as f64 / range.peak_bytes as f64,
            };
            *share = share.or(span.zip(range).map(share_of));
            let scaled = share.zip(range).map(|(share, range)| (share * range.peak_bytes as f64).round() as u64);
            let bytes = scaled.or(span.map(|span| span.peak_bytes));
            if bytes.is_none_or(|bytes| bytes > high.peak_bytes / NOTABLE_CHANGE) {
                listed.push(Guess { bytes, is_late: false, ..guess.clone() });
            }
        }
        listed.sort_by_key(|guess| Reverse(guess.bytes));
        listed
    }
}

impl SubjectRunner<'_> {
    /// What `run` gives at the high end of the guesses, with the figures of their low end, and those that matter.
    pub(super) fn at_both_ends(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
        run: impl Fn(&mut Self) -> Result<Option<Trial>, Interrupted>,
    ) -> Result<Option<Trial>, Interrupted> {
        loop {
            let (start, highest_ends) = (Instant::now(), self.guesses.highest_ends());
            let Some(mut trial) = run(self)? else { return Ok(None) };
            let timeout = (PROBE_PATIENCE * start.elapsed()).max(LEAST_PROBE_TIMEOUT);
            let probing = Probing { settings, batch, timeout, is_whole: false };
            if self.is_emulated() && matches!(trial.status, Status::Ok | Status::Oom) {
                self.examine_new(probing, &trial)?;
                if self.guesses.highest_ends() != highest_ends {
                    continue;
                }
                self.add_low_end(probing, &mut trial)?;
            } else if let Some(script) = &mut trial.script {
                script.guesses.retain(|guess| guess.kind.is_none() && self.is_emulated());
            }
            self.facts.guesses.clone_from(&trial.script().guesses);
            return Ok(Some(trial));
        }
    }

    fn examine_new(&mut self, probing: Probing, trial: &Trial) -> Result<(), Interrupted> {
        let (new, endless): (Vec<_>, Vec<_>) =
            self.guesses.take_new(trial).into_iter().partition(|it| it.kind.is_some());
        self.guesses.add_without_size(&endless);
        let highest_ends = self.guesses.highest_ends();
        for is_whole in [false, true] {
            let probing = Probing { is_whole, ..probing };
            let guesses: Vec<_> = new.iter().filter(|guess| guess.is_late == is_whole).cloned().collect();
            if guesses.is_empty() {
                continue;
            }
            // Under a limit, PyTorch may have taken smaller workspaces than a probe will.
            let base = match Figures::of(trial, is_whole).filter(|_| trial.script().had_no_limit) {
                Some(base) => Some(base),
                None => Figures::of(&self.probe(probing, highest_ends.clone())?, is_whole),
            };
            let Some(base) = base else {
                self.guesses.add_without_size(&guesses);
                continue;
            };
            let examining = Examining { probing, held: &highest_ends, base };
            let screened = self.screen(examining, &guesses)?;
            if screened.is_some_and(|it| it != base && it.peak_bytes == base.peak_bytes) {
                self.examine_beside_peak(examining, guesses)?;
            } else {
                self.examine(examining, &guesses, screened)?;
            }
        }
        Ok(())
    }

    /// For guesses that change the requests and not the peak. A mask is at its high end already, so it can wait for a
    /// size at which it reaches the peak. The high end of any other must be found now.
    fn examine_beside_peak(&mut self, examining: Examining, guesses: Vec<Guess>) -> Result<(), Interrupted> {
        let (masks, others): (Vec<_>, Vec<_>) = guesses.into_iter().partition(|it| it.kind == Some(GuessKind::Mask));
        self.guesses.examined.retain(|guess| !masks.contains(guess));
        if others.is_empty() {
            return Ok(());
        }
        let screened = self.screen(examining, &others)?;
        self.examine(examining, &others, screened)
    }

    /// The figures with each of these guesses at its first end.
    fn screen(&mut self, examining: Examining, guesses: &[Guess]) -> Result<Option<Figures>, Interrupted> {
        self.figures_at(examining, guesses.iter().map(|guess| (guess.key(), first_end(guess))).collect())
    }

    /// `None` if the script fails at these ends, or if the sweep has had its probes.
    fn figures_at(&mut self, examining: Examining, ends: Ends) -> Result<Option<Figures>, Interrupted> {
        let Examining { probing, held, base } = examining;
        if self.guesses.probes >= MOST_PROBES {
            return Ok(None);
        }
        self.guesses.probes += 1;
        let probe = self.probe(probing, [ends, held.clone()].concat())?;
        let has_all_steps = probe.script().steps >= Some(probing.settings.steps);
        let figures = Figures::of(&probe, probing.is_whole).filter(|_| probe.passed() && has_all_steps);
        Ok(figures.map(|figures| figures.rounded_to(base)))
    }

    /// Finds the guesses that make `screened` differ from the base, and the ends of each.
    fn examine(
        &mut self,
        examining: Examining,
        guesses: &[Guess],
        screened: Option<Figures>,
    ) -> Result<(), Interrupted> {
        let base = examining.base;
        if screened == Some(base) {
            return Ok(());
        }
        if self.guesses.probes >= MOST_PROBES {
            self.guesses.add_without_size(guesses);
            return Ok(());
        }
        let [guess] = guesses else {
            return guesses.chunks(guesses.len().div_ceil(PARTS_OF_A_GROUP)).try_for_each(|part| {
                let screened = self.screen(examining, part)?;
                self.examine(examining, part, screened)
            });
        };

        let mut figures_of = |end| match end == first_end(guess) {
            true => Ok(screened),
            false => self.figures_at(examining, vec![(guess.key(), end)]),
        };
        let at_low = figures_of(GuessEnd::Low)?;
        let at_high = if guess.kind == Some(GuessKind::Mask) { Some(base) } else { figures_of(GuessEnd::High)? };
        let ends = [(at_low, GuessEnd::Low), (at_high, GuessEnd::High)];
        let passed = || ends.iter().filter_map(|&(figures, end)| Some((figures?, end)));
        let highest = passed().max_by_key(|(figures, _)| *figures).filter(|(figures, _)| *figures > base);
        let lowest = passed().min_by_key(|(figures, _)| *figures).filter(|(figures, _)| *figures < base);
        if highest.is_some() || lowest.is_some() {
            let [high, low] = [highest, lowest].map(|end| end.map_or(base, |(figures, _)| figures));
            let [highest, lowest] = [highest, lowest].map(|end| end.map(|(_, end)| end));
            let span = Some(high.distance_to(low));
            self.guesses.effects.push(Effect { guess: guess.clone(), highest, lowest, span, share: None });
        } else if passed().count() < 2 && !matches!(guess.kind, Some(GuessKind::Condition | GuessKind::Number)) {
            // A branch that ends the script is a guard, which a healthy run never takes. A size has no such excuse.
            self.guesses.add_without_size(guesses);
        }
        Ok(())
    }

    fn add_low_end(&mut self, probing: Probing, trial: &mut Trial) -> Result<(), Interrupted> {
        let probing =
            Probing { is_whole: trial.script().activities.len() > 1 || trial.allocated_bytes.is_none(), ..probing };
        let (lowest_ends, highest_ends) = (self.guesses.ends(|effect| effect.lowest), self.guesses.highest_ends());
        let has_ends = lowest_ends != highest_ends;
        let low = if has_ends { Some(self.probe(probing, lowest_ends)?).filter(Trial::passed) } else { None };
        // A trial that ran out of memory under the limit has no figures.
        let high = match Figures::of(trial, true) {
            None if low.is_some() => Figures::of(&self.probe(probing, highest_ends)?, true),
            figures => figures,
        };
        let high = high.unwrap_or_default();
        let low_figures = low.as_ref().and_then(|low| Figures::of(low, true)).map(|low| low.rounded_to(high).min(high));
        if let Some(low) = low.filter(|_| low_figures.is_some_and(|low| low.peak_bytes < high.peak_bytes)) {
            (trial.allocated_bytes_low, trial.needed_bytes_low) = (low.allocated_bytes, low.needed_bytes);
        }
        if let Some(script) = &mut trial.script {
            script.guesses = self.guesses.listed(high, low_figures);
        }
        Ok(())
    }

    /// It leaves what the sweep knows of the run as it was, since a guess can lead the script elsewhere.
    fn probe(&mut self, probing: Probing, ends: Ends) -> Result<Trial, Interrupted> {
        let mut plan = self.unlimited_plan(probing.settings, probing.batch).expect("it has been emulated");
        plan.timeout = plan.timeout.min(probing.timeout);
        plan.emulation.iter_mut().for_each(|emulation| emulation.ends.clone_from(&ends));
        if !probing.is_whole {
            return Ok(self.attempt(plan, false)?.0);
        }
        let known = self.rehearsals.clone();
        let trial = self.rehearse(probing.settings, plan, false);
        self.rehearsals = known;
        trial
    }
}
