//! How many steps a trial of `--confirm` takes.

use crate::trial::{Status, Trial};

#[derive(Clone, Copy)]
pub(super) struct Confirmation {
    pub steps: usize,
}

impl Confirmation {
    /// A smaller batch reaches the end of an epoch later. It must get as far through the data as one that has failed,
    /// and one step further, since a validation follows the epoch's last step.
    pub fn steps_at(self, batch: usize, samples_until_failure: usize) -> usize {
        match samples_until_failure {
            0 => self.steps,
            samples => self.steps.max(samples.div_ceil(batch.max(1)) + 1),
        }
    }
}

/// With the step in which it failed. It is 0 unless the trial ran out of memory after a step of its own.
pub(super) fn samples_until_failure(trial: &Trial) -> usize {
    let is_own_failure = trial.status == Status::Oom && trial.needed_bytes.is_none();
    trial.script().steps.filter(|&steps| is_own_failure && steps > 0).map_or(0, |steps| (steps + 1) * trial.batch)
}
