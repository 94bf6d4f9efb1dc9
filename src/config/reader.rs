//! Picks the value that wins for each key, and records where it came from.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use serde::Serialize;

use super::error::{ConfigError, Result};
use super::interpolate::Interpolator;
use super::occurrence::KeyOccurrence;
use super::origin::{Origin, Rank};
use super::tree::{Node, dotted};
use super::{Setting, limits, values};

/// The order of the sections in the list of settings.
const SECTION_ORDER: [&str; 5] = ["dataset", "model", "train", "optimizer", "loss"];

/// A typed value, with the place that sets it.
#[derive(Clone)]
pub(super) struct ParsedValue<T> {
    pub value: T,
    /// Its node is interpolated.
    pub occurrence: KeyOccurrence,
}

pub(super) struct Reader {
    /// Every place that sets a known key. Their values are not yet interpolated.
    pub occurrences: Vec<KeyOccurrence>,
    pub interpolator: Interpolator,
    pub warnings: Vec<String>,
    /// The name of the config, for a problem that has no line.
    pub file: String,
    /// The place that won, for each key that has been read and is set.
    winners: HashMap<&'static str, KeyOccurrence>,
    settings: Vec<Setting>,
}

impl Reader {
    /// `config` is what a `${...}` sees. [`collect`](super::collect::collect) fills in the occurrences.
    pub fn new(config: &Node, file: Option<&Path>) -> Self {
        Self {
            occurrences: Vec::new(),
            interpolator: Interpolator::new(config.clone()),
            warnings: Vec::new(),
            file: file.map_or_else(|| Origin::StarterConfig.to_string(), |path| path.display().to_string()),
            winners: HashMap::new(),
            settings: Vec::new(),
        }
    }

    /// Every place that sets one of `keys`, highest rank first.
    pub fn occurrences_of(&self, keys: &[&str]) -> Vec<KeyOccurrence> {
        let mut found: Vec<_> = self.occurrences.iter().filter(|found| keys.contains(&found.key)).cloned().collect();
        found.sort_by_key(|occurrence| (Reverse(occurrence.rank), occurrence.node.origin.clone()));
        found
    }

    pub fn is_on_command_line(&self, key: &str) -> bool {
        self.occurrences.iter().any(|occurrence| occurrence.key == key && occurrence.node.origin.is_command_line())
    }

    /// Interpolates and parses the value at one place. Returns `None` if it is null in any spelling, or is ignored.
    pub fn parse_at<T>(
        &mut self,
        occurrence: &KeyOccurrence,
        parse: impl Fn(&Node) -> Result<T, String>,
    ) -> Result<Option<ParsedValue<T>>> {
        let key = occurrence.key;
        let interpolated = self
            .interpolator
            .resolve(&occurrence.node, &occurrence.path)
            .map_err(|problem| occurrence.error(&format!("{problem}; give a value with --set {key}=VALUE")))?;
        // Messages point to where the key is written, and not to where a reference leads.
        let mut occurrence = occurrence.clone();
        occurrence.node.value = interpolated.value;

        match parse(&occurrence.node) {
            Ok(value) => Ok(Some(ParsedValue { value, occurrence })),
            Err(_) if values::is_unset(&occurrence.node) => Ok(None),
            // Fallback names such as `resize` and `classes` have other meanings too, so a bad value is no error.
            Err(problem) if occurrence.rank == Rank::Fallback && key.starts_with("dataset.") => {
                self.warn(occurrence.warning(&format!("is ignored: as {key}, it {problem}")));
                Ok(None)
            }
            Err(problem) => Err(occurrence.error(&problem)),
        }
    }

    /// The value of the highest rank. Null in a file is skipped; on the command line it asks for the default.
    pub fn get<T: PartialEq>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&Node) -> Result<T, String>,
    ) -> Result<Option<ParsedValue<T>>> {
        let mut occurrences = self.occurrences_of(&[key]).into_iter();
        let winner = loop {
            let Some(occurrence) = occurrences.next() else { return Ok(None) };
            match self.parse_at(&occurrence, &parse)? {
                Some(parsed) => break parsed,
                None if occurrence.rank > Rank::File => return Ok(None),
                None => {}
            }
        };
        let differs = |other: &ParsedValue<T>| other.value != winner.value;
        for other in occurrences {
            if other.rank == winner.occurrence.rank {
                if let Some(other) = self.parse_at(&other, &parse)?.filter(differs) {
                    return Err(winner.occurrence.conflict(&other.occurrence, &format!("--set {key}=VALUE")));
                }
            // A fallback that differs is usual elsewhere, as `ema_decay` is beside `ema: false`. But a crop size beside
            // the image size may be the size that is really trained on. One that does not parse means something else.
            } else if winner.occurrence.rank == Rank::File
                && key.starts_with("dataset.")
                && parse(&other.node).is_ok()
                && let Some(other) = self.parse_at(&other, &parse).ok().flatten().filter(differs)
            {
                let (path, value) = (dotted(&winner.occurrence.path), &winner.occurrence.node);
                let problem = format!("is {}, but {path} is used: {value}", other.occurrence.node);
                self.warn(other.occurrence.warning(&problem));
            }
        }
        self.winners.insert(key, winner.occurrence.clone());
        Ok(Some(winner))
    }

    /// Reads `key` and lists it among the settings.
    pub fn get_or_default<T: PartialEq + Serialize>(
        &mut self,
        key: &'static str,
        default: T,
        parse: impl Fn(&Node) -> Result<T, String>,
    ) -> Result<T> {
        let (value, source) = match self.get(key, parse)? {
            Some(parsed) => (parsed.value, Some(parsed.occurrence)),
            None => (default, None),
        };
        self.record(key, &value, source.as_ref());
        Ok(value)
    }

    /// Lists a value among the settings. `source` is `None` for a default.
    pub fn record(&mut self, key: &'static str, value: &impl Serialize, source: Option<&KeyOccurrence>) {
        let source = source.map_or_else(|| Setting::DEFAULT_SOURCE.into(), |source| source.node.origin.to_string());
        self.settings.push(Setting { key, value: serde_json::json!(value), source });
    }

    /// Whether the config sets a key that has been read.
    pub fn is_set(&self, key: &str) -> bool {
        self.winners.contains_key(key)
    }

    /// An error about a key that has been read, at the place that set it.
    pub fn error_about(&self, key: &str, problem: &str) -> ConfigError {
        match self.winners.get(key) {
            Some(occurrence) => occurrence.error(problem),
            None => ConfigError::at(&self.file, format!("{key}, left at its default, {problem}")),
        }
    }

    /// Whether the value from `origin` sets a known key, itself or through a reference.
    pub fn has_used(&self, origin: &Origin) -> bool {
        let sets_a_key = self.occurrences.iter().any(|occurrence| occurrence.node.origin == *origin);
        sets_a_key || self.interpolator.was_referred_to(origin)
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// The settings and the warnings.
    pub fn finish(mut self) -> (Vec<Setting>, Vec<String>) {
        self.settings.sort_by_key(|setting| SECTION_ORDER.iter().position(|name| setting.key.starts_with(name)));
        if self.warnings.len() > limits::WARNINGS {
            let hidden = self.warnings.len() - limits::WARNINGS;
            self.warnings.truncate(limits::WARNINGS);
            self.warnings.push(format!("{}: {hidden} more warnings are not shown", self.file));
        }
        (self.settings, self.warnings)
    }
}
