//! Looks up what a name means in a section. Case and punctuation do not count: `imgSize` is `img_size`.

mod table;

use std::collections::HashMap;
use std::sync::LazyLock;

use sweep_engine::description::Key;

use super::names::{is_disabled, normalize};
use super::tree::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Section {
    /// The top level of the config.
    Root,
    Data,
    Model,
    Train,
    Optimizer,
    /// MMEngine's `optim_wrapper`, which holds the optimizer and says whether AMP is on.
    OptimWrapper,
    Loss,
    /// The inside of a [`Meaning::Switch`] that is written as a section.
    InSwitch,
}

impl Section {
    /// The key that is set by a plain value in place of the section, as in `optimizer: adam`.
    pub fn name_key(self) -> Option<&'static str> {
        match self {
            Self::Model => Some("model.name"),
            Self::Optimizer => Some("optimizer.name"),
            Self::Loss => Some("loss.name"),
            Self::Root | Self::Data | Self::Train | Self::OptimWrapper | Self::InSwitch => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    Key(&'static str),
    /// A key that may also be written as a section, as in `amp: {enabled: true, dtype: bf16}`.
    Switch(&'static str),
    Subsection(Section),
    /// Holds more keys of the section that it is in, as `init_args` does.
    Wrapper,
    /// The image's height, which counts only if a `Width` is in the same section.
    Height,
    Width,
    /// Changes a trainer's memory in a way that sweep does not reproduce.
    NotModelled,
}

/// The key that turns a [`Meaning::Switch`] on from inside its section.
pub(super) const ENABLED: &str = "enabled";

/// One name for a key or a section.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alias {
    pub meaning: Meaning,
    pub name: &'static str,
    /// A fallback counts only if the config uses none of the other names.
    pub is_fallback: bool,
}

/// The aliases of each section, by their normalized names.
#[derive(Default)]
struct Index(HashMap<Section, HashMap<String, Alias>>);

impl Index {
    /// A section that already has the name keeps its meaning.
    fn add(&mut self, sections: &[Section], alias: Alias) {
        for &section in sections {
            self.0.entry(section).or_default().entry(normalize(alias.name)).or_insert(alias);
        }
    }

    fn of_common_table() -> Self {
        let mut index = Self::default();
        for &(meaning, sections, names) in table::ROWS {
            let (usual_names, fallback_names) = names.split_once('|').unwrap_or((names, ""));
            for name in usual_names.split_whitespace() {
                index.add(sections, Alias { meaning, name, is_fallback: false });
            }
            for name in fallback_names.split_whitespace() {
                index.add(sections, Alias { meaning, name, is_fallback: true });
            }
        }
        index
    }

    fn of_workload_keys(keys: &[Key]) -> Self {
        let mut index = Self::default();
        for key in keys {
            // The names of the keys in other sections are in the common table.
            let Some(own_name) = key.name.strip_prefix("model.") else { continue };
            let sections: &[_] = if key.at_top_level { &[Section::Root, Section::Model] } else { &[Section::Model] };
            let meaning = Meaning::Key(key.name);
            for &name in [own_name].iter().chain(key.aliases) {
                index.add(sections, Alias { meaning, name, is_fallback: false });
            }
            for &name in key.fallback_aliases {
                index.add(sections, Alias { meaning, name, is_fallback: true });
            }
        }
        index
    }
}

/// For each fact about the data, such as `in_channels`, the names under which constructors ask for it, best first.
pub(super) fn argument_names() -> [(&'static str, Vec<&'static str>); 3] {
    table::MORE_ARGUMENT_NAMES.map(|(key, more_names)| {
        let rows = table::ROWS.iter().filter(|(meaning, ..)| *meaning == Meaning::Key(key));
        let usual_names = rows.filter_map(|(.., names)| names.split('|').next());
        (key.trim_start_matches("dataset."), usual_names.chain([more_names]).flat_map(str::split_whitespace).collect())
    })
}

static COMMON: LazyLock<Index> = LazyLock::new(Index::of_common_table);

/// Every name that is known while one config is read.
pub(super) struct Aliases {
    chosen_workload: Index,
    /// These are known so that a key of another model can be reported as such.
    all_workloads: Index,
}

impl Aliases {
    pub fn new(chosen_workload: &[Key], all_workloads: &[Key]) -> Self {
        Self {
            chosen_workload: Index::of_workload_keys(chosen_workload),
            all_workloads: Index::of_workload_keys(all_workloads),
        }
    }

    pub fn look_up(&self, section: Section, name: &str) -> Option<Alias> {
        if is_disabled(name) {
            return None;
        }
        let name = normalize(name);
        self.tables_of(section).find_map(|table| table.get(&name).copied())
    }

    pub fn meaning(&self, section: Section, name: &str) -> Option<Meaning> {
        self.look_up(section, name).map(|alias| alias.meaning)
    }

    /// Whether this key of a model's section holds the network, as in `model: {_target_: Module, net: {...}}`. The class
    /// that the outer section names is then the training module, and not the model.
    pub fn holds_network(&self, name: &str, value: &Node) -> bool {
        value.as_map().is_some() && self.meaning(Section::Model, name) == Some(Meaning::Subsection(Section::Model))
    }

    /// The aliases of a section that are worth suggesting, in no order, and some of them twice.
    pub fn usual_in(&self, section: Section) -> impl Iterator<Item = &Alias> {
        let all = self.tables_of(section).flat_map(HashMap::values);
        all.filter(|alias| !alias.is_fallback && alias.meaning != Meaning::NotModelled)
    }

    /// In the order in which they are searched.
    fn tables_of(&self, section: Section) -> impl Iterator<Item = &HashMap<String, Alias>> {
        let indexes = [&self.chosen_workload, &*COMMON, &self.all_workloads];
        indexes.into_iter().filter_map(move |index| index.0.get(&section))
    }
}
