//! Walks the sections that sweep reads and lists every place where a known key is set.

use std::iter;

use super::aliases::{Aliases, ENABLED, Meaning, Section};
use super::error::{ConfigError, Result, excerpt};
use super::occurrence::KeyOccurrence;
use super::origin::Origin;
use super::overridden::OverriddenConfig;
use super::overrides::{Override, flag_occurrences};
use super::reader::Reader;
use super::tree::{Map, Node, Value, child_path, dotted};
use super::workload::WorkloadKeys;
use super::{Request, batch_size, limits, names, typos, values};

/// Returns a reader that knows each place in the file, the overrides and the flags that sets a key.
///
/// `workload` is `None` for a user's module, and while a model's name is still to be found. No key is then refused as
/// a typo.
pub(super) fn collect(
    config: &OverriddenConfig,
    request: &Request,
    aliases: &Aliases,
    workload: Option<&WorkloadKeys>,
) -> Result<Reader> {
    let reader = Reader::new(&config.merged, request.file.as_deref());
    let mut collector = Collector { aliases, workload, reader, keys_seen: 0 };
    for tree in iter::once(config.file.clone()).chain(config.overrides.iter().map(Override::tree)) {
        collector.visit_section(Section::Root, &tree, &Position::default())?;
        collector.reader.occurrences.extend(batch_size::occurrences(&tree));
    }
    collector.reader.occurrences.extend(flag_occurrences(request));
    Ok(collector.reader)
}

/// Where a node is in the config.
#[derive(Clone, Default)]
struct Position {
    path: Vec<String>,
    /// Whether this name or one above it is a fallback alias.
    is_fallback: bool,
    /// How many sections were entered. Following a `${...}` replaces the path but keeps this, so that cycles end.
    depth: usize,
}

impl Position {
    fn child(&self, name: &str) -> Self {
        Self { path: child_path(&self.path, name), is_fallback: self.is_fallback, depth: self.depth + 1 }
    }

    fn fallback_if(self, is_fallback: bool) -> Self {
        Self { is_fallback: self.is_fallback || is_fallback, ..self }
    }
}

struct Collector<'a> {
    aliases: &'a Aliases,
    workload: Option<&'a WorkloadKeys>,
    reader: Reader,
    keys_seen: usize,
}

impl Collector<'_> {
    fn visit_section(&mut self, section: Section, node: &Node, position: &Position) -> Result<()> {
        self.count_against_limits(node, position)?;
        let (node, position) = &self.follow_to_section(node, position).unwrap_or_else(|problem| {
            self.warn(node, position, &format!("{problem}, so no key under it is read"));
            (node.clone(), position.clone())
        });
        match &node.value {
            Value::Map(entries) => self.visit_entries(section, entries, position)?,
            Value::List(terms) if section == Section::Loss => {
                let names = terms.iter().filter_map(|term| self.name_of_loss_term(term)).cloned().collect();
                self.add("loss.name", &Node::list(names, &node.origin), position);
            }
            Value::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    if item.as_map().is_some() || section.name_key().is_some() {
                        self.visit_section(section, item, &position.child(&index.to_string()))?;
                    }
                }
            }
            Value::Null | Value::Text(_) => {
                self.refuse_key_joined_to_value(section, node)?;
                if let Some(key) = section.name_key() {
                    self.add(key, node, position);
                }
            }
        }
        Ok(())
    }

    fn visit_entries(&mut self, section: Section, entries: &Map, position: &Position) -> Result<()> {
        if let Some(key) = section.name_key()
            && let Some((name, settings)) = self.name_written_as_key(section, entries)
        {
            self.add(key, &Node::text(name, &settings.origin), position);
            return self.visit_section(section, settings, &position.child(name));
        }
        let is_training_module =
            section == Section::Model && entries.iter().any(|(name, node)| self.aliases.holds_network(name, node));
        for (name, node) in entries {
            if is_training_module && self.aliases.meaning(section, name) == Some(Meaning::Key("model.name")) {
                continue;
            }
            self.visit_entry(section, name, node, position)?;
        }
        self.add_height_and_width(section, entries, position);
        Ok(())
    }

    /// The name and the settings in a section such as `optimizer: {sgd: {lr: 0.1}}`, whose only key is the name.
    fn name_written_as_key<'m>(&self, section: Section, entries: &'m Map) -> Option<(&'m str, &'m Node)> {
        if section == Section::Model || entries.len() != 1 {
            return None;
        }
        let (name, settings) = entries.first()?;
        let is_section_in_file = settings.as_map().is_some() && !settings.origin.is_command_line();
        let is_known_key = self.aliases.look_up(section, name).is_some() || names::is_harmless(name);
        (is_section_in_file && !is_known_key).then_some((name, settings))
    }

    /// A height and a width in one section are a fallback for the image size.
    fn add_height_and_width(&mut self, section: Section, entries: &Map, position: &Position) {
        let find = |meaning| {
            entries.iter().find(|(name, node)| !node.is_null() && self.aliases.meaning(section, name) == Some(meaning))
        };
        if let (Some((name, height)), Some((_, width))) = (find(Meaning::Height), find(Meaning::Width)) {
            let size = Node::list(vec![height.clone(), width.clone()], &height.origin);
            self.add("dataset.image_size", &size, &position.child(name).fallback_if(true));
        }
    }

    fn visit_entry(&mut self, section: Section, name: &str, node: &Node, parent: &Position) -> Result<()> {
        self.count_against_limits(node, parent)?;
        // `train.amp: true` is read as `train: {amp: true}`.
        if let Some((first_name, rest)) = name.split_once('.')
            && self.aliases.look_up(section, first_name).is_some()
        {
            return self.visit_entry(section, first_name, &node.clone().nested_under(&[rest]), parent);
        }

        // A workload's field beats an alias in the model's section. At the top level it is only a fallback.
        let alias = self.aliases.look_up(section, name);
        let may_be_field = section == Section::Model || (section == Section::Root && alias.is_none());
        if may_be_field && let Some(key) = self.workload.and_then(|workload| workload.look_up_field(name)) {
            self.add(key, node, &parent.child(name).fallback_if(section == Section::Root));
            return Ok(());
        }

        let Some(alias) = alias else {
            return self.visit_unknown(section, name, node, parent);
        };
        let position = &parent.child(name).fallback_if(alias.is_fallback);
        match alias.meaning {
            Meaning::Key("train.checkpointing") if node.as_map().is_some() => {
                self.warn(node, position, "is a section, so it is taken to be about saving weights and is ignored");
            }
            Meaning::Key(key) => self.add(key, node, position),
            Meaning::Switch(key) => self.visit_switch(key, node, position)?,
            Meaning::Subsection(subsection) => self.visit_section(subsection, node, position)?,
            Meaning::Wrapper => self.visit_wrapper(section, node, position)?,
            Meaning::NotModelled if !values::is_off(node) => {
                let problem = "changes memory in your trainer, but not in sweep: the figures are without it";
                self.warn(node, position, problem);
            }
            Meaning::NotModelled | Meaning::Height | Meaning::Width => {}
        }
        Ok(())
    }

    /// Wrappers have common names such as `config`, so one that is not a section is ignored without a warning.
    fn visit_wrapper(&mut self, section: Section, node: &Node, position: &Position) -> Result<()> {
        let Ok((node, position)) = self.follow_to_section(node, position) else { return Ok(()) };
        for (name, child) in node.as_map().into_iter().flatten() {
            self.visit_entry(section, name, child, &position)?;
        }
        Ok(())
    }

    fn visit_switch(&mut self, key: &'static str, node: &Node, position: &Position) -> Result<()> {
        // A reference that cannot be followed is reported when the key is read.
        let followed = self.follow_to_section(node, position);
        let (node, position) = &followed.unwrap_or_else(|_| (node.clone(), position.clone()));
        let Some(entries) = node.as_map() else {
            self.add(key, node, position);
            return Ok(());
        };
        let mut has_enabled_key = false;
        for (name, child) in entries {
            self.count_against_limits(child, position)?;
            match self.aliases.meaning(Section::InSwitch, name) {
                Some(Meaning::Key(ENABLED)) => {
                    has_enabled_key = true;
                    self.add(key, child, &position.child(name));
                }
                Some(Meaning::Key(dtype_key)) if key == "train.amp" => {
                    self.add(dtype_key, child, &position.child(name));
                }
                Some(_) => {}
                None => self.visit_unknown(Section::InSwitch, name, child, position)?,
            }
        }
        // In a file, a section such as `ema: {decay: 0.999}` turns the switch on unless it says otherwise.
        if !has_enabled_key && !node.origin.is_command_line() {
            self.add(key, &Node::text("true", &node.origin), &position.clone().fallback_if(true));
        }
        Ok(())
    }

    /// Refuses a key that is a typo. Any other unknown key belongs to the user's trainer.
    fn visit_unknown(&mut self, section: Section, name: &str, node: &Node, parent: &Position) -> Result<()> {
        let Some(workload) = self.workload else { return Ok(()) };
        if names::is_harmless(name) || parent.is_fallback {
            return Ok(());
        }
        let position = parent.child(name);
        let intended_field = match section {
            Section::Model => typos::intended(workload.field_names(), name),
            _ => None,
        };
        if let Some(intended) = intended_field.or_else(|| typos::intended_key(self.aliases, section, name)) {
            let problem = format!("unknown key {}; did you mean {intended}?", dotted(&position.path));
            return Err(ConfigError::at(&node.origin, problem));
        }
        if node.is_null() {
            // YAML reads `{amp:true}` as the key `amp:true` with no value.
            self.refuse_key_joined_to_value(section, &Node::text(name, &node.origin))?;
        } else if matches!(section, Section::Model | Section::Optimizer) && !node.origin.is_command_line() {
            self.warn(node, &position, "is not a setting that sweep has, and is ignored");
        }
        Ok(())
    }

    /// Lists an occurrence of `key`, unless the key belongs to another workload.
    fn add(&mut self, key: &'static str, node: &Node, position: &Position) {
        if let Some(workload) = self.workload
            && !workload.reads(key)
        {
            if key.starts_with("model.") && matches!(node.origin, Origin::File { .. }) {
                self.warn(node, position, &format!("is not a setting of {}, and is ignored", workload.name()));
            }
            return;
        }
        let rank = node.origin.rank(position.is_fallback);
        self.reader.occurrences.push(KeyOccurrence { key, path: position.path.clone(), node: node.clone(), rank });
    }

    fn warn(&mut self, node: &Node, position: &Position, problem: &str) {
        self.reader.warn(format!("{}: {} {problem}", node.origin, dotted(&position.path)));
    }

    fn count_against_limits(&mut self, node: &Node, position: &Position) -> Result<()> {
        self.keys_seen += 1;
        if self.keys_seen > limits::KEYS {
            let problem = format!("the sections that sweep reads have more than {} keys", limits::KEYS);
            return Err(ConfigError::at(&node.origin, problem));
        }
        if position.depth > limits::NESTING {
            let problem = format!("{} is nested more than {} levels deep", dotted(&position.path), limits::NESTING);
            return Err(ConfigError::at(&node.origin, problem));
        }
        Ok(())
    }

    /// If `node` is a `${...}` that refers to a section, that section and its position. Otherwise, `node` itself.
    fn follow_to_section(&mut self, node: &Node, position: &Position) -> Result<(Node, Position), String> {
        let (target, path) = self.reader.interpolator.follow(node, &position.path)?;
        Ok(match target.as_map() {
            Some(_) => (target, Position { path, ..*position }),
            None => (node.clone(), position.clone()),
        })
    }

    /// A term in a list of losses is either a name or a section that holds one.
    fn name_of_loss_term<'n>(&self, term: &'n Node) -> Option<&'n Node> {
        let Some(entries) = term.as_map() else { return Some(term) };
        let is_name_key = |name: &str| self.aliases.meaning(Section::Loss, name) == Some(Meaning::Key("loss.name"));
        entries.iter().find(|(name, _)| is_name_key(name)).map(|(_, node)| node)
    }

    /// To YAML, `amp:true` and `amp=true` are plain text, so the setting would be lost without an error.
    fn refuse_key_joined_to_value(&self, section: Section, node: &Node) -> Result<()> {
        let Some((name, _)) = node.as_text().and_then(|text| text.split_once([':', '=', '：'])) else { return Ok(()) };
        if self.aliases.look_up(section, name).is_none() {
            return Ok(());
        }
        let problem = format!("{node} is text to YAML; write `{}: VALUE`, with a colon and a space", excerpt(name));
        Err(ConfigError::at(&node.origin, problem))
    }
}
