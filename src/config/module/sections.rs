//! Finds the sections of the model, the optimizer and the loss, and lists their keys.

use std::collections::HashSet;

use serde_json::Value;

use super::entry::{Entry, typed};
use crate::config::aliases::{Aliases, Meaning, Section};
use crate::config::interpolate::NodeWithPath;
use crate::config::limits;
use crate::config::merge::merge;
use crate::config::names::{CLASS_PATH_KEYS, class_name};
use crate::config::occurrence::KeyOccurrence;
use crate::config::origin::Origin;
use crate::config::overridden::OverriddenConfig;
use crate::config::reader::Reader;
use crate::config::tree::{Node, child_path};

/// The keys inside a section that hold more of its arguments.
const ARGUMENT_HOLDERS: [&str; 5] = ["init_args", "dict_kwargs", "params", "args", "kwargs"];

pub(super) struct ModelSection {
    /// The class that the section itself names.
    pub target: Option<String>,
    pub arguments: Vec<Entry>,
    /// The config has no section for the model, so the arguments are the keys of its top level.
    pub is_top_level: bool,
}

pub(super) struct Sections<'a> {
    pub config: &'a OverriddenConfig,
    pub aliases: &'a Aliases,
    pub reader: &'a mut Reader,
    /// Where each key that has been listed was written, and each key inside it.
    pub origins: Vec<Origin>,
}

impl Sections<'_> {
    /// `target` is the value of `--model`.
    pub fn of_model(&mut self, target: Option<&str>) -> ModelSection {
        let mut sections = self.find(Section::Model);
        let is_in_file = |(node, path): &NodeWithPath| self.config.file.descendant(path).is_some() && !node.is_null();
        let is_top_level =
            !sections.iter().any(is_in_file) && self.config.file.as_map().is_some_and(|keys| !keys.is_empty());

        // A training module's section often holds that of the network, and `--model` may name either.
        if let Some(target) = target
            && let Some(inner) = sections.iter().find_map(|section| inner_section_of(section, target))
            && sections.iter().all(|(_, path)| *path != inner.1)
        {
            sections = vec![inner];
        }
        let mut keys = if is_top_level { self.top_level_keys() } else { Vec::new() };
        self.origins.extend(keys.iter().flat_map(|(node, _)| origins_inside(node)));
        for section in &sections {
            self.add_keys(section, &mut keys);
        }
        let arguments = self.entries(keys);
        let class_entry = CLASS_PATH_KEYS.iter().find_map(|key| arguments.iter().find(|entry| entry.name == *key));
        let target = class_entry.and_then(|entry| entry.value.as_str()).map(Into::into);
        ModelSection { target, arguments, is_top_level }
    }

    pub fn entries_of(&mut self, wanted: Section) -> Vec<Entry> {
        let mut keys = Vec::new();
        for section in self.find(wanted) {
            self.add_keys(&section, &mut keys);
        }
        self.entries(keys)
    }

    /// Every outermost section of this kind. A config may have several, such as `model` and `model_params`.
    fn find(&mut self, wanted: Section) -> Vec<NodeWithPath> {
        let mut found = Vec::new();
        let mut pending = vec![(Section::Root, (self.config.merged.clone(), Vec::new()))];
        // References can lead in a circle, so the search is bounded.
        for _ in 0..limits::KEYS {
            let Some((section, (node, path))) = pending.pop() else { break };
            for (name, child) in node.as_map().into_iter().flatten() {
                let inner = match self.aliases.meaning(section, name) {
                    Some(Meaning::Subsection(inner)) => inner,
                    Some(Meaning::Wrapper) => section,
                    _ => continue,
                };
                match self.follow_to_section(child, &child_path(&path, name)) {
                    Some(child) if inner == wanted => found.push(child),
                    Some(child) => pending.push((inner, child)),
                    None => {}
                }
            }
        }
        found
    }

    fn follow_to_section(&mut self, node: &Node, path: &[String]) -> Option<NodeWithPath> {
        self.reader.interpolator.follow(node, path).ok().filter(|(node, _)| node.as_map().is_some())
    }

    /// The file's keys that are no sections of sweep's, at the top level or else among the settings of the run.
    fn top_level_keys(&mut self) -> Vec<NodeWithPath> {
        let places = [vec![(self.config.merged.clone(), Vec::new())], self.find(Section::Train)].concat();
        let is_section = |name: &str| matches!(self.aliases.meaning(Section::Root, name), Some(Meaning::Subsection(_)));
        let mut keys: Vec<NodeWithPath> = Vec::new();
        let mut names = HashSet::new();
        for (section, section_path) in &places {
            for (name, node) in section.as_map().into_iter().flatten() {
                let path = child_path(section_path, name);
                if !is_section(name) && self.config.file.descendant(&path).is_some() && names.insert(name) {
                    keys.push((node.clone(), path));
                }
            }
        }
        keys
    }

    /// Adds the section's keys to `keys`. Of two with one name, that of the higher rank stays, or else the later.
    fn add_keys(&mut self, (section, section_path): &NodeWithPath, keys: &mut Vec<NodeWithPath>) {
        for (name, node) in section.as_map().into_iter().flatten() {
            let path = child_path(section_path, name);
            let holder = ARGUMENT_HOLDERS.contains(&&**name).then(|| self.follow_to_section(node, &path)).flatten();
            let new_keys = match holder {
                Some((holder, path)) => {
                    let entries = holder.as_map().into_iter().flatten();
                    entries.map(|(name, node)| (node.clone(), child_path(&path, name))).collect()
                }
                None => vec![(node.clone(), path)],
            };
            for (node, path) in new_keys {
                self.origins.extend(origins_inside(&node));
                match keys.iter_mut().find(|(_, other)| other.last() == path.last()) {
                    Some(earlier) if earlier.0.origin.rank(false) > node.origin.rank(false) => {}
                    Some(earlier) => *earlier = (merged(&earlier.0, node), path),
                    None => keys.push((node, path)),
                }
            }
        }
    }

    /// In the order in which they were written.
    fn entries(&mut self, mut keys: Vec<NodeWithPath>) -> Vec<Entry> {
        keys.sort_by_key(|(node, _)| node.origin.clone());
        keys.iter().map(|(node, path)| self.entry(node, path)).collect()
    }

    fn entry(&mut self, node: &Node, path: &[String]) -> Entry {
        let name = path.last().map_or("", String::as_str);
        let (value, problem) = match self.reader.interpolator.resolve(node, path) {
            Ok(resolved) => (typed(&resolved), None),
            Err(problem) => (Value::Null, Some(problem)),
        };
        let is_only_on_command_line = node.origin.is_command_line() && self.config.file.descendant(path).is_none();
        let is_varied = origins_inside(node).iter().any(|origin| origin.is_swept());
        let is_setting = |found: &KeyOccurrence| {
            found.path.starts_with(path) && !found.key.starts_with("dataset.") && found.key != "model.name"
        };
        Entry {
            problem,
            must_be_used: is_only_on_command_line || is_varied,
            is_for_training: self.reader.occurrences.iter().any(is_setting),
            ..Entry::new(name, path, &node.origin, value)
        }
    }
}

/// The section, at any depth in this one, whose class has the name that `target` ends in.
fn inner_section_of((node, path): &NodeWithPath, target: &str) -> Option<NodeWithPath> {
    let own_class = CLASS_PATH_KEYS.iter().find_map(|key| node.child(key)?.as_text());
    if own_class.is_some_and(|class| class_name(class) == class_name(target)) {
        return Some((node.clone(), path.clone()));
    }
    let mut children = node.as_map()?.iter();
    children.find_map(|(name, child)| inner_section_of(&(child.clone(), child_path(path, name)), target))
}

/// The origin of a node, and those of the keys inside it.
fn origins_inside(node: &Node) -> Vec<Origin> {
    let inner = node.as_map().into_iter().flatten().flat_map(|(_, child)| origins_inside(child));
    std::iter::once(node.origin.clone()).chain(inner).collect()
}

/// A merge fails only if references make it too large. The newer value then stands alone.
fn merged(older: &Node, newer: Node) -> Node {
    let (mut both, mut values_left) = (older.clone(), limits::VALUES);
    merge(&mut both, &newer, &mut values_left).map_or(newer, |()| both)
}
