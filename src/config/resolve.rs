//! The steps from a request to a resolved config.

use super::aliases::Aliases;
use super::collect::collect;
use super::error::{ConfigError, Result};
use super::hydra::GroupChoices;
use super::origin::Origin;
use super::overridden::OverriddenConfig;
use super::workload::{self, WorkloadKeys};
use super::{
    Catalog, Config, Request, Resolved, batch_size, includes, misplaced_keys, optimizer, other_network, overrides,
    precision, transforms, values, yaml,
};

/// The commented config of the default workload, which stands in for a missing `--config`.
pub(crate) fn starter_config(catalog: &Catalog) -> Result<String> {
    Ok(WorkloadKeys::new(catalog.default_name(), catalog)?.description.starter_config)
}

pub(crate) fn resolve(request: &Request, catalog: &Catalog) -> Result<Resolved> {
    let loaded = load(request, catalog)?;
    let keys_of_all_workloads = catalog.described_keys();

    // The first pass finds only the model's name, since that decides which keys there are.
    let aliases = Aliases::new(&[], &keys_of_all_workloads);
    let mut reader = collect(&loaded, request, &aliases, None)?;
    let workload = WorkloadKeys::new(workload::read_name(&mut reader, request, catalog)?, catalog)?;
    // Another program's default model is that program's own, and may well have a backbone.
    let is_built_in_assumed = !reader.is_set("model.name") && workload.name() == Catalog::built_in().default_name();
    if is_built_in_assumed && request.file.is_some() {
        other_network::refuse(&loaded, &reader, &aliases, &workload)?;
    }
    workload.check_fields()?;

    let aliases = Aliases::new(workload.described_keys(), &keys_of_all_workloads);
    let mut reader = collect(&loaded, request, &aliases, Some(&workload))?;
    if workload.reads("dataset.image_size") {
        reader.occurrences.extend(transforms::image_size(&loaded.file, &reader.occurrences));
    } else if request.image_size.is_some() {
        let problem = format!("{} takes no images; leave the flag out", workload.name());
        return Err(ConfigError::at("--image-size", problem));
    }
    reader.warnings.extend(misplaced_keys::warnings(&loaded.file, &reader.occurrences, &aliases, &workload));

    // The name is known, but reading it lists it among this reader's settings.
    workload::read_name(&mut reader, request, catalog)?;
    let config = Config {
        spec: workload::read_spec(&mut reader, &workload)?,
        precision: precision::read(&mut reader, workload.has_half_precision())?,
        checkpointing: reader.get_or_default("train.checkpointing", false, values::boolean)?,
        ema: reader.get_or_default("train.ema", false, values::boolean_or_decay)?,
        optimizer: optimizer::read(&mut reader)?,
    };
    batch_size::read(&mut reader)?;
    overrides::check_used(&loaded.overrides, &loaded.file, &aliases, &mut reader)?;
    let (settings, warnings) = reader.finish();
    Ok(Resolved { config, settings, warnings })
}

/// Reads the file with all that it includes, and applies the overrides to it.
pub(super) fn load(request: &Request, catalog: &Catalog) -> Result<OverriddenConfig> {
    // The model's name is not known yet, so examples in messages come from the default workload.
    let default_workload = WorkloadKeys::new(catalog.default_name(), catalog)?;
    let description = &default_workload.description;

    let mut overrides = overrides::parse(request, &description.set_example)?;
    let mut choices = GroupChoices::new(&overrides);
    let file = match &request.file {
        Some(path) => includes::load(path, &mut choices, &default_workload.required_keys())?,
        None => yaml::parse_standalone(&description.starter_config, &Origin::StarterConfig)?,
    };
    overrides.retain(|entry| !choices.has_used(entry));
    OverriddenConfig::new(file, overrides)
}
