//! Turns what the worker saw of a run into the record of a trial.

use std::rc::Rc;

use super::failure::Cause;
use super::{End, HookReport, Plan, Run, rehearsal};
use crate::host::size::show;
use crate::trace::LARGE_PAGE_BYTES;
use crate::trial::death::{self, LOG_LINE_CHARS, LOG_LINES};
use crate::trial::statistics::median;
use crate::trial::{ScriptTrial, Source, Status, Trial, Undelivered};

/// `has_gpu` says whether the command was given a GPU, real or emulated.
pub(crate) fn trial_of(plan: &Plan, run: &Run, has_gpu: bool) -> Trial {
    let (batch, hook_report, is_emulated) =
        (plan.batch.unwrap_or_default(), &run.hook_report, plan.emulation.is_some());
    let error = run.error();
    let perhaps_memory = matches!(error, Some((Cause::PerhapsMemory, _)));
    let no_batch = why_no_batch(batch, run, error.as_ref().map(|(cause, _)| *cause));
    let not_emulated = (is_emulated && no_batch.is_none()).then(|| why_not_emulated(run)).flatten();
    let accumulation_steps = hook_report.largest.as_ref().map_or(1, |rank| rank.accumulation_steps);
    let script = ScriptTrial {
        undelivered: no_batch,
        perhaps_memory,
        is_not_emulated: not_emulated.is_some(),
        has_made_up_value: hook_report.has_made_up_value || !hook_report.guesses.is_empty(),
        guesses: hook_report.guesses.clone(),
        requested_bytes: hook_report
            .history
            .as_ref()
            .map_or(0, |it| it.requested_bytes().try_into().unwrap_or(u64::MAX)),
        had_no_limit: plan.limit_bytes == u64::MAX,
        changes: hook_report.changes.clone(),
        has_idle_checkpointing: hook_report.has_idle_checkpointing,
        validation_data: hook_report.validation_data.iter().cloned().collect(),
        is_module: plan.module.is_some(),
        refusal: hook_report.refusal.clone(),
        own_fraction: hook_report.own_fraction,
        failed_line: hook_report.failed_line.clone(),
        keeps_gradients: plan.accumulation_steps > 1 || accumulation_steps > 1,
        own_accumulation_steps: if plan.keeps_gradients {
            accumulation_steps
        } else {
            accumulation_steps / plan.accumulation_steps
        }
        .max(1),
        ..what_the_hook_saw(run)
    };
    let source = match hook_report.framework {
        _ if is_emulated => Source::Estimated,
        Some(_) if has_gpu => Source::Measured,
        _ => Source::Sampled,
    };
    let trial = Trial { script: Some(script), ..Trial::new(batch, Status::Ok, source) };
    let failure = match (no_batch, not_emulated) {
        (Some(why), _) => Some((Status::SizeLimit, why.to_string())),
        (None, Some(why)) => Some((Status::Error, why)),
        (None, None) => failure(plan, run, error, has_gpu),
    };
    if let Some((status, cause)) = failure {
        let message = if status.is_fault() { with_last_lines(&cause, run) } else { shortened(&cause) };
        return trial.failed(status, message);
    }

    let rank = hook_report.largest.as_ref();
    let peaks = rank.map(|rank| rank.peaks).unwrap_or_default();
    let reserved_bytes = peaks.reserved_bytes.or(run.sampled_bytes);
    let trace = hook_report.history.as_ref().zip(hook_report.framework.as_ref()).and_then(|(history, framework)| {
        history.trace(&framework.version, plan.limit_bytes, peaks.allocated_bytes?, &hook_report.workspaces)
    });
    let enough_bytes = reserved_bytes.or(peaks.allocated_bytes);
    let mut trial = Trial {
        allocated_bytes: peaks.allocated_bytes,
        reserved_bytes,
        needed_bytes: enough_bytes.map(|bytes| trace.as_ref().map_or(bytes, |trace| trace.needed_bytes(bytes))),
        trace: trace.map(Rc::new),
        makeup: rank.and_then(|rank| rank.makeup),
        context_bytes: peaks.outside_bytes,
        host_bytes: run.host_bytes.map(|bytes| if is_emulated { hook_report.real_host_bytes(bytes) } else { bytes }),
        step_seconds: rank.and_then(|rank| median(&rank.seconds)).filter(|_| !is_emulated),
        ..trial
    };
    if trial.host_bytes.is_some() && !is_emulated {
        trial.set_source("host_bytes", Source::Sampled);
    }
    rehearsal::with_activities(trial, plan, hook_report)
}

fn failure(plan: &Plan, run: &Run, error: Option<(Cause, String)>, has_gpu: bool) -> Option<(Status, String)> {
    let over_cap =
        |bytes| (Status::Oom, format!("it reached {}, above the limit of {}", show(bytes), show(plan.limit_bytes)));
    match (run.end, error, &run.hook_report.largest) {
        (End::OverCap, ..) => Some(over_cap(run.sampled_bytes.unwrap_or_default())),
        (End::HostFull, ..) => Some((Status::HostOom, "the processes together took the host's free memory".into())),
        (_, Some((cause, text)), _) => Some((cause.status(has_gpu), text)),
        (End::TimedOut, ..) => Some(death::timed_out(plan.timeout)),
        _ if run.hook_report.framework.is_none() => None,
        (.., None) => Some((Status::Error, "the script ended without a training step".into())),
        // A script can take its steps with its cap lifted, or without the GPU. An expandable segment may pass the cap
        // by the part of a page.
        (.., Some(rank)) => match rank.peaks.reserved_bytes.or(rank.peaks.allocated_bytes) {
            Some(bytes) => {
                plan.cap_bytes.filter(|&cap_bytes| bytes > cap_bytes + LARGE_PAGE_BYTES).map(|_| over_cap(bytes))
            }
            None => has_gpu
                .then(|| (Status::Error, "the script trained without the GPU; if it should, pass --device cpu".into())),
        },
    }
}

fn what_the_hook_saw(run: &Run) -> ScriptTrial {
    let hook_report = &run.hook_report;
    let Some(rank) = &hook_report.largest else {
        let dataset_samples = hook_report.empty_loader.and_then(|loader| loader.samples);
        return ScriptTrial {
            steps: hook_report.framework.as_ref().map(|_| 0),
            ranks: hook_report.emulated_ranks,
            dataset_samples,
            ..ScriptTrial::default()
        };
    };
    ScriptTrial {
        steps: Some(rank.steps),
        ranks: hook_report.emulated_ranks.or(Some(hook_report.ranks)),
        growth_bytes_per_step: rank.growth_bytes_per_step(),
        dataset_samples: rank.loader.and_then(|loader| loader.samples),
        delivered_batch: rank.loader.map(|loader| loader.delivered),
        loader: rank.loader,
        backward_passes: rank.backward_passes,
        first_steps_reserved_bytes: rank.peaks.reserved_bytes,
        activation_bytes: rank.activation_bytes.clone(),
        peak_bytes_by_step: rank.peak_bytes_by_step.clone(),
        untrained_share: rank.untrained_share,
        idle_optimizers: rank.idle_optimizers,
        has_cudnn_benchmark: rank.has_cudnn_benchmark,
        batches_in_step: if rank.loader.is_some() { rank.batches_in_step } else { rank.accumulation_steps },
        step_record: rank.record.clone().map(Rc::new),
        feed: hook_report.feed(),
        loader_workers: rank.record.as_ref().map(|_| hook_report.most_workers()),
        ..ScriptTrial::default()
    }
}

/// Why an emulated run says nothing of a real one. `None` if it does, or if it ended in an error of its own.
fn why_not_emulated(run: &Run) -> Option<String> {
    let HookReport { not_emulated, framework, largest, .. } = &run.hook_report;
    if not_emulated.is_some() {
        return not_emulated.clone();
    }
    let has_own_failure = run.error().is_some() || matches!(run.end, End::TimedOut | End::HostFull);
    let reason = match (framework, largest) {
        (Some(framework), _) if framework.name == "jax" => "it uses JAX, and only PyTorch is emulated",
        _ if has_own_failure => return None,
        (None, _) => "sweep's hook saw no PyTorch in it",
        (_, None) => "it took no training step",
        (_, Some(rank)) if rank.peaks.allocated_bytes.is_none() => "it trained without the GPU",
        _ => return None,
    };
    Some(format!("this script cannot be estimated, because {reason}; measure it on a GPU instead"))
}

/// A loader that drops its only batch explains a script that took no step, unless memory is why it ended.
fn why_no_batch(batch: usize, run: &Run, cause: Option<Cause>) -> Option<Undelivered> {
    let has_other_cause =
        cause.is_some_and(|cause| cause != Cause::Other) || matches!(run.end, End::OverCap | End::HostFull);
    let loader = run.hook_report.empty_loader.filter(|_| run.hook_report.largest.is_none() && !has_other_cause)?;
    // If the smallest batch is not delivered either, the script's own error says more.
    let requested = loader.requested.filter(|&requested| requested > 1 && batch > 1)?;
    Some(match loader.samples {
        Some(samples) => Undelivered::TooFewSamples { samples, largest_batch: (batch * samples / requested).max(1) },
        None => Undelivered::LoaderStops { delivered: 0, largest_batch: batch - 1 },
    })
}

fn with_last_lines(cause: &str, run: &Run) -> String {
    let lines = run.lines();
    let last_lines = &lines[lines.len().saturating_sub(LOG_LINES)..];
    let message = [cause].into_iter().chain(last_lines.iter().map(String::as_str));
    message.map(shortened).collect::<Vec<_>>().join("\n")
}

fn shortened(line: &str) -> String {
    line.trim_end().chars().take(LOG_LINE_CHARS).collect()
}
