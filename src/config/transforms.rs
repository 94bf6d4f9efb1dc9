//! Finds the image size of a config that has it only in the transforms of its training data.

use super::names::{CLASS_KEYS, class_name, has_word, is_about_evaluation, is_among, is_disabled};
use super::occurrence::KeyOccurrence;
use super::origin::Rank;
use super::tree::{Node, child_path};
use super::values;

const KEY: &str = "dataset.image_size";
const PIPELINE_WORDS: &str = "transform transforms pipeline aug augs augment augmentation augmentations preprocessing";
const SIZE_KEYS: &str = "crop_size size target_size output_size image_size img_size roi_size spatial_size patch_shape";

/// The size that the last crop or resize gives. There is none if `occurrences` has another from the file.
pub(super) fn image_size(file: &Node, occurrences: &[KeyOccurrence]) -> Option<KeyOccurrence> {
    if occurrences.iter().any(|found| found.key == KEY && !found.node.origin.is_command_line()) {
        return None;
    }
    let mut steps = Vec::new();
    find_steps(file, &[], &mut steps);
    let (mut path, step) = steps.pop()?;
    let step = ["init_args", "params", "args"].iter().find_map(|name| step.child(name)).unwrap_or(step);
    let node = match step.as_map()?.iter().find(|(name, _)| is_among(name, SIZE_KEYS)) {
        Some((name, size)) => {
            path.push(name.to_string());
            size.clone()
        }
        None => Node::list(vec![step.child("height")?.clone(), step.child("width")?.clone()], &step.origin),
    };
    Some(KeyOccurrence { key: KEY, path, node, rank: Rank::Fallback })
}

/// Adds each step that crops, resizes or cuts patches, in the order of the file.
fn find_steps<'a>(node: &'a Node, path: &[String], steps: &mut Vec<(Vec<String>, &'a Node)>) {
    for (index, item) in node.as_list().into_iter().flatten().enumerate().filter(|(_, item)| item.as_map().is_some()) {
        find_steps(item, &child_path(path, &index.to_string()), steps);
    }
    let Some(entries) = node.as_map() else { return };
    let value_of = |names| entries.iter().find(|(name, _)| is_among(name, names)).map(|(_, value)| value);
    let (own_name, class) = (path.last().map_or("", String::as_str), value_of(CLASS_KEYS).and_then(Node::as_text));
    let is_in_pipeline = path.iter().any(|name| has_word(name, PIPELINE_WORDS));
    let cuts_patches = value_of("patch_shape").is_some();
    let is_step = cuts_patches
        || is_among(own_name, "crop")
        || (is_in_pipeline && (sets_size(own_name) || class.is_some_and(sets_size)));
    if is_step && !value_of("enabled enable").is_some_and(values::is_off) {
        steps.push((path.to_vec(), node));
        return;
    }
    for (name, child) in entries.iter().filter(|(name, _)| !is_disabled(name) && !is_about_evaluation(name)) {
        find_steps(child, &child_path(path, name), steps);
    }
}

fn sets_size(class: &str) -> bool {
    let class = class_name(class);
    class.contains("crop") || class.contains("resize")
}
