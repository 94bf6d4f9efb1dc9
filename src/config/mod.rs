//! Turns flags and YAML into a resolved config, with the source of every value.
//!
//! [`resolve`](mod@resolve) has the steps:
//!
//! 1. [`includes`] reads the files into one [`tree`], and [`overridden`] applies each `--set` to it.
//! 2. [`collect`] lists each place in those trees that sets a key. The keys' names come from [`aliases`], which joins
//!    those that every workload has with those that a workload describes.
//! 3. [`reader`] picks the value that wins for each key. Only then is it interpolated and parsed, so that nothing in
//!    an ignored key can stop a sweep.
//! 4. [`workload`], [`precision`] and [`optimizer`] ask the reader for their keys.

mod aliases;
mod batch_size;
mod catalog;
mod collect;
pub(crate) mod edit;
mod error;
mod hydra;
mod includes;
mod interpolate;
pub(crate) mod job;
mod limits;
pub(crate) mod maximize;
mod merge;
mod misplaced_keys;
pub(crate) mod module;
mod names;
mod occurrence;
mod optimizer;
mod origin;
mod other_network;
mod overridden;
mod overrides;
mod precision;
pub(crate) mod public;
mod reader;
mod resolve;
#[cfg(test)]
mod tests;
mod text;
mod transforms;
mod tree;
mod typos;
mod values;
pub(crate) mod vary;
mod workload;
mod yaml;

use std::path::PathBuf;

use serde_json::Value;
use sweep_engine::{Optimizer, Precision, TrialPlan, WorkloadSpec};

pub(crate) use batch_size::OwnBatch;
pub(crate) use catalog::Catalog;
pub(crate) use error::ConfigError;
pub(crate) use limits::BATCH as LARGEST_BATCH;
pub(crate) use resolve::{resolve, starter_config};
pub(crate) use text::decode as decode_text;

/// What the command line says about the config.
#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    /// `None` takes the [`starter_config`].
    pub file: Option<PathBuf>,
    /// Each `KEY=VALUE` of `--set`, in order.
    pub set: Vec<String>,
    /// Each `KEY=VALUE` of one `--vary` variant. These override the flags and `--set`.
    pub vary: Vec<String>,
    /// The `KEY=VALUE` that `--maximize` is trying. It overrides everything else.
    pub maximized: Option<String>,
    pub image_size: Option<[usize; 2]>,
    pub amp: Option<bool>,
    pub precision: Option<Precision>,
}

/// What a trial trains, and how.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub spec: WorkloadSpec,
    pub precision: Precision,
    pub optimizer: Optimizer,
    pub checkpointing: bool,
    pub ema: bool,
}

impl Config {
    /// A plan at batch 1, with only what a config can set. Flags add the rest.
    pub fn plan(&self) -> TrialPlan {
        let mut plan = TrialPlan::new(1, self.precision, self.optimizer);
        plan.checkpointing = self.checkpointing;
        plan.ema = self.ema;
        plan
    }
}

/// One resolved key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    /// The key's own name, such as `train.amp`, whichever alias was written.
    pub key: &'static str,
    pub value: Value,
    /// `default`, `starter config`, a file and line such as `train.yaml:14`, or a flag.
    pub source: String,
}

impl Setting {
    /// The source of a key that nothing sets.
    const DEFAULT_SOURCE: &str = "default";

    pub fn is_set_by_user(&self) -> bool {
        self.source != Self::DEFAULT_SOURCE && self.source != origin::Origin::StarterConfig.to_string()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resolved {
    pub config: Config,
    /// Every resolved key, in a fixed order.
    pub settings: Vec<Setting>,
    pub warnings: Vec<String>,
}

/// Nests each value under the section of its key. The settings of a built-in model, read in this form as a config
/// file, resolve to the same config.
pub(crate) fn nested_by_section<'a>(values: impl Iterator<Item = (&'a str, &'a Value)>) -> Value {
    let mut config = Value::Null;
    for (key, value) in values {
        let (section, name) = key.split_once('.').expect("every key is in a section");
        config[section][name] = value.clone();
    }
    config
}
