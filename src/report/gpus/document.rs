//! The report on several GPUs, for people.

use super::{GpuReport, GpuRow};
use crate::config::vary::Variant;
use crate::host::gpus::architecture_name;
use crate::host::size::mib;
use crate::report::{Document, Grid, Part, Report, Sweep, or_absent, sentences};
use crate::search::Batches;
use crate::trial::Source;

const INTERPOLATED: &str = "A figure with ~ is interpolated between trials that the GPUs of one generation share. \
                            Name a few GPUs to get the exact one.";

pub(super) fn of(report: &GpuReport) -> Document {
    let all = report.of_all_sweeps();
    let mut header = sentences::header_without_device(&all);
    if report.reports().any(|one| one.source != all.source) {
        header.retain(|(label, _)| *label != "Figures");
    }
    let mut parts = vec![Part::Grid(table(report))];
    parts.extend(first_log(report));
    parts.extend(sentences::guesses_of(&all.guesses()).map(Part::Lines));
    parts.push(Part::Answer(conclusion(report)));
    // What holds for an estimate is true of a measurement too.
    let estimate = report.reports().find(|one| one.source == Source::Estimated);
    let scope = estimate.unwrap_or(&all).run_info().scope;
    Document { parts, warnings: report.warnings.clone(), scope, ..Document::new("GPUs", header) }
}

fn table(report: &GpuReport) -> Grid {
    let any_report = report.any_report();
    let shows_accumulation = any_report.cluster.effective_batch.is_some();
    let is_list = matches!(any_report.batches, Batches::Listed(_));
    let varied_keys = any_report.varied_keys();
    let largest = format!("largest {}", if is_list { "of those tried" } else { any_report.size_name() });
    let mut header = vec!["GPU", "total MiB"];
    header.extend(varied_keys.iter().map(String::as_str));
    header.extend([&*largest, "recommended"]);
    header.extend(shows_accumulation.then_some("accumulation steps"));
    header.extend(is_list.then_some("its reserved MiB"));
    header.extend(["figures", "note"]);

    let rows = report.rows.iter().map(|row| {
        let sweep = row.sweep();
        let sign = if row.is_interpolated() { "~" } else { "" };
        let mut cells = vec![row.gpu.name.clone(), mib(row.gpu.total_bytes)];
        cells.extend(row.variant.values());
        cells.push(or_absent(sweep.and_then(Sweep::largest_size).map(|size| format!("{sign}{size}"))));
        cells.push(or_absent(sweep.and_then(Sweep::recommended_size)));
        cells.extend(shows_accumulation.then(|| or_absent(sweep.and_then(Sweep::accumulation_steps))));
        cells.extend(is_list.then(|| or_absent(sweep.and_then(recommended_bytes).map(mib))));
        cells.push(or_absent(row.report.as_ref().ok().map(figures)));
        cells.push(row.note().unwrap_or_default());
        cells
    });
    Grid::new(&header, rows)
}

fn recommended_bytes(sweep: &Sweep) -> Option<u64> {
    let batch = sweep.recommended_batch()?;
    sweep.trials.iter().find(|trial| trial.batch == batch)?.footprint_bytes()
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

/// The output of the first trial that ended in a fault. The others usually repeat it.
fn first_log(report: &GpuReport) -> Option<Part> {
    report.rows.iter().find_map(|row| {
        let (title, log) = sentences::logs(row.report.as_ref().ok()?).into_iter().next()?;
        Some(Part::Log { title: format!("{}: {title}", row.gpu.name), text: log.into() })
    })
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
    let sentence_for = |variant: &Variant| {
        let mut rows: Vec<_> = report.rows.iter().filter(|row| row.variant == *variant).collect();
        rows.sort_by_key(|row| row.gpu.total_bytes);
        variant.qualify(gpu_to_ask_for(&rows, &report.any_report().batches))
    };
    let is_about_batches = !report.any_report().is_maximized();
    let mut lines: Vec<_> = variants.into_iter().filter(|_| is_about_batches).map(sentence_for).collect();
    lines.extend(report.rows.iter().any(GpuRow::is_interpolated).then(|| INTERPOLATED.into()));
    let is_any_host_bound = report.rows.iter().filter_map(GpuRow::sweep).any(|sweep| sweep.host_bound().is_some());
    lines.extend(is_any_host_bound.then(|| sentences::MORE_HOST_MEMORY.into()));
    lines
}

/// `rows` are those of one variant, smallest GPU first.
fn gpu_to_ask_for(rows: &[&GpuRow], batches: &Batches) -> String {
    let own_batch = rows.iter().find_map(|row| row.sweep()?.own_batch.as_ref());
    let (batch, name) = match (own_batch, batches) {
        (Some(own), _) => (own.size, format!("the config's own batch size, {} ({}),", own.size, own.source)),
        (None, Batches::Listed(sizes)) => {
            let largest = sizes.iter().copied().max().unwrap_or(1);
            (largest, format!("batch {largest}"))
        }
        (None, _) => (1, "a batch".into()),
    };
    let smallest_where = |holds: &dyn Fn(&Sweep) -> bool| {
        rows.iter().find(|row| row.sweep().is_some_and(holds)).map(|row| &row.gpu.name)
    };
    let fits = |sweep: &Sweep| sweep.max_batch().or(sweep.host_bound().and_then(|bound| bound.passed)) >= Some(batch);
    let keeps_headroom = |sweep: &Sweep| sweep.answer.as_ref().and_then(|it| it.largest_with_headroom) >= Some(batch);
    let opening = format!("The smallest of these GPUs that holds {name}");
    match (smallest_where(&fits), smallest_where(&keeps_headroom)) {
        (None, _) => format!("None of these GPUs was found to hold {}.", name.trim_end_matches(',')),
        (Some(gpu), None) => format!("{opening} is {gpu}, but none keeps the headroom."),
        (Some(gpu), Some(roomy)) if gpu == roomy => format!("{opening} is {gpu}, and it keeps the headroom."),
        (Some(gpu), Some(roomy)) => format!("{opening} is {gpu}. The smallest that keeps the headroom is {roomy}."),
    }
}
