//! What a script's trials give reason to doubt.

use super::Sizes;
use crate::host::size::MIB;
use crate::trial::warning::Warning;
use crate::trial::{Status, Trial, Undelivered, trusted_passes};

/// A smaller share of parameters without a gradient is usually a head that the task does not use.
const NOTABLE_UNTRAINED_SHARE: f64 = 0.05;

/// `steps` is what each trial was to take, and `gpus` is the value of `--gpus`.
pub(super) fn of(trials: &[Trial], steps: usize, gpus: usize) -> Vec<Warning> {
    if trials.iter().all(|trial| trial.script.is_none()) {
        return Vec::new();
    }
    let passes = trusted_passes(trials);
    let ranks = passes.iter().filter_map(|trial| trial.script().ranks).max();
    // A module's trial holds the gradient buckets of a data-parallel run without having other ranks.
    let is_module = trials.iter().any(|trial| trial.script().is_module);
    let is_about_batch = trials.iter().all(|trial| trial.value.is_none());
    // These are signs that the first steps do not stand for the run. A rehearsal has looked for itself.
    let coverage =
        trials.iter().filter_map(|trial| trial.script.as_ref()?.coverage.as_deref()).find(|it| it.is_rehearsed);
    let last_pass = passes.last().filter(|_| coverage.is_none_or(|coverage| !coverage.has_reached_end));
    let warnings = [
        passes.iter().rev().find_map(|trial| still_rising(trial)).filter(|_| last_pass.is_some()),
        not_delivered(trials),
        leaves_one_sample(trials),
        passes.iter().rev().find_map(|trial| steps_differ(trial)).filter(|_| coverage.is_none()),
        last_pass.and_then(|trial| untrained_parameters(trial)),
        last_pass.and_then(|trial| idle_optimizers(trial)),
        refused_size(trials).filter(|_| is_about_batch),
        ended_early(trials, steps),
        (gpus > 1 && ranks == Some(1) && !is_module).then_some(Warning::OneRank),
        passes.iter().any(|trial| trial.needed_bytes.is_none()).then_some(Warning::NoReading),
    ];
    warnings.into_iter().flatten().collect()
}

pub(super) fn ended_early(trials: &[Trial], asked: usize) -> Option<Warning> {
    let taken = trusted_passes(trials).iter().filter_map(|trial| trial.script().steps).min()?;
    (taken < asked).then_some(Warning::EndedEarly { taken, asked })
}

fn still_rising(trial: &Trial) -> Option<Warning> {
    Some(Warning::StillRising { batch: trial.batch, bytes: trial.script().growth_bytes_per_step? })
}

/// Names the smallest size that was not delivered.
fn not_delivered(trials: &[Trial]) -> Option<Warning> {
    let undelivered = trials.iter().filter_map(|trial| Some((trial.batch, trial.script().undelivered?)));
    let (batch, why) = undelivered.min_by_key(|&(batch, _)| batch)?;
    Some(match why {
        Undelivered::NeverReachedScript => Warning::BatchIgnored,
        Undelivered::TooFewSamples { samples, .. } if samples < batch => Warning::SmallDataSet { batch, samples },
        why => Warning::NotDelivered { batch, why },
    })
}

fn leaves_one_sample(trials: &[Trial]) -> Option<Warning> {
    let sizes = Sizes::ANY.narrowed_by(trials);
    let batch = trials.iter().map(|trial| trial.batch).filter(|&batch| sizes.fails_at_end_of_epoch(batch)).max()?;
    Some(Warning::LeavesOneSample { batch, samples: sizes.epoch?.samples })
}

/// The first step is left out, since the optimizer has no state yet during its forward pass.
fn steps_differ(trial: &Trial) -> Option<Warning> {
    let script = trial.script();
    if script.loader.is_some_and(|loader| loader.shapes_differ) {
        return Some(Warning::ShapesDiffer);
    }
    // The short batch at the end of an epoch is smaller, and says nothing of larger ones.
    if script.loader.is_some_and(|loader| loader.has_short_batch) {
        return None;
    }
    let of_activations = notable_spread(&script.activation_bytes);
    // Memory that is kept raises the peak too, and has a warning of its own.
    let later_peaks = script.peak_bytes_by_step.get(1..).unwrap_or_default();
    let of_peaks = notable_spread(later_peaks).filter(|_| script.growth_bytes_per_step.is_none());
    Some(Warning::PeaksDiffer { batch: trial.batch, bytes: of_activations.max(of_peaks)? })
}

/// The distance from the smallest to the largest, if that is over 1 MiB and 2%.
fn notable_spread(bytes: &[u64]) -> Option<u64> {
    let (&smallest, &largest) = (bytes.iter().min()?, bytes.iter().max()?);
    Some(largest - smallest).filter(|&spread| spread > MIB.max(largest / 50))
}

fn untrained_parameters(trial: &Trial) -> Option<Warning> {
    let share = trial.script().untrained_share;
    (share >= NOTABLE_UNTRAINED_SHARE).then_some(Warning::UntrainedParameters { percent: (100.0 * share) as u8 })
}

fn idle_optimizers(trial: &Trial) -> Option<Warning> {
    let count = trial.script().idle_optimizers;
    (count > 0).then_some(Warning::IdleOptimizers { count })
}

/// An error before the first step may be the script's own check of its batch size: another size passed, or the error
/// sounds like one.
pub(super) fn refused_size(trials: &[Trial]) -> Option<Warning> {
    const WORDS: [&str; 5] = ["batch", "divis", "divid", "multiple", "assert"];
    let has_pass = trials.iter().any(Trial::passed);
    let is_refusal = |trial: &&Trial| {
        let cause = trial.cause().unwrap_or_default().to_lowercase();
        let names_size =
            cause.split(|letter: char| !letter.is_alphanumeric()).any(|word| word == trial.batch.to_string());
        let is_early_error = trial.status == Status::Error && trial.script().steps.unwrap_or(0) == 0;
        is_early_error
            && !trial.script().is_not_emulated
            && trial.script().refusal.is_none()
            && (has_pass || names_size || WORDS.iter().any(|word| cause.contains(word)))
    };
    trials.iter().find(is_refusal).map(|trial| Warning::MayNeedOtherSizes { batch: trial.batch })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trial::{Loader, ScriptTrial, Source};

    fn warnings_for(script: ScriptTrial) -> Vec<Warning> {
        let passed = Trial::new(8, Status::Ok, Source::Measured);
        of(&[Trial { needed_bytes: Some(MIB), script: Some(script), ..passed }], 3, 1)
    }

    #[test]
    fn later_steps_that_differ_are_warned_of_unless_a_short_batch_explains_it() {
        let with = |mib: [u64; 2], has_short_batch| {
            let loader = Some(Loader { has_short_batch, ..Loader::default() });
            warnings_for(ScriptTrial {
                activation_bytes: mib.map(|mib| mib * MIB).into(),
                loader,
                ..Default::default()
            })
        };
        assert_eq!(with([200, 300], false), [Warning::PeaksDiffer { batch: 8, bytes: 100 * MIB }]);
        assert_eq!(with([300, 200], true), []);
        assert_eq!(with([300, 303], false), []);
    }

    #[test]
    fn a_peak_that_rises_after_the_first_step_only_is_the_optimizers_state() {
        let with = |mib: [u64; 3]| {
            warnings_for(ScriptTrial { peak_bytes_by_step: mib.map(|mib| mib * MIB).into(), ..Default::default() })
        };
        assert_eq!(with([100, 300, 300]), []);
        assert_eq!(with([100, 300, 400]), [Warning::PeaksDiffer { batch: 8, bytes: 100 * MIB }]);
    }
}
