//! Turns the value of a workload's key into the JSON that the workload is deserialized from.
//!
//! Each error is worded to follow the key's name.

use serde_json::{Value, json};
use sweep_engine::description::{Key, ValueKind};

use super::WorkloadKeys;
use crate::config::names::normalize;
use crate::config::tree::Node;
use crate::config::{limits, values};

pub(super) fn value(workload: &WorkloadKeys, key: &Key, node: &Node) -> Result<Value, String> {
    Ok(match key.kind {
        ValueKind::SameTypeAsDefault => accepted_by_workload(workload, key, node)?,
        ValueKind::Boolean => json!(values::boolean(node)?),
        ValueKind::Number => json!(values::number(node)?),
        ValueKind::WholeNumber { min, max } => json!(values::whole_number(node, min..=max)?),
        ValueKind::WholeNumberPerStage { min, max, max_stages } => {
            let items = values::list(node)?;
            if items.len() > max_stages {
                return Err(format!("has {} entries; a model has at most {max_stages} stages", items.len()));
            }
            json!(values::each_entry(&items, |item| values::whole_number(item, min..=max))?)
        }
        ValueKind::Word => json!(values::name(node)?),
        ValueKind::Choice(choices) => json!(values::choice(&normalize(&values::word(node)), node, choices)?),
        ValueKind::ImageSize => json!(values::image_size(node)?),
        ValueKind::Loss { choices, abbreviations } => {
            json!(values::choice(&loss_name(node, abbreviations), node, choices)?)
        }
    })
}

/// The names of the loss's terms, joined into one normalized name without the word "loss".
fn loss_name(node: &Node, abbreviations: &[(&str, &str)]) -> String {
    let joined: String = node.items().iter().map(values::class_name).collect();
    let mut name = joined.replace("loss", "");
    for (long, short) in abbreviations {
        name = name.replace(long, short);
    }
    name
}

/// Parses by the type of the key's default, and lets serde decide whether the field takes the result.
fn accepted_by_workload(workload: &WorkloadKeys, key: &Key, node: &Node) -> Result<Value, String> {
    let value = match workload.default_of(key) {
        Value::Array(size) if key.name == "dataset.image_size" && size.len() == 2 => json!(values::image_size(node)?),
        default => with_type_of(default, node)?,
    };
    let try_value = |value: Value| {
        let mut spec = workload.default_spec.clone();
        super::set(&mut spec, key, value.clone());
        workload.catalog.make(&spec).map(|_| value)
    };
    let error = match try_value(value.clone()) {
        Ok(value) => return Ok(value),
        Err(error) => error.to_string().replace('`', ""),
    };
    // An enum's variants are usually in lower case, whatever case the user wrote.
    if let Some(word) = value.as_str()
        && let Ok(value) = try_value(json!(word.to_lowercase()))
    {
        return Ok(value);
    }
    // serde's messages end in ", expected" and what the type takes.
    let expected = error.rsplit_once(", expected ").map_or(&*error, |(_, expected)| expected);
    Err(format!("is {node}, but {} takes {expected}", workload.name()))
}

/// A value of the same type as `example`.
fn with_type_of(example: &Value, node: &Node) -> Result<Value, String> {
    match example {
        Value::Bool(_) => values::boolean(node).map(Value::from),
        Value::Number(example) if example.is_f64() => values::number(node).map(Value::from),
        // The default does not show whether an integer may be negative, so that is left to serde.
        Value::Number(_) if values::word(node).starts_with('-') => any_number(node),
        Value::Number(_) => whole_number(node),
        Value::String(_) => values::text(node).map(Value::from),
        Value::Array(examples) => list_of(examples.first().unwrap_or(&Value::Null), node),
        // An option that is `None` by default does not show its type, so the value's own form decides.
        _ if node.as_list().is_some() => list_of(&Value::Null, node),
        _ => any_number(node)
            .or_else(|_| values::boolean(node).map(Value::from))
            .or_else(|_| values::text(node).map(Value::from)),
    }
}

fn list_of(example: &Value, node: &Node) -> Result<Value, String> {
    let items = values::list(node)?;
    values::each_entry(&items, |item| with_type_of(example, item)).map(Value::Array)
}

/// The errors leave out the range, since it is sweep's own and the workload's is usually narrower.
fn whole_number(node: &Node) -> Result<Value, String> {
    const MAX: usize = limits::WHOLE_NUMBER_FIELD;
    values::whole_number(node, 0..=MAX).map(Value::from).map_err(|problem| match values::number(node) {
        Ok(number) if number > MAX as f64 => format!("is {node}, which is too large"),
        _ => problem.replace(&format!(" from 0 to {MAX}"), ""),
    })
}

/// A number without a fraction becomes a JSON integer, which serde takes for both integers and floats.
fn any_number(node: &Node) -> Result<Value, String> {
    let number = values::number(node)?;
    if let Ok(whole) = whole_number(node) {
        return Ok(whole);
    }
    let integer = number as i32;
    Ok(if f64::from(integer) == number { json!(integer) } else { json!(number) })
}
