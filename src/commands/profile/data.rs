//! The profile for programs: one JSON object, and the same as rows for a spreadsheet. Neither is cut by `--top`.

use serde_json::{Value, json};
use sweep_engine::history::Site;

use super::ProfileReport;
use super::analysis::Snapshot;
use super::flags::ViewFlags;
use super::tensors::{Group, Tensor, group_by, module_at_depth};
use crate::report::{Grid, json_head, merged};

pub(super) fn json(report: &ProfileReport, views: &ViewFlags) -> Value {
    let run_info = &report.run_info;
    let body = json!({
        "command": run_info.command,
        "precision": run_info.precision,
        "image_size": run_info.image_size,
        "parameters": run_info.parameters,
        "batch": report.batch,
        "status": report.status(),
        "source": report.source,
        "message": report.failure_message(),
        "allocated_bytes": report.allocated_bytes,
        "reserved_bytes": report.reserved_bytes,
        "needed_bytes": report.needed_bytes,
        "shortfall": report.shortfall,
        "activities": report.rehearsed.as_ref().map(|trial| trial.script().activities.clone()).unwrap_or_default(),
        "not_reached": report.coverage().map(|coverage| &coverage.not_reached[..]).unwrap_or_default(),
        "phases": report.analysis.highest_span_of_each_phase(),
        "alive": report.analysis.snapshot.as_ref().map(|snapshot| snapshot_json(snapshot, views.depth)),
        "lines": report.trace,
        "omitted": report.analysis.omitted,
        "warnings": report.warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
    });
    merged(json_head(&report.placement, run_info), body)
}

fn snapshot_json(snapshot: &Snapshot, module_depth: Option<usize>) -> Value {
    let tensors = &snapshot.tensors;
    json!({
        "at": if snapshot.out_of_memory { "out_of_memory" } else { "peak" },
        "phase": snapshot.phase,
        "step": snapshot.step,
        "line": snapshot.site.as_ref().map(Site::to_string),
        "library_line": snapshot.library_line,
        "bytes": snapshot.allocator_bytes,
        "unexplained_bytes": snapshot.unexplained_bytes(),
        "asked": snapshot.failed_request,
        "by_kind": groups_json("kind", &group_by(tensors, |tensor| tensor.kind)),
        "by_module": groups_json("module", &group_by(tensors, |tensor| module_at_depth(tensor, module_depth))),
        "by_line": groups_json("line", &group_by(tensors, |tensor| tensor.site.as_ref().map(Site::to_string))),
        "by_library_line": library_lines_json(tensors),
        "tensors": tensors,
    })
}

/// The sums by line, split by the line in a library. The list is empty if no tensor has one.
fn library_lines_json(tensors: &[Tensor]) -> Vec<Value> {
    if tensors.iter().all(|tensor| tensor.library_line.is_none()) {
        return Vec::new();
    }
    let groups = group_by(tensors, |tensor| (tensor.site.as_ref().map(Site::to_string), tensor.library_line.as_ref()));
    let items = groups.into_iter().map(|Group { key: (line, library_line), bytes, count, .. }| {
        json!({"line": line, "library_line": library_line, "bytes": bytes, "tensors": count})
    });
    items.collect()
}

fn groups_json<Key: serde::Serialize>(key_name: &str, groups: &[Group<'_, Key>]) -> Value {
    groups.iter().map(|group| json!({key_name: group.key, "bytes": group.bytes, "tensors": group.count})).collect()
}

/// The CSV columns that describe one row. A row leaves empty those that do not apply to it.
const ROW_COLUMNS: [&str; 16] = [
    "view",
    "phase",
    "step",
    "kind",
    "module",
    "parameter",
    "line",
    "shape",
    "dtype",
    "tensors",
    "bytes",
    "peak_bytes",
    "held_bytes",
    "peak_change_bytes",
    "held_change_bytes",
    "message",
];

/// The CSV columns that describe the run. They are repeated in every row, because a row may be pasted anywhere.
const RUN_COLUMNS: [&str; 6] = ["batch", "status", "source", "device", "framework", "precision"];

/// These columns of a row come after those of the run, so that the positions of the others stay as they were released.
const LAST_COLUMNS: [&str; 2] = ["library_line", "needed_bytes"];

/// Flattens the object that [`json()`] made. Each item of its lists becomes a row, whose `view` column names the list.
pub(super) fn csv(json: &Value) -> Grid {
    let run_cells = RUN_COLUMNS.map(|key| if key == "device" { &json[key]["name"] } else { &json[key] });
    let rows = items_with_view(json).into_iter().map(|(view, mut item)| {
        item["view"] = view.into();
        let last_cells = LAST_COLUMNS.map(|key| &item[key]);
        ROW_COLUMNS.iter().map(|key| &item[key]).chain(run_cells).chain(last_cells).cloned().collect()
    });
    Grid::of_values(&[&ROW_COLUMNS[..], &RUN_COLUMNS, &LAST_COLUMNS].concat(), rows)
}

/// The objects that become CSV rows, in order, each with the name of its view.
fn items_with_view(json: &Value) -> Vec<(&str, Value)> {
    let cause = json["message"].as_str().and_then(|message| message.lines().next());
    let run = json!({"peak_bytes": json["allocated_bytes"], "needed_bytes": json["needed_bytes"], "message": cause});
    let mut items = vec![("run", run)];
    items.extend(list_items(json, "phases"));

    let snapshot = &json["alive"];
    if let Some(peak_or_oom) = snapshot["at"].as_str() {
        let place = ["phase", "step", "line", "library_line", "bytes"].map(|key| (key, snapshot[key].clone()));
        items.push((peak_or_oom, place.into_iter().collect()));
        items.push(("unexplained", json!({"bytes": snapshot["unexplained_bytes"]})));
        if snapshot["asked"].is_object() {
            items.push(("asked", snapshot["asked"].clone()));
        }
    }
    for view in ["by_kind", "by_module", "by_line", "by_library_line", "tensors"] {
        items.extend(list_items(snapshot, view));
    }
    for (view, line) in list_items(json, "lines") {
        let tensors = ["appeared", "went", "temporary"].map(|view| list_items(&line, view));
        items.push((view, line));
        items.extend(tensors.into_iter().flatten());
    }
    items
}

/// Each item of the list `object[key]`, paired with the key. There are none if the list is absent.
fn list_items(object: &Value, key: &'static str) -> Vec<(&'static str, Value)> {
    let list = object[key].as_array().into_iter().flatten();
    list.map(|item| (key, item.clone())).collect()
}
