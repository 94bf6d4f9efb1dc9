//! The subjects that are compared: a built-in model or the user's module, each with one value on each axis.

use serde_json::{Value, json};
use sweep_engine::{Defaults, Precision};

use super::Flags;
use crate::cli::ModelFlags;
use crate::config::Catalog;
use crate::runner::Subject;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;

pub(super) const CHECKPOINTING_KEY: &str = "train.checkpointing";

/// The first step makes the optimizer's state. The passes come after it, and the second step ends the trial.
const MODULE_STEPS: usize = 2;

/// Reads the config for each variant of `model`, and checks that a built-in model can be built.
pub(super) fn all(model: &ModelFlags, flags: &Flags, catalog: &Catalog) -> Result<(Vec<Subject>, Vec<Warning>), Stop> {
    if model.module.is_given() {
        let script = model.module.script_settings(MODULE_STEPS, flags.cell_timeout(&Defaults::default()));
        return model.modules(&flags.data.run_options()?, &script);
    }
    let (jobs, warnings) = model.jobs(&flags.data, catalog)?;
    jobs.iter().try_for_each(|job| job.workload().map(drop))?;
    let timeout = flags.cell_timeout(&jobs[0].defaults);
    Ok((jobs.into_iter().map(|job| Subject::Engine { job: Box::new(job), timeout }).collect(), warnings))
}

/// All settings, except those that change only how the result is computed.
pub(super) fn settings_that_decide_the_result(candidate: &Subject) -> Vec<(&'static str, Value)> {
    match candidate {
        Subject::Engine { job, .. } => {
            let changes_only_the_method = |key| key == CHECKPOINTING_KEY || job.defaults.same_result.contains(&key);
            let settings = job.settings.iter().filter(|setting| !changes_only_the_method(setting.key));
            settings.map(|setting| (setting.key, setting.value.clone())).collect()
        }
        Subject::Script(settings) => {
            let others = settings.module.as_ref().map(|module| {
                let mut job = module.job.clone();
                (job.precision, job.checkpointing) = (Precision::F32, None);
                job
            });
            vec![("train.precision", json!(candidate.precision())), ("model", json!(others))]
        }
    }
}

pub(super) fn in_f32(candidate: &Subject) -> Subject {
    let mut candidate = candidate.clone();
    match &mut candidate {
        Subject::Engine { job, .. } => job.plan.precision = Precision::F32,
        Subject::Script(settings) => settings.module.iter_mut().for_each(|it| it.job.precision = Precision::F32),
    }
    candidate
}

/// Whether the two would run the very same thing.
pub(super) fn are_the_same(one: &Subject, other: &Subject) -> bool {
    match (one, other) {
        (Subject::Engine { job, .. }, Subject::Engine { job: other, .. }) => {
            job.spec == other.spec && job.plan == other.plan
        }
        (Subject::Script(one), Subject::Script(other)) => {
            one.module.as_ref().map(|module| &module.job) == other.module.as_ref().map(|module| &module.job)
        }
        _ => false,
    }
}
