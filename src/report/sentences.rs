//! The answer of a sweep in sentences, for the formats that people read.

use sweep_engine::Target;

use super::advice::{ACCUMULATION_IN_PYTORCH, describe_benchmark, describe_shortfall};
use super::{Part, Report, Sweep, job, own_batch};
use crate::host::size::show;
use crate::runner::placement::CapOrigin;
use crate::trial::{Source, Status, lowest_failure, not_emulated};

pub(super) const MORE_HOST_MEMORY: &str = "Run sweep with more host memory (check --host-memory, `ulimit -v` and the job's --mem), or ask only about sizes that the host holds.";

/// The last output of each trial that left some. `title_prefix` names the GPU in a report on several.
pub(super) fn logs<'a>(report: &'a Report, title_prefix: &'a str) -> impl Iterator<Item = Part> {
    report.rows().filter_map(move |(sweep, trial)| {
        let (_, log) = trial.message.as_ref()?.split_once('\n')?;
        let title = sweep.run_info.variant.qualify(format!("Last output of {}:", sweep.name_of(trial)));
        Some(Part::Log { title: format!("{title_prefix}{title}"), text: log.into() })
    })
}

/// The headline of each variant, and then the reasons and the advice.
pub(crate) fn conclusion(report: &Report) -> Vec<String> {
    if let Some(trial) = report.sweeps.iter().find_map(|sweep| not_emulated(&sweep.trials)) {
        return vec![no_answer(report, trial.cause().unwrap_or_default())];
    }
    if report.limit_bytes().is_none() {
        let cause = "no GPU was named, so nothing is held against a limit; add --gpu GPU or --memory SIZE";
        return vec![format!("There is no answer ({}): {cause}.", report.source.label())];
    }
    let mut lines: Vec<_> = report.sweeps.iter().map(|sweep| headline(report, sweep)).collect();
    for sweep in report.sweeps.iter().filter(|sweep| sweep.answer.is_some()) {
        // The reasons of many variants would bury their advice, and JSON has them.
        let mut sentences = if report.is_varied() { Vec::new() } else { reasons(report, sweep) };
        sentences.extend(own_batch::sentence(sweep));
        // If nothing fits, the headline has said already what the smallest batch needs.
        let repeated_count = usize::from(sweep.shortfall().is_some() && sweep.host_bound().is_none());
        sentences.extend(sweep.shortfalls.iter().flat_map(describe_shortfall).skip(repeated_count));
        lines.extend(sentences.into_iter().map(|sentence| sweep.run_info.variant.qualify(sentence)));
    }
    let mut remedies = report.sweeps.iter().flat_map(|sweep| &sweep.shortfalls).flat_map(|it| &it.remedies);
    if remedies.any(|it| it.omits_gradients) {
        lines.push(ACCUMULATION_IN_PYTORCH.into());
    }
    // A failure before any made-up value would happen on a real GPU too.
    if report.rows().any(|(_, trial)| trial.status.is_fault() && trial.script().has_made_up_value) {
        lines.push("An emulated GPU computes no values. If the script fails only there, measure it instead.".into());
    }
    lines.extend(report.sweeps.iter().any(|sweep| sweep.host_bound().is_some()).then(|| MORE_HOST_MEMORY.into()));
    if report.interrupted.is_some() && report.rows().next().is_some() {
        lines.push("Interrupted: these are the trials that had finished.".into());
    }
    lines
}

/// The answer for one variant on one line, which says where it holds and how its figures were obtained.
pub(super) fn headline(report: &Report, sweep: &Sweep) -> String {
    let line = match (&sweep.answer, sweep.largest_size()) {
        (None, _) => no_answer(report, "the sweep was interrupted"),
        _ if let Some(words) = sweep.host_bound_in_words() => no_answer(report, &words),
        (_, Some(batch)) if report.is_of_one_batch() => one_batch_fits(report, sweep, batch),
        (_, Some(largest)) => {
            let may_be_more = lowest_failure(&sweep.trials).is_some_and(|it| it.fails_by_guess(report.limit_bytes()));
            let about = if may_be_more {
                "at least "
            } else if sweep.is_interpolated() {
                "about "
            } else {
                ""
            };
            let is_exact = report.batches.is_search() && (sweep.is_interpolated() || sweep.next_failure().is_some());
            let caveat = if is_exact { "" } else { ", of those tried" };
            let verb = if sweep.coverage().is_some_and(|it| it.has_reached_end) { "lasts" } else { "fits" };
            format!("{} The largest that {verb} is {about}{largest}{caveat}.", what_to_train_with(report, sweep))
        }
        (Some(answer), None) if answer.has_pass && !report.is_maximized() => {
            let cause = "the script cannot train at a size that passed, as the warnings say";
            format!("No batch is recommended {}: {cause}.", place_and_source(report))
        }
        (Some(_), None) => nothing_fits(report, sweep),
    };
    sweep.run_info.variant.qualify(line)
}

/// Such as `on t4 (estimated)`, or `on the CPU within 64 MiB (measured)` after `--memory`.
fn place_and_source(report: &Report) -> String {
    let placement = &report.placement;
    let device_name = if placement.device.target == Target::Cpu { "the CPU" } else { &placement.device.name };
    let name = placement.planned_gpu.as_ref().map_or(device_name, |gpu| &gpu.name);
    let cap = placement.cap.filter(|cap| cap.origin == CapOrigin::MemoryFlag);
    let within = cap.map(|cap| format!(" within {}", show(cap.bytes))).unwrap_or_default();
    format!("on {name}{within} ({})", report.source.label())
}

fn no_answer(report: &Report, cause: &str) -> String {
    format!("There is no answer {}: {cause}.", place_and_source(report))
}

/// Such as ` at batch 2` for `--maximize`, whose trials all have one batch size. Empty for any other sweep.
fn at_fixed_batch(sweep: &Sweep) -> String {
    let trial = sweep.trials.first().filter(|_| sweep.maximized_key.is_some());
    trial.map(|trial| format!(" at batch {}", trial.batch)).unwrap_or_default()
}

fn what_to_train_with(report: &Report, sweep: &Sweep) -> String {
    let place = format!("{} {}", at_fixed_batch(sweep), place_and_source(report));
    if let Some(size) = sweep.recommended_size() {
        let steps = sweep.accumulation_steps().filter(|&steps| steps > 1);
        let accumulation = steps.map(|steps| format!(" and {steps} accumulation steps")).unwrap_or_default();
        return format!("Train with {}{accumulation}{place}.", sweep.name_of_size(size));
    }
    let cause = match (lowest_failure(&sweep.trials), report.cluster.batch_per_gpu()) {
        (Some(failure), _) if Some(failure.size()) <= sweep.largest_size() => {
            format!(": none passed below {}, which failed", failure.size())
        }
        (_, Some(share)) => format!(": none that fits divides each GPU's share of {share}"),
        _ => String::new(),
    };
    format!("No {} is recommended{place}{cause}.", report.size_name())
}

fn one_batch_fits(report: &Report, sweep: &Sweep, batch: usize) -> String {
    let need = sweep.needed_bytes_at(batch).zip(report.limit_bytes());
    let need = need.map(|(needed, limit)| format!(": it needs {} of {}", show(needed), show(limit)));
    let caveat = if sweep.keeps_headroom_at(batch) { "" } else { ", which leaves less headroom than was asked for" };
    let mut line = format!("Batch {batch} fits {}{}{caveat}.", place_and_source(report), need.unwrap_or_default());
    if report.shows_recommendation() {
        line += &format!(" {}", what_to_train_with(report, sweep));
    }
    line
}

fn nothing_fits(report: &Report, sweep: &Sweep) -> String {
    let Some(trial) = lowest_failure(&sweep.trials).or(sweep.trials.last()) else {
        return no_answer(report, "no size was tried");
    };
    let is_about_memory = !trial.status.is_fault() && trial.status != Status::TooSmall;
    let is_in_doubt = trial.fails_by_guess(report.limit_bytes());
    let verdict = match (report.is_of_one_batch(), is_about_memory) {
        (true, true) if is_in_doubt => format!("Batch {} may not fit", trial.batch),
        (false, true) if is_in_doubt => format!("No {} is sure to fit", report.size_name()),
        (true, true) => format!("Batch {} does not fit", trial.batch),
        (true, false) => format!("Batch {} did not pass", trial.batch),
        (false, true) => format!("No {} fits", report.size_name()),
        (false, false) => format!("No {} passed", report.size_name()),
    };
    let cause = match sweep.shortfall() {
        Some(shortfall) => describe_shortfall(shortfall).remove(0),
        None => {
            let subject = if report.is_maximized() { sweep.name_of(trial) } else { format!("Batch {}", trial.batch) };
            let (label, cause) = (trial.status.label(), trial.short_cause().unwrap_or("no reason was given"));
            format!("{subject} gives {label}: {cause}")
        }
    };
    format!("{verdict}{} {}. {cause}", at_fixed_batch(sweep), place_and_source(report))
}

/// Why the headline names its sizes, and what else the trials showed. Empty if nothing fits.
fn reasons(report: &Report, sweep: &Sweep) -> Vec<String> {
    let Some(answer) = sweep.answer.as_ref().filter(|answer| answer.largest.is_some()) else { return Vec::new() };
    let mut lines = Vec::new();
    if let Some((size, recommendation)) = sweep.recommended_size().zip(sweep.recommendation())
        && report.shows_recommendation()
    {
        lines.push(format!("Why {size}: {}.", recommendation.reason));
    }
    if report.batches.is_search() {
        lines.push(match sweep.next_failure() {
            Some(next) if let Some(why) = next.script().undelivered => format!("No larger size was tested: {why}."),
            Some(next) if next.fails_by_guess(report.limit_bytes()) => {
                format!("The next size, {}, gives OOM at the high end of the guesses.", next.size())
            }
            Some(next) => format!("The next size, {}, gives {}.", next.size(), next.status.label()),
            None => "The search went no higher, and more may fit.".into(),
        });
    }
    if report.is_maximized() && lowest_failure(&sweep.trials).is_some_and(|failure| failure.status == Status::Error) {
        lines.push("If the model takes only multiples of some number, search with --multiple-of N.".into());
    }
    if let (Some(job), None) = (report.emulated_job(), report.cluster.effective_batch) {
        lines.extend(sweep.recommended_batch().map(|batch| job.describe_global_batch(batch)));
    }
    if let Some(batch) = answer.saturation_batch {
        lines.push(format!("Speed stops rising at batch {batch}: no larger one that was timed is 5% faster."));
    }
    lines.extend(peak_above_need(sweep));
    lines.extend(job::sentences(sweep));
    lines.extend(other_memory(sweep));
    lines
}

/// Why the size that the answer is about allocates more than it needs.
fn peak_above_need(sweep: &Sweep) -> Option<String> {
    let trial = sweep.trials.iter().filter(|it| it.passed()).min_by_key(|it| sweep.distance_from_answer(it))?;
    let clause = describe_benchmark(trial.benchmark_bytes(), trial.needed_bytes?)?;
    Some(format!("The peak at {} is above the need: {clause}.", sweep.name_of(trial)))
}

/// The host memory that a script took, and its GPU memory outside the allocator,
/// at the recommended batch or the nearest above it that was run.
fn other_memory(sweep: &Sweep) -> Option<String> {
    let recommended = sweep.recommended_batch()?;
    let passes = sweep.trials.iter().rev().filter(|trial| trial.passed() && trial.script.is_some());
    let passes = passes.filter(|trial| trial.source != Source::Estimated);
    let trial = passes.filter(|trial| trial.batch >= recommended).min_by_key(|trial| trial.batch)?;
    let host = format!("{} of host memory (sampled)", show(trial.host_bytes?));
    let context = trial.context_bytes.map(|bytes| format!(", and {} of the GPU outside the allocator", show(bytes)));
    Some(format!("At batch {} the script took {host}{}.", trial.batch, context.unwrap_or_default()))
}
