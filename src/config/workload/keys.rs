//! Which config keys one workload has.

use serde_json::Value;
use sweep_engine::description::{ConfigDescription, IfMissing, Key};
use sweep_engine::{AnyWorkload, WorkloadSpec};

use super::fields;
use crate::config::Catalog;
use crate::config::error::{ConfigError, Result};
use crate::config::names::{is_disabled, normalize};

/// The keys of these sections belong to the workload, apart from `model.name`.
const WORKLOAD_SECTIONS: [&str; 3] = ["dataset.", "model.", "loss."];

pub(in crate::config) struct WorkloadKeys {
    pub catalog: Catalog,
    pub default_spec: WorkloadSpec,
    /// Each of its keys points to a value in `default_spec`.
    pub description: ConfigDescription,
    /// False if the description was made from the workload's serde fields.
    describes_itself: bool,
}

impl WorkloadKeys {
    pub fn new(name: &str, catalog: &Catalog) -> Result<Self> {
        let default_spec = catalog.spec(name).map_err(|error| ConfigError::at(name, error))?;
        let own_description = catalog.description(&default_spec);
        let describes_itself = own_description.is_some();
        let description = match own_description {
            Some(description) => description.config,
            None => fields::describe(&default_spec),
        };
        if let Some(key) = description.keys.iter().find(|key| default_spec.settings.pointer(&key.pointer).is_none()) {
            let problem = format!("the key {} sets {}, which the model does not have", key.name, key.pointer);
            return Err(ConfigError::at(name, problem));
        }
        Ok(Self { catalog: catalog.clone(), default_spec, description, describes_itself })
    }

    /// Refuses a workload that has a field which no config could set.
    pub fn check_fields(&self) -> Result<()> {
        if self.describes_itself { Ok(()) } else { fields::check(&self.default_spec) }
    }

    pub fn name(&self) -> &str {
        &self.default_spec.name
    }

    pub fn keys(&self) -> &[Key] {
        &self.description.keys
    }

    pub fn default_of(&self, key: &Key) -> &Value {
        self.default_spec.settings.pointer(&key.pointer).expect("`new` checks each pointer")
    }

    /// The keys without which a config is refused.
    pub fn required_keys(&self) -> Vec<&'static str> {
        let required = self.keys().iter().filter(|key| matches!(key.if_missing, IfMissing::Refuse(_)));
        required.map(|key| key.name).collect()
    }

    /// The keys that list their own aliases.
    pub fn described_keys(&self) -> &[Key] {
        if self.describes_itself { self.keys() } else { &[] }
    }

    /// The names of the fields that are keys because the workload does not describe itself.
    pub fn field_names(&self) -> impl Iterator<Item = &'static str> {
        self.field_keys().iter().map(name_without_section)
    }

    /// The key that `name` sets, if it is one of the [`Self::field_names`] or a usual name for one.
    pub fn look_up_field(&self, name: &str) -> Option<&'static str> {
        if is_disabled(name) {
            return None;
        }
        let keys = self.field_keys();
        find_key(keys, name).or_else(|| find_key(keys, fields::field_with_alias(name)?))
    }

    /// The key of the field that the workload's check names.
    pub fn key_of_field(&self, field: &str) -> Option<&'static str> {
        self.look_up_field(field).or_else(|| find_key(self.described_keys(), field))
    }

    /// Whether `key` is read for this workload: it is either one of its own, or common to all workloads.
    pub fn reads(&self, key: &str) -> bool {
        let is_common = key == "model.name" || !WORKLOAD_SECTIONS.iter().any(|section| key.starts_with(section));
        is_common || self.keys().iter().any(|own| own.name == key)
    }

    pub fn has_half_precision(&self) -> bool {
        match self.catalog.make(&self.default_spec) {
            Ok(AnyWorkload::Tape(workload)) => workload.defaults().has_half_precision,
            _ => true,
        }
    }

    fn field_keys(&self) -> &[Key] {
        if self.describes_itself { &[] } else { self.keys() }
    }
}

fn name_without_section(key: &Key) -> &'static str {
    key.name.split_once('.').map_or(key.name, |(_, name)| name)
}

fn find_key(keys: &[Key], name: &str) -> Option<&'static str> {
    let name = normalize(name);
    keys.iter().find(|key| normalize(name_without_section(key)) == name).map(|key| key.name)
}
