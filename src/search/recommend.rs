//! From trial records to the answer: the largest batch, the one to use, and why.

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use serde::Serialize;

use super::{Curve, EmulatedJob, Margin, Policy};
use crate::host::size::show;
use crate::trial::warning::Warning;
use crate::trial::{Status, Trial, Undelivered, lowest_failure, not_emulated, trusted_passes};

/// A larger batch counts as faster only if its images/s is higher by this factor.
const NOTABLY_FASTER: f64 = 1.05;

/// The largest batch on an emulated GPU has been off by about 2% at worst. An emulated recommendation stays this far
/// below it, whatever headroom is asked for.
const EMULATED_BATCH_DOUBT_PERCENT: usize = 3;
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Answer {
    /// The largest size that passed, that the script really trained at, and that gets through an epoch.
    pub largest: Option<usize>,
    /// Whether `largest` comes from trials that several GPUs share, and was not searched for under this limit.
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
    pub size: usize,
    pub accumulation_steps: Option<usize>,
    /// Whether a trial passed at exactly this size.
    pub tried: bool,
    pub reason: String,
}

impl Answer {
    /// The last of `trials` that passed at the recommended size.
    pub fn recommended_trial<'a>(&self, trials: &'a [Trial]) -> Option<&'a Trial> {
        let size = self.recommended_size()?;
        trials.iter().rfind(|trial| trial.passed() && trial.size() == size)
    }

    pub fn recommended_size(&self) -> Option<usize> {
        self.recommendation.as_ref().map(|recommendation| recommendation.size)
    }
}

impl Policy {
    /// What the trials have shown. Nothing above a size that passed is recommended.
    pub fn answer(&self, trials: &[Trial]) -> Answer {
        let policy = Self { sizes: self.sizes.narrowed_by(trials), ..self.clone() };
        let largest = trials.iter().filter(|trial| policy.counts_as_largest(trial)).map(Trial::size).max();
        let has_pass = trials.iter().any(Trial::passed);
        let highest = delivered_passes(trials).last().map(|trial| trial.size());
        Answer { has_pass, ..policy.answer_up_to(highest, largest, trials) }
    }

    /// What the trials predict that a search would find.
    pub fn prediction(&self, trials: &[Trial]) -> Answer {
        let policy = Self { sizes: self.sizes.narrowed_by(trials), ..self.clone() };
        let largest_pass = delivered_passes(trials).last().map(|trial| trial.size());
        let below_failure = lowest_failure(trials).map_or(usize::MAX, |failure| failure.size() - 1);
        let predicted = Curve::new(trials, &self.estimates).largest_within(self.limit_bytes).max(largest_pass);
        let largest = predicted.and_then(|size| policy.sizes.largest_up_to(size.min(below_failure)));
        let largest = largest.filter(|&size| size >= self.lowest_usable(trials));
        let mut answer = policy.answer_up_to(largest, largest, trials);
        if let Some(recommendation) = &mut answer.recommendation {
            recommendation.reason = "it should keep the headroom, by interpolation".into();
        }
        Answer { has_pass: largest.is_some(), is_interpolated: true, ..answer }
    }

    /// `highest` is the largest size that may be recommended.
    fn answer_up_to(&self, highest: Option<usize>, largest: Option<usize>, trials: &[Trial]) -> Answer {
        if not_emulated(trials).is_some() {
            return Answer::default();
        }
        let largest_with_headroom = highest.and_then(|highest| self.largest_within_budget(highest, trials));
        if let host_bound @ Some(_) = self.host_bound(trials) {
            return Answer { largest_with_headroom, host_bound, ..Answer::default() };
        }
        let job = EmulatedJob::of(trials).filter(|_| !self.is_about_values);
        let mut warnings = Vec::from_iter(hole(trials));
        let recommendation = match job.map_or(Ok(self.cluster), |job| job.cluster(self.cluster.effective_batch)) {
            Ok(cluster) => highest.and_then(|highest| {
                Self { cluster, ..self.clone() }.recommend(highest, largest_with_headroom, trials, &mut warnings)
            }),
            Err(problem) => {
                warnings.push(Warning::UnevenEffectiveBatch(problem));
                None
            }
        };
        // The warnings would call a value of `--maximize` a batch.
        warnings.retain(|_| !self.is_about_values);
        let saturation_batch = saturation(trials);
        Answer { largest, largest_with_headroom, recommendation, saturation_batch, warnings, ..Answer::default() }
    }

    fn host_bound(&self, trials: &[Trial]) -> Option<HostBound> {
        let failure = lowest_failure(trials).filter(|trial| trial.status == Status::HostOom && !self.is_about_host)?;
        Some(HostBound { failed: failure.size(), passed: delivered_passes(trials).last().map(|trial| trial.size()) })
    }

    fn counts_as_largest(&self, trial: &Trial) -> bool {
        let may_be_delivered = match trial.script().undelivered {
            None => true,
            // The sizes of a list may just be too small to show, and they did pass.
            Some(Undelivered::NeverReachedScript) => !self.after_search,
            Some(_) => false,
        };
        trial.passed() && may_be_delivered && !self.sizes.fails_at_end_of_epoch(trial.size())
    }

    /// The largest batch that lies below every failure by more than the doubt.
    fn largest_beyond_doubt(&self, trials: &[Trial]) -> usize {
        let failure = lowest_failure(trials).filter(|trial| self.is_emulated && trial.status == Status::Oom);
        let largest = failure.map(|trial| trial.size().saturating_sub(1));
        largest.map_or(usize::MAX, |largest| largest - largest * EMULATED_BATCH_DOUBT_PERCENT / 100)
    }

    /// `highest` is the largest size that may be recommended.
    fn recommend(
        &self,
        highest: usize,
        largest_with_headroom: Option<usize>,
        trials: &[Trial],
        warnings: &mut Vec<Warning>,
    ) -> Option<Recommendation> {
        let passes = delivered_passes(trials);
        let smallest = match self.after_search {
            true => self.sizes.smallest_from(self.lowest_usable(trials)).filter(|&size| size <= highest)?,
            false => passes.iter().map(|trial| trial.size()).find(|&size| self.sizes.allows(size))?,
        };
        let largest_with_headroom = largest_with_headroom.filter(|&size| size >= smallest);
        let beyond_doubt = self.largest_beyond_doubt(trials).max(smallest);
        let highest = largest_with_headroom.unwrap_or(smallest).min(beyond_doubt).min(self.at_most);
        let batch = self.choose(self.lowest_usable(trials)..=highest, &passes, trials);
        warnings.extend(self.better_effective_batch(batch, largest_with_headroom));
        let batch = batch?;
        let trial = passes.iter().copied().find(|trial| trial.size() == batch);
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
            if let Some(own_steps @ 2..) = passes.last().map(|trial| trial.script().own_accumulation_steps) {
                reasons.push(format!("the {steps} steps take the place of the script's own {own_steps}"));
            }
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
        if let (None, Some(larger)) = (trial, passes.iter().find(|trial| trial.size() > batch)) {
            reasons.push(format!("it was not run itself, but lies below {}, which passed", larger.size()));
        }
        Some(Recommendation { size: batch, accumulation_steps, tried: trial.is_some(), reason: reasons.join("; ") })
    }

    /// The smallest size that is not known to be too small for batch norm.
    fn lowest_usable(&self, trials: &[Trial]) -> usize {
        let too_small = trials.iter().chain(&self.estimates).filter(|trial| trial.is_too_small());
        too_small.map(|trial| trial.size() + 1).max().unwrap_or(1)
    }

    /// The best size in `range`: one that makes the effective batch, a round one, or one from the user's list.
    fn choose(&self, range: RangeInclusive<usize>, passes: &[&Trial], trials: &[Trial]) -> Option<usize> {
        let (lowest, highest) = (self.sizes.smallest_from(*range.start()), *range.end());
        let is_undelivered =
            |size| trials.iter().any(|trial| trial.size() == size && trial.script().undelivered.is_some());
        // Fragmentation can fail a size although a larger one runs, and under a higher limit but not a lower one.
        let curve = Curve::new(trials, &self.estimates);
        let fails = |size| [self.budget_bytes(), self.limit_bytes].iter().any(|&bytes| curve.rules_out(size, bytes));
        let is_sound = |size: &usize| Some(*size) == lowest || !fails(*size);
        let allowed = || self.sizes.within(range.clone()).rev().filter(|&size| !is_undelivered(size));
        let mut listed =
            passes.iter().rev().map(|trial| trial.size()).filter(|&batch| batch <= highest && self.sizes.allows(batch));

        if let Some(per_gpu) = self.cluster.batch_per_gpu() {
            let divides = |batch: &usize| per_gpu.is_multiple_of(*batch);
            let from_list = if self.after_search { None } else { listed.find(divides) };
            return from_list.or_else(|| allowed().filter(divides).find(is_sound));
        }
        if !self.after_search {
            return listed.next();
        }
        let largest = allowed().find(is_sound)?;
        // Where much of the memory is fixed, the headroom costs many samples. Rounding must not then cost a quarter in all.
        let fitting = passes.last().map_or(0, |trial| trial.size());
        let uses_gpu = |size: usize, fitting: usize| 4 * size >= 3 * fitting;
        let mut multiple = self.rounding_multiple(largest);
        let may_fit = fitting + usize::from(self.is_emulated) * fitting * EMULATED_BATCH_DOUBT_PERCENT / 100;
        while multiple > 1 && uses_gpu(largest, fitting) && !uses_gpu(largest - largest % multiple, may_fit) {
            multiple /= 2;
        }
        let within_a_fifth = allowed().skip_while(|&size| size > largest).take_while(|&size| 5 * size >= 4 * largest);
        let round_sizes = within_a_fifth.filter(|size| size.is_multiple_of(multiple));
        // If the nearest round size is not sound, one further down is taken only if that costs little.
        let affordable = round_sizes.enumerate().take_while(|&(index, size)| index == 0 || 25 * size >= 24 * largest);
        affordable.map(|(_, size)| size).find(is_sound).or(Some(largest))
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

    /// The largest size up to `highest` that runs with the margin taken away. After a search it is predicted.
    fn largest_within_budget(&self, highest: usize, trials: &[Trial]) -> Option<usize> {
        let budget_bytes = self.budget_bytes();
        let passes = delivered_passes(trials).into_iter().take_while(|trial| trial.runs_under(budget_bytes));
        let curve = self.after_search.then(|| Curve::new(trials, &self.estimates));
        let predicted = curve.and_then(|curve| curve.largest_past_holes(budget_bytes)).filter(|&size| size > 0);
        passes.last().map(Trial::size).max(predicted.map(|size| size.min(highest)))
    }

    /// Small batches are rounded less, so that rounding never costs more than a fifth.
    fn rounding_multiple(&self, batch: usize) -> usize {
        match batch {
            _ if !self.round => 1,
            2048.. => 32,
            1024.. => 16,
            32.. => 8,
            16.. => 4,
            8.. => 2,
            _ => 1,
        }
    }

    fn headroom_reason(&self, trial: Option<&Trial>) -> String {
        let limit = self.limit_bytes;
        let Margin { headroom_percent, reserve_bytes } = self.margin;
        let reserve = if reserve_bytes > 0 { format!(" plus {}", show(reserve_bytes)) } else { String::new() };
        let asked = format!("{headroom_percent}% headroom{reserve}");
        match trial.and_then(|trial| trial.needed_bytes) {
            Some(needed) => {
                format!("it keeps {asked}, with {} of {} free", show(limit.saturating_sub(needed)), show(limit))
            }
            None => format!("it should keep {asked} of {}", show(limit)),
        }
    }
}

/// The trusted passes at which the script really trained on the size that it was given.
fn delivered_passes(trials: &[Trial]) -> Vec<&Trial> {
    trusted_passes(trials).into_iter().filter(|trial| trial.script().undelivered.is_none()).collect()
}

/// Warns of a batch that failed although a larger one passed.
fn hole(trials: &[Trial]) -> Option<Warning> {
    let failed = lowest_failure(trials)?.size();
    let passed = trials.iter().filter(|trial| trial.passed()).map(Trial::size).filter(|&size| size >= failed).min()?;
    Some(Warning::Hole { failed, passed })
}

/// The smallest batch that no larger one beats notably, provided that one at least twice as large was timed.
pub(crate) fn saturation(trials: &[Trial]) -> Option<usize> {
    let timed = trusted_passes(trials).into_iter().filter(|it| it.value.is_none());
    let rates: Vec<_> = timed.filter_map(|trial| Some((trial.batch, trial.images_per_second()?))).collect();
    let best_rate = rates.iter().map(|&(_, rate)| rate).max_by(f64::total_cmp)?;
    let &(batch, _) = rates.iter().find(|&&(_, rate)| rate * NOTABLY_FASTER >= best_rate)?;
    let &(largest_timed, _) = rates.last()?;
    (2 * batch <= largest_timed).then_some(batch)
}
