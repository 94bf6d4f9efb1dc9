//! Trials of a Python command, in the worker.

use std::time::Duration;

use serde_json::json;
use sweep_engine::Target;

use super::SubjectRunner;
use super::placement::{CapOrigin, Method, Placement};
use crate::host::interrupt::Interrupted;
use crate::host::size::show;
use crate::script::{
    self, Changes, Emulation, LogFile, Plan, ProtectionRequest, RecordingMode, Records, Run, ScriptSettings,
};
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::trial::{ScriptTrial, Source, Status, Trial};
use crate::worker::OrLost;

/// A script can loop for ever on a value that the emulator made up. A proposal is not worth waiting longer for.
const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(180);
/// A command that has not begun to import PyTorch by then gets no proposal.
const PROPOSAL_WATCH: Duration = Duration::from_secs(10);

/// What identifies an estimate of the unchanged script: the batch, its accumulation steps and the emulated GPU.
pub(super) type NeedKey = (Option<usize>, usize, Option<Emulation>);

fn key_of(plan: &Plan) -> NeedKey {
    (plan.batch, plan.accumulation_steps, plan.emulation.clone())
}

impl SubjectRunner<'_> {
    /// Refuses a program or a protection that the worker's machine does not have, and makes the folder for the logs.
    pub(super) fn prepare_script(&mut self, settings: &ScriptSettings) -> Result<(), Stop> {
        settings.module.iter().try_for_each(|module| module.job.check_inputs_are_filled())?;
        let plan = self.plan(settings, None, &self.placement);
        self.method.script_worker().check_program(&plan.command[0], self.console)?;
        self.method.script_worker().check_protection(&plan, self.console)?;
        self.log_folder = script::log_folder(settings.logs.as_deref())?;
        Ok(())
    }

    /// One trial under the limit. With no `batch`, the script keeps its own.
    pub fn run_script(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
        inspection: Option<RecordingMode>,
    ) -> Result<(Trial, Option<Records>), Interrupted> {
        let (mut trial, mut run) =
            self.attempt(Plan { inspection, ..self.plan(settings, batch, &self.placement) }, true)?;

        // The trial may have shown that the limit is lower than the one that it ran under.
        let placement = self.placement.after(&trial);
        let new_cap_bytes = placement.cap_bytes().filter(|&bytes| self.placement.cap_bytes() != Some(bytes));
        if let (Some(cap_bytes), Some(allocated_bytes)) = (new_cap_bytes, trial.allocated_bytes)
            && trial.reserved_bytes.max(Some(allocated_bytes)) > Some(cap_bytes)
        {
            if allocated_bytes > cap_bytes {
                let (allocated, cap) = (show(allocated_bytes), show(cap_bytes));
                let context =
                    trial.context_bytes.map(|bytes| format!(", beside {} outside its allocator", show(bytes)));
                let problem = format!("it allocated {allocated} and may have {cap}{}", context.unwrap_or_default());
                trial = trial.without_figures().failed(Status::Oom, problem);
            } else {
                (trial, run) = self.attempt(Plan { inspection, ..self.plan(settings, batch, &placement) }, true)?;
            }
        }
        self.learn_from(&trial);
        // Only a trial that passes shows what an emulated job holds beside its allocator, and so what the limit is.
        let is_limit_unknown = self.placement.gpu_room.is_some_and(|room| !room.is_emulated_job);
        if trial.status == Status::Oom && trial.is_emulated_job() && is_limit_unknown {
            self.emulate_unlimited(settings, batch, true)?;
        }

        let is_capped_by_user = self.placement.cap.is_some_and(|cap| cap.origin == CapOrigin::MemoryFlag);
        if self.facts.uses("jax") && trial.passed() && self.has_gpu() && !is_capped_by_user {
            self.console.warn(Warning::JaxFraction);
        }
        Ok((trial, run.and_then(|run| run.hook_report.records)))
    }

    /// `None` where the device is not a known GPU.
    pub(super) fn emulate_unlimited(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
        is_swept: bool,
    ) -> Result<Option<Trial>, Interrupted> {
        let Some(mut plan) = self.unlimited_plan(settings, batch) else { return Ok(None) };
        if !self.is_emulated() {
            plan.is_proposal = true;
            (plan.timeout, plan.watch) = (plan.timeout.min(PROPOSAL_TIMEOUT), plan.watch.min(PROPOSAL_WATCH));
        }
        let (is_kept, key) = (is_swept && self.keeps_needs, key_of(&plan));
        plan.changes = plan.changes.or(is_kept.then(Changes::default));
        let trial = self.rehearse(settings, plan, is_swept && self.is_emulated())?;
        if is_kept && trial.passed() {
            self.needs.push((key, trial.clone()));
        }
        if is_swept {
            // The emulator's context is not that of a real GPU.
            self.learn_from(&Trial {
                context_bytes: trial.context_bytes.filter(|_| self.is_emulated()),
                ..trial.clone()
            });
        }
        Ok(Some(trial))
    }

    /// An estimate of the unchanged script with its makeup, which a trial of the sweep may have given already.
    pub(super) fn need_of_script(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
    ) -> Result<Option<Trial>, Interrupted> {
        let key = self.unlimited_plan(settings, batch).as_ref().map(key_of);
        match self.needs.iter().find(|(known, _)| Some(known) == key.as_ref()) {
            Some((_, trial)) => Ok(Some(trial.clone())),
            None => self.emulate_unlimited(settings, batch, false),
        }
    }

    pub(super) fn unlimited_plan(&self, settings: &ScriptSettings, batch: Option<usize>) -> Option<Plan> {
        let emulation = Some(Emulation { is_unlimited: true, ..self.emulation_in(settings, &self.placement)? });
        Some(Plan { emulation, cap_bytes: None, limit_bytes: u64::MAX, ..self.plan(settings, batch, &self.placement) })
    }

    /// Moves the limit to the one that holds in the light of this trial.
    pub fn learn_from(&mut self, trial: &Trial) {
        // What a size that is too large holds outside the allocator must not lower the limit of the others. The
        // allowances of an emulated job hold for every size.
        let fits = self.placement.after(trial).limit_bytes.is_none_or(|bytes| trial.runs_under(bytes));
        let context_bytes = trial.context_bytes.filter(|_| fits || trial.is_emulated_job());
        self.placement = self.placement.after(&Trial { context_bytes, ..trial.clone() });
        // An emulated GPU of unknown size has memory for anything, so a fraction of it limits nothing.
        let is_own_limit = self.placement.cap.is_some_and(|cap| cap.origin == CapOrigin::Script);
        if trial.script().own_fraction.is_some() && self.placement.device.capacity_bytes.is_none() && !is_own_limit {
            self.console.warn(Warning::FractionOfUnknownGpu);
        }
    }

    fn plan(&self, settings: &ScriptSettings, batch: Option<usize>, placement: &Placement) -> Plan {
        let long_steps = self.confirmation.map(|it| it.steps_at(batch.unwrap_or(1), self.samples_until_failure));
        let steps = long_steps.unwrap_or(settings.steps);
        // A batch that does not divide the samples is never recommended, and two steps show what it needs.
        let accumulation_steps = match self.accumulated_samples.zip(batch) {
            Some((samples, batch)) if samples.is_multiple_of(batch) => samples / batch,
            Some((samples, batch)) => (samples / batch).clamp(1, 2),
            None => 1,
        };
        Plan {
            command: settings.filled_command(),
            folder: script::folder(),
            batch,
            steps,
            rehearsal: None,
            skips_evaluations: self.rehearsals.has_skipped_early && self.confirmation.is_none(),
            accumulation_steps,
            keeps_gradients: accumulation_steps > 1 && !settings.takes_accumulation(),
            changes: settings.changes.clone(),
            inspection: None,
            cap_bytes: placement.enforced_bytes(),
            limit_bytes: placement.limit_bytes.unwrap_or(u64::MAX),
            // More steps get a longer time-out in proportion.
            timeout: settings.timeout.mul_f64((steps as f64 / settings.steps as f64).max(1.0)),
            watch: settings.watch,
            fresh: settings.fresh,
            is_proposal: false,
            protection: ProtectionRequest { edits: settings.filled_edits(), ..settings.protection.clone() },
            emulation: self.emulation_in(settings, placement).filter(|_| self.is_emulated()),
            module: settings.module.as_ref().map(|module| json!(module.job)),
        }
    }

    fn emulation_in(&self, settings: &ScriptSettings, placement: &Placement) -> Option<Emulation> {
        let emulation = placement.emulation.clone()?;
        let ranks = settings.changes.as_ref().and_then(|changes| changes.gpus).unwrap_or(emulation.ranks);
        Some(Emulation { ends: self.guesses.highest_ends(), ranks, ..emulation })
    }

    /// The run is `None` if the worker was lost. With `adds_facts`, it is one of those that the report describes.
    pub(super) fn attempt(&mut self, plan: Plan, adds_facts: bool) -> Result<(Trial, Option<Run>), Interrupted> {
        let lost = |(status, message), log| {
            let source = if plan.emulation.is_some() { Source::Estimated } else { Source::Sampled };
            let trial = Trial::new(plan.batch.unwrap_or_default(), status, source).failed(status, message);
            Ok((Trial { script: Some(ScriptTrial { log, ..ScriptTrial::default() }), ..trial }, None))
        };
        // Every further trial would run on the unedited file too.
        if let Err(problem) = self.facts.check_edits_arrived() {
            return lost((Status::Error, problem), None);
        }
        let (run, log) = self.run_with_log(&plan)?;
        let run = match run {
            Ok(run) => run,
            Err(failure) => return lost(failure, log),
        };
        if adds_facts {
            self.facts.add(&run, self.console);
        }
        if let (Some(gpu), Some(precision)) = (&self.placement.planned_gpu, run.hook_report.precision)
            && !gpu.has(precision)
        {
            self.console.warn(Warning::GpuLacksPrecision { gpu: gpu.name.clone(), precision });
        }

        let mut trial = script::trial_of(&plan, &run, self.has_gpu());
        if let Some(script) = &mut trial.script {
            script.log = log;
        }
        if plan.emulation.is_none() {
            // On a shared GPU, what the others take meanwhile cannot be told from the script's own. For a GPU that is
            // only planned for, nothing else would keep the script to it.
            let is_shared = self.placement.shared || run.others_changed_gpu;
            trial.context_bytes = trial.context_bytes.filter(|_| !is_shared || self.placement.planned_gpu.is_some());
            trial = self.placement.with_blame_placed(trial, 0);
        }
        Ok((trial, Some(run)))
    }

    /// Shows the trial's progress and writes its log as it runs. Also returns the log's path, if it could be written.
    fn run_with_log(&mut self, plan: &Plan) -> Result<(OrLost<Run>, Option<String>), Interrupted> {
        let warn = |error| self.console.warn(Warning::LogLost(format!("{}: {error}", self.log_folder.display())));
        let log = LogFile::create(&self.log_folder, plan).map_err(warn).ok();
        let mut show = self.console.follow(log.as_ref().map(|log| log.path.as_path()));
        let run = self.method.script_worker().run_script(plan.clone(), self.console, &mut |update| {
            log.iter().for_each(|log| log.add(&update));
            show(&update.phase, update.last_line.as_deref());
        });
        let is_written = |log: &&LogFile| match &run {
            Ok(Ok(run)) => log.finish(&run.log).map_err(warn).is_ok(),
            _ => true,
        };
        let path = log.as_ref().filter(is_written).map(|log| log.path.display().to_string());
        if let (Err(_), Some(path)) = (&run, &path) {
            self.console.note(&format!("the log of the interrupted trial is {path}"));
        }
        Ok((run?, path))
    }

    fn has_gpu(&self) -> bool {
        self.placement.device.target == Target::Cuda
    }
}

impl Method {
    fn script_worker(&mut self) -> &mut crate::worker::Supervisor {
        match self {
            Self::Measured(supervisor) | Self::Emulated(supervisor) => supervisor,
            Self::Estimated => unreachable!("a script is always placed in a worker"),
        }
    }
}
