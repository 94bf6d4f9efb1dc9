//! The steps from a request to a resolved config.

use super::aliases::Aliases;
use super::collect::collect;
use super::error::{ConfigError, Result};
use super::hydra::GroupChoices;
use super::interpolate::Interpolator;
use super::overridden::OverriddenConfig;
use super::overrides::{self, Override};
use super::reader::Reader;
use super::workload::{self, WorkloadKeys};
use super::{
    Catalog, Config, Request, Resolved, batch_size, includes, misplaced_keys, optimizer, other_network, precision,
    transforms, values,
};

/// The commented config of the default workload, which stands in for a missing `--config`.
pub(crate) fn template(catalog: &Catalog) -> Result<String> {
    let default_workload = WorkloadKeys::new(catalog.default_name(), catalog)?;
    Ok(default_workload.description().template.clone())
}

pub(crate) fn resolve(request: &Request, catalog: &Catalog) -> Result<Resolved> {
    let path = request.file.as_deref();
    let OverriddenConfig { file, overrides, merged } = load(request, catalog)?;
    let override_trees: Vec<_> = overrides.iter().map(Override::tree).collect();
    let trees: Vec<_> = std::iter::once(&file).chain(&override_trees).collect();
    let mut interpolator = Interpolator::new(merged.clone());
    let keys_of_all_workloads = catalog.described_keys();

    // The first pass finds only the model's name, since that decides which keys there are.
    let aliases = Aliases::new(&[], &keys_of_all_workloads);
    let collected = collect(&trees, &aliases, None, &mut interpolator)?;
    let known_keys = collected.occurrences.clone();
    let mut reader = Reader::new(collected, interpolator, path);
    let workload = WorkloadKeys::new(workload::read_name(&mut reader, catalog)?, catalog)?;
    // Another program's default model is that program's own, and may well have a backbone.
    let is_built_in_assumed = !reader.is_set("model.name") && workload.name() == Catalog::built_in().default_name();
    if is_built_in_assumed && path.is_some() {
        other_network::refuse(&file, &merged, &known_keys, &aliases, reader.file(), &workload)?;
    }
    workload.check_fields()?;
    let mut interpolator = reader.into_interpolator();

    let aliases = Aliases::new(workload.described_keys(), &keys_of_all_workloads);
    let mut collected = collect(&trees, &aliases, Some(&workload), &mut interpolator)?;
    if request.image_size.is_some() && !workload.reads("dataset.image_size") {
        let problem = format!("{} takes no images; leave the flag out", workload.name());
        return Err(ConfigError::at("--image-size", problem));
    }
    collected.occurrences.extend(overrides::flag_occurrences(request));
    if workload.reads("dataset.image_size") {
        collected.occurrences.extend(transforms::image_size(&file, &collected.occurrences));
    }
    collected.occurrences.extend(batch_size::occurrences(&trees));
    collected.warnings.extend(misplaced_keys::warnings(&file, &collected.occurrences, &aliases, &workload));

    let mut reader = Reader::new(collected, interpolator, path);
    let config = read_config(&mut reader, &workload)?;
    batch_size::read(&mut reader)?;
    overrides::check_used(&overrides, &file, &aliases, &mut reader)?;
    let (settings, warnings) = reader.finish();
    Ok(Resolved { config, settings, warnings })
}

/// Reads the file with all that it includes, and applies the overrides to it.
pub(super) fn load(request: &Request, catalog: &Catalog) -> Result<OverriddenConfig> {
    // The model's name is not known yet, so examples in messages come from the default workload.
    let default_workload = WorkloadKeys::new(catalog.default_name(), catalog)?;
    let description = default_workload.description();

    let mut overrides = overrides::parse(request, &description.set_example)?;
    let mut choices = GroupChoices::new(&overrides);
    let file = match &request.file {
        Some(path) => includes::load(path, &mut choices, &default_workload.required_keys())?,
        None => includes::parse_template(&description.template)?,
    };
    overrides.retain(|entry| !choices.has_used(entry));
    OverriddenConfig::new(file, overrides)
}

fn read_config(reader: &mut Reader, workload: &WorkloadKeys) -> Result<Config> {
    // The name is known, but reading it lists it among this reader's settings.
    workload::read_name(reader, workload.catalog())?;
    Ok(Config {
        spec: workload::read_spec(reader, workload)?,
        precision: precision::read(reader, workload.has_half_precision())?,
        checkpointing: reader.get_or_default("train.checkpointing", false, values::boolean)?,
        ema: reader.get_or_default("train.ema", false, values::boolean_or_decay)?,
        optimizer: optimizer::read(reader)?,
    })
}
