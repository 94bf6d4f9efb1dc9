//! What passes between sweep and the script that trains a user's module.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::Plan;

/// What was built and trained. hook/sweep_hook/module/summary.py writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModuleSummary {
    /// The constructor's arguments. Those that come from the data have their values, as in `classes=2`.
    pub passed: Vec<String>,
    /// The keys of the model's section that the constructor was not given.
    pub left_out: Vec<String>,
    /// The constructor's parameters that were not given, with their values if those are plain.
    pub defaults: Vec<String>,
    /// Those of `passed` that the signature does not name, and what takes them, such as `**kwargs`.
    pub swallowed: Vec<String>,
    pub swallowed_by: Option<String>,
    pub parameters: u64,
    /// Whether `train.checkpointing` has an effect on this module.
    pub offers_checkpointing: bool,
    pub is_checkpointing: bool,
    /// Each is in the form that `--input` takes.
    pub inputs: Vec<String>,
    /// The sides of the first input, if that is an image or a volume.
    pub image_size: Option<Vec<usize>>,
    /// The shape of each prediction for one sample. It is empty until a forward pass has ended.
    pub outputs: Vec<String>,
    pub optimizer: String,
    /// `None` until a forward pass has ended.
    pub loss: Option<String>,
    /// What `sweep compare` asked for, with the fields of the engine's `Passed`.
    pub passes: Option<serde_json::Value>,
    /// Says which value of those passes was not finite.
    pub not_finite: Option<String>,
    /// These are about the config.
    pub warnings: Vec<String>,
}

/// Writes the plan's module, if it has one, where the script looks for it. It holds the user's config, so it cannot be
/// part of the hook's settings: Linux allows a variable only 128 KiB.
pub(super) fn write_job(plan: &Plan, trial_folder: &Path) -> io::Result<()> {
    plan.module.iter().try_for_each(|job| fs::write(trial_folder.join("module.json"), job.to_string()))
}
