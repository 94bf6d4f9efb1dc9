//! The report on several GPUs as JSON and as CSV.

use serde_json::{Value, json};

use super::{GpuReport, GpuRow};
use crate::host::gpus::architecture_name;
use crate::report::json::{self, merged};
use crate::report::{Grid, Report, Sweep};

/// The fields of a sweep's report that hold for one GPU.
const FIELDS_OF_ONE_GPU: [&str; 6] =
    ["device", "card", "cap_bytes", "limit_bytes", "architecture", "architecture_assumed"];

const BATCH_FIELDS: &[&str] = &["max_batch", "recommended_batch", "accumulation_steps"];
const VALUE_FIELDS: &[&str] = &["max_value", "recommended_value"];
const OTHER_FIELDS: &[&str] = &["is_interpolated", "source", "precision", "note"];

pub(super) fn json(report: &GpuReport) -> Value {
    let mut object = json::of_sweep(&report.of_all_sweeps());
    for field in FIELDS_OF_ONE_GPU {
        if let Some(value) = object.get_mut(field) {
            *value = Value::Null;
        }
    }
    if report.has_several_counts() {
        object = merged(object, json!({"gpus": null, "communication_allowance_bytes": null}));
    }
    let trials = report.rows.iter().flat_map(|row| {
        let trials = row.report.iter().flat_map(json::trials);
        trials.map(|trial| merged(trial, gpu_fields(row)))
    });
    let of_all_gpus = json!({
        "trials": trials.collect::<Vec<_>>(),
        "answers": report.rows.iter().map(|row| answer(report, row)).collect::<Vec<_>>(),
    });
    merged(merged(object, json::answer(report.any_report(), None)), of_all_gpus)
}

fn gpu_fields(row: &GpuRow) -> Value {
    let limit_bytes = row.report.as_ref().ok().and_then(Report::limit_bytes);
    json!({"card": json::gpu_model(&row.gpu), "gpus": row.count(), "limit_bytes": limit_bytes})
}

fn answer(whole: &GpuReport, row: &GpuRow) -> Value {
    let report = row.report.as_ref().ok();
    let provenance = json!({
        "source": report.map(|report| report.source),
        "emulated_architecture": report.and_then(Report::emulated_architecture).map(architecture_name),
        "is_interpolated": row.sweep().is_some_and(Sweep::is_interpolated),
        "note": row.note(),
    });
    merged(merged(gpu_fields(row), json::variant_answer(whole.any_report(), &row.variant, row.sweep())), provenance)
}

pub(super) fn csv(report: &GpuReport) -> Grid {
    let any_report = report.any_report();
    let varied_keys = any_report.varied_keys();
    let answer_fields = if any_report.is_maximized() { VALUE_FIELDS } else { BATCH_FIELDS };
    let count_field: &[&str] = if report.has_several_counts() { &["gpus"] } else { &[] };
    let fields = [count_field, &["limit_bytes"], answer_fields, OTHER_FIELDS].concat();
    let mut header = vec!["card", "capacity_bytes"];
    header.extend(varied_keys.iter().map(String::as_str).chain(fields.clone()).chain(["scope"]));
    let rows = report.rows.iter().map(|row| {
        let answer = answer(report, row);
        let mut cells = vec![json!(row.gpu.name), json!(row.gpu.total_bytes)];
        cells.extend(row.variant.values().map(Value::String));
        cells.extend(fields.iter().map(|field| answer[field].clone()));
        cells.push(json!(row.report.as_ref().ok().map(|report| report.run_info().scope)));
        cells
    });
    Grid::of_values(&header, rows)
}
