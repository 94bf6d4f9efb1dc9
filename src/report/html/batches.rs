//! The figures of a sweep's page: tiles with the answer, and charts of memory and speed against the batch size.

use std::collections::BTreeSet;

use super::axis::Axis;
use super::chart::{Chart, Point, STYLES};
use super::element::{Element, tag};
use super::tile;
use crate::host::size::show;
use crate::report::{Part, Report, Sweep, sweep_tables};
use crate::search::Batches;
use crate::trial::{Source, Trial};

/// A failed trial that needed more than this many times the limit gets only a cross. Drawing its memory would flatten
/// the curve.
const MAX_FAILURE_RATIO: u64 = 2;

/// One line of a chart.
struct Curve<'a, T> {
    name: String,
    /// The trials that have a value for this line, with that value, smallest batch first.
    values: Vec<(&'a Trial, T)>,
}

impl<'a, T> Curve<'a, T> {
    fn new(name: &str, sweep: &'a Sweep, value_of: fn(&Trial) -> Option<T>) -> Self {
        let mut values: Vec<_> = sweep.trials.iter().filter_map(|trial| Some((trial, value_of(trial)?))).collect();
        values.sort_by_key(|(trial, _)| trial.size());
        Self { name: name.into(), values }
    }
}

pub(in crate::report) fn figures(report: &Report) -> Vec<Part> {
    let mut parts = Vec::new();
    if !report.is_varied() {
        let sweep = &report.sweeps[0];
        if sweep.answer.is_some() {
            parts.push(Part::Figure(answer_tiles(report, sweep)));
        }
        parts.push(Part::Figure(charts_of_one_variant(report, sweep)));
        return parts;
    }

    parts.push(Part::Figure(super::table(&sweep_tables::answers(report))));
    // Each style can be solid or dashed. With more variants than that, their lines could not be told apart.
    if report.sweeps.len() <= 2 * STYLES {
        parts.push(Part::Figure(charts_of_all_variants(report)));
    }
    for sweep in report.sweeps.iter().filter(|sweep| !sweep.trials.is_empty()) {
        let summary = tag("summary").text("Charts of ").text(variant_name(sweep));
        let charts = charts_of_one_variant(report, sweep);
        parts.push(Part::Figure(tag("details").class("variant").child(summary).child(charts)));
    }
    parts
}

fn variant_name(sweep: &Sweep) -> String {
    sweep.run_info.variant.assignments().join(" ")
}

fn answer_tiles(report: &Report, sweep: &Sweep) -> Element {
    let show_batch = |batch: Option<usize>| batch.map_or("none".into(), |batch| batch.to_string());
    let source = report.source.label();
    let recommendation_note = match sweep.recommendation() {
        Some(recommendation) if !recommendation.tried && report.source != Source::Estimated => "not itself tried",
        Some(_) => source,
        None => "",
    };
    let caveat = if matches!(report.batches, Batches::Listed(_)) { ", of those tried" } else { "" };
    let mut tiles = vec![
        tile(
            &format!("Recommended {}", report.size_name()),
            &show_batch(sweep.recommended_size()),
            recommendation_note,
        ),
        tile(
            &format!("Largest {}", report.size_name()),
            &show_batch(sweep.largest_size()),
            &format!("{source}{caveat}"),
        ),
    ];
    tiles.extend(sweep.accumulation_steps().map(|steps| tile("Accumulation steps", &steps.to_string(), "")));
    tiles.extend(report.placement.limit_bytes.map(|limit| tile("Memory limit", &show(limit), "for the allocator")));
    tag("div").class("tiles").children(tiles)
}

fn charts_of_one_variant(report: &Report, sweep: &Sweep) -> Element {
    let memory = vec![
        Curve::new("reserved", sweep, |trial| trial.reserved_bytes),
        Curve::new("allocated", sweep, |trial| trial.allocated_bytes),
    ];
    let speed = [Curve::new(report.rate_unit(), sweep, Trial::images_per_second)];
    memory_beside_speed(report, Some(sweep), memory, &speed)
}

fn charts_of_all_variants(report: &Report) -> Element {
    let mut memory = Vec::new();
    let mut speed = Vec::new();
    for sweep in &report.sweeps {
        let name = variant_name(sweep);
        memory.push(Curve::new(&name, sweep, |trial| trial.reserved_bytes));
        speed.push(Curve::new(&name, sweep, Trial::images_per_second));
    }
    memory_beside_speed(report, None, memory, &speed)
}

/// The two charts side by side. If they show `only_sweep`, its answer and its failures are marked on them. Otherwise
/// they show all of the report's sweeps.
fn memory_beside_speed(
    report: &Report,
    only_sweep: Option<&Sweep>,
    mut memory_curves: Vec<Curve<u64>>,
    speed_curves: &[Curve<f64>],
) -> Element {
    let sweeps = only_sweep.map_or(&report.sweeps[..], std::slice::from_ref);
    let x_axis = batch_axis(sweeps);
    let limit_bytes = report.placement.limit_bytes;
    let any_passed = sweeps.iter().flat_map(|sweep| &sweep.trials).any(Trial::passed);
    if any_passed && let Some(limit_bytes) = limit_bytes {
        drop_far_failures(&mut memory_curves, limit_bytes);
    }

    let finish = |mut chart: Chart, title: &str, unit: &str| {
        if let Some(sweep) = only_sweep {
            mark_answer(&mut chart, sweep);
            mark_failures(&mut chart, sweep);
        }
        let footer = chart.x_title(report.size_name());
        chart.figure(title, &format!("{unit}, {}", report.source.label()), footer)
    };
    let memory_title = if only_sweep.is_some() { "Peak memory" } else { "Peak reserved memory" };
    let memory = memory_chart(&x_axis, report.size_name(), &memory_curves, limit_bytes);
    let memory = memory.map(|(chart, unit)| finish(chart, memory_title, unit));
    let speed =
        speed_chart(&x_axis, report.size_name(), speed_curves).map(|chart| finish(chart, "Speed", report.rate_unit()));

    let why_missing = match (&memory, &speed) {
        (_, Some(_)) => None,
        (None, None) => Some("No trial gave a figure to draw."),
        _ if report.source == Source::Estimated => Some("An estimate has no times, so there is no chart of speed."),
        _ => Some("No trial gave a speed, so there is no chart of it."),
    };
    let charts = tag("div").class("charts").children(memory).children(speed);
    tag("div").child(charts).children(why_missing.map(|sentence| tag("p").class("aside").text(sentence)))
}

/// The axis covers every batch size that was tried or recommended.
fn batch_axis(sweeps: &[Sweep]) -> Axis {
    let tried = sweeps.iter().flat_map(|sweep| &sweep.trials).map(|trial| trial.size());
    let recommended = sweeps.iter().filter_map(Sweep::recommended_size);
    Axis::for_counts(tried.chain(recommended).map(|batch| batch as f64))
}

fn drop_far_failures(curves: &mut [Curve<u64>], limit_bytes: u64) {
    let ceiling = limit_bytes.saturating_mul(MAX_FAILURE_RATIO);
    for curve in curves {
        curve.values.retain(|(trial, bytes)| trial.passed() || *bytes <= ceiling);
    }
}

/// The chart and the name of its unit. `None` if the curves have no points.
fn memory_chart(
    x_axis: &Axis,
    size_name: &str,
    curves: &[Curve<u64>],
    limit_bytes: Option<u64>,
) -> Option<(Chart, &'static str)> {
    let largest = curves.iter().flat_map(|curve| &curve.values).map(|(_, bytes)| *bytes).max()?;
    let (mut chart, unit, unit_name) = Chart::for_memory(x_axis.clone(), largest, limit_bytes);
    for (style, Curve { name, values }) in curves.iter().enumerate() {
        let points =
            values.iter().map(|&(trial, bytes)| point(trial, size_name, bytes as f64 / unit, name, &show(bytes)));
        chart.series(name, style, &points.collect::<Vec<_>>());
    }
    Some((chart, unit_name))
}

/// `None` if the curves have no points.
fn speed_chart(x_axis: &Axis, size_name: &str, curves: &[Curve<f64>]) -> Option<Chart> {
    let fastest = curves.iter().flat_map(|curve| &curve.values).map(|(_, rate)| *rate).reduce(f64::max)?;
    let mut chart = Chart::new(x_axis.clone(), Axis::linear([fastest].into_iter()));
    for (style, Curve { name, values }) in curves.iter().enumerate() {
        let points = values.iter().map(|&(trial, rate)| point(trial, size_name, rate, name, &format!("{rate:.2}")));
        chart.series(name, style, &points.collect::<Vec<_>>());
    }
    Some(chart)
}

fn point(trial: &Trial, size_name: &str, y: f64, curve_name: &str, value: &str) -> Point {
    let tooltip = format!("{size_name} {}, {curve_name}: {value} ({})", trial.size(), trial.source.label());
    Point { x: trial.size() as f64, y, tooltip }
}

fn mark_answer(chart: &mut Chart, sweep: &Sweep) {
    let answers = [("largest", sweep.largest_size()), ("recommended", sweep.recommended_size())];
    for (row, (name, batch)) in (0..).zip(answers) {
        if let Some(batch) = batch {
            chart.vertical_line(name, batch as f64, row, &format!("{name} {batch}"));
        }
    }
}

fn mark_failures(chart: &mut Chart, sweep: &Sweep) {
    let mut statuses = BTreeSet::new();
    let mut crosses = Vec::new();
    for trial in sweep.trials.iter().filter(|trial| !trial.passed()) {
        statuses.insert(trial.status.label());
        crosses.push((trial.size() as f64, format!("{}: {}", sweep.name_of(trial), trial.status.label())));
    }
    chart.crosses(&Vec::from_iter(statuses).join(", "), &crosses);
}
