//! The figures of a sweep's page: tiles with the answer, and charts of memory and speed against the batch size.

use std::collections::BTreeSet;

use super::axis::Axis;
use super::chart::{Chart, Point, STYLES};
use super::element::{Element, tag};
use super::tile;
use crate::host::size::show;
use crate::report::{Report, Sweep};
use crate::trial::{Source, Trial};

/// A failed trial that needed more than this many times the limit gets only a cross. Drawing its memory would flatten
/// the curve.
const MAX_FAILURE_RATIO: u64 = 2;

/// One line of a chart: its name, and the value that it shows for each of a sweep's trials.
type Curve<'a, T> = (String, &'a Sweep, fn(&Trial) -> Option<T>);

pub(in crate::report) fn figures(report: &Report) -> Vec<Element> {
    if !report.is_varied() {
        let sweep = &report.sweeps[0];
        let tiles = (sweep.answer.is_some() && report.shows_recommendation()).then(|| answer_tiles(report, sweep));
        return tiles.into_iter().chain([charts_of_one_variant(report, sweep)]).collect();
    }
    // Each style can be solid or dashed. With more variants than that, their lines could not be told apart.
    let mut figures = Vec::from_iter((report.sweeps.len() <= 2 * STYLES).then(|| charts_of_all_variants(report)));
    for sweep in report.sweeps.iter().filter(|sweep| !sweep.trials.is_empty()) {
        let summary = tag("summary").text("Charts of ").text(variant_name(sweep));
        figures.push(tag("details").class("variant").child(summary).child(charts_of_one_variant(report, sweep)));
    }
    figures
}

fn variant_name(sweep: &Sweep) -> String {
    sweep.run_info.variant.assignments().join(" ")
}

fn answer_tiles(report: &Report, sweep: &Sweep) -> Element {
    let size_tile = |adjective: &str, size: Option<usize>, note: &str| {
        tile(&format!("{adjective} {}", report.size_name()), &size.map_or("none".into(), |size| size.to_string()), note)
    };
    let source = report.source.label();
    let recommendation_note = match sweep.recommendation() {
        Some(recommendation) if !recommendation.tried && report.source != Source::Estimated => "not itself tried",
        Some(_) => source,
        None => "",
    };
    let caveat = if report.batches.is_search() { "" } else { ", of those tried" };
    let mut tiles = vec![
        size_tile("Recommended", sweep.recommended_size(), recommendation_note),
        size_tile("Largest", sweep.largest_size(), &format!("{source}{caveat}")),
    ];
    tiles.extend(sweep.accumulation_steps().map(|steps| tile("Accumulation steps", &steps.to_string(), "")));
    tiles.extend(report.limit_bytes().map(|limit| tile("Memory limit", &show(limit), "for the allocator")));
    tag("div").class("tiles").children(tiles)
}

fn charts_of_one_variant(report: &Report, sweep: &Sweep) -> Element {
    let mut memory: Vec<Curve<u64>> = vec![
        ("needed".into(), sweep, |trial| trial.needed_bytes),
        ("allocated".into(), sweep, |trial| trial.allocated_bytes),
    ];
    if report.needs_differ_from_reserved() {
        memory.push(("reserved".into(), sweep, |trial| trial.reserved_bytes));
    }
    memory_beside_speed(report, Some(sweep), &memory, &[(report.rate_unit().into(), sweep, Trial::images_per_second)])
}

fn charts_of_all_variants(report: &Report) -> Element {
    let mut memory: Vec<Curve<u64>> = Vec::new();
    let mut speed: Vec<Curve<f64>> = Vec::new();
    for sweep in &report.sweeps {
        memory.push((variant_name(sweep), sweep, |trial| trial.needed_bytes));
        speed.push((variant_name(sweep), sweep, Trial::images_per_second));
    }
    memory_beside_speed(report, None, &memory, &speed)
}

/// The two charts side by side. If they show `only_sweep`, its answer and its failures are marked on them. Otherwise
/// they show all of the report's sweeps.
fn memory_beside_speed(
    report: &Report,
    only_sweep: Option<&Sweep>,
    memory_curves: &[Curve<u64>],
    speed_curves: &[Curve<f64>],
) -> Element {
    let sweeps = only_sweep.map_or(&report.sweeps[..], std::slice::from_ref);
    let trials = || sweeps.iter().flat_map(|sweep| &sweep.trials);
    let sizes = trials().map(Trial::size).chain(sweeps.iter().filter_map(Sweep::recommended_size));
    let x_axis = Axis::for_counts(sizes.map(|size| size as f64));
    let finish = |mut chart: Chart, title: &str, unit: &str| {
        if let Some(sweep) = only_sweep {
            if report.shows_recommendation() {
                mark_answer(&mut chart, sweep);
            }
            mark_failures(&mut chart, sweep);
        }
        let footer = chart.x_title(report.size_name());
        chart.figure(title, &format!("{unit}, {}", report.source.label()), footer)
    };

    let limit_bytes = report.limit_bytes();
    let ceiling =
        limit_bytes.filter(|_| trials().any(Trial::passed)).map(|limit| limit.saturating_mul(MAX_FAILURE_RATIO));
    let is_drawn = |&(trial, bytes): &(&Trial, u64)| trial.passed() || ceiling.is_none_or(|ceiling| bytes <= ceiling);
    let largest_bytes = memory_curves.iter().flat_map(values).filter(is_drawn).map(|(_, bytes)| bytes).max();
    let memory = largest_bytes.map(|largest_bytes| {
        let (mut chart, unit, unit_name) = Chart::for_memory(x_axis.clone(), largest_bytes, limit_bytes);
        for (style, curve) in memory_curves.iter().enumerate() {
            let points = values(curve)
                .filter(is_drawn)
                .map(|(trial, bytes)| point(curve, trial, bytes as f64 / unit, show(bytes)));
            chart.series(&curve.0, style, points.collect());
        }
        finish(chart, if only_sweep.is_some() { "Peak memory" } else { "Memory needed" }, unit_name)
    });
    let speed = speed_curves.iter().flat_map(values).map(|(_, rate)| rate).reduce(f64::max).map(|fastest| {
        let mut chart = Chart::new(x_axis.clone(), Axis::linear([fastest].into_iter()));
        for (style, curve) in speed_curves.iter().enumerate() {
            let points = values(curve).map(|(trial, rate)| point(curve, trial, rate, format!("{rate:.2}")));
            chart.series(&curve.0, style, points.collect());
        }
        finish(chart, "Speed", report.rate_unit())
    });

    let why_missing = match (&memory, &speed) {
        (_, Some(_)) => None,
        (None, None) => Some("No trial gave a figure to draw."),
        _ => Some("No trial gave a speed, so there is no chart of it."),
    };
    let charts = tag("div").class("charts").children(memory).children(speed);
    tag("div").child(charts).children(why_missing.map(|sentence| tag("p").class("aside").text(sentence)))
}

fn values<'a, T>((_, sweep, value_of): &'a Curve<T>) -> impl Iterator<Item = (&'a Trial, T)> {
    sweep.trials.iter().filter_map(|trial| Some((trial, value_of(trial)?)))
}

fn point<T>((name, sweep, _): &Curve<T>, trial: &Trial, y: f64, value: String) -> Point {
    let tooltip = format!("{}, {name}: {value} ({})", sweep.name_of(trial), trial.source.label());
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
