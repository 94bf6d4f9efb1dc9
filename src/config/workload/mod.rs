//! Reads the name and the settings of any workload, by the keys that it describes.

mod fields;
mod keys;
mod parse;

use serde_json::Value;
use sweep_engine::WorkloadSpec;
use sweep_engine::description::{IfMissing, Key, ValueKind};

use super::error::{ConfigError, Result};
use super::names::normalize;
use super::occurrence::KeyOccurrence;
use super::reader::Reader;
use super::{Catalog, Request, other_network, values};
pub(super) use keys::WorkloadKeys;

/// Reads `model.name`.
pub(super) fn read_name(reader: &mut Reader, request: &Request, catalog: &Catalog) -> Result<&'static str> {
    let names = catalog.names();
    let choices: Vec<_> = names.iter().map(std::slice::from_ref).collect();
    let file = request.file.as_ref().map(|path| path.display().to_string());
    reader.get_or_default("model.name", catalog.default_name(), |node| {
        let whole_name = normalize(&values::word(node));
        values::choice(&whole_name, node, &choices)
            .or_else(|_| values::choice(&values::class_name(node), node, &choices))
            .map_err(|problem| {
                let class = node.as_text().filter(|name| other_network::is_class_path(name));
                format!("{problem}. {}", other_network::advice(file.as_deref(), class, catalog.default_name()))
            })
    })
}

/// Reads every key of the workload, and has the workload check the result.
pub(super) fn read_spec(reader: &mut Reader, workload: &WorkloadKeys) -> Result<WorkloadSpec> {
    let keys = workload.keys();
    // The keys that a config is expected to set are read first, so that their absence is reported first.
    let (expected, optional): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key.if_missing != IfMissing::UseDefault);
    let mut given = Vec::new();
    for key in expected.into_iter().chain(optional) {
        match (read_key(reader, workload, key)?, &key.if_missing) {
            (Some((value, occurrence)), _) => given.push((value, occurrence)),
            (None, IfMissing::UseDefault) => {}
            (None, IfMissing::Warn(warning)) => reader.warn(format!("{}: {warning}", reader.file)),
            (None, IfMissing::Refuse(problem)) => return Err(ConfigError::at(&reader.file, problem)),
        }
    }

    let mut spec = workload.default_spec.clone();
    for key in keys {
        let given = given.iter().find(|(_, occurrence)| occurrence.key == key.name);
        let value = given.map_or(workload.default_of(key), |(value, _)| value);
        reader.record(key.name, value, given.map(|(_, occurrence)| occurrence));
        set(&mut spec, key, value.clone());
    }
    check(reader, workload, &spec)?;
    Ok(spec)
}

/// The key's value and the place that sets it, or `None` if the key keeps its default.
fn read_key(reader: &mut Reader, workload: &WorkloadKeys, key: &Key) -> Result<Option<(Value, KeyOccurrence)>> {
    if matches!(key.kind, ValueKind::Loss { .. }) {
        return read_loss(reader, workload, key);
    }
    let parsed = reader.get(key.name, |node| parse::value(workload, key, node))?;
    Ok(parsed.map(|parsed| (parsed.value, parsed.occurrence)))
}

/// An unknown loss in a file is only a warning, because losses differ little in memory next to a model's activations.
fn read_loss(reader: &mut Reader, workload: &WorkloadKeys, key: &Key) -> Result<Option<(Value, KeyOccurrence)>> {
    // The outer error is for a value that is not a name at all, and the inner one for a name that is not known.
    let parsed = reader.get(key.name, |node| {
        if values::is_unset(node) || node.as_map().is_some() {
            return Err(format!("must be a name, not {node}"));
        }
        Ok(parse::value(workload, key, node))
    })?;
    let Some(parsed) = parsed else { return Ok(None) };
    match parsed.value {
        Ok(loss) => Ok(Some((loss, parsed.occurrence))),
        Err(problem) if parsed.occurrence.node.origin.is_command_line() => Err(parsed.occurrence.error(&problem)),
        Err(problem) => {
            let default = workload.default_of(key).as_str().unwrap_or("the default");
            reader.warn(parsed.occurrence.warning(&format!("{problem}, and {default} stands in for it")));
            Ok(None)
        }
    }
}

/// Reports a setting that the workload refuses at the place that set it.
fn check(reader: &Reader, workload: &WorkloadKeys, spec: &WorkloadSpec) -> Result<()> {
    let made = workload.catalog.make(spec).map_err(|error| ConfigError::at(&reader.file, error))?;
    // A workload in stock candle has no check of its own.
    let Ok(made) = made.into_tape_workload() else { return Ok(()) };
    made.check().map_err(|invalid| {
        let key = workload.key_of_field(invalid.field).unwrap_or(invalid.field);
        reader.error_about(key, &invalid.problem)
    })
}

fn set(spec: &mut WorkloadSpec, key: &Key, value: Value) {
    *spec.settings.pointer_mut(&key.pointer).expect("WorkloadKeys::new checks each pointer") = value;
}
