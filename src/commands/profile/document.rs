//! The profile for people: the answer in a few sentences, then one table for each view.

use sweep_engine::Target;
use sweep_engine::history::Phase;

use super::analysis::{Analysis, Snapshot};
use super::flags::{Flags, ViewFlags};
use super::tensors::describe_lines;
use super::trace::TracedLine;
use super::{ProfileReport, html, tables};
use crate::cli::Format;
use crate::host::size::show;
use crate::report::{self, Document, Part};
use crate::script::Omitted;
use crate::trial::{Activity, Source, Trial};

pub(super) fn build(report: &ProfileReport, flags: &Flags) -> Document {
    let mut header = report::header(&report.placement, report.source, &report.run_info);
    if let Some(batch) = report.batch {
        // The header's last line says whether the figures are measured or estimated, and it stays last.
        header.insert(header.len().saturating_sub(1), ("Batch", batch.to_string()));
    }

    let mut parts = Vec::new();
    if flags.output.format() == Format::Html {
        parts.extend(html::figures(&report.analysis, report.placement.limit_bytes));
    }
    let mut sentences = answer(report);
    sentences.extend(report.shortfall.iter().flat_map(report::describe_shortfall));
    parts.push(Part::Answer(sentences));
    let activities = report.rehearsed.as_ref().map(|trial| trial.script().activities.clone()).unwrap_or_default();
    parts.extend((activities.len() > 1).then(|| Part::Grid(report::activities::table("activity", &activities))));
    parts.extend(report.coverage().map(|coverage| Part::Lines(report::activities::sentences(coverage))));
    parts.extend(report::guesses_in_words(&report.run_info.guesses).map(Part::Lines));
    if let Some((_, log)) = report.failure_message().and_then(|message| message.split_once('\n')) {
        parts.push(Part::Log { title: "What it last printed:".into(), text: log.into() });
    }
    if let Some(snapshot) = &report.analysis.snapshot {
        parts.extend(breakdown_tables(&report.analysis, snapshot, &flags.views));
        if let (Some(lines), Some(threshold)) = (&report.trace, flags.views.trace_threshold()) {
            parts.extend(trace_section(lines, threshold, &flags.views));
        }
    }
    let warnings = report.warnings.clone();
    Document { parts, warnings, scope: report.run_info.scope, ..Document::new("Memory profile", header) }
}

/// Each table with its heading. A table that has nothing to show is left out.
fn breakdown_tables(analysis: &Analysis, snapshot: &Snapshot, views: &ViewFlags) -> Vec<Part> {
    let when = if snapshot.out_of_memory { "when memory ran out" } else { "at the peak" };
    let tables = [
        ("Phases".into(), Some(tables::phases(analysis))),
        (format!("Alive {when}, by kind"), Some(tables::by_kind(snapshot))),
        ("By module".into(), tables::by_module(snapshot, views)),
        ("By line".into(), tables::by_line(snapshot, views)),
        ("Largest tensors".into(), tables::largest_tensors(snapshot, views)),
    ];
    let mut parts = Vec::new();
    for (title, table) in tables {
        if let Some(table) = table {
            parts.extend([Part::Heading(title), Part::Grid(table)]);
        }
    }
    parts
}

fn trace_section(lines: &[TracedLine], threshold: u64, views: &ViewFlags) -> Vec<Part> {
    let heading = Part::Heading(format!("Lines that move more than {}", show(threshold)));
    if lines.is_empty() {
        return vec![heading, Part::Lines(vec!["There is none; lower --threshold.".into()])];
    }
    let legend = "A tensor appeared (+), went (-), or came and went within the line (~).";
    vec![heading, Part::Grid(tables::trace(lines, threshold, views)), Part::Lines(vec![legend.into()])]
}

fn answer(report: &ProfileReport) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(message) = report.failure_message() {
        let cause = message.lines().next().unwrap_or("");
        sentences.push(format!("{}: {cause}", report.status().label()));
    }
    let Some(snapshot) = &report.analysis.snapshot else {
        sentences.push("Nothing was recorded.".into());
        return sentences;
    };

    let later_peak = report.rehearsed.as_ref().and_then(Trial::later_peak);
    let shown_activity = later_peak.filter(|_| report.source == Source::Estimated && !snapshot.out_of_memory);
    let place = describe_place(snapshot, shown_activity);
    let held = match snapshot.allocator_bytes {
        Some(bytes) => format!("{} allocated ({bytes} bytes, {})", show(bytes), report.source.label()),
        None => format!("{} in tensors", show(snapshot.tensor_bytes())),
    };
    if snapshot.out_of_memory {
        sentences.push(format!("Memory ran out {place}, with {held}."));
        if let Some(request) = &snapshot.failed_request {
            let known_details = [request.shape_and_dtype(), request.name()].into_iter().flatten();
            let details: String = known_details.map(|detail| format!(", {detail}")).collect();
            sentences.push(format!("It asked for {} more: {}{details}.", show(request.bytes), request.kind));
        }
        if report.run_info.command.is_none() {
            sentences.push("With --estimate you see the whole peak that it would have reached.".into());
        }
    } else {
        let until_failure =
            if report.allocated_bytes.is_none() && shown_activity.is_none() { " until then" } else { "" };
        sentences.push(format!("The peak{until_failure} is {held}, {place}."));
        if let Some(bytes) = report.reserved_bytes {
            let roughly = if report.source == Source::Estimated { "about " } else { "" };
            sentences.push(format!("The allocator reserves {roughly}{}.", show(bytes)));
        }
        // Only PyTorch's cache on a GPU makes the need differ from reserved memory.
        let is_script_on_gpu = report.run_info.command.is_some() && report.placement.device.target == Target::Cuda;
        if let Some(bytes) = report.needed_bytes.filter(|_| is_script_on_gpu) {
            sentences.push(format!("It needs {}, the least limit under which it runs.", show(bytes)));
        }
    }
    if let Some(activity) = later_peak.filter(|_| report.source != Source::Estimated) {
        let bytes = show(activity.allocated_bytes);
        sentences.push(format!(
            "The whole run peaks later, at an estimated {bytes} in the {activity}; --estimate profiles that."
        ));
    }
    if let Some(bytes) = snapshot.unexplained_bytes().filter(|&bytes| bytes != 0) {
        let direction = if bytes > 0 { "less" } else { "more" };
        let gap = bytes.unsigned_abs();
        sentences.push(format!("The tensors below sum to {gap} bytes {direction} than the allocator counted."));
    }
    sentences.extend(describe_omissions(report.analysis.omitted));
    sentences
}

fn describe_omissions(omitted: Omitted) -> Vec<String> {
    let mut sentences = Vec::new();
    if omitted.backward_ops {
        sentences.push(
            "To save memory, a long backward pass was recorded without its ops. Sizes are exact, but all that it \
             allocated counts as gradients, and may have no shape."
                .into(),
        );
    }
    if omitted.blocks > 0 {
        sentences.push(format!(
            "To save memory, {} blocks that were not alive at the peak were dropped. The tables are complete, but there \
             is no trace and no chart of memory over time; fewer --steps may bring them back.",
            omitted.blocks
        ));
    }
    sentences
}

/// For example, "in the backward pass of step 2, at train.py:40". `activity` is given if it follows the first steps.
fn describe_place(snapshot: &Snapshot, activity: Option<&Activity>) -> String {
    let phase = match snapshot.phase {
        _ if let Some(Activity { name, step, .. }) = activity => {
            format!("in the run's {name}{}", step.map(|step| format!(" at step {step}")).unwrap_or_default())
        }
        Phase::Setup | Phase::Validation => format!("in {}", snapshot.phase),
        Phase::Optimizer => format!("in the optimizer of step {}", snapshot.step),
        phase => format!("in the {phase} pass of step {}", snapshot.step),
    };
    match describe_lines(&snapshot.site, &snapshot.library_line) {
        Some(site) => format!("{phase}, at {site}"),
        None => phase,
    }
}
