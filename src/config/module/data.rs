//! What the config and `--input` say about one sample: its channels, its classes, and its size or length.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Entry, Input};
use crate::config::aliases::{Aliases, Meaning, Section};
use crate::config::error::Result;
use crate::config::names::is_among;
use crate::config::occurrence::KeyOccurrence;
use crate::config::origin::Origin;
use crate::config::reader::Reader;
use crate::config::tree::{Node, child_path};
use crate::config::{limits, values};

const IMAGE_SIZE: &str = "dataset.image_size";
const SEQUENCE_LENGTH: &str = "dataset.sequence_length";
const LENGTH_NAMES: &str = "sequence_length seq_len seq_length max_seq_len max_seq_length max_sequence_length \
    max_length max_len block_size context_length";
/// The longest sequence that a model takes. It counts if the config has no other length.
const CONTEXT_NAMES: &str = "n_positions n_ctx max_position_embeddings";

type Parse = fn(&Node) -> Result<Value, String>;

/// The places that set a key which no built-in model has: the sequence's length, or a volume's patch size.
pub(super) fn occurrences(root: &Node, aliases: &Aliases) -> Vec<KeyOccurrence> {
    let mut found = Vec::new();
    find_occurrences(root, Section::Root, &[], aliases, &mut found);
    let has_own_length = found.iter().any(|(is_context, found)| found.key == SEQUENCE_LENGTH && !is_context);
    let counts = |is_context: bool| !(is_context && has_own_length);
    found.into_iter().filter_map(|(is_context, occurrence)| counts(is_context).then_some(occurrence)).collect()
}

/// Adds each occurrence to `found`, and with it whether it is the model's limit and not the data's length.
fn find_occurrences(
    node: &Node,
    section: Section,
    section_path: &[String],
    aliases: &Aliases,
    found: &mut Vec<(bool, KeyOccurrence)>,
) {
    for (name, child) in node.as_map().into_iter().flatten() {
        let path = child_path(section_path, name);
        let is_in_model = section == Section::Model;
        let (key, is_context) = match aliases.meaning(section, name) {
            Some(Meaning::Subsection(inner @ (Section::Data | Section::Train | Section::Model))) => {
                find_occurrences(child, inner, &path, aliases, found);
                continue;
            }
            Some(Meaning::Wrapper) => {
                find_occurrences(child, section, &path, aliases, found);
                continue;
            }
            // In a model's section, or as a single number, `patch_size` is the size of a vision transformer's token.
            None if is_among(name, "patch_size") && !is_in_model && child.as_list().is_some() => (IMAGE_SIZE, false),
            None if is_among(name, LENGTH_NAMES) => (SEQUENCE_LENGTH, is_in_model),
            None if is_among(name, CONTEXT_NAMES) => (SEQUENCE_LENGTH, true),
            _ => continue,
        };
        let rank = child.origin.rank(key == IMAGE_SIZE || is_context);
        found.push((is_context, KeyOccurrence { key, path, node: child.clone(), rank }));
    }
}

pub(super) fn read(reader: &mut Reader, inputs: &[Input]) -> Result<BTreeMap<&'static str, Entry>> {
    let count = |node: &Node| values::whole_number(node, 0..=limits::WHOLE_NUMBER_FIELD).map(|count| json!(count));
    let length = |node: &Node| values::whole_number(node, 1..=u32::MAX as usize).map(|length| json!(length));
    let keys: [(&str, Parse); 4] = [
        ("dataset.in_channels", length),
        ("dataset.num_classes", count),
        (IMAGE_SIZE, image_size),
        (SEQUENCE_LENGTH, length),
    ];
    let mut data = BTreeMap::new();
    for (key, parse) in keys {
        let parsed = match reader.get(key, parse) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => continue,
            // A model of images has no use for the length, so a doubtful one must not stop it.
            Err(error) if key == SEQUENCE_LENGTH && !reader.is_on_command_line(key) => {
                reader.warn(error.to_string());
                continue;
            }
            Err(error) => return Err(error),
        };
        let is_shape = key == IMAGE_SIZE || key == SEQUENCE_LENGTH;
        let is_argument = parsed.occurrence.path[0] == "model";
        if is_shape && !inputs.is_empty() && parsed.occurrence.node.origin.is_command_line() && !is_argument {
            return Err(parsed.occurrence.error("has no effect beside --input, which gives the shape; leave one out"));
        }
        data.insert(key.trim_start_matches("dataset."), Entry::of_setting(&parsed.occurrence, parsed.value));
    }

    if let Some((channels, size)) = inputs.first().and_then(Input::as_image) {
        for (name, value) in [("in_channels", json!(channels)), ("image_size", json!(size))] {
            let path = data.get(name).map_or_else(|| format!("dataset.{name}"), |entry| entry.path.clone());
            data.insert(name, Entry::new(name, &[path], &Origin::Flag("--input"), value));
        }
    }
    Ok(data)
}

/// The sides of an image or a volume. A single number is kept as it is, since only the module tells whether it stands
/// for two sides or three.
fn image_size(node: &Node) -> Result<Value, String> {
    let side = |node: &Node| values::whole_number(node, 1..=limits::IMAGE_DIMENSION);
    if let Ok(side) = side(node) {
        return Ok(json!(side));
    }
    match values::sides(node) {
        Ok(sides) if sides.len() == 3 => Ok(json!(values::each_entry(&sides, side)?)),
        _ => Ok(json!(values::image_size(node)?)),
    }
}
