//! The sentences that end the report.

use sweep_engine::Target;

use super::clues::{Cause, KeptGraphs};
use super::metric::Metric;
use super::report::LeakReport;
use super::stage::StageResult;
use super::verdict::{Growth, HarmlessGrowth, LeakingLine, Verdict};
use crate::host::size::show;
use crate::report::describe_shortfall;
use crate::trial::{Source, Status};

const MAX_LINES_SHOWN: usize = 5;

pub(super) fn sentences(report: &LeakReport) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some((stage, verdict)) = report.first_leak() {
        sentences.push(match report.run_info.command {
            Some(_) if report.run_info.module.is_some() => "The module leaks.".into(),
            Some(_) => "The script leaks.".into(),
            None => format!("The first stage that leaks is {}.", stage.name),
        });
        sentences.extend(verdict.growth.iter().map(|growth| describe_growth(growth, stage, report)));
        sentences.extend(verdict.lines.iter().take(MAX_LINES_SHOWN).map(describe_line));
        if verdict.lines.len() > MAX_LINES_SHOWN {
            sentences.push(format!("--format json lists all {} lines.", verdict.lines.len()));
        }
        sentences.extend(verdict.kept_graphs.iter().flat_map(describe_kept_graphs));
    } else if report.leaks() == Some(false) {
        let (first_stage, _) = &report.stages[0];
        let steps = first_stage.readings.steps.len();
        let of_each_stage = if report.stages.len() > 1 { " of each stage" } else { "" };
        sentences.push(format!("No leak in {steps} steps{of_each_stage}."));
    }
    for (stage, verdict) in &report.stages {
        sentences.extend(describe_failure(stage, verdict));
        sentences.extend(verdict.harmless_growth.iter().map(describe_harmless_growth));
        sentences.extend(describe_unsteady_gain(stage, verdict, report.placement.shared));
    }
    sentences.extend(report.shortfall.iter().flat_map(describe_shortfall));
    if report.source == Source::Estimated && report.leaks().is_some() {
        sentences.push("Host memory was not watched: that takes a real run.".into());
    }
    if report.interrupted.is_some() {
        sentences.push("Interrupted: these are the stages that finished.".into());
    }
    sentences
}

/// Says how fast the metric grows and, if that is known, when memory will run out.
fn describe_growth(growth: &Growth, stage: &StageResult, report: &LeakReport) -> String {
    let on_cpu = report.placement.device.target == Target::Cpu;
    let rate = show(growth.bytes_per_step);
    let what_grows = match growth.metric {
        Metric::Allocated => format!("Allocated memory grows by {rate} a step."),
        Metric::Reserved if on_cpu => format!("The heap grows by {rate} a step, outside any tensor."),
        Metric::Reserved => format!("Reserved memory grows by {rate} a step, beyond what tensors take."),
        Metric::DeviceFree => {
            format!("The GPU loses {rate} a step outside the allocator, to a library or to another process.")
        }
        Metric::Host => format!("Host memory grows by {rate} a step, outside the allocator."),
    };
    let what_fills = match growth.metric {
        Metric::Allocated | Metric::Reserved if report.placement.cap.is_some() => "The cap is reached",
        Metric::Host if !on_cpu || stage.readings.host_free_bytes.is_some() => "The host is full",
        _ if on_cpu => "The cap is reached",
        _ => "The GPU is full",
    };
    match growth.steps_until_full {
        None => what_grows,
        // The stage has already failed, and another sentence says so.
        Some(0) if stage.status() != Status::Ok => what_grows,
        Some(1) => format!("{what_grows} {what_fills} in about 1 more step."),
        Some(steps) => format!("{what_grows} {what_fills} in about {steps} more steps."),
    }
}

fn describe_line(LeakingLine { line, bytes_per_step, modules }: &LeakingLine) -> String {
    let modules = match &modules[..] {
        [] => String::new(),
        [only] => format!(" ({only})"),
        [first, rest @ ..] => format!(" ({first} and {} more)", rest.len()),
    };
    format!("{line}{modules} makes {} a step that stay.", show(*bytes_per_step))
}

fn describe_kept_graphs(KeptGraphs { count, line, .. }: &KeptGraphs) -> [String; 2] {
    let holder = line.as_ref().map(|line| format!(", through a tensor made at {line}")).unwrap_or_default();
    [
        format!("The autograd graphs of {count} earlier steps are still alive{holder}."),
        "Call .item() or .detach() on what you keep, as in `total += loss.item()`.".into(),
    ]
}

fn describe_harmless_growth(growth: &HarmlessGrowth) -> String {
    let verb = if growth.metric == Metric::DeviceFree { "falls" } else { "grows" };
    let reason = match growth.cause {
        Cause::Scalars => "only by a few numbers that the script keeps from each step",
        Cause::Preallocated => "only within memory that was allocated earlier, as when a buffer fills",
        Cause::NewShapes => {
            "only in steps with new shapes, for which libraries fill caches; more --steps show whether it stops"
        }
    };
    format!("Note: {} memory {verb} by {} a step, but {reason}.", growth.metric.label(), show(growth.bytes_per_step))
}

fn describe_failure(stage: &StageResult, verdict: &Verdict) -> Option<String> {
    let first_line = stage.message()?.lines().next().unwrap_or_default();
    let cause = first_line.trim_end_matches('.');
    let advice = match stage.status() {
        Status::Oom if verdict.leaks.is_none() => " No leak showed before that; try a smaller --batch-size.",
        Status::HostOom if verdict.leaks.is_none() => " Fewer --steps or a smaller --batch-size may show why.",
        _ => "",
    };
    let when = match stage.readings.steps.len() {
        0 => String::new(),
        steps => format!(" after step {steps}"),
    };
    Some(format!("{}: {}{when}: {cause}.{advice}", stage.name, stage.status().label()))
}

fn describe_unsteady_gain(stage: &StageResult, verdict: &Verdict, is_gpu_shared: bool) -> Option<String> {
    let (metric, bytes) = verdict.unsteady_gain?;
    let verb = if metric == Metric::DeviceFree { "fell" } else { "rose" };
    let caveat = match metric {
        Metric::DeviceFree if is_gpu_shared => "other processes share the GPU, and may have taken it",
        _ => "not steadily; more --steps show whether it goes on",
    };
    let change = format!("{} memory {verb} by {}", metric.label(), show(bytes));
    Some(format!("{}: {change} after the warm-up, but {caveat}.", stage.name))
}
