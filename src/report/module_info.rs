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

fn summary_lines(summary: &ModuleSummary) -> [(&'static str, String); 6] {
    [
        ("Passed", list(&summary.passed)),
        ("Left out", list(&summary.left_out)),
        ("Parameters", with_commas(summary.parameters)),
        ("Input", list(&summary.inputs)),
        ("Optimizer", summary.optimizer.clone()),
        ("Loss", summary.loss.clone().unwrap_or_else(|| "not reached".into())),
    ]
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
        "inputs": summary.map(|summary| &summary.inputs),
        "optimizer": summary.map(|summary| &summary.optimizer),
        "loss": summary.map(|summary| &summary.loss),
        "checkpointing": summary.map(|summary| summary.is_checkpointing),
    })
}
