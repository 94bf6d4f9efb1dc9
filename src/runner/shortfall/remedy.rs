//! Tries some changes together, and says what has come of them.

use std::rc::Rc;

use itertools::Itertools;
use serde::Serialize;

use super::change::Change;
use super::parts::Parts;
use crate::host::interrupt::Interrupted;
use crate::runner::{Subject, SubjectRunner};
use crate::search::Policy;
use crate::trial::{Source, Trial};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Remedy {
    /// The names of its changes, joined by `+`.
    pub change: String,
    /// sweep's flags for those changes that have any.
    pub flags: String,
    /// What to write in the script or its environment.
    pub settings: Vec<String>,
    /// What follows "With".
    #[serde(skip)]
    pub words: String,
    pub keeps_results: bool,
    /// For a smaller batch, the steps that keep the samples of an update as many as they were.
    pub accumulation_steps: Option<usize>,
    /// Whether the figure leaves out the gradients that accumulation keeps.
    #[serde(skip)]
    pub omits_gradients: bool,
    pub source: Source,
    pub needed_bytes: u64,
    pub fits: bool,
    /// The share of the limit that stays free, if it fits.
    pub headroom_percent: Option<u64>,
    #[serde(skip)]
    pub keeps_headroom: bool,
    /// These two are of one update.
    pub step_seconds: Option<f64>,
    pub step_seconds_range: Option<[f64; 2]>,
}

impl Remedy {
    /// Its words, and its source unless it is estimated.
    pub fn label(&self) -> String {
        match self.source {
            Source::Estimated => self.words.clone(),
            source => format!("{} ({})", self.words, source.label()),
        }
    }
}

/// A change that was tried and is no remedy.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Dismissal {
    pub change: String,
    pub reason: String,
}

pub(super) fn name_of(changes: &[Change]) -> String {
    changes.iter().map(|change| change.name()).join("+")
}

/// Rounded down, so that it never promises too much.
pub(super) fn headroom_percent(needed_bytes: u64, limit_bytes: u64) -> u64 {
    (100.0 * limit_bytes.saturating_sub(needed_bytes) as f64 / limit_bytes.max(1) as f64) as u64
}

fn accumulation_in(changes: &[Change]) -> Option<(usize, usize)> {
    changes
        .iter()
        .find_map(|it| if let Change::Accumulation { batch, steps } = *it { Some((batch, steps)) } else { None })
}

/// The need of all that follows the first steps, if that is little beyond the weights and these changes cannot raise it.
fn unaffected_later_bytes(changes: &[Change], need: &Trial) -> Option<u64> {
    let (script, parts) = (need.script(), Parts::of(need));
    let is_within_step = |it: &Change| matches!(it, Change::Accumulation { .. } | Change::Checkpointing);
    let is_little =
        parts.between_steps <= parts.kept / 10.0 && script.activities.iter().all(|it| it.name.is_always_listed());
    let later_bytes = script.activities.iter().skip(1).map(|it| it.needed_bytes).max().unwrap_or(0);
    (is_little && changes.iter().all(is_within_step)).then_some(later_bytes)
}

impl SubjectRunner<'_> {
    /// With the flags of each change. `None` if the config refuses one.
    fn with_changes(&self, changes: &[Change], need: &Trial) -> Option<(Subject, Vec<Option<String>>)> {
        changes.iter().try_fold((self.subject.clone(), Vec::new()), |(subject, flags), &change| {
            let (subject, own) = self.changed(&subject, change, need)?;
            Some((subject, [flags, vec![own]].concat()))
        })
    }

    /// An estimate of `need` with these changes, or else why there is none.
    pub(super) fn try_changes(
        &mut self,
        changes: &[Change],
        need: &Trial,
    ) -> Result<Result<Trial, String>, Interrupted> {
        let Some((mut subject, flags)) = self.with_changes(changes, need) else {
            return Ok(Err("the config refuses it".into()));
        };
        let (batch, steps) = accumulation_in(changes).unwrap_or((need.batch, 1));
        self.console.begin(format!("trying {}", name_of(changes).replace('_', " ")));
        // What a changed script does says nothing of the one that was asked about.
        let known = (self.rehearsals.clone(), self.accumulated_samples);
        self.accumulated_samples = if steps > 1 { Some(batch * steps) } else { known.1 };
        let later_bytes = unaffected_later_bytes(changes, need);
        if let (Subject::Script(settings), Some(_)) = (&mut subject, later_bytes) {
            settings.rehearsal_steps = Err("the rest of the run needs little");
        }
        let trial = self.trial_for_advice(&subject, Some(batch), false);
        (self.rehearsals, self.accumulated_samples) = known;

        let Some(mut trial) = trial? else { return Ok(Err("it cannot be estimated".into())) };
        if !trial.passed() {
            return Ok(Err(format!("it then fails with {}", trial.short_cause().unwrap_or("an error"))));
        }
        if later_bytes > trial.needed_bytes {
            (trial.needed_bytes, trial.trace) = (later_bytes, None);
        }
        let (script, before) = (trial.script(), need.script());
        let mut of_hook = changes.iter().zip(flags).filter(|(_, flags)| flags.is_none());
        let not_made = of_hook.find_map(|(change, _)| match script.changes.get(change.name()) {
            Some(outcome) => outcome.clone().err(),
            None => Some("the script has nothing that it applies to".into()),
        });
        let mut expected = before.activities.iter().filter(|it| it.name.is_always_listed()).skip(1);
        let missed =
            expected.find(|it| later_bytes.is_none() && !script.activities.iter().any(|own| own.name == it.name));
        let missed = missed.map(|it| format!("its rehearsal then does not reach the {}", it.name));
        Ok(not_made.or(missed).map_or(Ok(trial.clone()), Err))
    }

    /// `trial` has these changes, and `need` has none. `None` if it has no figure.
    pub(super) fn remedy(&self, changes: &[Change], trial: &Trial, need: &Trial, policy: &Policy) -> Option<Remedy> {
        let (subject, flags) = self.with_changes(changes, need)?;
        // More ranks, or sharding, keep more outside the allocator.
        let is_other_job = changes.iter().any(|it| matches!(it, Change::Sharding | Change::Gpus(_)));
        let own_limit = self.placement.after(trial).limit_bytes.filter(|_| is_other_job);
        let policy = Policy { limit_bytes: own_limit.unwrap_or(policy.limit_bytes), ..policy.clone() };
        let (script, needed_bytes, fits) = (trial.script(), trial.needed_bytes?, trial.runs_under(policy.limit_bytes));

        let steps = accumulation_in(changes).map(|(_, steps)| steps);
        let accumulation_steps = steps.map(|steps| steps * script.own_accumulation_steps.max(1));
        let (mut words, mut settings) = (Vec::new(), Vec::new());
        for (&change, flags) in changes.iter().zip(&flags) {
            let detail = script.changes.get(change.name()).cloned().and_then(Result::ok).unwrap_or_default();
            words.push(flags.clone().unwrap_or_else(|| change.in_words(&detail)));
            let change = match (change, accumulation_steps) {
                (Change::Accumulation { batch, .. }, Some(steps)) => {
                    words.push(format!("{steps} accumulation steps"));
                    Change::Accumulation { batch, steps }
                }
                _ if flags.is_some() => continue,
                _ => change,
            };
            settings.extend(change.setting(need.makeup.unwrap_or_default().framework, &detail));
        }
        let timed = self.timed_update(&subject, trial, steps.unwrap_or(1));
        Some(Remedy {
            change: name_of(changes),
            flags: flags.into_iter().flatten().join(" "),
            settings,
            words: words.join(" and "),
            keeps_results: changes.iter().all(|change| change.keeps_results()),
            accumulation_steps,
            omits_gradients: steps.is_some() && self.facts.uses("pytorch") && !script.keeps_gradients,
            source: trial.source,
            needed_bytes,
            fits,
            headroom_percent: fits.then(|| headroom_percent(needed_bytes, policy.limit_bytes)),
            keeps_headroom: trial.runs_under(policy.budget_bytes()),
            step_seconds: timed.step_seconds,
            step_seconds_range: timed.step_seconds_range,
        })
    }

    /// The trial with the time of an update that accumulates so many of its steps.
    pub(super) fn timed_update(&self, subject: &Subject, trial: &Trial, steps: usize) -> Trial {
        let mut trial = trial.clone();
        let has_accumulated =
            subject.script().is_some_and(|it| it.takes_accumulation()) && trial.script().keeps_gradients;
        let mut times = if has_accumulated { 1 } else { steps };
        if let Some(script) = trial.script.as_mut().filter(|it| it.step_record.is_some()) {
            script.step_record = script.step_record.as_ref().map(|record| Rc::new(record.accumulated(times)));
            script.feed.iter_mut().for_each(|feed| feed.seconds *= times as f64);
            times = 1;
        }
        if trial.source == Source::Estimated {
            // A calibration that cannot be read has ended the sweep before this.
            _ = self.add_time(subject, &mut trial);
        }
        let step_seconds_range = trial.step_seconds_range.map(|range| range.map(|end| end * times as f64));
        Trial { step_seconds: trial.step_seconds.map(|it| it * times as f64), step_seconds_range, ..trial }
    }
}
