//! How a Python command is run, whatever its batch. A user's module is such a command too, which the hook supplies.

use std::path::PathBuf;
use std::time::Duration;

use super::{ACCUMULATION_PLACEHOLDER, Changes, ProtectionRequest};
use crate::config::edit::Edit;
use crate::config::module::{ModuleJob, ModuleRequest, ResolvedModule};
use crate::config::vary::Variant;
use crate::config::{ConfigError, Setting};

/// The arguments with which Python runs hook/sweep_hook/module/. They are the same for every config, so that all
/// variants are forked from one template.
const MODULE_ARGUMENTS: [&str; 2] = ["-m", "sweep_hook.module"];

#[derive(Clone, Debug)]
pub(crate) struct ScriptSettings {
    /// Each of its values fills a `{NAME}` in the command and in the edits.
    pub variant: Variant,
    /// The program and its arguments, with the placeholders still in them.
    pub command: Vec<String>,
    pub steps: usize,
    /// How far the run is rehearsed after those, or else why it is not.
    pub rehearsal_steps: Result<usize, &'static str>,
    pub timeout: Duration,
    /// A command in which no framework is seen has passed once it has run for this long.
    pub watch: Duration,
    /// Each trial starts a new interpreter.
    pub fresh: bool,
    /// The folder that `--logs` names.
    pub logs: Option<PathBuf>,
    pub protection: ProtectionRequest,
    /// Only for advice.
    pub changes: Option<Changes>,
    /// What the command builds and trains, if it is sweep's script for a user's module.
    pub module: Option<Box<Module>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// What `job` and `settings` were resolved from.
    pub request: ModuleRequest,
    pub job: ModuleJob,
    /// The settings of the run that every model has, such as `train.precision`.
    pub settings: Vec<Setting>,
}

impl ScriptSettings {
    /// The command that trains a module with this Python.
    pub fn module_command(python: &str) -> Vec<String> {
        [python].into_iter().chain(MODULE_ARGUMENTS).map(Into::into).collect()
    }

    /// Reads the module's config, and also returns the warnings about it.
    pub fn with_module(&self, request: ModuleRequest) -> Result<(Self, Vec<String>), ConfigError> {
        let ResolvedModule { job, settings, warnings } = request.resolve()?;
        Ok((Self { module: Some(Box::new(Module { request, job, settings })), ..self.clone() }, warnings))
    }

    /// The command with only the batch left to fill in.
    pub fn filled_command(&self) -> Vec<String> {
        self.command.iter().map(|word| self.variant.fill(word)).collect()
    }

    /// Whether the command or an edit tells the script how many batches to accumulate.
    pub fn takes_accumulation(&self) -> bool {
        self.filled_command().iter().any(|word| word.contains(ACCUMULATION_PLACEHOLDER))
            || self.filled_edits().iter().any(|edit| edit.has(ACCUMULATION_PLACEHOLDER))
    }

    pub fn filled_edits(&self) -> Vec<Edit> {
        self.protection.edits.iter().map(|edit| edit.filled(|text| self.variant.fill(text))).collect()
    }
}
