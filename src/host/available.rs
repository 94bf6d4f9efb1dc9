//! The GPUs that the user can have.

use std::env;

use super::gpus::{self, GpuModel};
use super::slurm;

const VARIABLE: &str = "SWEEP_GPUS";

/// Those of a list with commas, each once, in the order given.
pub(crate) fn named(list: &str) -> Result<Vec<GpuModel>, String> {
    let mut named = Vec::new();
    for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let gpu = gpus::find(name).map_err(|problem| format!("{name}: {problem}"))?;
        named.extend((!named.contains(&gpu)).then_some(gpu));
    }
    Ok(named)
}

/// At least one, smallest first.
pub(crate) fn of_slurm() -> Result<Vec<GpuModel>, String> {
    let inventory = slurm::inventory()?;
    match (inventory.gpus(), unknown_in_slurm()) {
        (gpus, _) if !gpus.is_empty() => Ok(gpus),
        (_, Some(problem)) => Err(problem),
        _ => Err("sinfo lists no GPU in a partition that is up".into()),
    }
}

/// Says which of the cluster's GPUs are left out, if any.
pub(crate) fn unknown_in_slurm() -> Option<String> {
    let names = &slurm::inventory().ok()?.unknown_gpus;
    let advice = "name such a GPU as `sweep gpus` does, or calibrate it";
    (!names.is_empty()).then(|| format!("sinfo does not tell which GPUs these are: {}; {advice}", names.join(", ")))
}

/// Those that `SWEEP_GPUS` names. It is empty if that is not set.
pub(crate) fn of_variable() -> Result<Vec<GpuModel>, String> {
    let list = env::var_os(VARIABLE).unwrap_or_default();
    named(&list.to_string_lossy()).map_err(|problem| format!("{VARIABLE}: {problem}"))
}

/// Those that advice may name, smallest first. Only `SWEEP_GPUS` can make a MIG slice one of them.
pub(crate) fn for_advice() -> Vec<GpuModel> {
    let whole = |gpus: Vec<GpuModel>| Vec::from_iter(gpus.into_iter().filter(|gpu| !gpu.is_slice()));
    let if_any = |gpus: Vec<GpuModel>| Some(gpus).filter(|gpus| !gpus.is_empty());
    let own = of_variable().ok().and_then(if_any).or_else(|| if_any(whole(of_slurm().ok()?)));
    let mut gpus =
        own.unwrap_or_else(|| whole(gpus::all().into_iter().filter(GpuModel::is_for_data_centres).collect()));
    gpus.sort_by_key(|gpu| gpu.total_bytes);
    gpus
}
