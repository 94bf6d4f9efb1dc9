//! The flags for a user's PyTorch module, and the subjects that they resolve to.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use sweep_engine::Defaults;

use super::flags::{DataFlags, ModelFlags, ProtectionFlags, SweepFlags};
use super::options::path_for_worker;
use super::request::{SweepRequest, trial_timeout};
use crate::config::module::{Input, ModuleRequest, RunOptions};
use crate::config::vary::Variant;
use crate::runner::Subject;
use crate::script::{self, ScriptSettings};
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::worker::Role;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Your own PyTorch module")]
pub(crate) struct ModuleFlags {
    /// Build this from the config and train it, such as lib.nets:UNet or net.py:Net. With no value, the config's
    /// _target_ or class_path
    #[arg(long, value_name = "MODULE:CALLABLE", group = "runs_python", value_parser = parse_target)]
    model: Option<Option<String>>,
    /// The Python that has your packages [default: python, or else python3]
    #[arg(long, value_name = "PROGRAM", requires = "model", value_parser = NonEmptyStringValueParser::new())]
    python: Option<String>,
    /// One sample, such as 1x96x96x96 or input_ids=1024:int64. A length may be a {NAME} of --vary or --maximize.
    /// Repeatable [default: from the config]
    #[arg(long, value_name = "[NAME=]SHAPE[:DTYPE]", requires = "model")]
    input: Vec<Input>,
    /// Call this with the output and the target [default: the module's own loss, or else the config's]
    #[arg(long, value_name = "MODULE:CALLABLE", requires = "model", value_parser = parse_target)]
    loss: Option<String>,
}

/// How a sweep runs a module's trials. `sweep exec` has the same flags for a script.
#[derive(Debug, Args)]
#[command(next_help_heading = "Your own PyTorch module")]
#[command(mut_arg("edit", |arg| arg.hide(true).conflicts_with("model")))]
pub(crate) struct ModuleTrialFlags {
    /// Start a new Python for each trial, instead of importing the packages once and forking
    #[arg(long, requires = "model")]
    pub fresh: bool,
    /// Keep each trial's output in this folder [default: a new temporary one]
    #[arg(long, value_name = "FOLDER", requires = "model")]
    pub logs: Option<PathBuf>,
    #[command(flatten)]
    pub protection: ProtectionFlags,
}

fn parse_target(text: &str) -> Result<String, String> {
    let is_file_alone = text.ends_with(".py");
    let parts = text.rsplit_once(':').or(text.rsplit_once('.'));
    match parts {
        Some((module, callable)) if !module.is_empty() && !callable.is_empty() && !is_file_alone => Ok(text.into()),
        _ => Err("write MODULE:CALLABLE, as in lib.nets:UNet or net.py:Net; a built-in model is chosen with \
                  --set model.name=NAME"
            .into()),
    }
}

impl ModuleFlags {
    pub fn is_given(&self) -> bool {
        self.model.is_some()
    }

    /// The command that trains the module.
    pub fn command(&self) -> Vec<String> {
        ScriptSettings::module_command(self.python.as_deref().unwrap_or_else(|| script::default_python()))
    }

    /// The settings of a script that trains the module for `steps`, with every other flag at its default.
    pub fn script_settings(&self, steps: usize, timeout: Duration) -> ScriptSettings {
        ScriptSettings {
            variant: Variant::default(),
            command: self.command(),
            steps,
            rehearsal_steps: Err("a module has no run of its own"),
            timeout,
            watch: timeout,
            fresh: false,
            logs: None,
            protection: Default::default(),
            changes: None,
            module: None,
        }
    }
}

impl DataFlags {
    pub fn run_options(&self) -> Result<RunOptions, String> {
        if self.inputs.is_some() {
            return Err("--inputs is for the built-in models; a module gets synthetic data, shaped by --input".into());
        }
        let weights = path_for_worker("--weights", self.weights.as_deref())?;
        Ok(RunOptions { seed: self.seed, weights, ..RunOptions::default() })
    }
}

impl ModelFlags {
    /// One subject for each variant, and so at least one.
    pub fn modules(&self, run: &RunOptions, script: &ScriptSettings) -> Result<(Vec<Subject>, Vec<Warning>), Stop> {
        Input::check_names(&self.module.input)?;
        let (mut subjects, mut warnings) = (Vec::new(), Vec::new());
        for variant in Variant::grid(&self.vary)? {
            let mut request = self.module_request(run);
            for (key, value) in variant.keys().zip(variant.values()) {
                if !request.fill_inputs(&key, &value)? {
                    request.config.vary.push(format!("{key}={value}"));
                }
            }
            let (settings, config_warnings) = ScriptSettings { variant, ..script.clone() }.with_module(request)?;
            warnings.extend(config_warnings.into_iter().map(Warning::Config));
            subjects.push(Subject::Script(Box::new(settings)));
        }
        Ok((subjects, warnings))
    }

    pub fn module_request(&self, run: &RunOptions) -> ModuleRequest {
        let ModuleFlags { model, input, loss, .. } = self.module.clone();
        ModuleRequest { config: self.request(), target: model.flatten(), inputs: input, loss, run: run.clone() }
    }
}

/// A sweep of a module that is ready to run.
pub(crate) struct ModuleOptions {
    /// One for each variant.
    pub subjects: Vec<Subject>,
    pub request: SweepRequest,
    pub warnings: Vec<Warning>,
}

impl ModuleOptions {
    pub fn resolve(flags: &SweepFlags) -> Result<Self, Stop> {
        let SweepFlags { model, module_trial, search, device, trial, report, .. } = flags;
        if trial.dump.is_some() {
            return Err(Stop::Refused("--dump is for the built-in models; leave it out with --model".into()));
        }
        flags.check_written_files()?;
        let usual_batches = Defaults::default().batch_sizes;
        let request = SweepRequest::new(Role::Script, &usual_batches, None, search, device, report)?;

        // A script's first step is never timed, so a warm-up is only one step more.
        let steps = trial.steps + usize::from(trial.warmup);
        let script = ScriptSettings {
            fresh: module_trial.fresh,
            logs: module_trial.logs.clone(),
            protection: module_trial.protection.request(),
            ..model.module.script_settings(steps, trial_timeout(trial.timeout, steps))
        };
        let gradient_buckets = request.cluster.is_distributed();
        let run = RunOptions { validate: trial.validate, gradient_buckets, ..trial.data.run_options()? };
        let (subjects, mut warnings) = model.modules(&run, &script)?;
        if steps == 1 {
            warnings.push(Warning::OneStep);
        }
        Ok(Self { subjects, request, warnings })
    }
}
