//! The comparison for people: the conclusion, two charts, and a table of the cells.

use super::cell::Cell;
use super::conclusion;
use super::numbers::{show_ratio, show_spread, show_time};
use super::report::ComparisonReport;
use crate::host::size::{MIB, show};
use crate::report::{self, Document, Grid, Part, RunInfo, or_absent};

/// A column's heading, and the text that it shows for a cell.
type Column = (&'static str, fn(&Cell) -> Option<String>);

/// The columns that follow the batch and the varied keys.
const COLUMNS: [Column; 11] = [
    ("status", |cell| Some(cell.status.label().into())),
    ("forward", |cell| cell.forward.seconds.map(show_time)),
    ("±", |cell| show_spread(&cell.forward)),
    ("backward", |cell| cell.backward.seconds.map(show_time)),
    ("±", |cell| show_spread(&cell.backward)),
    ("repeats", |cell| cell.repeats.map(|repeats| repeats.to_string())),
    ("time ratio", |cell| cell.time_ratio.map(show_ratio)),
    ("at rest", |cell| cell.resting_bytes.map(show)),
    ("forward peak", |cell| cell.forward.peak_bytes.map(show)),
    ("backward peak", |cell| cell.backward.peak_bytes.map(show)),
    ("peak ratio", |cell| cell.peak_ratio.map(show_ratio)),
];

pub(super) fn build(report: &ComparisonReport, run_infos: &[RunInfo]) -> Document {
    let mut parts = vec![Part::Answer(conclusion::sentences(report))];
    parts.extend(chart(report, "Forward and backward time", "ms", |cell| Some(1e3 * cell.seconds()?)));
    parts.extend(chart(report, "Peak memory", "MiB", |cell| Some(cell.peak_bytes()? as f64 / MIB as f64)));
    parts.push(Part::Grid(cells_table(report)));
    for cell in report.cells() {
        // A failure's message has the cause on its first line, and the last output of the run after that.
        if let Some((_, log)) = cell.message.as_ref().and_then(|message| message.split_once('\n')) {
            let title = cell.variant.qualify(format!("Last output of batch {}:", cell.batch));
            parts.push(Part::Log { title, text: log.into() });
        }
    }

    let header = report::header_of_variants(&report.placement, report.source, &run_infos.iter().collect::<Vec<_>>());
    let warnings = report.warnings.clone();
    Document { parts, warnings, scope: run_infos[0].scope, ..Document::new("Comparison", header) }
}

fn cells_table(report: &ComparisonReport) -> Grid {
    let budget_ran_out = report.cells().any(|cell| cell.repeats.is_some_and(|repeats| repeats < report.repeats));
    let columns: Vec<_> = COLUMNS.iter().filter(|(heading, _)| budget_ran_out || *heading != "repeats").collect();

    // The sizes come before the compared keys, in the order in which the rows are grouped.
    let leading_cells = |batch: String, one_per_axis: Vec<String>| {
        let sizes = report.grid.on_size_axes(one_per_axis.clone());
        let compared = report.grid.on_compared_axes(one_per_axis);
        [vec![batch], sizes, compared].concat()
    };
    let mut header = leading_cells("batch".into(), report.grid.keys());
    header.extend(columns.iter().map(|(heading, _)| heading.to_string()));
    let rows = report.cells().map(|cell| {
        let mut row = leading_cells(cell.batch.to_string(), cell.variant.values().collect());
        row.extend(columns.iter().map(|(_, text)| or_absent(text(cell))));
        row
    });
    Grid { header, rows: rows.collect() }
}

/// Draws `figure` against the batch size if there are several. Otherwise it is drawn against the size axis, provided
/// that there is exactly one and that its values are numbers. `None` if there is nothing to draw.
fn chart(report: &ComparisonReport, title: &str, unit: &str, figure: fn(&Cell) -> Option<f64>) -> Option<Part> {
    let grid = &report.grid;
    let first_batch = report.cells().next()?.batch;
    let is_against_batch = report.cells().any(|cell| cell.batch != first_batch);
    let size_keys = grid.on_size_axes(grid.keys());
    let x_label = match &size_keys[..] {
        _ if is_against_batch => "batch",
        [only] => only,
        _ => return None,
    };

    let mut series: Vec<(String, Vec<(f64, f64)>)> = Vec::new();
    for cell in report.cells() {
        let Some(y) = figure(cell) else { continue };
        let (name_parts, x) = if is_against_batch {
            (cell.variant.values().collect(), cell.batch as f64)
        } else {
            let size = grid.on_size_axes(cell.variant.values())[0].parse().ok()?;
            (grid.on_compared_axes(cell.variant.values()), size)
        };
        let name = name_parts.join(", ");
        match series.iter_mut().find(|(other, _)| *other == name) {
            Some((_, points)) => points.push((x, y)),
            None => series.push((name, vec![(x, y)])),
        }
    }
    (!series.is_empty()).then(|| report::line_chart(title, x_label, unit, series))
}
