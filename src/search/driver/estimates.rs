//! The estimates with no limit that tell a search where to look, or that stand in for it.

use super::{Batches, Driver, Trials, is_hopeless};
use crate::host::interrupt::Interrupted;
use crate::search::next_size::next_size;
use crate::search::{Curve, Policy, script_warnings};
use crate::trial::{Source, Status, Trial};

impl Driver<'_> {
    /// Estimates with no limit, from which the answer under each of `policies` can be predicted. Those come from the
    /// lowest limit to the highest. If they have estimates from another GPU, which show how memory grows, one is enough.
    pub fn estimate_for(&mut self, policies: &[Policy]) -> Result<Vec<Trial>, Interrupted> {
        self.runner.accumulate_to(policies.first().and_then(|policy| policy.cluster.batch_per_gpu()));
        let mut estimates = Trials::default();
        match (self.batches.clone(), policies.first().zip(policies.last())) {
            (Batches::Listed(sizes), _) => {
                for size in sizes {
                    if !is_hopeless(&estimates.judged) {
                        self.estimate(size, &mut estimates)?;
                    }
                }
            }
            (Batches::Searched, Some((lowest, highest))) => {
                let typical = &policies[policies.len() / 2];
                if let Some(size) = next_size(typical, &[]).filter(|_| !typical.estimates.is_empty()) {
                    self.estimate(size, &mut estimates)?;
                }
                if !estimates.judged.iter().any(|estimate| estimate.predicting_trace().is_some()) {
                    self.estimate_up_to_limit(highest, &mut estimates)?;
                }
                // If the smallest size so far is too large for the lowest limit, smaller ones must be run too.
                if !Curve::new(&estimates.judged, &lowest.estimates).smallest_runs_under(lowest.budget_bytes()) {
                    self.estimate_up_to_limit(lowest, &mut estimates)?;
                }
                estimates.judged.sort_by_key(Trial::size);
            }
            (Batches::Searched, None) => {}
        }
        self.warn(script_warnings::of(&estimates.judged, self.steps, policies.first().map_or(1, |it| it.cluster.gpus)));
        Ok(estimates.judged)
    }

    /// Gives `policy` the estimates that tell a search where to look. They never decide a measured answer.
    pub(super) fn start_from_estimates(&mut self, policy: &mut Policy, trials: &mut Trials) -> Result<(), Interrupted> {
        let mut estimates = Trials::default();
        if self.source != Source::Estimated {
            self.estimate_up_to_limit(policy, &mut estimates)?;
            if has_failed(&estimates) {
                self.console.note("the estimate has failed, so the GPU searches alone");
                return Ok(());
            }
        } else if let Some(size) = next_size(policy, &[]).filter(|_| self.is_script) {
            self.estimate(size, &mut estimates)?;
            self.follow_limit(policy);
            // A trial that never met the limit would have been the same under it.
            if estimates.raw.iter().all(|trial| trial.reserved_bytes <= Some(policy.limit_bytes)) {
                *trials = std::mem::take(&mut estimates);
            }
        }
        policy.estimates = estimates.judged;
        self.follow_job(policy, trials);

        // The recommended batch must be run anyway, and its trace is near enough to predict the largest.
        if self.source == Source::Estimated && Curve::new(&trials.judged, &policy.estimates).has_trace() {
            let size = policy.prediction(&trials.judged).recommended_size();
            if let Some(size) = size.filter(|&size| trials.raw.iter().all(|trial| trial.size() != size)) {
                self.try_size(size, trials)?;
            }
        }
        Ok(())
    }

    /// Searches on estimates, which are held against the limit afterwards. For a script it stops when it is near.
    fn estimate_up_to_limit(&mut self, policy: &Policy, estimates: &mut Trials) -> Result<(), Interrupted> {
        loop {
            // Estimates that several GPUs share are held against the policy's limit, and not against the runner's.
            let limit_bytes = self.runner.limit_bytes().filter(|_| self.source != Source::Estimated);
            let policy = Policy { limit_bytes: limit_bytes.unwrap_or(policy.limit_bytes), ..policy.clone() };
            let under_limit: Vec<_> = estimates.judged.iter().map(|it| it.under(policy.limit_bytes)).collect();
            let Some(size) = next_size(&policy, &under_limit) else { return Ok(()) };
            let is_done = self.is_script && under_limit.len() > 1 && Curve::new(&under_limit, &[]).is_known_near(size);
            if is_done
                || (self.source != Source::Estimated && has_failed(estimates))
                || !self.estimate(size, estimates)?
            {
                return Ok(());
            }
        }
    }

    /// Returns false if the subject cannot be estimated.
    fn estimate(&mut self, size: usize, estimates: &mut Trials) -> Result<bool, Interrupted> {
        self.console.begin(self.runner.name_of(size));
        Ok(self.runner.estimate(size)?.map(|estimate| self.add(estimate, estimates, " with no limit")).is_some())
    }
}

/// Whether the estimates have met something that a real trial need not.
fn has_failed(estimates: &Trials) -> bool {
    estimates.raw.iter().any(|trial| trial.status.is_fault() || trial.status == Status::HostOom)
}
