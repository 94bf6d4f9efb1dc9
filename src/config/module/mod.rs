//! Reads the config of a user's PyTorch module.
//!
//! This side finds the sections and the values. Which of them the constructor takes is decided in
//! hook/sweep_hook/module/, where its signature is known.

mod data;
mod entry;
mod input;
mod sections;
mod training;

use std::collections::BTreeMap;
use std::path::PathBuf;

use entry::Entry;
pub(crate) use input::Input;
use sections::Sections;
use serde::Serialize;
use serde_json::Value;
use sweep_engine::Precision;

use super::aliases::{self, Aliases, Section};
use super::collect::collect;
use super::error::{ConfigError, Result};
use super::origin::Origin;
use super::overridden::OverriddenConfig;
use super::overrides::{self, Override};
use super::tree::{Map, Node};
use super::{Catalog, Request, Setting, batch_size, names, precision, resolve, transforms, values};

/// What the command line says about the module.
#[derive(Clone, Debug)]
pub(crate) struct ModuleRequest {
    pub config: Request,
    /// The value of `--model`. With none, the config names the class.
    pub target: Option<String>,
    pub inputs: Vec<Input>,
    /// The value of `--loss`.
    pub loss: Option<String>,
    pub run: RunOptions,
}

/// The settings of a trial that come only from flags, and never from the config.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct RunOptions {
    pub validate: bool,
    /// Whether to hold the copy of the gradients that a data-parallel run has.
    pub gradient_buckets: bool,
    pub seed: u64,
    pub weights: Option<PathBuf>,
    pub passes: Option<PassesRequest>,
}

/// What `sweep compare` wants to know of the forward and the backward pass.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum PassesRequest {
    /// The peaks and the times. Once the budget is spent, no more repeats begin.
    Cost { repeats: usize, budget_seconds: Option<f64> },
    /// The loss and the gradients.
    Result,
}

/// Everything that a trial of the module needs, except its batch size. hook/sweep_hook/module/job.py reads it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct ModuleJob {
    /// `MODULE:CALLABLE`, `FILE.py:CALLABLE`, or a dotted path.
    pub target: String,
    /// The keys of the model's section.
    pub arguments: Vec<Entry>,
    /// The config has no section for the model, so `arguments` are all the keys of its top level.
    arguments_are_top_level: bool,
    /// Whether `--config` was given.
    has_config: bool,
    /// `in_channels`, `num_classes`, `image_size` and `sequence_length`, where the config or `--input` gives them.
    pub data: BTreeMap<&'static str, Entry>,
    /// For the first three of those, the names under which constructors ask for them.
    argument_names: Value,
    inputs: Vec<Input>,
    /// Its value is the optimizer's name or path.
    pub optimizer: Option<Entry>,
    pub optimizer_arguments: Vec<Entry>,
    /// Its value is a list of the names or paths of the losses that are summed.
    pub loss: Option<Entry>,
    pub loss_arguments: Vec<Entry>,
    pub precision: Precision,
    pub checkpointing: Option<Entry>,
    pub ema: bool,
    #[serde(flatten)]
    pub run: RunOptions,
}

pub(crate) struct ResolvedModule {
    pub job: ModuleJob,
    /// The settings of the run that every model has, such as `train.precision` and `train.batch_size`.
    pub settings: Vec<Setting>,
    pub warnings: Vec<String>,
}

impl ModuleJob {
    pub fn check_inputs_are_filled(&self) -> Result<(), String> {
        self.inputs.iter().try_for_each(Input::check_filled)
    }
}

impl ModuleRequest {
    /// Puts `value` in place of `{key}` in the inputs. Returns false if none has it, so that the key is the config's.
    pub fn fill_inputs(&mut self, key: &str, value: &str) -> Result<bool, String> {
        self.inputs.iter_mut().try_fold(false, |is_filled, input| Ok(input.fill(key, value)? || is_filled))
    }

    pub fn resolve(&self) -> Result<ResolvedModule> {
        let loaded = self.load()?;
        let aliases = Aliases::new(&[], &[]);
        let mut reader = collect(&loaded, &self.config, &aliases, None)?;
        reader.occurrences.extend(data::occurrences(&loaded.merged, &aliases));
        reader.occurrences.extend(transforms::image_size(&loaded.file, &reader.occurrences));

        let mut sections = Sections { config: &loaded, aliases: &aliases, reader: &mut reader, origins: Vec::new() };
        let model = sections.of_model(self.target.as_deref());
        let optimizer_keys = sections.entries_of(Section::Optimizer);
        let loss_arguments = sections.entries_of(Section::Loss);
        let origins_in_sections = sections.origins;

        // A key such as `deep_supervision` is not ignored if it is an argument. The report lists those that are.
        let is_about_argument =
            |warning: &str| model.arguments.iter().any(|entry| warning.contains(&format!(": {} ", entry.path)));
        reader.warnings.retain(|warning| model.is_top_level || !is_about_argument(warning));
        let job = ModuleJob {
            target: self.target.clone().or(model.target).ok_or_else(|| no_target(&reader.file))?,
            arguments: model.arguments,
            arguments_are_top_level: model.is_top_level,
            has_config: self.config.file.is_some(),
            data: data::read(&mut reader, &self.inputs)?,
            argument_names: aliases::argument_names().into_iter().collect(),
            inputs: self.inputs.clone(),
            optimizer: training::optimizer(&mut reader)?,
            optimizer_arguments: training::optimizer_arguments(&mut reader, optimizer_keys)?,
            loss: training::loss(&mut reader, self.loss.as_deref())?,
            loss_arguments: loss_arguments.into_iter().filter(|key| self.loss.is_none() || key.is_override).collect(),
            precision: precision::read(&mut reader, true)?,
            checkpointing: training::checkpointing(&mut reader)?,
            ema: reader.get_or_default("train.ema", false, values::boolean_or_decay)?,
            run: self.run.clone(),
        };
        batch_size::read(&mut reader)?;

        // Only the module's own Python can tell whether an override inside its sections is used.
        let is_outside_sections = |entry: &Override| !origins_in_sections.contains(&entry.tree().origin);
        let others: Vec<_> = loaded.overrides.into_iter().filter(is_outside_sections).collect();
        overrides::check_used(&others, &loaded.file, &aliases, &mut reader)?;
        let (settings, mut warnings) = reader.finish();
        if self.takes_starter_config() {
            warnings.push(format!(
                "there is no --config and {} is named like sweep's own model, so it got the keys of sweep's starter \
                 config, which `sweep init` writes; if it is another network, give it a --config of its own",
                job.target
            ));
        }
        Ok(ResolvedModule { job, settings, warnings })
    }

    /// The starter config describes XNet2d, so it stands in for a missing `--config` only for a class of that name.
    fn takes_starter_config(&self) -> bool {
        let is_starter_model = |target: &str| names::class_name(target) == Catalog::built_in().default_name();
        self.config.file.is_none() && self.target.as_deref().is_some_and(is_starter_model)
    }

    fn load(&self) -> Result<OverriddenConfig> {
        if self.config.file.is_some() || self.takes_starter_config() {
            return resolve::load(&self.config, &Catalog::built_in());
        }
        let overrides = overrides::parse(&self.config, "model.depth=4")?;
        OverriddenConfig::new(Node::map(Map::new(), &Origin::StarterConfig), overrides)
    }
}

fn no_target(file: &str) -> ConfigError {
    let problem = format!("the model has no _target_ or class_path in {file}; name it, as in --model lib.nets:UNet");
    ConfigError::at("--model", problem)
}
