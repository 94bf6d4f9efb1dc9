//! The subject that `sweep profile` or `sweep leak` inspects, and the device on which an inspection runs.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};

use crate::cli::{
    DataFlags, DeviceFlags, ModelFlags, OutputFlags, ProtectionFlags, check_edits, trial_timeout, values,
};
use crate::config::Catalog;
use crate::config::module::RunOptions;
use crate::config::vary::Variant;
use crate::runner::placement::{DeviceRequest, Placement};
use crate::runner::{Method, Subject};
use crate::script::{PLACEHOLDER, ScriptSettings};
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::worker::Role;

/// How long a command may run without importing a framework.
const WATCH: Duration = Duration::from_secs(60);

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
    pub protection: ProtectionFlags,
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

    /// Returns the subject, its batch, and the warnings about its config. The batch is `None` only for a script that sets
    /// its own. The caller must have refused `--vary`, since only one subject is inspected.
    pub fn resolve(
        &self,
        steps: usize,
        validate: bool,
        model: &ModelFlags,
        data: &DataFlags,
        catalog: &Catalog,
    ) -> Result<(Subject, Option<usize>, Vec<Warning>), Stop> {
        let batch = self.batch_size.first().copied();
        let timeout = trial_timeout(self.timeout, steps);
        let script = ScriptSettings {
            variant: Variant::default(),
            command: self.command.clone(),
            steps,
            rehearsal_steps: Err("only a script's profile rehearses"),
            timeout,
            watch: WATCH.min(timeout),
            // An inspection is a single run, so no import would be saved.
            fresh: true,
            logs: self.logs.clone(),
            protection: self.protection.request(),
            changes: None,
            module: None,
        };
        if self.is_script() {
            check_placeholder(&script, batch)?;
            return Ok((Subject::Script(Box::new(script)), batch, Vec::new()));
        }

        let (subject, warnings) = if model.module.is_given() {
            let run = RunOptions { validate, ..data.run_options()? };
            let script = ScriptSettings { command: model.module.command(), ..script };
            let (mut modules, warnings) = model.modules(&run, &script)?;
            (modules.remove(0), warnings)
        } else {
            let (mut jobs, warnings) = model.jobs(data, catalog)?;
            let mut job = Box::new(jobs.remove(0));
            (job.plan.steps, job.plan.validate) = (steps, validate);
            (Subject::Engine { job, timeout }, warnings)
        };
        let module_batch = subject.script().and(subject.own_batch()).map(|own_batch| own_batch.size);
        let batch = batch.or(module_batch).or(subject.defaults().batch_sizes.first().copied()).unwrap_or(1);
        Ok((subject, Some(batch), warnings))
    }
}

/// Refuses a placeholder with no batch to stand for, and a batch with no placeholder to replace.
fn check_placeholder(script: &ScriptSettings, batch: Option<usize>) -> Result<(), String> {
    let is_in_command = script.command.iter().any(|word| word.contains(PLACEHOLDER));
    match (is_in_command || script.protection.edits.iter().any(|edit| edit.has(PLACEHOLDER)), batch) {
        (true, None) => Err(format!("the command has {PLACEHOLDER}; say what it stands for with --batch-size N")),
        (false, Some(_)) => Err(format!(
            "--batch-size: the command has no {PLACEHOLDER} for it to replace; put one where the script takes its \
             batch size, or leave the flag out"
        )),
        _ => Ok(()),
    }
}

/// Chooses one device for the inspections of these subjects, which are all of one kind. Refuses a model in stock candle.
pub(crate) fn place(
    subjects: &[Subject],
    device: &DeviceFlags,
    console: &Console,
) -> Result<(Placement, Method), Stop> {
    console.begin("starting".into());
    let jobs: Vec<_> = subjects.iter().filter_map(Subject::job).collect();
    jobs.iter().try_for_each(|job| job.workload().map(drop))?;
    let role = if jobs.is_empty() { Role::Script } else { Role::Engine };
    let precisions = jobs.iter().map(|job| job.plan.precision).collect();
    Placement::choose(&DeviceRequest { precisions, ..device.device_request(role)? }, console)
}
