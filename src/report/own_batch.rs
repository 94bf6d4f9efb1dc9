//! Whether the config's own batch size fits.

use serde_json::{Value, json};

use super::Sweep;
use crate::trial::{Status, lowest_failure, trusted_passes};

impl Sweep {
    /// `None` if the config has no batch size, or if the trials do not show whether it fits.
    pub fn own_batch_fits(&self) -> Option<bool> {
        let size = self.own_batch.as_ref().filter(|_| self.answer.is_some())?.size;
        if let Some(trial) = self.trials.iter().find(|trial| trial.batch == size) {
            let is_undecided =
                trial.status.is_fault() || (trial.status == Status::HostOom && self.host_bound().is_some());
            return (!is_undecided).then_some(trial.passed());
        }
        // A search has seldom tried this very size.
        if lowest_failure(&self.trials).is_some_and(|failure| failure.status == Status::Oom && failure.batch < size) {
            return Some(false);
        }
        let is_below_largest = self.is_interpolated() && self.max_batch() >= Some(size);
        (is_below_largest || trusted_passes(&self.trials).iter().any(|trial| trial.batch > size)).then_some(true)
    }
}

pub(super) fn sentence(sweep: &Sweep) -> Option<String> {
    let own_batch = sweep.own_batch.as_ref()?;
    let trial = sweep.trials.iter().find(|trial| trial.batch == own_batch.size);
    let is_above_recommended = sweep.recommended_batch().is_some_and(|batch| batch < own_batch.size);
    let verdict = match (sweep.own_batch_fits(), trial) {
        (_, Some(trial)) if !trial.passed() && trial.status != Status::Oom => format!("gives {}", trial.status.label()),
        (Some(true), _) if is_above_recommended => "fits, but is above the recommended batch".into(),
        (Some(true), _) => "fits".into(),
        (Some(false), _) => "does not fit".into(),
        (None, _) => "was not tried".into(),
    };
    Some(format!("The config's own batch size, {} ({}), {verdict}.", own_batch.size, own_batch.source))
}

pub(super) fn json(sweep: &Sweep) -> Option<Value> {
    let own_batch = sweep.own_batch.as_ref()?;
    Some(json!({"batch": own_batch.size, "source": own_batch.source, "fits": sweep.own_batch_fits()}))
}
