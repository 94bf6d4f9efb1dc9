//! The advice for a batch that does not fit, in sentences.

use itertools::Itertools;

use super::job::duration;
use crate::host::size::show;
use crate::runner::{Cause, Remedy, Shortfall};
use crate::trial::{Kind, Source};

/// For a remedy that could not be estimated, and so is taken from a trial that did not accumulate.
pub(super) const ACCUMULATION_IN_PYTORCH: &str =
    "With accumulation, PyTorch also keeps the gradients through each forward pass, which these figures may leave out.";

/// A part of the peak is named if it is at least one in so many parts of it.
const NAMED_SHARE: u64 = 25;

/// What the batch needs, and then what would help.
pub(crate) fn describe_shortfall(shortfall: &Shortfall) -> Vec<String> {
    let Shortfall { batch, needed_bytes, missing_bytes, remedies, larger_gpus, .. } = shortfall;
    let subject = batch.map_or("The script".into(), |batch| format!("Batch {batch}"));
    let mut lines = vec![match needed_bytes.zip(*missing_bytes) {
        Some((needed, missing)) if let Some(low) = shortfall.needed_bytes_low => {
            let (low, needed, missing) = (show(low), show(needed), show(missing));
            format!("{subject} needs an estimated {low} to {needed}, and the high end is {missing} too much.")
        }
        Some((needed, missing)) => {
            format!("{subject} needs an estimated {}, which is {} too much.", show(needed), show(missing))
        }
        None => format!("{subject} does not fit."),
    }];
    if let Some(activity) = shortfall.activity.as_ref().filter(|activity| activity.name != Kind::Training) {
        let step = activity.step.map(|step| format!(", at step {step}")).unwrap_or_default();
        let verdict = if shortfall.fails_at_any_batch {
            " A smaller batch would not help: that is too large even at batch 1."
        } else {
            ""
        };
        lines.push(format!("The peak is in the {activity}{step}.{verdict}"));
    }
    lines.extend(shortfall.cause.zip(*needed_bytes).map(|(cause, bytes)| describe_cause(&cause, bytes)));
    lines.extend(remedies.iter().flat_map(describe_remedy));
    let in_vain = shortfall.dismissed.iter().map(|it| (it.change.replace('_', " ").replace('+', " and "), &it.reason));
    lines.extend(in_vain.map(|(change, reason)| format!("No help from {change}: {}.", reason.trim_end_matches('.'))));
    let conditions = ["holds it as it is", "also keeps the headroom"];
    lines.extend(larger_gpus.iter().zip(conditions).map(|(gpu, condition)| {
        let headroom = format!("{}% headroom of {}", gpu.headroom_percent, show(gpu.limit_bytes));
        format!("The smallest known GPU that {condition}: --gpu {} ({headroom})", gpu.name)
    }));
    lines
}

fn describe_cause(cause: &Cause, needed_bytes: u64) -> String {
    let is_named = |bytes: u64| bytes >= needed_bytes / NAMED_SHARE;
    let parts = [
        (cause.activation_bytes, "activations"),
        (cause.weight_bytes, "weights"),
        (cause.gradient_bytes, "gradients"),
        (cause.optimizer_state_bytes, "the optimizer's state"),
        (cause.update_bytes, "copies in the optimizer's update"),
        (cause.fragmentation_bytes, "fragmentation"),
    ];
    let parts = parts.into_iter().filter(|&(bytes, _)| is_named(bytes)).sorted().rev();
    let mut clauses = vec![parts.map(|(bytes, name)| format!("{} for {name}", show(bytes))).join(", ")];
    if cause.idle_checkpointing {
        clauses.push("checkpointing was asked for and never ran, since the model is in eval mode".into());
    }
    clauses.extend(describe_benchmark(cause.benchmark_bytes, needed_bytes));
    format!("It takes {}.", clauses.join("; "))
}

/// A clause, unless the workspace is small beside the need.
pub(super) fn describe_benchmark(workspace_bytes: u64, needed_bytes: u64) -> Option<String> {
    let workspace = show(workspace_bytes);
    (workspace_bytes > needed_bytes / NAMED_SHARE)
        .then(|| format!("cudnn.benchmark's first step takes a workspace of {workspace} more, but only if it has room"))
}

/// Its sentence, and then each line to write.
fn describe_remedy(remedy: &Remedy) -> Vec<String> {
    let source = (remedy.source != Source::Estimated).then(|| format!(" ({})", remedy.source.label()));
    let verdict = match remedy.headroom_percent {
        Some(percent) => format!("and fits with {percent}% headroom"),
        None => "still too much".into(),
    };
    let time = remedy.step_seconds.filter(|_| remedy.fits).map(|it| format!(", at {} an update", duration(it)));
    let doubt = if remedy.keeps_results || !remedy.fits { "" } else { " This changes the results." };
    let (bytes, source, time) = (show(remedy.needed_bytes), source.unwrap_or_default(), time.unwrap_or_default());
    let sentence = format!("With {} it needs {bytes}{source}, {verdict}{time}.{doubt}", remedy.words);
    let settings = remedy.settings.iter().filter(|_| remedy.fits).map(|line| format!("  Write: {line}"));
    [sentence].into_iter().chain(settings).collect()
}
