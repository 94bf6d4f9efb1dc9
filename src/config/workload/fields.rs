//! The description of a workload that gives none of its own: each serde field is a key.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::{Value, json};
use sweep_engine::WorkloadSpec;
use sweep_engine::description::{ConfigDescription, Key, ValueKind};

use crate::config::error::{ConfigError, Result};
use crate::config::names::is_among;

/// Fields with these names describe the data. They are keys under `dataset`, with every alias of those keys.
const DATASET_FIELDS: [&str; 3] = ["image_size", "in_channels", "num_classes"];

/// Common names of fields, and the names that transformer configs use for them.
const FIELD_ALIASES: &[(&str, &str)] = &[
    ("width", "n_embd d_model hidden_size embed_dim"),
    ("heads", "n_head n_heads num_heads num_attention_heads"),
    ("length", "block_size seq_len seq_length sequence_length context_length n_positions max_seq_len"),
    ("depth", "n_layer n_layers num_layers num_hidden_layers"),
];

/// Leaves out the fields that [`check`] refuses.
pub(super) fn describe(defaults: &WorkloadSpec) -> ConfigDescription {
    let mut keys = Vec::new();
    let mut starter_config = format!("model:\n  name: {}\n", json!(defaults.name));
    for (name, default) in fields(defaults).filter(|(name, default)| can_be_key(name, default)) {
        keys.push(key(name));
        starter_config += &format!("  {name}: {default}\n");
    }
    starter_config += "\ntrain:\n  precision: f32  # f32, f16 or bf16\n";
    starter_config += "\noptimizer:\n  name: adamw  # adamw, adam or sgd; what is left out takes PyTorch's default\n";
    ConfigDescription { keys, starter_config, set_example: "train.precision=bf16".into() }
}

pub(super) fn check(defaults: &WorkloadSpec) -> Result<()> {
    let Some((name, _)) = fields(defaults).find(|(name, default)| !can_be_key(name, default)) else { return Ok(()) };
    Err(ConfigError::at(&defaults.name, format!("the field {name} cannot be a config key; flatten or rename it")))
}

/// The field that `name` is another name for.
pub(super) fn field_with_alias(name: &str) -> Option<&'static str> {
    FIELD_ALIASES.iter().find(|(_, aliases)| is_among(name, aliases)).map(|&(field, _)| field)
}

fn fields(spec: &WorkloadSpec) -> impl Iterator<Item = (&String, &Value)> {
    spec.settings.as_object().into_iter().flatten()
}

/// `model.name` already chooses the workload.
fn can_be_key(name: &str, default: &Value) -> bool {
    !default.is_object() && name != "name"
}

fn key(field: &str) -> Key {
    let section = if DATASET_FIELDS.contains(&field) { "dataset" } else { "model" };
    let escaped = field.replace('~', "~0").replace('/', "~1");
    Key::new(intern(format!("{section}.{field}")), format!("/{escaped}"), ValueKind::SameTypeAsDefault)
}

/// Gives a key's name the static lifetime that all other keys have. Each distinct name is leaked once.
fn intern(name: String) -> &'static str {
    static INTERNED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut interned = INTERNED.lock().expect("no holder panics");
    let name = interned.get(&*name).copied().unwrap_or_else(|| name.leak());
    interned.insert(name);
    name
}
