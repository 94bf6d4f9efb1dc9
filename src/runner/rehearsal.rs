//! Gives a script's trial the rest of its run, from a rehearsal on an emulated GPU with no limit.
//!
//! The first rehearsal is a scout, and goes as far as its budget allows. If the training steps never changed in it, the
//! others hurry to the work that it found between them. Otherwise they follow its route to the last thing that was new,
//! and a smaller batch needs a scout of its own. They are left out if nothing was new.

use std::rc::Rc;

use super::SubjectRunner;
use crate::host::interrupt::Interrupted;
use crate::script::{
    Plan, RecordingMode, Records, Rehearsal, RehearsalReport, Route, Run, ScriptSettings, Shortcuts, Stop,
};
use crate::trial::{Activity, Coverage, Kind, LaterWork, RehearsedLength, Source, Status, Trial};

/// What a sweep's rehearsals have shown, which holds on any GPU.
#[derive(Clone, Default)]
pub(crate) struct Rehearsals {
    /// Those that went as far as their budget allowed.
    scouts: Vec<Scout>,
    /// The most that the script has been found to bear. `None` until one has been looked for.
    shortcuts: Option<Shortcuts>,
    /// Why the script cannot be rehearsed, once that is known.
    obstacle: Option<String>,
    /// Whether most trials only look for the largest batch, so that their activities are not reported.
    pub is_for_search: bool,
    /// Whether a scout has skipped part of an evaluation within the first steps, which every trial then may.
    pub(super) has_skipped_early: bool,
    /// The batches at which no later activity came near the training's need.
    led_by_training: Vec<usize>,
}

#[derive(Clone)]
struct Scout {
    batch: usize,
    route: Route,
    stops: Vec<Stop>,
    /// How the training steps changed in a way that took more memory.
    changes: Vec<Kind>,
    /// Whether hurrying to those is enough, at any batch.
    may_hurry: bool,
    has_news: bool,
    /// Whether going as far again, at a larger batch, could show anything more.
    is_worth_repeating: bool,
    /// Its first steps, whose line holds for any batch.
    training: Option<Activity>,
    coverage: Rc<Coverage>,
    run: Rc<RehearsedRun>,
}

/// What a scout has found that decides the run's time.
pub(super) struct RehearsedRun {
    pub trial: Trial,
    pub length: Option<RehearsedLength>,
    pub later_work: LaterWork,
}

impl Rehearsals {
    /// A larger batch gets through the data sooner, so the route of a smaller one holds for it too.
    fn scout_for(&self, batch: usize) -> Option<&Scout> {
        let holds = |scout: &&Scout| scout.batch <= batch || scout.may_hurry;
        self.scouts.iter().filter(holds).max_by_key(|scout| scout.batch)
    }

    /// That of the scout whose batch is nearest.
    pub(super) fn run_near(&self, batch: usize) -> Option<Rc<RehearsedRun>> {
        let distance = |scout: &&Scout| (scout.run.length.is_none(), scout.batch.abs_diff(batch));
        Some(self.scouts.iter().min_by_key(distance)?.run.clone())
    }

    /// `None` if nothing new can come of a rehearsal at this batch.
    fn plan(&self, batch: usize, steps: usize) -> Option<Rehearsal> {
        let scout = self.scout_for(batch);
        let goes_beyond_route = scout.is_none_or(|it| batch >= 2 * it.batch.max(1) && it.is_worth_repeating);
        let (route, shortcuts) = (
            scout.filter(|it| !it.may_hurry).map(|it| it.route).unwrap_or_default(),
            self.shortcuts.unwrap_or_default(),
        );
        let sought = scout.map(|it| it.stops.clone()).unwrap_or_default();
        let is_needed = self.obstacle.is_none() && (goes_beyond_route || scout.is_some_and(|it| it.has_news));
        is_needed.then_some(Rehearsal { steps, shortcuts, route, goes_beyond_route, sought, until_bytes: None })
    }

    /// Whether a search can do without a rehearsal here, since training needed by far the most at a batch nearby.
    fn is_needless_at(&self, batch: usize) -> bool {
        self.is_for_search && self.led_by_training.iter().any(|&other| 4 * batch.max(other) <= 5 * batch.min(other))
    }
}

impl SubjectRunner<'_> {
    /// Gives a trial of a search the later activities that it has done without.
    pub fn complete(&mut self, trial: &mut Trial) -> Result<(), Interrupted> {
        let settings = self.subject.script().filter(|it| self.rehearsal_for(it, Some(trial.batch)).is_some());
        let is_omitted = trial.script().activities.len() == 1 && self.rehearsals.is_needless_at(trial.batch);
        if let Some(settings) = settings.filter(|_| is_omitted && self.confirmation.is_none())
            && let Some(rehearsed) = self.emulate_unlimited(settings, Some(trial.batch), true)?.filter(Trial::passed)
        {
            *trial = with_later_activities(trial.clone(), &rehearsed, u64::MAX);
        }
        Ok(())
    }

    /// Rehearses the run at this batch as far as the budget allows, whatever is known of other batches.
    pub(super) fn scout_at(&mut self, batch: usize) -> Result<(), Interrupted> {
        let known = std::mem::take(&mut self.rehearsals.scouts);
        let scouted = self.unlimited(self.subject, Some(batch), false);
        self.rehearsals.scouts.splice(..0, known);
        scouted.map(drop)
    }

    /// One trial under the limit, over the whole run.
    pub(super) fn run_whole(&mut self, settings: &ScriptSettings, batch: usize) -> Result<Trial, Interrupted> {
        let is_rehearsed = self.confirmation.is_none()
            && !self.rehearsals.is_needless_at(batch)
            && self.rehearsal_for(settings, Some(batch)).is_some();
        // Beside a real GPU, a command is emulated only once it is known to use PyTorch.
        let is_known = self.is_emulated() || !self.rehearsals.scouts.is_empty();
        let mut rehearsed =
            if is_rehearsed && is_known { self.emulate_unlimited(settings, Some(batch), true)? } else { None };
        let limit_bytes = self.placement.limit_bytes.unwrap_or(u64::MAX);
        if let Some(rehearsed) = &rehearsed {
            let is_decided = match rehearsed.script().first_steps_reserved_bytes {
                // The first steps never met the limit, so they would have been the same under it.
                Some(bytes) if bytes <= limit_bytes => self.is_emulated() || !rehearsed.runs_under(limit_bytes),
                _ => self.is_emulated() && !rehearsed.passed() && rehearsed.status != Status::Oom,
            };
            if is_decided {
                return Ok(if rehearsed.passed() { rehearsed.under(limit_bytes) } else { rehearsed.clone() });
            }
        }
        let (trial, _) = self.run_script(settings, Some(batch), None)?;
        if is_rehearsed && !is_known && trial.passed() && self.facts.uses("pytorch") {
            rehearsed = self.emulate_unlimited(settings, Some(batch), true)?;
        }
        let limit_bytes = self.placement.limit_bytes.unwrap_or(u64::MAX);
        let trial = self.with_coverage(trial, settings);
        let trial = match rehearsed.filter(Trial::passed) {
            Some(rehearsed) => with_later_activities(trial, &rehearsed, limit_bytes),
            None => trial,
        };
        let is_rehearsed = self.confirmation.is_none() && self.rehearsals.scout_for(batch).is_some();
        Ok(with_place_of_failure(trial, limit_bytes, is_rehearsed))
    }

    pub(super) fn rehearsal_for(&self, settings: &ScriptSettings, batch: Option<usize>) -> Option<Rehearsal> {
        let steps = settings.rehearsal_steps.as_ref().ok().filter(|_| self.placement.emulation.is_some())?;
        self.rehearsals.plan(batch.unwrap_or_default(), *steps)
    }

    /// Runs a plan for an emulated GPU with no limit, and rehearses the rest of the run if that can show anything.
    pub(super) fn rehearse(
        &mut self,
        settings: &ScriptSettings,
        plan: Plan,
        adds_facts: bool,
    ) -> Result<Trial, Interrupted> {
        let Some(mut rehearsal) = self.rehearsal_for(settings, plan.batch).filter(|_| self.confirmation.is_none())
        else {
            let (trial, _) = self.attempt(plan, adds_facts)?;
            return Ok(self.with_coverage(trial, settings));
        };
        let with = |rehearsal| Plan { rehearsal: Some(rehearsal), ..plan.clone() };
        let (mut trial, run) = self.attempt(with(rehearsal.clone()), adds_facts)?;
        let mut report = report_of(run).unwrap_or_default();
        if !trial.passed() {
            return self.after_failed_start(trial, report.progress.has_started.then_some(plan), settings, adds_facts);
        }
        // What hurrying has missed, the route leads to. A long validation may leave no budget for the checkpoint after it.
        let found = report.stops();
        let has_missed =
            |stop: &Stop| !(found.contains(stop) || (report.progress.is_overdrawn && stop.kind() == Kind::Checkpoint));
        if rehearsal.sought.iter().any(has_missed) && self.rehearsals.scouts.iter().any(|scout| scout.may_hurry) {
            self.rehearsals.scouts.iter_mut().for_each(|scout| scout.may_hurry = false);
            return self.rehearse(settings, plan, adds_facts);
        }
        // A route that misses what its scout has found does not hold for this batch, which then scouts for itself.
        let changes = report.changes_of_training();
        let is_lost = |scout: &Scout| scout.changes.iter().any(|kind| !changes.contains(kind));
        if !rehearsal.goes_beyond_route && self.rehearsals.scout_for(trial.batch).is_some_and(is_lost) {
            rehearsal = Rehearsal { goes_beyond_route: true, route: Route::default(), ..rehearsal };
            let (scouted, run) = self.attempt(with(rehearsal.clone()), adds_facts)?;
            (trial, report) = (scouted, report_of(run).unwrap_or_default());
        }
        // An error may come of a shortcut. The attempt that gets furthest decides, once, which ones the script bears.
        if report.has_raised && self.rehearsals.shortcuts.is_none() {
            for shortcuts in Shortcuts::FROM_MOST.into_iter().skip(1) {
                let (other, run) = self.attempt(with(Rehearsal { shortcuts, ..rehearsal.clone() }), adds_facts)?;
                let Some(other_report) = report_of(run).filter(|_| other.passed()) else { break };
                let is_clean = other_report.error.is_none();
                if other_report.progress.last_step + usize::from(is_clean) > report.progress.last_step {
                    (trial, report, rehearsal.shortcuts) = (other, other_report, shortcuts);
                }
                if is_clean {
                    break;
                }
            }
            self.rehearsals.shortcuts = Some(rehearsal.shortcuts);
        }
        if rehearsal.goes_beyond_route {
            self.rehearsals.has_skipped_early |= report.progress.has_skipped_early;
            let coverage = Rc::new(report.coverage(rehearsal.steps));
            let has_news = report.has_news() || trial.script().activities.len() > 1;
            let is_of_steps = |it: &Activity| !it.name.is_always_listed() && it.step.is_some();
            let may_hurry = coverage.has_reached_end && !trial.script().activities.iter().any(is_of_steps);
            let is_listed = |kind: &Kind| trial.script().activities.iter().any(|it| it.name == *kind);
            self.rehearsals.scouts.push(Scout {
                stops: report.stops(),
                changes: report.changes_of_training().into_iter().filter(is_listed).collect(),
                may_hurry: may_hurry && !report.stops().is_empty(),
                batch: trial.batch,
                route: report.progress.route,
                has_news,
                is_worth_repeating: report.error.is_none() && !coverage.has_reached_end,
                training: trial.script().activities.first().cloned(),
                coverage,
                run: Rc::new(RehearsedRun {
                    trial: trial.clone(),
                    length: report.total_steps().map(|steps| RehearsedLength::of(&trial, steps)),
                    later_work: std::mem::take(&mut report.later_work),
                }),
            });
        }
        if let [training, later @ ..] = &trial.script().activities[..]
            && self.values.is_none()
            && later.iter().all(|it| 5 * it.needed_bytes <= 4 * training.needed_bytes)
        {
            self.rehearsals.led_by_training.push(trial.batch);
        }
        let mut trial = self.with_coverage(trial, settings);
        if let Some(script) = trial.script.as_mut().filter(|_| report.error.is_some()) {
            script.coverage = Some(Rc::new(report.coverage(rehearsal.steps)));
        }
        Ok(trial)
    }

    /// Rehearses the run again, and records all of it up to the peak that `rehearsed` has found.
    pub(super) fn profile_later_peak(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
        rehearsed: &Trial,
    ) -> Result<(Trial, Option<Records>), Interrupted> {
        let rehearsal = self.rehearsal_for(settings, batch).map(|it| Rehearsal {
            until_bytes: rehearsed.allocated_bytes,
            route: Route::default(),
            goes_beyond_route: true,
            sought: Vec::new(),
            ..it
        });
        let plan = self.unlimited_plan(settings, batch).expect("it has been emulated");
        let (trial, run) = self.attempt(Plan { rehearsal, inspection: Some(RecordingMode::Profile), ..plan }, true)?;
        let judged =
            if trial.passed() { rehearsed.under(self.placement.limit_bytes.unwrap_or(u64::MAX)) } else { trial };
        Ok((judged, run.and_then(|run| run.hook_report.records)))
    }

    /// Following the script for a rehearsal must not be what fails its first steps. If it may be, `plan` is run without.
    fn after_failed_start(
        &mut self,
        failed: Trial,
        plan: Option<Plan>,
        settings: &ScriptSettings,
        adds_facts: bool,
    ) -> Result<Trial, Interrupted> {
        let is_in_doubt =
            failed.status == Status::Error && !failed.script().is_not_emulated && self.rehearsals.scouts.is_empty();
        let trial = match plan.filter(|_| is_in_doubt) {
            Some(plan) => self.attempt(plan, adds_facts)?.0,
            None => failed.clone(),
        };
        let is_emulators_fault = !self.is_emulated() && failed.status.is_fault() && self.rehearsals.scouts.is_empty();
        if trial.passed() || is_emulators_fault {
            let cause = failed.short_cause().unwrap_or("it does not use PyTorch");
            self.rehearsals.obstacle = Some(format!("it cannot be rehearsed: {cause}"));
        }
        Ok(self.with_coverage(trial, settings))
    }

    /// Notes what the sweep has seen of the run. A trial that needed no rehearsal has its training as its one activity.
    fn with_coverage(&self, mut trial: Trial, settings: &ScriptSettings) -> Trial {
        let scout = self.rehearsals.scout_for(trial.batch).filter(|_| self.rehearsals.obstacle.is_none());
        let training = scout.and_then(|scout| own_training(&trial, scout.training.as_ref()?));
        let Some(script) = trial.script.as_mut().filter(|_| settings.module.is_none()) else { return trial };
        let reason = match (&settings.rehearsal_steps, &self.rehearsals.obstacle) {
            (Err(reason), _) => Some(*reason),
            _ if self.placement.emulation.is_none() => Some("only a known GPU can be emulated to rehearse it"),
            _ if self.facts.uses("jax") => Some("only PyTorch can be emulated to rehearse it"),
            (_, obstacle) => obstacle.as_deref(),
        };
        let first_steps = script.steps.filter(|&steps| steps > 0).zip(reason);
        let first_steps = first_steps.map(|(steps, reason)| Rc::new(Coverage::of_first_steps(steps, reason)));
        let of_scout = |scout: &Scout| match scout.batch == trial.batch {
            true => scout.coverage.clone(),
            false => Rc::new(Coverage {
                covered: format!("at batch {}, {}", scout.batch, scout.coverage.covered),
                ..(*scout.coverage).clone()
            }),
        };
        script.coverage = scout.map(of_scout).or(first_steps);
        if script.activities.is_empty() && self.confirmation.is_none() {
            script.activities.extend(training);
        }
        trial
    }
}

/// Begins the message of a trial that ran out of memory with the line, and with the activity if that is known.
/// `is_rehearsed` says that a trial without activities does nothing but train.
fn with_place_of_failure(trial: Trial, limit_bytes: u64, is_rehearsed: bool) -> Trial {
    let script = trial.script().into_owned();
    let (Status::Oom, Some(line), Some(message)) = (trial.status, &script.failed_line, &trial.message) else {
        return trial;
    };
    let is_too_large = |activity: &&Activity| activity.needed_bytes > limit_bytes;
    let activity = script.activities.iter().find(is_too_large).map(|activity| activity.name);
    let place = match (activity.or(is_rehearsed.then_some(Kind::Training)), script.steps) {
        (Some(name), _) => format!("{name} at {line}"),
        (None, Some(steps @ 1..)) => format!("after step {steps}, at {line}"),
        (None, _) => format!("at {line}"),
    };
    Trial { message: Some(format!("{place}: {message}")), ..trial }
}

fn report_of(run: Option<Run>) -> Option<RehearsalReport> {
    run?.hook_report.rehearsal
}

/// The first steps of this trial, at the line that a rehearsal has found for them.
fn own_training(trial: &Trial, rehearsed: &Activity) -> Option<Activity> {
    let (allocated_bytes, needed_bytes) = trial.allocated_bytes.zip(trial.needed_bytes)?;
    let step = trial.script().peak_bytes_by_step.iter().position(|&bytes| bytes == allocated_bytes).map(|it| it + 1);
    Some(Activity { allocated_bytes, needed_bytes, step, source: trial.source, ..rehearsed.clone() })
}

/// `trial` ran its first steps under the limit, and `rehearsed` the whole run with none.
fn with_later_activities(mut trial: Trial, rehearsed: &Trial, limit_bytes: u64) -> Trial {
    let mut activities = rehearsed.script().activities.clone();
    let own = activities.first().and_then(|training| own_training(&trial, training));
    // A validation before the first step is in the trial's own figures, so only the rehearsal tells the two apart.
    let has_early_activity =
        activities.iter().any(|it| it.name != Kind::Training && it.step < trial.script().steps && it.step.is_some());
    if let Some(own) = own.filter(|_| trial.source != Source::Estimated && !has_early_activity) {
        activities[0] = own;
    }
    let later = activities.iter().skip(1);
    let (allocated_bytes, needed_bytes) =
        (later.clone().map(|it| it.allocated_bytes).max(), later.map(|it| it.needed_bytes).max());
    if let Some(script) = &mut trial.script {
        (script.activities, script.coverage) = (activities, rehearsed.script().coverage.clone());
    }
    if !trial.passed() {
        return trial;
    }
    if allocated_bytes > trial.allocated_bytes {
        trial.allocated_bytes = allocated_bytes;
        trial.set_source("allocated_bytes", Source::Estimated);
    }
    if needed_bytes > trial.needed_bytes && rehearsed.needed_bytes > trial.needed_bytes {
        (trial.needed_bytes, trial.reserved_bytes) = (rehearsed.needed_bytes, rehearsed.reserved_bytes);
        trial.trace.clone_from(&rehearsed.trace);
        trial.set_source("needed_bytes", Source::Estimated);
        trial.set_source("reserved_bytes", Source::Estimated);
        return trial.under(limit_bytes);
    }
    trial
}
