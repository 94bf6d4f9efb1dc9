//! The runners. Two choices, each made once, decide which one runs the trials: the [`Subject`] and the [`Method`].

mod estimated;
mod measured;
mod module;
pub(crate) mod placement;
mod script;
mod shortfall;

use std::time::Duration;

pub(crate) use estimated::EstimatedRunner;
use measured::MeasuredRunner;
pub(crate) use module::ModuleSubject;
pub(crate) use placement::Method;
use placement::Placement;
pub(crate) use script::{ScriptRunner, ScriptSettings};
pub(crate) use shortfall::{Remedy, ScriptEstimates, Shortfall};
use sweep_engine::Precision;

use crate::config::OwnBatch;
use crate::config::job::Job;
use crate::config::vary::Variant;
use crate::trial::Runner;
use crate::trial::console::Console;
use crate::trial::exit::Stop;

/// What is swept.
pub(crate) enum Subject {
    /// A workload of this program, on the engine or in stock candle.
    BuiltIn { job: Box<Job>, timeout: Duration },
    /// The user's own command.
    Script(ScriptSettings),
    /// The user's PyTorch module, in a script of sweep's own.
    Module(Box<ModuleSubject>),
}

impl Subject {
    pub fn variant(&self) -> Variant {
        match self {
            Self::BuiltIn { job, .. } => job.variant.clone(),
            Self::Script(settings) => settings.variant.clone(),
            Self::Module(module) => module.script.variant.clone(),
        }
    }

    /// The same subject with the value that `--maximize` is trying.
    pub fn with_value(&self, key: &str, value: usize) -> Result<Self, String> {
        if self.variant().keys().any(|varied| varied == key) {
            return Err(format!("--maximize and --vary both name {key}; leave one out"));
        }
        Ok(match self {
            Self::BuiltIn { job, timeout } => {
                Self::BuiltIn { job: Box::new(job.with_value(key, value)?), timeout: *timeout }
            }
            Self::Script(settings) => {
                let variant = settings.variant.with(key, &value.to_string());
                Self::Script(ScriptSettings { variant, ..settings.clone() })
            }
            Self::Module(module) => Self::Module(Box::new(module.with_value(key, value)?)),
        })
    }

    /// The batch size that the subject's config has.
    pub fn own_batch(&self) -> Option<OwnBatch> {
        match self {
            Self::BuiltIn { job, .. } => OwnBatch::among(&job.settings),
            Self::Script(_) => None,
            Self::Module(module) => OwnBatch::among(&module.settings),
        }
    }

    /// `None` for a script, whose precision only its trials show.
    pub fn precision(&self) -> Option<Precision> {
        match self {
            Self::BuiltIn { job, .. } => Some(job.plan.precision),
            Self::Module(module) => module.script.module.as_ref().map(|job| job.precision),
            Self::Script(_) => None,
        }
    }

    /// How many steps a trial takes.
    pub fn steps(&self) -> usize {
        match self {
            Self::BuiltIn { job, .. } => job.plan.steps,
            Self::Script(settings) => settings.steps,
            Self::Module(module) => module.script.steps,
        }
    }

    /// What estimates a built-in model. A script's emulator comes from its runner.
    pub fn estimator<'a>(&'a self, placement: &Placement) -> Option<EstimatedRunner<'a>> {
        match self {
            Self::BuiltIn { job, .. } => Some(EstimatedRunner::new(job, placement)),
            Self::Script(_) | Self::Module(_) => None,
        }
    }

    /// Refuses what cannot be done without a real run.
    pub fn check(&self, method: &Method) -> Result<(), String> {
        match (self, method) {
            (Self::BuiltIn { job, .. }, Method::Estimated) if job.plan.dump.is_some() => {
                Err("--dump needs a real run, and this --gpu can only be estimated here".into())
            }
            (Self::BuiltIn { job, .. }, Method::Estimated) if job.is_stock => {
                Err("a model in stock candle cannot be estimated; measure it where there is a large enough device"
                    .into())
            }
            _ => Ok(()),
        }
    }
}

/// The runner for one subject and one method.
pub(crate) enum AnyRunner<'a> {
    Measured(MeasuredRunner<'a>),
    Estimated(EstimatedRunner<'a>),
    Script(Box<ScriptRunner<'a>>),
}

impl<'a> AnyRunner<'a> {
    pub fn open(
        subject: &'a Subject,
        method: &'a mut Method,
        placement: &'a Placement,
        console: &'a Console,
    ) -> Result<Self, Stop> {
        Ok(match (subject, method) {
            (Subject::BuiltIn { job, timeout }, Method::Measured(supervisor)) => {
                Self::Measured(MeasuredRunner { supervisor, job, placement, timeout: *timeout, console })
            }
            (Subject::BuiltIn { job, .. }, _) => Self::Estimated(EstimatedRunner::new(job, placement)),
            (Subject::Script(settings), method) => {
                Self::Script(Box::new(ScriptRunner::open(settings, method, placement, console)?))
            }
            (Subject::Module(module), method) => {
                Self::Script(Box::new(ScriptRunner::open(&module.script, method, placement, console)?))
            }
        })
    }

    pub fn as_runner(&mut self) -> &mut dyn Runner {
        match self {
            Self::Measured(runner) => runner,
            Self::Estimated(runner) => runner,
            Self::Script(runner) => &mut **runner,
        }
    }
}
