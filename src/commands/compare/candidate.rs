//! One of the things that are compared: a built-in model or the user's module, with one value on each axis.

use std::time::Duration;

use serde_json::{Value, json};
use sweep_engine::{Defaults, Precision};

use crate::cli::{DataFlags, ModelFlags};
use crate::config::Catalog;
use crate::config::job::Job;
use crate::config::vary::Variant;
use crate::script::Module;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;

pub(super) const CHECKPOINTING_KEY: &str = "train.checkpointing";

#[derive(Clone)]
pub(super) struct Candidate {
    pub variant: Variant,
    pub model: Model,
}

#[derive(Clone)]
pub(super) enum Model {
    BuiltIn(Box<Job>),
    Module(Box<Module>),
}

impl Candidate {
    /// Reads the config for each variant, and checks that a built-in model can be built.
    pub fn all(flags: &ModelFlags, data: &DataFlags, catalog: &Catalog) -> Result<(Vec<Self>, Vec<Warning>), Stop> {
        let mut candidates = Vec::new();
        if flags.module.is_given() {
            // Only the variant and the job are kept, so the steps and the time-out do not matter.
            let settings = flags.module.script_settings(1, Duration::ZERO);
            let (subjects, warnings) = flags.modules(&data.run_options()?, &settings)?;
            for script in subjects {
                candidates.extend(script.module.map(|job| Self { variant: script.variant, model: Model::Module(job) }));
            }
            return Ok((candidates, warnings));
        }
        let (jobs, warnings) = flags.jobs(data, catalog)?;
        for job in jobs {
            job.workload()?;
            candidates.push(Self { variant: job.variant.clone(), model: Model::BuiltIn(Box::new(job)) });
        }
        Ok((candidates, warnings))
    }

    pub fn built_in(&self) -> Option<&Job> {
        match &self.model {
            Model::BuiltIn(job) => Some(job),
            Model::Module(_) => None,
        }
    }

    pub fn defaults(&self) -> Defaults {
        self.built_in().map(|job| job.defaults.clone()).unwrap_or_default()
    }

    /// All settings, except those that change only how the result is computed.
    pub fn settings_that_decide_the_result(&self) -> Vec<(&'static str, Value)> {
        match &self.model {
            Model::BuiltIn(job) => {
                let changes_only_the_method = |key| key == CHECKPOINTING_KEY || job.defaults.same_result.contains(&key);
                let settings = job.settings.iter().filter(|setting| !changes_only_the_method(setting.key));
                settings.map(|setting| (setting.key, setting.value.clone())).collect()
            }
            Model::Module(module) => {
                let job = &module.job;
                let mut others = job.clone();
                (others.precision, others.checkpointing) = (Precision::F32, None);
                vec![("train.precision", json!(job.precision)), ("model", json!(others))]
            }
        }
    }

    pub fn in_f32(&self) -> Self {
        let mut candidate = self.clone();
        match &mut candidate.model {
            Model::BuiltIn(job) => job.plan.precision = Precision::F32,
            Model::Module(module) => module.job.precision = Precision::F32,
        }
        candidate
    }

    /// Whether the two would run the very same thing.
    pub fn repeats(&self, other: &Self) -> bool {
        match (&self.model, &other.model) {
            (Model::BuiltIn(job), Model::BuiltIn(other)) => job.spec == other.spec && job.plan == other.plan,
            (Model::Module(one), Model::Module(other)) => one.job == other.job,
            _ => false,
        }
    }
}
