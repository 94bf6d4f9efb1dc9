//! The leak report for people: the verdict, charts, and a table of readings for each stage.

use sweep_engine::inspection::leak::Reading;

use super::conclusion;
use super::metric::Metric;
use super::report::{LeakReport, outcome_label};
use super::stage::StageResult;
use crate::host::size::{MIB, show};
use crate::report::{self, Document, Grid, Part, or_absent};

pub(super) fn build(report: &LeakReport) -> Document {
    let mut parts = vec![Part::Answer(conclusion::sentences(report))];
    parts.extend(report::guesses_in_words(&report.run_info.guesses).map(Part::Lines));
    parts.extend([Part::Heading("Verdict".into()), Part::Grid(verdict_table(report))]);
    parts.extend(Metric::ALL.into_iter().filter_map(|metric| chart(report, metric)));
    for (stage, _) in &report.stages {
        if !stage.readings.steps.is_empty() {
            let precision = stage.precision.map(|precision| format!(", {precision}")).unwrap_or_default();
            parts.push(Part::Heading(format!("Stage: {}{precision}", stage.name)));
            parts.push(Part::Grid(readings_table(&stage.readings.steps)));
        }
        // A failure's message has the cause on its first line, and the last output of the run after that.
        if let Some((_, log)) = stage.message().and_then(|message| message.split_once('\n')) {
            parts.push(Part::Log { title: format!("Last output of {}:", stage.name), text: log.into() });
        }
    }

    let header = report::header(&report.placement, report.source, &report.run_info);
    let warnings = report.warnings.clone();
    Document { parts, warnings, scope: report.run_info.scope, ..Document::new("Memory leaks", header) }
}

/// A chart of one metric, with a line for each stage. `None` if no stage has this metric.
fn chart(report: &LeakReport, metric: Metric) -> Option<Part> {
    let mut series = Vec::new();
    for (stage, _) in &report.stages {
        if let Some(points) = change_since_first_step(stage, metric) {
            series.push((stage.name.to_owned(), points));
        }
    }
    let title = format!("Change since the first step: {}", metric.label());
    (!series.is_empty()).then(|| report::line_chart(&title, "step", "MiB", series))
}

/// The points (step, MiB) of one line. `None` if any step lacks the metric.
fn change_since_first_step(stage: &StageResult, metric: Metric) -> Option<Vec<(f64, f64)>> {
    let readings = &stage.readings.steps;
    let first = metric.read(readings.first()?)? as f64;
    let mut points = Vec::new();
    for (step, reading) in (1..).zip(readings) {
        let change = metric.read(reading)? as f64 - first;
        points.push((f64::from(step), change / MIB as f64));
    }
    Some(points)
}

fn verdict_table(report: &LeakReport) -> Grid {
    let rows = report.stages.iter().map(|(stage, verdict)| {
        vec![
            stage.name.into(),
            outcome_label(stage, verdict).into(),
            or_absent(verdict.bytes_per_step().map(show)),
            or_absent(verdict.narrowest_growing_metric().map(Metric::label)),
            or_absent(verdict.steps_until_full()),
            or_absent(verdict.worst_line()),
        ]
    });
    Grid::new(&["stage", "verdict", "growth a step", "meter", "steps until full", "line"], rows)
}

/// A row for each step. Each metric has two columns: its value, and its change since the step before.
fn readings_table(steps: &[Reading]) -> Grid {
    let mut grid = Grid::new(&["step"], (1..=steps.len()).map(|step| vec![step.to_string()]));
    for metric in Metric::ALL {
        grid.header.extend([format!("{} MiB", metric.label()), "change".into()]);
        let mut before = None;
        for (row, reading) in grid.rows.iter_mut().zip(steps) {
            let now = metric.read(reading);
            row.push(or_absent(now.map(|bytes| format!("{:.2}", bytes as f64 / MIB as f64))));
            row.push(or_absent(before.zip(now).map(|(before, now)| signed_change(before, now))));
            before = now;
        }
    }
    grid
}

fn signed_change(before: u64, now: u64) -> String {
    let sign = if now > before { '+' } else { '-' };
    match now.abs_diff(before) {
        0 => "0".into(),
        bytes => format!("{sign}{}", show(bytes)),
    }
}
