//! What is trained.

use std::time::Duration;

use sweep_engine::{Defaults, Precision};

use crate::config::job::Job;
use crate::config::vary::Variant;
use crate::config::{OwnBatch, Setting};
use crate::script::ScriptSettings;

#[derive(Clone)]
pub(crate) enum Subject {
    /// A workload of this program, on the engine or in stock candle.
    Engine { job: Box<Job>, timeout: Duration },
    /// The user's own command, or sweep's script for the user's module.
    Script(Box<ScriptSettings>),
}

impl Subject {
    pub fn script(&self) -> Option<&ScriptSettings> {
        if let Self::Script(settings) = self { Some(settings) } else { None }
    }

    pub fn job(&self) -> Option<&Job> {
        if let Self::Engine { job, .. } = self { Some(job) } else { None }
    }

    /// A built-in model's own defaults, or else the usual ones.
    pub fn defaults(&self) -> Defaults {
        self.job().map(|job| job.defaults.clone()).unwrap_or_default()
    }

    pub fn variant(&self) -> Variant {
        match self {
            Self::Engine { job, .. } => job.variant.clone(),
            Self::Script(settings) => settings.variant.clone(),
        }
    }

    /// The same subject with the value that `--maximize` is trying.
    pub fn with_value(&self, key: &str, value: usize) -> Result<Self, String> {
        if self.variant().keys().any(|varied| varied == key) {
            return Err(format!("--maximize and --vary both name {key}; leave one out"));
        }
        self.with_key(key, &value.to_string())
    }

    /// The same subject with another value for a key of its config, or for a `{KEY}` of its command or its inputs.
    pub(super) fn with_key(&self, key: &str, value: &str) -> Result<Self, String> {
        let settings = match self {
            Self::Engine { job, timeout } => {
                return Ok(Self::Engine { job: Box::new(job.with_key(key, value)?), timeout: *timeout });
            }
            Self::Script(settings) => {
                ScriptSettings { variant: settings.variant.with(key, value), ..*settings.clone() }
            }
        };
        let Some(mut request) = settings.module.as_ref().map(|module| module.request.clone()) else {
            return Ok(Self::Script(Box::new(settings)));
        };
        if !request.fill_inputs(key, value)? {
            request.config.maximized = Some(format!("{key}={value}"));
        }
        Ok(Self::Script(Box::new(settings.with_module(request).map_err(|error| error.to_string())?.0)))
    }

    /// The resolved keys of its config. A user's own command has none.
    pub(super) fn settings(&self) -> &[Setting] {
        match self {
            Self::Engine { job, .. } => &job.settings,
            Self::Script(settings) => settings.module.as_ref().map_or(&[], |module| &module.settings),
        }
    }

    /// The batch size that the subject's config has.
    pub fn own_batch(&self) -> Option<OwnBatch> {
        OwnBatch::among(self.settings())
    }

    /// `None` for a user's own command, whose precision only its trials show.
    pub fn precision(&self) -> Option<Precision> {
        match self {
            Self::Engine { job, .. } => Some(job.plan.precision),
            Self::Script(settings) => settings.module.as_ref().map(|module| module.job.precision),
        }
    }

    /// How many steps a trial takes.
    pub fn steps(&self) -> usize {
        match self {
            Self::Engine { job, .. } => job.plan.steps,
            Self::Script(settings) => settings.steps,
        }
    }
}
