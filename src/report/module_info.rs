//! What a report says of a user's module.

use serde_json::{Value, json};

use super::RunInfo;
use super::run_info::with_commas;
use crate::config::module::ModuleJob;
use crate::script::ModuleSummary;

/// A config with no section for the model may leave out any number of keys.
const MAX_NAMES_SHOWN: usize = 24;

impl RunInfo {
    /// Turns the description of the script that trained a module into that of the module.
    ///
    /// `summary` is `None` if no trial got as far as building it.
    pub(super) fn of_module(mut self, job: &ModuleJob, summary: Option<&ModuleSummary>, is_emulated: bool) -> Self {
        let extras = [
            (summary.is_some_and(|summary| summary.is_checkpointing), ", checkpointing"),
            (job.ema, ", EMA"),
            (job.run.gradient_buckets, ", gradient buckets"),
            (job.run.validate, ", a validation pass"),
        ];
        let extras: String = extras.iter().filter(|(is_on, _)| *is_on).map(|(_, words)| *words).collect();

        let mut description = vec![("Module", job.target.clone())];
        description.extend(summary.into_iter().flat_map(summary_lines));
        for (label, text) in self.description {
            match label {
                "Command" => {}
                "Precision" => description.push((label, job.precision.to_string())),
                "Trial" => description.push((label, text + &extras)),
                _ => description.push((label, text)),
            }
        }
        self.description = description;
        self.scope = if is_emulated {
            "These figures are estimates for this module in a plain training loop, on synthetic batches."
        } else {
            "These figures hold for this module in a plain training loop, on synthetic batches."
        };
        self.precision = Some(job.precision);
        self.parameters = summary.map(|summary| summary.parameters);
        self.image_size = summary.and_then(|summary| summary.image_size.clone()?.try_into().ok());
        self.module = Some(module_json(job, summary));
        self
    }
}

fn summary_lines(summary: &ModuleSummary) -> impl Iterator<Item = (&'static str, String)> {
    let if_any = |names: &[String]| (!names.is_empty()).then(|| list(names));
    let swallowed = if_any(&summary.swallowed).zip(summary.swallowed_by.as_ref());
    let lines = [
        ("Passed", Some(list(&summary.passed))),
        ("Swallowed", swallowed.map(|(names, rest)| format!("{names}, which only {rest} took and may ignore"))),
        ("Left out", Some(list(&summary.left_out))),
        ("At default", if_any(&summary.defaults)),
        ("Parameters", Some(with_commas(summary.parameters))),
        ("Input", Some(list(&summary.inputs))),
        ("Output", if_any(&summary.outputs)),
        ("Optimizer", Some(summary.optimizer.clone())),
        ("Loss", Some(summary.loss.clone().unwrap_or_else(|| "not reached".into()))),
    ];
    lines.into_iter().filter_map(|(label, text)| Some((label, text?)))
}

fn list(names: &[String]) -> String {
    match names.split_at_checked(MAX_NAMES_SHOWN) {
        _ if names.is_empty() => "nothing".into(),
        Some((shown, rest)) if !rest.is_empty() => format!("{}, and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn module_json(job: &ModuleJob, summary: Option<&ModuleSummary>) -> Value {
    json!({
        "name": job.target,
        "passed": summary.map(|summary| &summary.passed),
        "left_out": summary.map(|summary| &summary.left_out),
        "defaults": summary.map(|summary| &summary.defaults),
        "swallowed": summary.map(|summary| &summary.swallowed),
        "inputs": summary.map(|summary| &summary.inputs),
        "outputs": summary.map(|summary| &summary.outputs),
        "optimizer": summary.map(|summary| &summary.optimizer),
        "loss": summary.map(|summary| &summary.loss),
        "checkpointing": summary.map(|summary| summary.is_checkpointing),
    })
}
