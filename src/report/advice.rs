//! The advice for a batch that does not fit, in sentences.

use crate::host::size::show;
use crate::runner::{Remedy, Shortfall};
use crate::trial::{Kind, Source};

/// For a remedy that could not be estimated, and so is taken from a trial that did not accumulate.
pub(super) const ACCUMULATION_IN_PYTORCH: &str =
    "With accumulation, PyTorch also keeps the gradients through each forward pass, which these figures may leave out.";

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
    lines.extend(remedies.iter().map(describe_remedy));
    let conditions = ["holds it as it is", "also keeps the headroom"];
    lines.extend(larger_gpus.iter().zip(conditions).map(|(gpu, condition)| {
        let headroom = format!("{}% headroom of {}", gpu.headroom_percent, show(gpu.limit_bytes));
        format!("The smallest known GPU that {condition}: --gpu {} ({headroom})", gpu.name)
    }));
    lines
}

fn describe_remedy(remedy: &Remedy) -> String {
    let accumulation = remedy.accumulation_steps.map(|steps| format!(" and {steps} accumulation steps"));
    let source = (remedy.source != Source::Estimated).then(|| format!(" ({})", remedy.source.label()));
    let verdict = match remedy.headroom_percent {
        Some(percent) => format!("and fits with {percent}% headroom"),
        None => "still too much".into(),
    };
    let (accumulation, source) = (accumulation.unwrap_or_default(), source.unwrap_or_default());
    format!("With {}{accumulation} it needs {}{source}, {verdict}.", remedy.flags, show(remedy.needed_bytes))
}
