//! Runs the passes of a candidate: on the engine for a built-in model, and in sweep's script for a user's module.

use std::time::Duration;

use sweep_engine::inspection::passes::{Passed, Passes};

use super::candidate::{Candidate, Model};
use super::variant_grid::VariantGrid;
use crate::cli::{DeviceFlags, ModelFlags};
use crate::commands::shared::inspect_model::ModelInspector;
use crate::config::module::PassesRequest;
use crate::report::RunInfo;
use crate::runner::placement::{Method, Placement};
use crate::runner::{Subject, SubjectRunner};
use crate::script::{Module, ScriptSettings};
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::{Runner, Source, Status};
use crate::worker::{InspectionResult, Role};

/// The first step makes the optimizer's state. The passes come after it, and the second step ends the trial.
const MODULE_STEPS: usize = 2;

pub(super) enum Inspector {
    BuiltIn { inspector: Box<ModelInspector>, timeout: Duration },
    Module(Box<ModuleInspector>),
}

pub(super) struct ModuleInspector {
    placement: Placement,
    method: Method,
    /// Those of every candidate, but for the variant and the module.
    settings: ScriptSettings,
}

impl Inspector {
    pub fn open(
        grid: &VariantGrid,
        model: &ModelFlags,
        device: &DeviceFlags,
        timeout: Duration,
        console: &Console,
    ) -> Result<Self, Stop> {
        if model.module.is_given() {
            let (placement, method) = Placement::choose(&device.device_request(Role::Script)?, console)?;
            let settings = model.module.script_settings(MODULE_STEPS, timeout);
            return Ok(Self::Module(Box::new(ModuleInspector { placement, method, settings })));
        }
        let jobs: Vec<_> = grid.candidates.iter().filter_map(Candidate::built_in).cloned().collect();
        Ok(Self::BuiltIn { inspector: Box::new(ModelInspector::open(device, &jobs, console)?), timeout })
    }

    pub fn placement(&self) -> &Placement {
        match self {
            Self::BuiltIn { inspector, .. } => &inspector.placement,
            Self::Module(inspector) => &inspector.placement,
        }
    }

    pub fn source(&self) -> Source {
        match self {
            Self::BuiltIn { inspector, .. } => inspector.source(),
            Self::Module(inspector) => inspector.method.source(),
        }
    }

    /// What is known of a candidate before it has run.
    pub fn describe(&mut self, candidate: &Candidate, console: &Console) -> Result<RunInfo, Stop> {
        match (self, &candidate.model) {
            (_, Model::BuiltIn(job)) => Ok(RunInfo::job(job)),
            (Self::Module(inspector), Model::Module(job)) => {
                let settings = inspector.settings_for(candidate, job.clone());
                let runner =
                    SubjectRunner::open(&settings, None, &inspector.placement, &mut inspector.method, console)?;
                Ok(RunInfo::of(&settings, &runner, None))
            }
            _ => unreachable!("the candidates are all of one kind"),
        }
    }

    /// For a module that could be built, this also returns a fuller description.
    pub fn run(
        &mut self,
        passes: Passes,
        candidate: &Candidate,
        batch: usize,
        console: &Console,
    ) -> Result<(InspectionResult<Passed>, Option<RunInfo>), Stop> {
        match (self, &candidate.model) {
            (Self::BuiltIn { inspector, timeout }, Model::BuiltIn(job)) => {
                Ok((inspector.run(passes, job, batch, *timeout, console)?, None))
            }
            (Self::Module(inspector), Model::Module(job)) => {
                let mut job = job.clone();
                job.job.run.passes = Some(request_for(passes));
                inspector.run(&inspector.settings_for(candidate, job), batch, console)
            }
            _ => unreachable!("the candidates are all of one kind"),
        }
    }
}

impl ModuleInspector {
    fn settings_for(&self, candidate: &Candidate, job: Box<Module>) -> Subject {
        Subject::Script(Box::new(ScriptSettings {
            variant: candidate.variant.clone(),
            module: Some(job),
            ..self.settings.clone()
        }))
    }

    fn run(
        &mut self,
        settings: &Subject,
        batch: usize,
        console: &Console,
    ) -> Result<(InspectionResult<Passed>, Option<RunInfo>), Stop> {
        let mut runner = SubjectRunner::open(settings, None, &self.placement, &mut self.method, console)?;
        let trial = runner.run(batch)?;
        if let Some(reason) = &trial.script().refusal {
            return Err(settings.variant().qualify(reason).into());
        }
        let summary = runner.facts.module.as_ref();
        let not_finite = summary.and_then(|summary| summary.not_finite.clone());
        let result = match (not_finite, summary.and_then(|summary| summary.passes.clone())) {
            (Some(problem), _) => InspectionResult::lost(Status::NonFinite, problem),
            (None, Some(passes)) if trial.passed() => InspectionResult::found(
                serde_json::from_value(passes).map_err(|error| format!("cannot read the module's passes: {error}"))?,
            ),
            _ if trial.passed() => InspectionResult::lost(Status::Error, "the trial ended before its passes".into()),
            _ => InspectionResult::lost(trial.status, trial.message.unwrap_or_default()),
        };
        let is_described = summary.is_some_and(|summary| summary.loss.is_some());
        Ok((result, is_described.then(|| RunInfo::of(settings, &runner, None))))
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
