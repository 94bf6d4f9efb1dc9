//! One JSON object, for scripts. Sizes are bytes, and what was not obtained is `null`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Report, RunInfo, Sweep, own_batch};
use crate::config::vary::Variant;
use crate::host::gpus::{GpuModel, architecture_name};
use crate::runner::placement::Placement;

pub(crate) const SCHEMA: u32 = 1;

/// The fields with which every command's object begins.
pub(crate) fn head(placement: &Placement, run_info: &RunInfo) -> Value {
    let device = &placement.device;
    let mut head = json!({
        "schema": SCHEMA,
        "framework": run_info.framework,
        "scope": run_info.scope,
        "device": {"name": device.name, "kind": device.target, "capacity_bytes": device.capacity_bytes},
        "card": placement.planned_gpu.as_ref().map(gpu_model),
        "cap_bytes": placement.cap_bytes(),
        "limit_bytes": placement.limit_bytes,
    });
    if run_info.command.is_some() {
        head["protection"] = json!(run_info.protection);
        head["withheld"] = json!(run_info.withheld);
        head["architecture"] = json!(device.architecture.map(architecture_name));
        head["architecture_assumed"] = json!(device.is_architecture_assumed);
        head["managed_bytes"] = json!(run_info.managed_bytes);
        head["guesses"] = json!(run_info.guesses);
    }
    if let Some(module) = &run_info.module {
        head["module"] = module.clone();
    }
    head
}

pub(super) fn of_sweep(report: &Report) -> Value {
    let (placement, run_info) = (&report.placement, report.run_info());
    let body = json!({
        "gpus": report.cluster.gpus,
        "effective_batch": report.cluster.effective_batch,
        "communication_allowance_bytes": placement.communication_bytes,
        "precision": report.common(|run_info| run_info.precision),
        "image_size": report.common(|run_info| run_info.image_size),
        "parameters": report.common(|run_info| run_info.parameters),
        "trials": trials(report),
    });
    let only_sweep = Some(&report.sweeps[0]).filter(|_| !report.is_varied());
    let mut object = merged(merged(head(placement, run_info), body), answer(report, only_sweep));
    if report.is_varied() {
        object["answers"] =
            report.sweeps.iter().map(|sweep| variant_answer(report, &sweep.run_info.variant, Some(sweep))).collect();
    }
    if let Some(command) = &run_info.command {
        object = merged(object, json!({"command": command, "framework_version": run_info.framework_version}));
        object["guesses"] = json!(report.guesses());
        object["managed_bytes"] = json!(report.sweeps.iter().filter_map(|sweep| sweep.run_info.managed_bytes).max());
        let withheld: BTreeSet<_> = report.sweeps.iter().flat_map(|sweep| &sweep.run_info.withheld).collect();
        object["withheld"] = json!(withheld);
        object["covered"] =
            json!(report.sweeps.iter().rev().find_map(Sweep::coverage).map(|coverage| &coverage.covered));
        object["not_reached"] = json!(not_reached(&report.sweeps));
    }
    object["warnings"] = report.warnings.iter().map(ToString::to_string).collect();
    object["interrupted"] = report.interrupted.is_some().into();
    object
}

/// What any of the sweeps has not reached, each thing once.
fn not_reached(sweeps: &[Sweep]) -> BTreeSet<&String> {
    sweeps.iter().filter_map(Sweep::coverage).flat_map(|coverage| &coverage.not_reached).collect()
}

pub(super) fn gpu_model(gpu: &GpuModel) -> Value {
    json!({"name": gpu.name, "capacity_bytes": gpu.total_bytes})
}

pub(super) fn trials(report: &Report) -> Vec<Value> {
    let trials = report.rows().map(|(sweep, trial)| {
        merged(
            json!(trial),
            json!({"images_per_second": trial.images_per_second(), "variant": sweep.variant_of(trial)}),
        )
    });
    trials.collect()
}

/// Without a `sweep` every field is `null`, as where the answers of several variants or GPUs have a list of their own.
pub(super) fn answer(report: &Report, sweep: Option<&Sweep>) -> Value {
    let recommendation = sweep.and_then(Sweep::recommendation);
    let answer = json!({
        "max_batch": sweep.and_then(Sweep::max_batch),
        "recommended_batch": sweep.and_then(Sweep::recommended_batch),
        "reason": recommendation.map(|recommendation| &recommendation.reason),
        "accumulation_steps": sweep.and_then(Sweep::accumulation_steps),
        "saturation_batch": sweep.and_then(|sweep| sweep.answer.as_ref()?.saturation_batch),
        "job": sweep.and_then(|sweep| sweep.job.as_ref()),
        "host_bound": sweep.and_then(Sweep::host_bound),
        "config_batch": sweep.and_then(own_batch::json),
        "shortfall": sweep.and_then(Sweep::shortfall),
        "advice": sweep.map(|sweep| &sweep.shortfalls),
    });
    let values = json!({
        "max_value": sweep.and_then(Sweep::largest_size),
        "recommended_value": sweep.and_then(Sweep::recommended_size),
    });
    if report.is_maximized() { merged(answer, values) } else { answer }
}

/// `sweep` is `None` for a variant that a GPU cannot run.
pub(super) fn variant_answer(report: &Report, variant: &Variant, sweep: Option<&Sweep>) -> Value {
    let run_info = sweep.map(|sweep| &sweep.run_info);
    let subject = json!({
        "variant": variant,
        "precision": run_info.and_then(|run_info| run_info.precision),
        "image_size": run_info.and_then(|run_info| run_info.image_size),
        "parameters": run_info.and_then(|run_info| run_info.parameters),
    });
    merged(subject, answer(report, sweep))
}

/// The fields of two objects, in order.
pub(crate) fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut first, second) {
        fields.extend(more);
    }
    first
}
