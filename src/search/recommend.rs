//! From trial records to the answer: the largest batch, the one to use, and why.

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use serde::Serialize;

use super::maximize::with_sizes_as_batches;
use super::{Cluster, EmulatedJob, Sizes};
use crate::host::size::show;
use crate::script::GpuRoom;
use crate::trial::warning::Warning;
use crate::trial::{Source, Status, Trial, Undelivered, lowest_failure, not_emulated, own_limit, trusted_passes};

/// A larger batch counts as faster only if its images/s is higher by this factor.
const NOTABLY_FASTER: f64 = 1.05;

/// The memory that a recommendation leaves free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Margin {
    pub headroom_percent: f64,
    pub reserve_bytes: u64,
}

/// The rules by which a batch is recommended.
#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub limit_bytes: u64,
    /// For a script on a GPU. The limit then depends on what it holds outside its allocator.
    pub gpu_room: Option<GpuRoom>,
    /// Whether the question is what this host holds. Otherwise a size that the host's memory fails decides nothing.
    pub is_about_host: bool,
    pub margin: Margin,
    pub sizes: Sizes,
    pub cluster: Cluster,
    /// Whether to round down to a multiple that suits a GPU.
    pub round: bool,
    /// After a search, any size below the largest may be recommended. After a list, only one that was on it.
    pub after_search: bool,
    /// An estimate of the smallest batch, which stands in where no small batch was run.
    pub smallest_estimate: Option<Trial>,
    /// The passes of the emulator that proposed a real GPU's sizes, smallest first. They stand in likewise.
    pub emulated_passes: Vec<Trial>,
    /// By how much the largest batch may be too high. The recommendation stays that far from it, and from the limit.
    pub doubt_percent: usize,
    /// Nothing above this is recommended.
    pub at_most: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Answer {
    /// The largest size that passed, that the script really trained at, and that gets through an epoch.
    pub max_batch: Option<usize>,
    /// Whether `max_batch` comes from trials that several GPUs share, and was not searched for under this limit.
    pub is_interpolated: bool,
    /// The largest size that leaves the margin free, before any rounding.
    pub largest_with_headroom: Option<usize>,
    pub has_pass: bool,
    pub recommendation: Option<Recommendation>,
    /// The measured batch past which images/s stops rising.
    pub saturation_batch: Option<usize>,
    /// If this is set, there is no largest batch and no recommendation.
    pub host_bound: Option<HostBound>,
    pub warnings: Vec<Warning>,
}

/// The host's memory ran out before the device's, so the trials do not show how much the device holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct HostBound {
    /// The smallest size for which the host had too little memory.
    pub failed: usize,
    /// The largest size below it that passed. The device holds at least that.
    pub passed: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Recommendation {
    pub batch: usize,
    pub accumulation_steps: Option<usize>,
    /// Whether a trial passed at exactly this size.
    pub tried: bool,
    pub reason: String,
}

impl Answer {
    pub fn recommended_batch(&self) -> Option<usize> {
        self.recommendation.as_ref().map(|recommendation| recommendation.batch)
    }
}

impl Policy {
    /// For the trials of `--maximize`, the answer's batches are values of its key.
    pub fn answer(&self, trials: &[Trial]) -> Answer {
        if not_emulated(trials).is_some() {
            return Answer::default();
        }
        let trials = &*with_sizes_as_batches(trials);
        let policy = Self { sizes: self.sizes.narrowed_by(trials), ..self.under_limit_of(trials) };
        let points = policy.points_to_interpolate(&delivered_passes(trials));
        let largest_with_headroom = policy.largest_within_budget(&points);
        let has_pass = trials.iter().any(Trial::passed);
        if let host_bound @ Some(_) = policy.host_bound(trials) {
            return Answer { largest_with_headroom, has_pass, host_bound, ..Answer::default() };
        }
        let cluster = EmulatedJob::of(trials).map_or(Ok(self.cluster), |job| job.cluster(self.cluster.effective_batch));
        let mut warnings = Vec::from_iter(hole(trials));
        let recommendation = match cluster {
            Ok(cluster) => Self { cluster, ..policy.clone() }.recommend(trials, &mut warnings),
            Err(problem) => {
                warnings.push(Warning::UnevenEffectiveBatch(problem));
                None
            }
        };
        Answer {
            max_batch: trials.iter().filter(|trial| policy.counts_as_largest(trial)).map(|trial| trial.batch).max(),
            is_interpolated: false,
            largest_with_headroom,
            has_pass,
            host_bound: None,
            recommendation,
            saturation_batch: saturation(trials),
            warnings,
        }
    }

    fn host_bound(&self, trials: &[Trial]) -> Option<HostBound> {
        let failure = lowest_failure(trials).filter(|trial| trial.status == Status::HostOom && !self.is_about_host)?;
        // The trials that several GPUs share have no limit. One that passed above this limit has bounded the answer.
        let is_over_limit = |trial: &&Trial| trial.footprint_bytes() > Some(self.limit_bytes);
        let passed = delivered_passes(trials).last().map(|trial| trial.batch);
        (!trusted_passes(trials).iter().any(is_over_limit)).then_some(HostBound { failed: failure.batch, passed })
    }

    /// After a search on one GPU, with the default headroom.
    #[cfg(test)]
    pub(super) fn for_tests(limit_bytes: u64) -> Self {
        Self {
            limit_bytes,
            gpu_room: None,
            is_about_host: false,
            margin: Margin { headroom_percent: 10.0, reserve_bytes: 0 },
            sizes: Sizes::ANY,
            cluster: Cluster { gpus: 1, effective_batch: None },
            round: true,
            after_search: true,
            smallest_estimate: None,
            emulated_passes: Vec::new(),
            doubt_percent: 0,
            at_most: usize::MAX,
        }
    }

    /// The same rules, under the limit that these trials had: what is left beside their memory outside the allocator,
    /// or the script's own limit if that is lower.
    pub fn under_limit_of(&self, trials: &[Trial]) -> Self {
        let limit_bytes = self.gpu_room.and_then(|room| room.limit_beside_context_of(trials));
        let own_bytes = own_limit(trials).map_or(u64::MAX, |limit| limit.bytes);
        Self { limit_bytes: limit_bytes.unwrap_or(self.limit_bytes).min(own_bytes), ..self.clone() }
    }

    fn counts_as_largest(&self, trial: &Trial) -> bool {
        let may_be_delivered = match trial.script().undelivered {
            None => true,
            // The sizes of a list may just be too small to show, and they did pass.
            Some(Undelivered::NeverReachedScript) => !self.after_search,
            Some(_) => false,
        };
        trial.passed() && may_be_delivered && !self.sizes.fails_at_end_of_epoch(trial.batch)
    }

    /// The reserved memory that leaves the margin free.
    pub fn budget_bytes(&self) -> u64 {
        let Margin { headroom_percent, reserve_bytes } = self.margin_in_force();
        let headroom_bytes = (self.limit_bytes as f64 * headroom_percent / 100.0) as u64;
        self.limit_bytes.saturating_sub(headroom_bytes + reserve_bytes)
    }

    fn margin_in_force(&self) -> Margin {
        Margin { headroom_percent: self.margin.headroom_percent.max(self.doubt_percent as f64), ..self.margin }
    }

    /// The largest batch that lies below every failure by more than the doubt.
    fn largest_beyond_doubt(&self, trials: &[Trial]) -> usize {
        let failure = lowest_failure(trials).filter(|trial| trial.status == Status::Oom);
        let largest = failure.map(|trial| trial.batch.saturating_sub(1));
        largest.map_or(usize::MAX, |largest| largest - largest * self.doubt_percent / 100)
    }

    fn recommend(&self, trials: &[Trial], warnings: &mut Vec<Warning>) -> Option<Recommendation> {
        let passes = delivered_passes(trials);
        let points = self.points_to_interpolate(&passes);
        let largest_with_headroom = self.largest_within_budget(&points);
        let smallest = match self.after_search {
            true => self.sizes.smallest_from(points.first()?.batch)?,
            false => passes.iter().map(|trial| trial.batch).find(|&batch| self.sizes.allows(batch))?,
        };
        let largest_with_headroom = largest_with_headroom.filter(|&batch| batch >= smallest);
        let beyond_doubt = self.largest_beyond_doubt(trials).max(smallest);
        let highest = largest_with_headroom.unwrap_or(smallest).min(beyond_doubt).min(self.at_most);
        let batch = self.choose(self.lowest_usable(trials)..=highest, &passes, trials);
        warnings.extend(self.better_effective_batch(batch, largest_with_headroom));
        let batch = batch?;
        let trial = passes.iter().copied().find(|trial| trial.batch == batch);
        let accumulation_steps = self.cluster.batch_per_gpu().map(|per_gpu| per_gpu / batch);

        let mut reasons = Vec::new();
        if let Some(steps) = accumulation_steps {
            let gpus = self.cluster.gpus;
            let effective = gpus * batch * steps;
            let factors = match EmulatedJob::of(trials) {
                Some(job) if job.divides_batch() => format!("{batch} x {steps} (global batch x accumulation steps)"),
                _ => format!("{gpus} x {batch} x {steps} (GPUs x batch x accumulation steps)"),
            };
            reasons.push(format!("{factors} is exactly {effective}"));
        }
        if largest_with_headroom.is_some() {
            reasons.push(self.headroom_reason(trial));
        } else {
            warnings.push(Warning::LittleHeadroom { batch });
            reasons.push("it is the smallest that fits, and leaves less headroom than was asked for".into());
        }
        if self.after_search
            && accumulation_steps.is_none()
            && self.rounding_multiple(batch) > 1
            && batch.is_multiple_of(self.rounding_multiple(batch))
        {
            reasons.push(format!("it is a multiple of {}", self.rounding_multiple(batch)));
        }
        if trial.is_none() {
            let larger = passes.iter().find(|trial| trial.batch > batch)?.batch;
            reasons.push(format!("it was not run itself, but lies below {larger}, which passed"));
        }
        Some(Recommendation { batch, accumulation_steps, tried: trial.is_some(), reason: reasons.join("; ") })
    }

    /// The passes, led by the estimates that fit and are smaller than all of them.
    fn points_to_interpolate<'a>(&'a self, passes: &[&'a Trial]) -> Vec<&'a Trial> {
        let is_below_passes = |estimate: &&Trial| passes.first().is_some_and(|pass| estimate.batch < pass.batch);
        let estimates = self.smallest_estimate.iter().filter(|estimate| estimate.passed()).chain(&self.emulated_passes);
        estimates.filter(is_below_passes).chain(passes.iter().copied()).collect()
    }

    /// The smallest batch that is not known to be too small for batch norm.
    fn lowest_usable(&self, trials: &[Trial]) -> usize {
        let too_small = trials.iter().filter(|trial| trial.is_too_small());
        let estimated = self.smallest_estimate.as_ref().map(|estimate| estimate.batch);
        too_small.map(|trial| trial.batch + 1).chain(estimated).max().unwrap_or(1)
    }

    /// The best size in `range`: one that makes the effective batch, a round one, or one from the user's list.
    fn choose(&self, range: RangeInclusive<usize>, passes: &[&Trial], trials: &[Trial]) -> Option<usize> {
        let highest = *range.end();
        let is_undelivered =
            |batch| trials.iter().any(|trial| trial.batch == batch && trial.script().undelivered.is_some());
        let allowed = || self.sizes.within(range.clone()).rev().filter(|&batch| !is_undelivered(batch));
        let mut listed =
            passes.iter().rev().map(|trial| trial.batch).filter(|&batch| batch <= highest && self.sizes.allows(batch));

        if let Some(per_gpu) = self.cluster.batch_per_gpu() {
            let divides = |batch: &usize| per_gpu.is_multiple_of(*batch);
            let from_list = if self.after_search { None } else { listed.find(divides) };
            return from_list.or_else(|| allowed().find(divides));
        }
        if !self.after_search {
            return listed.next();
        }
        let mut within_a_fifth = allowed().take_while(|&batch| 5 * batch >= 4 * highest);
        let round = within_a_fifth.find(|batch| batch.is_multiple_of(self.rounding_multiple(highest)));
        round.or_else(|| allowed().next())
    }

    /// If the effective batch forces a batch of under half of what fits, finds the nearest one that does not.
    fn better_effective_batch(&self, chosen: Option<usize>, largest_with_headroom: Option<usize>) -> Option<Warning> {
        let per_gpu = self.cluster.batch_per_gpu()?;
        let best = largest_with_headroom?.min(per_gpu);
        if chosen.is_some_and(|batch| 2 * batch >= best) {
            return None;
        }
        let steps_for = |batch: usize| ((per_gpu + batch / 2) / batch).max(1);
        let good_sizes = self.sizes.within(best.div_ceil(2)..=best).rev();
        let batch = good_sizes.min_by_key(|&batch| (batch * steps_for(batch)).abs_diff(per_gpu))?;
        let (gpus, steps) = (self.cluster.gpus, steps_for(batch));
        let (asked, nearest) = (gpus * per_gpu, gpus * batch * steps);
        (nearest != asked).then_some(Warning::PoorEffectiveBatch { asked, nearest, batch, steps })
    }

    /// The largest batch that leaves the margin free. After a search it is interpolated between two of `points`.
    ///
    /// That is safe: the peak is the largest of several lines in the batch, so a chord never lies below it.
    fn largest_within_budget(&self, points: &[&Trial]) -> Option<usize> {
        let budget_bytes = self.budget_bytes();
        let is_over = |trial: &&Trial| trial.footprint_bytes().is_some_and(|bytes| bytes > budget_bytes);
        let first_over = points.iter().position(is_over).unwrap_or(points.len());
        let (within, over) = points.split_at(first_over);
        let below = within.last()?;
        let above = over.first().filter(|_| self.after_search);
        let interpolated = above.and_then(|above| interpolate(below, above, budget_bytes));
        Some(interpolated.unwrap_or(below.batch))
    }

    /// Small batches are rounded less, so that rounding never costs more than a fifth.
    fn rounding_multiple(&self, batch: usize) -> usize {
        match batch {
            _ if !self.round => 1,
            32.. => 8,
            16.. => 4,
            8.. => 2,
            _ => 1,
        }
    }

    fn headroom_reason(&self, trial: Option<&Trial>) -> String {
        let limit = self.limit_bytes;
        let Margin { headroom_percent, reserve_bytes } = self.margin_in_force();
        let reserve = if reserve_bytes > 0 { format!(" plus {}", show(reserve_bytes)) } else { String::new() };
        let asked = format!("{headroom_percent}% headroom{reserve}");
        match trial.and_then(Trial::footprint_bytes) {
            Some(reserved) => {
                format!("it keeps {asked}, with {} of {} free", show(limit.saturating_sub(reserved)), show(limit))
            }
            None => format!("it should keep {asked} of {}", show(limit)),
        }
    }
}

/// The largest batch at which the line from `below` to `above` stays within `bytes`, which lies between the two.
fn interpolate(below: &Trial, above: &Trial, bytes: u64) -> Option<usize> {
    if below.value.is_some() {
        return interpolate_power(below, above, bytes);
    }
    let spare_bytes = u128::from(bytes - below.footprint_bytes()?);
    let bytes_between = u128::from(above.footprint_bytes()? - below.footprint_bytes()?);
    let samples_between = (above.batch - below.batch) as u128;
    let more_samples = usize::try_from(spare_bytes * samples_between / bytes_between).ok()?;
    Some(below.batch + more_samples)
}

/// The same for values of `--maximize`, with which memory may grow as a square or a cube. The line is drawn on
/// logarithmic axes, where a sum of powers never lies above its chord either.
fn interpolate_power(below: &Trial, above: &Trial, bytes: u64) -> Option<usize> {
    let (below_bytes, above_bytes) = (below.footprint_bytes()? as f64, above.footprint_bytes()? as f64);
    let share_of_gap = (bytes as f64 / below_bytes).ln() / (above_bytes / below_bytes).ln();
    let value = below.batch as f64 * (above.batch as f64 / below.batch as f64).powf(share_of_gap);
    Some((value as usize).clamp(below.batch, above.batch - 1))
}

/// The trusted passes at which the script really trained on the size that it was given.
fn delivered_passes(trials: &[Trial]) -> Vec<&Trial> {
    trusted_passes(trials).into_iter().filter(|trial| trial.script().undelivered.is_none()).collect()
}

fn passed_batches(trials: &[Trial]) -> impl Iterator<Item = usize> {
    trials.iter().filter(|trial| trial.passed()).map(|trial| trial.batch)
}

/// Warns of a batch that failed although a larger one passed.
fn hole(trials: &[Trial]) -> Option<Warning> {
    let failed = lowest_failure(trials)?.batch;
    let passed = passed_batches(trials).filter(|&batch| batch >= failed).min()?;
    Some(Warning::Hole { failed, passed })
}

/// The smallest batch that no larger one beats notably, provided that one at least twice as large was timed.
fn saturation(trials: &[Trial]) -> Option<usize> {
    let timed = trusted_passes(trials).into_iter().filter(|trial| trial.source != Source::Estimated);
    let rates: Vec<_> = timed.filter_map(|trial| Some((trial.batch, trial.images_per_second()?))).collect();
    let best_rate = rates.iter().map(|&(_, rate)| rate).max_by(f64::total_cmp)?;
    let &(batch, _) = rates.iter().find(|&&(_, rate)| rate * NOTABLY_FASTER >= best_rate)?;
    let &(largest_timed, _) = rates.last()?;
    (2 * batch <= largest_timed).then_some(batch)
}
