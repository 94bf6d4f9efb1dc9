//! What `sweep profile` and `sweep leak` inspect: a built-in model, or the user's module or script.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use sweep_engine::Defaults;

use super::inspect_script::ScriptRequest;
use crate::cli::{
    DataFlags, DeviceFlags, ModelFlags, OutputFlags, ProtectionFlags, check_edits, trial_timeout, values,
};
use crate::config::job::Job;
use crate::config::module::RunOptions;
use crate::config::{Catalog, OwnBatch};
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;

pub(crate) enum InspectionSubject<'a> {
    Model(Box<ModelRequest>),
    /// A user's module is trained by a script of sweep's own.
    Script(Box<ScriptRequest<'a>>),
}

pub(crate) struct ModelRequest {
    pub job: Job,
    pub batch: usize,
    pub timeout: Duration,
    /// The warnings that came from reading the config.
    pub warnings: Vec<Warning>,
}

/// The flags that describe a built-in model. A script decides these things for itself.
const MODEL_ONLY_FLAGS: [&str; 9] =
    ["config", "set", "image_size", "amp", "no_amp", "precision", "seed", "weights", "inputs"];

// The flags that choose the subject and say how to run it. The fields' doc comments are the text of `--help`.
#[derive(Debug, Args)]
#[command(mut_arg("edit", |arg| arg.conflicts_with("model")))]
pub(crate) struct SubjectFlags {
    /// A PyTorch script to run instead of a model; {batch} in its arguments stands for --batch-size
    #[arg(last = true, value_name = "COMMAND", group = "runs_python", conflicts_with_all = MODEL_ONLY_FLAGS)]
    command: Vec<String>,
    /// One batch size, per GPU [default: the first that a sweep of the model tries]
    #[arg(long, visible_alias = "batch-sizes", value_name = "N", value_parser = values::batch)]
    #[arg(num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    batch_size: Vec<usize>,
    /// End a run that takes longer [default: 600 for each step]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    /// Keep the script's output in this folder [default: a new temporary one]
    #[arg(long, value_name = "FOLDER")]
    pub logs: Option<PathBuf>,
    #[command(flatten)]
    protection: ProtectionFlags,
}

impl SubjectFlags {
    pub fn is_script(&self) -> bool {
        !self.command.is_empty()
    }

    /// Refuses a list of batch sizes, with `reason` as the start of the message. The flag parses a list only so that
    /// someone who copies it from a sweep gets this advice instead of a syntax error.
    pub fn check_single_batch(&self, reason: &str) -> Result<(), String> {
        match self.batch_size[..] {
            [first, _, ..] => Err(format!("{reason}; name it, as in --batch-size {first}")),
            _ => Ok(()),
        }
    }

    pub fn check_edits(&self, output: &OutputFlags) -> Result<(), String> {
        check_edits(&self.protection.request().edits, output.output.as_deref())
    }

    /// For a model, this reads the config. The caller must have refused `--vary`, since only one job is inspected.
    pub fn resolve<'a>(
        &'a self,
        steps: usize,
        validate: bool,
        model: &ModelFlags,
        data: &DataFlags,
        device: &'a DeviceFlags,
        catalog: &Catalog,
    ) -> Result<InspectionSubject<'a>, Stop> {
        let batch = self.batch_size.first().copied();
        let timeout = trial_timeout(self.timeout, steps);
        let script = ScriptRequest {
            command: self.command.clone(),
            module: None,
            warnings: Vec::new(),
            batch,
            steps,
            timeout,
            logs: self.logs.as_deref(),
            protection: &self.protection,
            device,
        };
        if self.is_script() {
            return Ok(InspectionSubject::Script(Box::new(script)));
        }
        if model.module.is_given() {
            let run = RunOptions { validate, ..data.run_options()? };
            let (mut modules, warnings) = model.modules(&run, &model.module.script_settings(steps, timeout))?;
            let subject = modules.remove(0);
            let own_batch = subject
                .module
                .as_ref()
                .and_then(|module| OwnBatch::among(&module.settings))
                .map(|own_batch| own_batch.size);
            let batch = batch.or(own_batch).or(Defaults::default().batch_sizes.first().copied());
            let (command, module) = (subject.command, subject.module);
            return Ok(InspectionSubject::Script(Box::new(ScriptRequest {
                command,
                module,
                warnings,
                batch,
                ..script
            })));
        }

        let (mut jobs, warnings) = model.jobs(data, catalog)?;
        let mut job = jobs.remove(0);
        job.plan.steps = steps;
        job.plan.validate = validate;
        let default_batch = job.defaults.batch_sizes.first().copied().unwrap_or(1);
        let batch = batch.unwrap_or(default_batch);
        Ok(InspectionSubject::Model(Box::new(ModelRequest { job, batch, timeout, warnings })))
    }
}
