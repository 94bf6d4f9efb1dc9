//! Makes a subject of the user's command, for one variant.

use std::path::Path;

use super::{ExecFlags, trial_timeout};
use crate::config::edit::{Edit, edited_files};
use crate::config::vary::Variant;
use crate::host::output;
use crate::runner::Subject;
use crate::script::{ACCUMULATION_PLACEHOLDER, FIRST_STEPS, PLACEHOLDER, ScriptSettings};

impl ExecFlags {
    pub fn subject(&self, variant: &Variant) -> Result<Subject, String> {
        let first_variant = match &self.search.maximize {
            Some(range) => variant.with(&range.key, &range.low.to_string()),
            None => variant.clone(),
        };
        first_variant.keys().try_for_each(|name| self.check_placeholder(&name))?;
        let steps = self.steps.unwrap_or(FIRST_STEPS);
        let settings = ScriptSettings {
            variant: first_variant,
            command: self.command.clone(),
            steps,
            rehearsal_steps: self.rehearsal.steps(self.steps, &self.protection.request()),
            timeout: trial_timeout(self.timeout, steps),
            watch: self.watch,
            fresh: self.fresh,
            logs: self.logs.clone(),
            protection: self.protection.request(),
            changes: None,
            module: None,
        };
        check_edits(&settings.filled_edits(), self.report.output.output.as_deref())?;
        Ok(Subject::Script(Box::new(ScriptSettings { variant: variant.clone(), ..settings })))
    }

    /// Refuses a name that would change nothing.
    fn check_placeholder(&self, name: &str) -> Result<(), String> {
        let placeholder = format!("{{{name}}}");
        if placeholder == PLACEHOLDER {
            return Err(format!("{PLACEHOLDER} is the batch size; choose it with --batch-sizes or --find-max"));
        }
        let is_in_command = self.command.iter().any(|word| word.contains(&placeholder));
        if !is_in_command && !self.protection.request().edits.iter().any(|edit| edit.has(&placeholder)) {
            return Err(format!(
                "{name} would change nothing; put {placeholder} in the command, or add --edit FILE:KEY={placeholder}"
            ));
        }
        Ok(())
    }
}

/// Refuses edits that no trial could make, and an `--output` that would replace an edited file.
pub(crate) fn check_edits(edits: &[Edit], output: Option<&Path>) -> Result<(), String> {
    if let Some(edit) = edits.iter().find(|edit| edit.file.contains(PLACEHOLDER)) {
        return Err(format!("--edit: {} holds {PLACEHOLDER}, which may stand only in the value", edit.file));
    }
    let edits: Vec<_> = edits
        .iter()
        .map(|edit| edit.filled(|text| text.replace(PLACEHOLDER, "1").replace(ACCUMULATION_PLACEHOLDER, "1")))
        .collect();
    let output = output.map(output::destination);
    match edited_files(&edits)?.iter().find(|file| Some(&file.path) == output.as_ref()) {
        Some(file) => {
            Err(format!("--output would overwrite {}, the file of --edit; name another", file.path.display()))
        }
        None => Ok(()),
    }
}
