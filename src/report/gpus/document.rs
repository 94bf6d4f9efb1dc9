//! The report on several GPUs, for people.

use super::{GpuReport, GpuRow};
use crate::config::vary::Variant;
use crate::host::gpus::architecture_name;
use crate::host::size::mib;
use crate::report::{Document, Grid, Part, Report, Sweep, activities, guesses_in_words, header, job, sentences};
use crate::search::Batches;
use crate::trial::Source;

const INTERPOLATED: &str = "A figure with ~ is interpolated between trials that the GPUs of one generation share. \
                            Name a few GPUs to get the exact one.";

pub(super) fn of(report: &GpuReport) -> Document {
    let all = report.of_all_sweeps();
    let mut header = header::header_without_device(&all);
    if report.reports().any(|one| one.source != all.source) {
        header.retain(|(label, _)| *label != "Figures");
    }
    header.retain(|(label, _)| *label != "GPUs" || !report.has_several_counts());
    let mut parts = vec![Part::Answer(conclusion(report))];
    parts.extend(guesses_in_words(&all.guesses()).map(Part::Lines));
    parts.push(Part::Grid(Grid::of_labelled_cells(report.rows.iter().map(|row| cells(report, row)))));
    let left_out = all.sweeps.iter().filter_map(|it| it.job.as_ref()).filter(|job| job.seconds.is_some());
    let left_out = left_out.filter_map(job::not_timed_in_words).next();
    parts.extend(left_out.map(|words| Part::Lines(vec![format!("A run's time is without {words}.")])));
    let coverage = all.sweeps.iter().rev().find_map(Sweep::coverage);
    parts.extend(coverage.map(|coverage| Part::Lines(activities::sentences(coverage))));
    // Only the first log is shown, because the other GPUs usually repeat it.
    let first_log_of = |row: &GpuRow| sentences::logs(row.report.as_ref().ok()?, &format!("{}: ", row.gpu.name)).next();
    parts.extend(report.rows.iter().find_map(first_log_of));
    // An estimate's scope claims less than a measurement's, so it is true of every row.
    let estimate = report.reports().find(|one| one.source == Source::Estimated);
    let scope = estimate.unwrap_or(&all).run_info().scope;
    Document { parts, warnings: report.warnings.clone(), scope, ..Document::new("GPUs", header) }
}

/// The cells of one row, each with its heading.
fn cells(whole: &GpuReport, row: &GpuRow) -> Vec<(String, Option<String>)> {
    let (any_report, sweep) = (whole.any_report(), row.sweep());
    let is_list = !any_report.batches.is_search();
    let sign = if sweep.is_some_and(Sweep::is_interpolated) { "~" } else { "" };
    let largest = sweep.and_then(Sweep::largest_size).map(|size| format!("{sign}{size}"));
    let largest_heading = match any_report.batches.count() {
        Some(1) => "batch that fits".into(),
        Some(_) => "largest of those tried".into(),
        None => format!("largest {}", any_report.size_name()),
    };
    let recommended = sweep.and_then(Sweep::recommended_size);
    let needed_bytes = sweep.zip(recommended).and_then(|(sweep, size)| sweep.needed_bytes_at(size));
    let job = sweep.and_then(|sweep| sweep.job.as_ref());
    let answer_cells = [
        ("GPUs", row.count().filter(|_| whole.has_several_counts()).map(|count| count.to_string())),
        (&*largest_heading, largest),
        ("recommended", recommended.filter(|_| any_report.shows_recommendation()).map(|size| size.to_string())),
        ("accumulation steps", sweep.and_then(Sweep::accumulation_steps).map(|steps| steps.to_string())),
        ("it needs MiB", needed_bytes.filter(|_| is_list).map(mib)),
        ("s/step", sweep.and_then(|sweep| sweep.job_trial()?.step_seconds).map(job::rounded)),
        ("run takes", job.and_then(job::run_time_in_words)),
        ("GPU-hours", job.and_then(|job| job.gpu_hours()).map(job::rounded)),
        ("figures", row.report.as_ref().ok().map(figures)),
        ("note", Some(row.note().unwrap_or_default())),
    ];
    let mut cells =
        vec![("GPU".into(), Some(row.gpu.name.clone())), ("total MiB".into(), Some(mib(row.gpu.total_bytes)))];
    cells.extend(row.variant.keys().zip(row.variant.values().map(Some)));
    cells.extend(answer_cells.map(|(heading, cell)| (heading.into(), cell)));
    cells
}

/// How a row's figures were obtained, and on which architecture if that is not the GPU's own.
fn figures(report: &Report) -> String {
    let (source, placement) = (report.source.label(), &report.placement);
    let planned = placement.planned_architecture();
    let ran_on = match report.source {
        Source::Estimated => report.emulated_architecture(),
        _ => placement.device.architecture,
    };
    match ran_on.filter(|_| ran_on != planned) {
        Some(architecture) => format!("{source} on {}", architecture_name(architecture)),
        None => source.into(),
    }
}

fn conclusion(report: &GpuReport) -> Vec<String> {
    if report.interrupted.is_some() {
        return vec!["Interrupted: these are the GPUs that had finished.".into()];
    }
    let mut variants: Vec<&Variant> = Vec::new();
    for row in &report.rows {
        if !variants.contains(&&row.variant) {
            variants.push(&row.variant);
        }
    }
    let mut lines = Vec::new();
    for variant in variants {
        let mut rows: Vec<_> = report.rows.iter().filter(|row| row.variant == *variant).collect();
        rows.sort_by_key(|row| row.gpu.total_bytes);
        let (chosen, sentence) = gpu_to_ask_for(&rows, report.any_report());
        match range_of_answers(&rows)
            .filter(|_| rows.iter().filter_map(|row| row.sweep()).all(|it| it.own_batch.is_none()))
        {
            Some(range) => lines.push(variant.qualify(range)),
            None => {
                lines.extend(chosen.map(|report| sentences::headline(report, &report.sweeps[0])));
                lines.push(variant.qualify(sentence));
            }
        }
    }
    let sweeps = || report.rows.iter().filter_map(GpuRow::sweep);
    lines.extend(sweeps().any(Sweep::is_interpolated).then(|| INTERPOLATED.into()));
    lines.extend(sweeps().any(|sweep| sweep.host_bound().is_some()).then(|| sentences::MORE_HOST_MEMORY.into()));
    lines
}

/// After a search each GPU has an answer of its own. `rows` come smallest GPU first. `None` unless two have one.
fn range_of_answers(rows: &[&GpuRow]) -> Option<String> {
    let mut answers = rows.iter().filter_map(|row| {
        let report = row.report.as_ref().ok().filter(|report| report.batches.is_search())?;
        let size = report.sweeps[0].name_of_size(report.sweeps[0].recommended_size()?);
        let count =
            row.count().filter(|&count| count > 1).map(|count| format!("each of {count} x ")).unwrap_or_default();
        Some(format!("{size} on {count}{} ({})", row.gpu.name, report.source.label()))
    });
    let (smallest, largest) = (answers.next()?, answers.next_back()?);
    Some(format!("The size to train with runs from {smallest} to {largest}."))
}

/// The report of the GPU that the answer leads with, and a sentence on which GPUs hold the size that was asked about.
///
/// `rows` are those of one variant, smallest GPU first. If none holds that size, the largest that ran a trial leads.
fn gpu_to_ask_for<'a>(rows: &[&'a GpuRow], any_report: &Report) -> (Option<&'a Report>, String) {
    let own_batch = rows.iter().find_map(|row| row.sweep()?.own_batch.as_ref());
    let (size, name) = match (own_batch, &any_report.batches) {
        _ if any_report.is_maximized() => (1, format!("a value of {}", any_report.size_name())),
        (Some(own), _) => (own.size, format!("the config's own batch size, {} ({}),", own.size, own.source)),
        (None, Batches::Listed(sizes)) => {
            let largest = sizes.iter().copied().max().unwrap_or(1);
            (largest, format!("batch {largest}"))
        }
        (None, _) => (1, "a batch".into()),
    };
    let fits = |sweep: &Sweep| sweep.largest_size().or(sweep.host_bound().and_then(|bound| bound.passed)) >= Some(size);
    let tight = rows.iter().find(|row| row.sweep().is_some_and(fits));
    let roomy = rows.iter().find(|row| row.sweep().is_some_and(|sweep| fits(sweep) && sweep.keeps_headroom_at(size)));
    let opening = format!("The smallest of these GPUs that holds {name}");
    let sentence = match (tight.map(|row| &row.gpu.name), roomy.map(|row| &row.gpu.name)) {
        (None, _) => format!("None of these GPUs was found to hold {}.", name.trim_end_matches(',')),
        (Some(gpu), None) => format!("{opening} is {gpu}, but none keeps the headroom."),
        (Some(gpu), Some(roomy)) if gpu == roomy => format!("{opening} is {gpu}, and it keeps the headroom."),
        (Some(gpu), Some(roomy)) => format!("{opening} is {gpu}. The smallest that keeps the headroom is {roomy}."),
    };
    let chosen = roomy.or(tight).or(rows.iter().rfind(|row| row.report.is_ok()));
    (chosen.and_then(|row| row.report.as_ref().ok()), sentence)
}
