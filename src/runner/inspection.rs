//! Inspections: runs that record more than a trial does, for `profile`, `leak` and `compare`.

use std::time::Duration;

use sweep_engine::Hardware;
use sweep_engine::inspection::Inspection;
use sweep_engine::inspection::passes::{Passed, Passes};
use sweep_engine::inspection::profile::Profile;

use super::{Method, Shortfall, Subject, SubjectRunner};
use crate::config::job::Job;
use crate::config::module::PassesRequest;
use crate::host::interrupt::{self, Interrupted};
use crate::script::{Allocations, LeakStep, RecordingMode, Records, ScriptSettings};
use crate::trial::exit::Stop;
use crate::trial::{Status, Trial};
use crate::worker::{AnyInspection, InspectionResult};

/// What a run that followed the memory has found.
#[derive(Default)]
pub(crate) struct Observed<T> {
    /// After a failure, what was found until then.
    pub findings: T,
    pub failure: Option<(Status, String)>,
    /// The need of a script that passed, as in a sweep's row.
    pub needed_bytes: Option<u64>,
    /// For a script that ran out of an emulated GPU's memory.
    pub shortfall: Option<Shortfall>,
    /// For a script, the header's lines on the allocator and the rank that were followed.
    pub description: Vec<(&'static str, String)>,
    /// For the profile of a script, the estimate of its whole run.
    pub rehearsed: Option<Trial>,
}

impl SubjectRunner<'_> {
    /// Records every allocation. Of a script's ranks it gives the one that ran out of memory, or else went highest.
    /// Only a script may have no `batch`, and it then keeps its own.
    pub fn profile(&mut self, batch: Option<usize>) -> Result<Observed<Allocations>, Stop> {
        match self.subject {
            Subject::Engine { job, timeout } => {
                let batch = batch.expect("a built-in model is given a batch");
                let InspectionResult { findings, failure, .. } = self.inspect_engine(Profile, job, batch, *timeout)?;
                Ok(Observed { findings: findings.into(), failure, ..Observed::default() })
            }
            Subject::Script(settings) => self.observe(RecordingMode::Profile, settings, batch, |it| it.allocations),
        }
    }

    /// Reads a script's memory after each step, and gives the readings of the rank whose memory grew most.
    pub fn read_steps(
        &mut self,
        settings: &ScriptSettings,
        batch: Option<usize>,
    ) -> Result<Observed<Vec<LeakStep>>, Stop> {
        let mut observed = self.observe(RecordingMode::Leak, settings, batch, |records| records.steps)?;
        if self.is_emulated() {
            // The host's memory holds the emulator's own, and none of the real driver's.
            for step in &mut observed.findings {
                step.reading.host_bytes = None;
                step.clues.host_requests = None;
            }
        }
        Ok(observed)
    }

    /// Runs the forward and backward passes of a built-in model or of a user's module.
    pub fn passes(&mut self, passes: Passes, batch: usize) -> Result<InspectionResult<Passed>, Stop> {
        let mut settings = match self.subject {
            Subject::Engine { job, timeout } => return Ok(self.inspect_engine(passes, job, batch, *timeout)?),
            Subject::Script(settings) => settings.clone(),
        };
        if let Some(module) = &mut settings.module {
            module.job.run.passes = Some(request_for(passes));
        }
        let (trial, _) = self.run_script(&settings, Some(batch), None)?;
        if let Some(reason) = &trial.script().refusal {
            return Err(settings.variant.qualify(reason).into());
        }
        let summary = self.facts.module.as_ref();
        let not_finite = summary.and_then(|summary| summary.not_finite.clone());
        Ok(match (not_finite, summary.and_then(|summary| summary.passes.clone())) {
            (Some(problem), _) => InspectionResult::lost(Status::NonFinite, problem),
            (None, Some(passes)) if trial.passed() => InspectionResult::found(
                serde_json::from_value(passes).map_err(|error| format!("cannot read the module's passes: {error}"))?,
            ),
            _ if trial.passed() => InspectionResult::lost(Status::Error, "the trial ended before its passes".into()),
            _ => InspectionResult::lost(trial.status, trial.message.unwrap_or_default()),
        })
    }

    /// A measured inspection runs under the cap. An estimated one ignores the cap, and so reaches its whole peak.
    pub fn inspect_engine<S: Inspection + Into<AnyInspection>>(
        &mut self,
        inspection: S,
        job: &Job,
        batch: usize,
        timeout: Duration,
    ) -> Result<InspectionResult<S::Findings>, Interrupted> {
        interrupt::check()?;
        let plan = job.plan_for(batch, self.placement.enforced_bytes());
        let Method::Measured(supervisor) = self.method else {
            let shapes = Hardware::shapes_only_on(self.placement.device.target, self.placement.limiting_architecture());
            return Ok(match job.workload() {
                Ok(workload) => inspection.run(&shapes, &*workload, &plan).into(),
                Err(error) => InspectionResult::lost((&error).into(), error.to_string()),
            });
        };
        let mut found = supervisor.inspect(inspection.into(), &job.spec, plan, timeout, self.console)?;
        found.failure = found.failure.map(|failure| self.placement.reclassify_host_oom(failure));
        Ok(found)
    }

    /// One trial of a script, in which the hook also follows its memory.
    fn observe<T: Default>(
        &mut self,
        mode: RecordingMode,
        settings: &ScriptSettings,
        batch: Option<usize>,
        findings_of: impl FnOnce(Records) -> T,
    ) -> Result<Observed<T>, Stop> {
        self.console.begin("running the script".into());
        let is_rehearsed = self.rehearsal_for(settings, batch).is_some();
        // An estimate finds the high end of the guesses, at which the inspection then runs.
        let estimate =
            if is_rehearsed || self.is_emulated() { self.unlimited(self.subject, batch, true)? } else { None };
        let rehearsed = estimate.filter(|it| is_rehearsed && it.passed());
        let (trial, records) = match rehearsed.as_ref().filter(|it| self.is_emulated() && it.later_peak().is_some()) {
            Some(rehearsed) => self.profile_later_peak(settings, batch, rehearsed)?,
            None => self.run_script(settings, batch, Some(mode))?,
        };
        self.facts.check_edits_arrived()?;
        if let Some(reason) = &trial.script().refusal {
            return Err(reason.clone().into());
        }
        let records = records.filter(|_| !trial.script().is_not_emulated);

        // A script that fills the memory after its first steps has a leak, which no larger GPU cures.
        let has_stepped = records.as_ref().is_some_and(|records| records.steps.len() > 1);
        let does_not_fit = self.is_emulated() && trial.status == Status::Oom && !has_stepped;
        let shortfall = if does_not_fit { Shortfall::of_script_at(batch, self)? } else { None };

        // The profile itself says where the peak is.
        let shortfall = shortfall.map(|shortfall| Shortfall { activity: None, ..shortfall });

        let failure = (!trial.passed()).then(|| (trial.status, trial.message.clone().unwrap_or_default()));
        let why_not_followed = match self.facts.framework.as_ref().map(|framework| &*framework.name) {
            _ if trial.script().is_not_emulated => None,
            None if trial.passed() => Some(
                "the command imported no PyTorch that sweep could see, and only a PyTorch script's memory can be \
                 followed; `python -I`, a replaced PYTHONPATH and a container all hide it",
            ),
            Some("jax") => {
                Some("only a PyTorch script's memory can be followed, not JAX's; `sweep exec` gives its peak")
            }
            _ if trial.passed() && records.is_none() => Some("the script ended before its allocations could be read"),
            _ => None,
        };
        let failure = why_not_followed.map(|message| (Status::Error, message.into())).or(failure);
        Ok(Observed {
            description: records.iter().flat_map(|records| records.describe(mode, &trial)).collect(),
            findings: records.map(findings_of).unwrap_or_default(),
            needed_bytes: trial.needed_bytes.filter(|_| failure.is_none()),
            failure,
            shortfall,
            rehearsed,
        })
    }
}

fn request_for(passes: Passes) -> PassesRequest {
    match passes {
        Passes::Cost { repeats, budget } => {
            PassesRequest::Cost { repeats, budget_seconds: budget.map(|budget| budget.as_secs_f64()) }
        }
        Passes::Result => PassesRequest::Result,
    }
}
