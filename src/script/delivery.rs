//! Decides whether a script really trained at the size that a trial gave it.
//!
//! The size need not be the loader's batch: a script may divide it among ranks, accumulate, or take it for a budget
//! of tokens. So a trial is compared with the others, and counts as long as something moves with the size.

use crate::host::overhead::HEAP_NOISE_BYTES;
use crate::host::size::MIB;
use crate::trial::{Loader, Source, Trial, Undelivered};

/// `all` are the trials so far as their runner returned them, `trial` among them.
pub(crate) fn undelivered(trial: &Trial, all: &[Trial]) -> Option<Undelivered> {
    if trial.script.is_none() || !trial.passed() {
        // A loader without a batch keeps the script from passing, and its runner has already said so.
        return trial.script().undelivered;
    }
    let mut passes: Vec<_> = all.iter().filter(|trial| trial.passed()).collect();
    passes.sort_by_key(|trial| trial.batch);
    let plateau = plateau(&passes, all);

    if plateau.len() == passes.len() && !is_cut_to_data_set(passes[0]) {
        return Some(Undelivered::NeverReachedScript);
    }
    if let Some(loader) = loader_that_forms_the_batches(trial, &passes) {
        if loader.delivered == trial.batch && loader.requested.is_none_or(|requested| requested == trial.batch) {
            return None;
        }
        if let Some(reason) = judge_loader(trial, loader, &passes) {
            return Some(reason);
        }
    }
    let is_on_plateau = plateau.iter().any(|other| other.batch == trial.batch);
    is_on_plateau.then(|| Undelivered::MemoryStopsGrowing { largest_batch: trial.batch - 1 })
}

/// The largest passes, if nothing moves with the size among them although they span a wide range. Otherwise none.
fn plateau<'a>(passes: &'a [&'a Trial], all: &[Trial]) -> &'a [&'a Trial] {
    let Some(largest) = passes.last() else { return &[] };
    // A size that makes the script fail has reached it.
    let has_own_failure = |trial: &Trial| trial.status.is_upper_bound() && trial.script().undelivered.is_none();
    if all.iter().any(|trial| trial.batch > largest.batch && has_own_failure(trial)) {
        return &[];
    }
    let start = passes.iter().rposition(|smaller| moves_with_size(smaller, largest)).map_or(0, |index| index + 1);
    // Seen from outside, an allocator that grows in large steps can look flat over a few doublings.
    let least_span = if start > 0 && exact_bytes(largest) == [None, None] { 16 } else { 2 };
    match passes.get(start) {
        Some(first) if largest.batch >= least_span * first.batch => &passes[start..],
        _ => &[],
    }
}

/// Whether the larger trial shows any more work than the smaller.
fn moves_with_size(smaller: &Trial, larger: &Trial) -> bool {
    let counts = |trial: &Trial| {
        let script = trial.script();
        (script.loader.map(|loader| (loader.requested, loader.delivered)), script.backward_passes)
    };
    counts(smaller) != counts(larger) || takes_more_memory(smaller, larger)
}

fn takes_more_memory(smaller: &Trial, larger: &Trial) -> bool {
    let exceeds = |less: Option<u64>, more: Option<u64>, noise: u64| {
        less.zip(more).is_some_and(|(less, more)| more > less + noise)
    };
    let [smaller_peak, smaller_activations] = exact_bytes(smaller);
    let [larger_peak, larger_activations] = exact_bytes(larger);
    if larger.source != Source::Sampled {
        return exceeds(smaller_peak, larger_peak, 0) || exceeds(smaller_activations, larger_activations, 0);
    }
    // Where nothing was read, nothing speaks against the size.
    let Some(sampled_bytes) = smaller.reserved_bytes else { return smaller.batch < larger.batch };
    // A Python with PyTorch varies by several MiB from run to run, but there the heap's count shows small differences.
    let sampling_noise = match larger_activations {
        Some(_) => 16 * MIB + sampled_bytes / 20,
        None => MIB + sampled_bytes / 200,
    };
    exceeds(smaller_activations, larger_activations, HEAP_NOISE_BYTES)
        || exceeds(smaller.reserved_bytes, larger.reserved_bytes, sampling_noise)
}

/// The allocator's peak and the largest forward pass, which are counted and not sampled.
fn exact_bytes(trial: &Trial) -> [Option<u64>; 2] {
    [trial.allocated_bytes, trial.script().activation_bytes.iter().max().copied()]
}

/// Whether the script has lowered the size to the length of its data set, or was given just that.
fn is_cut_to_data_set(trial: &Trial) -> bool {
    let is_cut = |loader: Loader| loader.requested == loader.samples && loader.samples == Some(loader.delivered);
    trial.script().loader.is_some_and(|loader| is_cut(loader) && loader.delivered <= trial.batch)
}

/// The trial's loader, unless the script forms its batches elsewhere: memory then grows while the loader's stay alike.
fn loader_that_forms_the_batches(trial: &Trial, passes: &[&Trial]) -> Option<Loader> {
    let loader = trial.script().loader?;
    let is_alike = |other: &&Trial| {
        other
            .script()
            .loader
            .is_some_and(|other| (other.requested, other.delivered) == (loader.requested, loader.delivered))
    };
    let (smallest, largest) = (passes.first()?, passes.last()?);
    let batches_elsewhere = passes.iter().all(is_alike) && takes_more_memory(smallest, largest);
    (!batches_elsewhere).then_some(loader)
}

/// For a loader whose batch is not the trial's size.
fn judge_loader(trial: &Trial, loader: Loader, passes: &[&Trial]) -> Option<Undelivered> {
    let Loader { requested, samples, delivered, .. } = loader;
    if let Some(requested) = requested.filter(|&requested| delivered < requested) {
        let largest_batch = trial.batch * delivered / requested;
        return Some(match samples {
            Some(samples) if samples < requested => Undelivered::TooFewSamples { samples, largest_batch },
            Some(_) => Undelivered::OtherSize { delivered },
            None => Undelivered::LoaderStops { delivered, largest_batch },
        });
    }

    let backward_passes = trial.script().backward_passes.max(1);
    let holds_whole_data_set = samples == Some(delivered) && delivered < trial.batch;
    let delivers_its_size = |other: &&&Trial| other.batch > 1 && other.script().delivered_batch == Some(other.batch);
    // At a smaller size the loader's batch was the size itself, so the script does not divide it among ranks.
    if let Some(exact) = passes.iter().filter(|other| other.batch < trial.batch).find(delivers_its_size) {
        let accumulation_steps = (backward_passes / exact.script().backward_passes.max(1)).max(1);
        return if delivered * accumulation_steps >= trial.batch {
            None
        } else if holds_whole_data_set {
            Some(Undelivered::TooFewSamples { samples: delivered, largest_batch: delivered })
        } else if trial.batch >= 2 * delivered * accumulation_steps {
            Some(Undelivered::LoaderStops { delivered, largest_batch: delivered * accumulation_steps })
        } else {
            Some(Undelivered::OtherSize { delivered })
        };
    }

    let ranks = trial.script().ranks.unwrap_or(1);
    let is_divided_by =
        |parts: usize| parts > 1 && (trial.batch / parts..=trial.batch.div_ceil(parts)).contains(&delivered);
    let is_explained = [ranks, backward_passes, ranks * backward_passes].into_iter().any(is_divided_by);
    let is_scaled = passes.iter().any(|other| other.batch != trial.batch && moves_either_way(other, trial));
    if is_explained || is_scaled {
        None
    } else if holds_whole_data_set {
        Some(Undelivered::TooFewSamples { samples: delivered, largest_batch: delivered })
    } else {
        // A batch sampler without a size of its own may well take the trial's for a budget.
        requested.map(|_| Undelivered::OtherSize { delivered })
    }
}

fn moves_either_way(one: &Trial, other: &Trial) -> bool {
    if one.batch < other.batch { moves_with_size(one, other) } else { moves_with_size(other, one) }
}
