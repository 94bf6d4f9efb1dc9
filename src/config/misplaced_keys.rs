//! Warns of a setting that changes memory, is written where sweep does not read it, and is set nowhere else.

use std::collections::HashSet;

use super::aliases::{Aliases, Meaning, Section};
use super::names::normalize;
use super::occurrence::KeyOccurrence;
use super::tree::{Node, dotted};
use super::workload::WorkloadKeys;
use super::{precision, values};

/// A section whose name starts with one of these is not about the train step.
const UNRELATED_PREFIXES: &[&str] = &[
    "aug", "callback", "deploy", "eval", "export", "hydra", "infer", "log", "metric", "predict", "sched", "test",
    "val", "wandb",
];
const KEYS_WITHOUT_WARNING: [&str; 3] = ["model.name", "optimizer.lr", "optimizer.weight_decay"];

pub(super) fn warnings(
    file: &Node,
    occurrences: &[KeyOccurrence],
    aliases: &Aliases,
    workload: &WorkloadKeys,
) -> Vec<String> {
    let mut handled_keys: HashSet<_> = occurrences.iter().map(|occurrence| occurrence.key).collect();
    if precision::SWITCH_KEYS.iter().any(|key| handled_keys.contains(key)) {
        handled_keys.extend(precision::SWITCH_KEYS);
    }
    let mut finder = Finder { aliases, workload, handled_keys, warnings: Vec::new() };
    finder.visit(file, &mut Vec::new());
    finder.warnings
}

struct Finder<'a> {
    aliases: &'a Aliases,
    workload: &'a WorkloadKeys,
    /// Keys that are set where sweep reads them, or that already have a warning.
    handled_keys: HashSet<&'static str>,
    warnings: Vec<String>,
}

impl Finder<'_> {
    fn visit(&mut self, node: &Node, path: &mut Vec<String>) {
        for (name, child) in node.as_map().into_iter().flatten() {
            let normalized = normalize(name);
            if UNRELATED_PREFIXES.iter().any(|prefix| normalized.starts_with(prefix)) {
                continue;
            }
            path.push(name.to_string());
            if child.as_map().is_some() {
                self.visit(child, path);
            } else if let Some(key) = self.unhandled_key(name).filter(|_| !values::is_off(child)) {
                self.handled_keys.insert(key);
                let (origin, path) = (&child.origin, dotted(path));
                self.warnings.push(format!("{origin}: {path} is ignored; if it means {key}, pass --set {key}=VALUE"));
            }
            path.pop();
        }
    }

    /// The key that `name` would set in the model's section, if its being ignored deserves a warning.
    fn unhandled_key(&self, name: &str) -> Option<&'static str> {
        let alias = self.aliases.look_up(Section::Model, name).filter(|alias| !alias.is_fallback)?;
        let key = match alias.meaning {
            Meaning::Key(key) | Meaning::Switch(key) => key,
            Meaning::Subsection(Section::Optimizer) => "optimizer.name",
            _ => return None,
        };
        let matters = self.workload.reads(key) && !KEYS_WITHOUT_WARNING.contains(&key);
        (matters && !self.handled_keys.contains(key)).then_some(key)
    }
}
