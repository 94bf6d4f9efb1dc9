//! The leak report for programs, as JSON and as CSV.

use serde_json::{Value, json};
use sweep_engine::inspection::leak::Reading;

use super::growth::warm_up_steps;
use super::metric::Metric;
use super::report::LeakReport;
use super::stage::StageResult;
use super::verdict::Verdict;
use crate::report::{Grid, json_head, merged};

pub(super) fn json(report: &LeakReport) -> Value {
    let stages: Vec<_> = report.stages.iter().map(|(stage, verdict)| stage_json(stage, verdict)).collect();
    let body = json!({
        "source": report.source,
        "command": report.run_info.command,
        "batch": report.batch,
        "leaks": report.leaks(),
        "first_leaking_stage": report.first_leak().map(|(stage, _)| stage.name),
        "stages": stages,
        "shortfall": report.shortfall,
        "warnings": report.warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "interrupted": report.interrupted.is_some(),
    });
    merged(json_head(&report.placement, &report.run_info), body)
}

fn stage_json(stage: &StageResult, verdict: &Verdict) -> Value {
    let readings = &stage.readings.steps;
    let steps: Vec<_> = (1..).zip(readings).map(|(step, reading)| step_json(step, reading)).collect();
    json!({
        "name": stage.name,
        "leaks": verdict.leaks,
        "bytes_per_step": verdict.bytes_per_step(),
        "meter": verdict.narrowest_growing_metric(),
        "line": verdict.worst_line(),
        "steps_until_full": verdict.steps_until_full(),
        "growth": verdict.growth,
        "lines": verdict.lines,
        "kept_graphs": verdict.kept_graphs,
        "harmless_growth": verdict.harmless_growth,
        "status": stage.status(),
        "message": stage.message(),
        "precision": stage.precision,
        "warm_up_steps": warm_up_steps(readings.len()).min(readings.len()),
        "steps": steps,
    })
}

fn step_json(step: usize, reading: &Reading) -> Value {
    let mut object = json!({"step": step});
    for metric in Metric::ALL {
        object[field_name(metric)] = json!(metric.read(reading));
    }
    object
}

/// The CSV columns that are fields of a stage's JSON.
const STAGE_COLUMNS: [&str; 5] = ["status", "leaks", "bytes_per_step", "line", "steps_until_full"];

/// Each step of each stage has a row. A stage that finished no step has one row without readings.
pub(super) fn csv(report: &LeakReport) -> Grid {
    let step_columns = [&["step"][..], &Metric::ALL.map(field_name)].concat();
    let run_cells = [json!(report.run_info.framework), json!(report.placement.device.name)];
    let mut rows = Vec::new();
    for (stage, verdict) in &report.stages {
        let object = stage_json(stage, verdict);
        for index in 0..stage.readings.steps.len().max(1) {
            let step_cells = step_columns.iter().map(|key| &object["steps"][index][key]);
            let cells = [&object["name"]].into_iter().chain(step_cells).chain(STAGE_COLUMNS.map(|key| &object[key]));
            rows.push(cells.chain(&run_cells).cloned().collect());
        }
    }
    let header = [&["stage"][..], &step_columns, &STAGE_COLUMNS, &["framework", "device"]].concat();
    Grid::of_values(&header, rows.into_iter())
}

fn field_name(metric: Metric) -> &'static str {
    match metric {
        Metric::Allocated => "allocated_bytes",
        Metric::Reserved => "reserved_bytes",
        Metric::DeviceFree => "device_free_bytes",
        Metric::Host => "host_bytes",
    }
}
