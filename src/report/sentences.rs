//! The header and the closing sentences, shared by the formats that people read.

use sweep_engine::Target;

use super::advice::{ACCUMULATION_IN_PYTORCH, describe_shortfall};
use super::{Report, RunInfo, Sweep, maximum, own_batch};
use crate::host::gpus::architecture_name;
use crate::host::size::show;
use crate::runner::placement::Placement;
use crate::script::Guess;
use crate::search::Batches;
use crate::trial::{Source, Status, lowest_failure, not_emulated};

pub(super) const MORE_HOST_MEMORY: &str = "Run sweep with more host memory (check `ulimit -v` and the job's --mem), or ask only about sizes that the host holds.";

/// The lines of a report's header, as labels and values.
pub(crate) fn header(placement: &Placement, source: Source, run_info: &RunInfo) -> Vec<(&'static str, String)> {
    header_of_variants(placement, source, &[run_info])
}

/// A value on which the variants differ reads "varies".
pub(crate) fn header_of_variants(
    placement: &Placement,
    source: Source,
    run_infos: &[&RunInfo],
) -> Vec<(&'static str, String)> {
    [device_lines(placement, source), subject_lines(placement, source, run_infos)].concat()
}

pub(super) fn header_of_sweep(report: &Report) -> Vec<(&'static str, String)> {
    [device_lines(&report.placement, report.source), header_without_device(report)].concat()
}

pub(super) fn header_without_device(report: &Report) -> Vec<(&'static str, String)> {
    let Report { placement, source, cluster, sweeps, .. } = report;
    let mut lines = Vec::new();
    if cluster.is_distributed() {
        let buffers = match placement.communication_bytes {
            Some(bytes) => format!("{} are set aside for communication (an allowance, not measured)", show(bytes)),
            None => "communication buffers lie outside the cap and are not counted".into(),
        };
        let is_batch_divided = report.emulated_job().is_some_and(|job| job.divides_batch());
        let scope = if is_batch_divided { "batches are global, memory is per GPU" } else { "sizes are per GPU" };
        lines.push(("GPUs", format!("{}; {scope}, and {buffers}", cluster.gpus)));
    }
    let run_infos: Vec<_> = sweeps.iter().map(|sweep| &sweep.run_info).collect();
    [lines, subject_lines(placement, *source, &run_infos)].concat()
}

fn device_lines(placement: &Placement, source: Source) -> Vec<(&'static str, String)> {
    let device = &placement.device;
    let kind = if device.target == Target::Cpu { "CPU" } else { "CUDA" };
    let name = if device.name == kind { kind.into() } else { format!("{kind}: {}", device.name) };
    let capacity = device.capacity_bytes.map(show).filter(|size| !name.ends_with(size));
    let mut lines = vec![("Device", capacity.map_or(name.clone(), |capacity| format!("{name}, {capacity}")))];
    if let Some(gpu) = placement.planned_gpu.as_ref().filter(|_| source != Source::Estimated) {
        lines.push(("Planned for", format!("{} (memory only: the times are those of the device)", gpu.name)));
    }
    lines.extend(architecture_line(placement, source).map(|line| ("Architecture", line)));
    lines.extend(placement.cap.map(|cap| ("Memory cap", format!("{} ({})", show(cap.bytes), cap.origin))));
    lines
}

/// The architecture is named where it was emulated or assumed, or is not that of the GPU that is planned for.
fn architecture_line(placement: &Placement, source: Source) -> Option<String> {
    let name = architecture_name(placement.device.architecture?);
    if placement.device.is_architecture_assumed {
        return Some(format!("{name}, assumed: that of an A100"));
    }
    if let Some((_, planned)) = placement.differing_architectures() {
        return Some(format!("{name}, standing in for {}", architecture_name(planned)));
    }
    (source == Source::Estimated && placement.emulation.is_some()).then_some(name)
}

fn subject_lines(placement: &Placement, source: Source, run_infos: &[&RunInfo]) -> Vec<(&'static str, String)> {
    let described = run_infos.iter().take(1).flat_map(|run_info| &run_info.description).map(|line| {
        let is_common = run_infos.iter().all(|run_info| run_info.description.contains(line));
        (line.0, if is_common { line.1.clone() } else { "varies".into() })
    });
    let figures = match source {
        Source::Measured => "measured",
        Source::Sampled if placement.device.target == Target::Cpu => "sampled: reserved is the peak of resident memory",
        Source::Sampled => "sampled through NVML: reserved includes the context, and a short peak can be missed",
        Source::Estimated if placement.emulation.is_some() => "estimated: the script ran on an emulated GPU",
        Source::Estimated => "estimated, nothing was run: memory is planned from shapes",
    };
    described.chain([("Figures", figures.into())]).collect()
}

/// The whole message of each trial whose row cannot hold it, under a title.
pub(super) fn logs(report: &Report) -> Vec<(String, &str)> {
    let with_log = report.rows().filter_map(|(sweep, trial)| {
        let (_, log) = trial.message.as_ref()?.split_once('\n')?;
        Some((sweep.run_info.variant.qualify(format!("Last output of {}:", sweep.name_of(trial))), log))
    });
    with_log.collect()
}

/// A sentence, and then a line for each value that the emulator made up. `None` if there is none.
pub(crate) fn guesses_in_words(run_info: &RunInfo) -> Option<Vec<String>> {
    guesses_of(&run_info.guesses)
}

pub(super) fn guesses_of(guesses: &[Guess]) -> Option<Vec<String>> {
    let opening = "The emulator guessed these values, and a real run's may need other memory:".to_owned();
    let lines = guesses.iter().map(|guess| format!("{}:{}: {}", guess.file, guess.line, guess.what));
    (!guesses.is_empty()).then(|| [opening].into_iter().chain(lines).collect())
}

/// The answer in sentences. The batches of a grid stand in a table of their own, and are left out here.
pub(crate) fn conclusion(report: &Report) -> Vec<String> {
    if let Some(trial) = report.sweeps.iter().find_map(|sweep| not_emulated(&sweep.trials)) {
        return vec![format!("There is no answer: {}.", trial.cause().unwrap_or_default())];
    }
    if report.placement.limit_bytes.is_none() {
        return vec!["No card was named, so nothing is held against a limit; add --gpu CARD or --memory SIZE.".into()];
    }
    let mut lines = Vec::new();
    for sweep in report.sweeps.iter().filter(|sweep| sweep.answer.is_some()) {
        let sentences = match sweep.largest_size() {
            _ if let Some(words) = sweep.host_bound_in_words() => vec![format!("There is no answer: {words}.")],
            Some(_) if report.is_varied() => Vec::new(),
            _ if report.is_maximized() => maximum::sentences(sweep, report.size_name(), report.source),
            None if sweep.answer.as_ref().is_some_and(|answer| answer.has_pass) => {
                vec![
                    "No batch is recommended: the script cannot train at a size that passed, as the warnings say."
                        .into(),
                ]
            }
            None => nothing_fits(sweep),
            Some(largest) => largest_and_recommended(report, sweep, largest),
        };
        // If nothing fits, the advice for the smallest batch is among the sentences already.
        let shortfalls = sweep.shortfalls.iter().skip(sweep.shortfall().iter().count());
        let sentences =
            sentences.into_iter().chain(own_batch::sentence(sweep)).chain(shortfalls.flat_map(describe_shortfall));
        lines.extend(sentences.map(|sentence| sweep.run_info.variant.qualify(sentence)));
    }
    let mut remedies = report.sweeps.iter().flat_map(|sweep| &sweep.shortfalls).flat_map(|it| &it.remedies);
    if report.run_info().framework.as_deref() == Some("pytorch") && remedies.any(|it| it.accumulation_steps.is_some()) {
        lines.push(ACCUMULATION_IN_PYTORCH.into());
    }
    let is_emulated = report.source == Source::Estimated && report.placement.emulation.is_some();
    if is_emulated && report.rows().any(|(_, trial)| trial.status.is_fault()) {
        lines.push("An emulated GPU computes no values. If the script fails only there, measure it instead.".into());
    }
    lines.extend(report.sweeps.iter().any(|sweep| sweep.host_bound().is_some()).then(|| MORE_HOST_MEMORY.into()));
    if report.interrupted.is_some() {
        lines.push("Interrupted: these are the trials that had finished.".into());
    }
    lines
}

fn largest_and_recommended(report: &Report, sweep: &Sweep, largest: usize) -> Vec<String> {
    let source = report.source.label();
    let failures_above = sweep.trials.iter().rev().filter(|trial| trial.batch > largest && !trial.passed());
    let next = failures_above.min_by_key(|trial| trial.batch);
    let mut lines = vec![match (&report.batches, next) {
        (Batches::Listed(_), _) => format!("Largest batch: {largest} of those tried ({source})."),
        (_, Some(next)) => {
            format!("Largest batch: {largest} ({source}; {} gives {}).", next.batch, next.status.label())
        }
        (_, None) => format!("Largest batch: {largest} ({source}; the search went no higher, and more may fit)."),
    }];
    lines.push(match (sweep.recommendation(), lowest_failure(&sweep.trials), report.cluster.batch_per_gpu()) {
        (Some(advice), ..) => format!("Recommended batch: {} ({}).", advice.batch, advice.reason),
        (None, Some(failure), _) if failure.batch <= largest => {
            format!("No batch is recommended: none passed below {}, which failed.", failure.batch)
        }
        (None, _, Some(share)) => {
            format!("No batch is recommended: none that fits divides each GPU's share of {share}.")
        }
        (None, ..) => "No batch is recommended.".into(),
    });
    if let (Some(job), None) = (report.emulated_job(), report.cluster.effective_batch) {
        lines.extend(sweep.recommended_batch().map(|batch| job.describe_global_batch(batch)));
    }
    if let Some(batch) = sweep.answer.as_ref().and_then(|answer| answer.saturation_batch) {
        lines.push(format!("Speed stops rising at batch {batch}: no larger one that was timed is 5% faster."));
    }
    lines.extend(other_memory(sweep));
    lines
}

/// What a script took beside its allocator, at the recommended batch or the nearest above it that was run.
fn other_memory(sweep: &Sweep) -> Option<String> {
    let recommended = sweep.recommended_batch()?;
    let passes = sweep.trials.iter().rev().filter(|trial| trial.passed() && trial.script.is_some());
    let trial = passes.filter(|trial| trial.batch >= recommended).min_by_key(|trial| trial.batch)?;
    let host = format!("{} of host memory (sampled)", show(trial.host_bytes?));
    let context = trial.context_bytes.map(|bytes| format!(", and {} of the GPU outside the allocator", show(bytes)));
    Some(format!("At batch {} the script took {host}{}.", trial.batch, context.unwrap_or_default()))
}

fn nothing_fits(sweep: &Sweep) -> Vec<String> {
    let Some(shortfall) = sweep.shortfall() else {
        let telling = lowest_failure(&sweep.trials).or(sweep.trials.last());
        let sentence = |trial: &crate::trial::Trial| {
            let verdict = if trial.status.is_fault() || trial.status == Status::TooSmall { "passed" } else { "fits" };
            let (label, cause) = (trial.status.label(), trial.cause().unwrap_or("no reason was given"));
            format!("No batch {verdict}. Batch {} gives {label}: {cause}", trial.batch)
        };
        return telling.map(sentence).into_iter().collect();
    };
    let mut lines = describe_shortfall(shortfall);
    lines[0].insert_str(0, "No batch fits. ");
    lines
}
