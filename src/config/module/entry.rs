//! One key of the config as Python gets it: with a typed value, and with its place for messages.

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::names::{CLASS_KEYS, is_disabled};
use crate::config::occurrence::KeyOccurrence;
use crate::config::origin::Origin;
use crate::config::tree::{self, Node};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Entry {
    pub name: String,
    /// Such as `model.init_args.depth`.
    pub path: String,
    /// A file and line, or a flag.
    pub source: String,
    pub value: Value,
    /// Why the key has no value, such as a reference that leads nowhere.
    /// That is an error only if the key is needed.
    pub problem: Option<String>,
    /// Whether it comes from the command line.
    pub is_override: bool,
    /// It is an error if no parameter takes this key. That holds if only the command line has it, or if it is varied.
    pub must_be_used: bool,
    /// sweep reads it as a setting of the run, such as the learning rate.
    pub is_for_training: bool,
    /// It says which class its section describes, so only a parameter of this very name takes it.
    pub names_class: bool,
    /// It is commented out, as `#depth` is, or is one of Hydra's own keys, so no parameter takes it.
    pub is_disabled: bool,
}

impl Entry {
    pub(super) fn new(name: &str, path: &[String], origin: &Origin, value: Value) -> Self {
        Self {
            name: name.into(),
            path: path.join("."),
            source: origin.to_string(),
            value,
            problem: None,
            is_override: origin.is_command_line(),
            must_be_used: false,
            is_for_training: false,
            names_class: name == "arch" || CLASS_KEYS.split(' ').any(|key| key == name),
            is_disabled: name.starts_with('_') || is_disabled(name),
        }
    }

    /// A value that the reader has found under one of a key's names.
    pub(super) fn of_setting(occurrence: &KeyOccurrence, value: impl Serialize) -> Self {
        let name = occurrence.key.rsplit('.').next().unwrap_or_default();
        Self { is_for_training: true, ..Self::new(name, &occurrence.path, &occurrence.node.origin, json!(value)) }
    }
}

/// The value with the types that YAML gives it.
pub(super) fn typed(node: &Node) -> Value {
    match &node.value {
        tree::Value::Null => Value::Null,
        tree::Value::Text(text) if node.is_quoted => json!(**text),
        tree::Value::Text(text) => plain_scalar(text),
        tree::Value::List(items) => items.iter().map(typed).collect(),
        tree::Value::Map(entries) => entries.iter().map(|(name, child)| (name.to_string(), typed(child))).collect(),
    }
}

/// As in Hydra, `1e-4` is a number. `None` is null, since it is never meant as text.
fn plain_scalar(text: &str) -> Value {
    match text {
        "null" | "None" => Value::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => json!(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => json!(false),
        // JSON has no infinity, so Python is told to make one.
        ".inf" | "+.inf" | "-.inf" | ".nan" => json!({"_target_": "builtins.float", "_args_": [text.replace('.', "")]}),
        _ => number(text).unwrap_or_else(|| json!(text)),
    }
}

fn number(text: &str) -> Option<Value> {
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |rest| (-1, rest));
    if !unsigned.starts_with(|letter: char| letter.is_ascii_digit() || letter == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    let (radix, whole) = match digits.split_at_checked(2) {
        Some(("0x", rest)) => (16, rest),
        Some(("0b", rest)) => (2, rest),
        _ if digits.starts_with('0') => (8, digits.as_str()),
        _ => (10, digits.as_str()),
    };
    if let Ok(integer) = i64::from_str_radix(whole, radix) {
        return Some(json!(sign * integer));
    }
    let float = digits.parse::<f64>().ok().filter(|float| float.is_finite() && digits.contains(['.', 'e', 'E']))?;
    Some(json!(sign as f64 * float))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::yaml;

    #[test]
    fn a_value_has_the_type_that_yaml_gives_it() {
        let text = r#"[3, "3", -1_000, 0x10, 010, 09, 1e-4, 2.0, .5, on, "on", None, ~, 3d, 1.2.3, inf, {a: [false]}]"#;
        let node = yaml::parse_standalone(text, &Origin::StarterConfig).unwrap();
        let expected = json!([
            3, "3", -1000, 16, 8, "09", 1e-4, 2.0, 0.5, true, "on", null, null, "3d", "1.2.3", "inf", {"a": [false]}
        ]);
        assert_eq!(typed(&node), expected);
    }

    #[test]
    fn a_key_that_is_no_argument_is_marked() {
        let marks = |name| {
            let entry = Entry::new(name, &[], &Origin::Maximize, Value::Null);
            (entry.names_class, entry.is_disabled)
        };
        assert_eq!(["name", "class_path", "arch"].map(marks), [(true, false); 3]);
        assert_eq!(["#depth", "_depth", "// depth", "_partial_"].map(marks), [(false, true); 4]);
        assert_eq!(["_target_", "depth"].map(marks), [(true, true), (false, false)]);
    }
}
