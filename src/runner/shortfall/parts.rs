//! Divides a trial's need into parts, to name its cause and to foresee what several changes would do together.

use std::rc::Rc;

use serde::Serialize;

use crate::trial::Trial;

/// The update is taken to hold the peak if that is within this factor of what it should take.
const NEAR_UPDATE: f64 = 1.02;

/// In bytes. The passes, the update and the work between steps each come on top of what is kept, one at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Parts {
    /// The weights, the optimizer's state, and whatever else stays.
    pub kept: f64,
    pub passes: f64,
    pub update: f64,
    pub between_steps: f64,
    pub gradients: f64,
    /// The part of the passes that the forward pass leaves for the backward pass.
    pub activations: f64,
    /// The need over what is allocated.
    pub slack: f64,
}

/// What holds the peak of a batch that does not fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Cause {
    pub weight_bytes: u64,
    pub gradient_bytes: u64,
    pub optimizer_state_bytes: u64,
    /// The copies that the optimizer makes in its update.
    pub update_bytes: u64,
    /// With everything else.
    pub activation_bytes: u64,
    pub fragmentation_bytes: u64,
    /// What `cudnn.benchmark` takes beyond the need in the first step, if there is room.
    pub benchmark_bytes: u64,
    /// Whether checkpointing is switched on and never runs.
    pub idle_checkpointing: bool,
}

/// The most that is allocated at once, without the workspaces that cuDNN can do without.
fn held_bytes(trial: &Trial) -> u64 {
    let at_most = trial.allocated_bytes.min(trial.needed_bytes).unwrap_or(0);
    trial.trace.as_ref().filter(|_| trial.later_peak().is_none()).map_or(at_most, |it| it.least_bytes().min(at_most))
}

/// What a trial would need with expandable segments, from a replay of its trace. `None` without one, or if it has them.
pub(super) fn with_expandable_segments(trial: &Trial) -> Option<Trial> {
    let trace = trial.trace.as_ref()?.with_expandable_segments()?;
    // A later activity is left out of a trace while the first steps need more.
    let waste_bytes = trace.need()?.saturating_sub(trace.least_bytes());
    let trace = trace.needing_at_least(held_bytes(trial) + waste_bytes);
    let (needed_bytes, reserved_bytes) = (trace.need(), trace.reserved_under(u64::MAX));
    Some(Trial { needed_bytes, reserved_bytes, trace: Some(Rc::new(trace)), ..trial.clone() })
}

impl Parts {
    pub fn of(trial: &Trial) -> Self {
        let (makeup, script, held) = (trial.makeup.unwrap_or_default(), trial.script(), held_bytes(trial));
        let most_of = |between_steps: bool| {
            let activities = script.activities.iter().filter(|it| it.name.is_between_steps() == between_steps);
            activities.map(|it| it.allocated_bytes.min(held) as f64).reduce(f64::max)
        };
        let training = most_of(false).unwrap_or(held as f64);
        let gradients = makeup.gradient_bytes as f64;
        // What a script holds on to after a step, such as its output, goes with the batch as the passes do.
        let kept =
            ((makeup.weight_bytes + makeup.state_bytes) as f64 + f64::from(makeup.has_ddp) * gradients).min(training);
        let update = ((makeup.resting_bytes + makeup.update_bytes) as f64).min(training) - kept;
        let seen_activations = makeup.forward_bytes.map(|bytes| (bytes as f64 - kept).max(0.0));
        let passes = match seen_activations {
            Some(bytes) if training <= NEAR_UPDATE * (kept + update) => bytes.max(gradients).min(update),
            _ => training - kept,
        };
        Self {
            kept,
            passes,
            update: update.max(0.0),
            between_steps: most_of(true).map_or(0.0, |bytes| (bytes - kept).max(0.0)),
            gradients,
            activations: seen_activations.map_or(passes - gradients, |bytes| bytes.min(passes)),
            slack: trial.needed_bytes.unwrap_or(held) as f64 / held.max(1) as f64,
        }
    }

    pub fn total(&self) -> f64 {
        self.with_only(self.passes.max(self.update).max(self.between_steps))
    }

    /// The need if the peak were that of this part.
    pub fn with_only(&self, part: f64) -> f64 {
        self.slack * (self.kept + part)
    }

    /// With each part changed by the factor by which it changed from `before` to `after`.
    pub fn changed_like(self, before: &Self, after: &Self) -> Self {
        let part = |of: fn(&Self) -> f64| if of(before) > 0.0 { of(&self) * of(after) / of(before) } else { of(&self) };
        Self {
            kept: part(|it| it.kept),
            passes: part(|it| it.passes),
            update: part(|it| it.update),
            between_steps: part(|it| it.between_steps),
            gradients: part(|it| it.gradients),
            activations: part(|it| it.activations),
            slack: part(|it| it.slack).max(1.0),
        }
    }

    /// With the batch divided among so many steps, through which the gradients stay.
    pub fn accumulated(self, steps: usize, divides_validation: bool) -> Self {
        let between_steps = self.between_steps / if divides_validation { steps as f64 } else { 1.0 };
        Self { passes: self.passes / steps as f64 + self.gradients, between_steps, ..self }
    }
}

impl Cause {
    /// `None` unless the trial has a makeup.
    pub(super) fn of(need: &Trial) -> Option<Self> {
        let (makeup, parts, held) = (need.makeup?, Parts::of(need), held_bytes(need));
        let is_update = parts.update >= parts.passes.max(parts.between_steps);
        let has_gradients = is_update || need.script().keeps_gradients || parts.activations < parts.gradients;
        let gradient_bytes = if has_gradients || need.script.is_none() { makeup.gradient_bytes } else { 0 };
        let gradient_bytes = gradient_bytes + u64::from(makeup.has_ddp) * makeup.gradient_bytes;
        let update_bytes = if is_update { makeup.update_bytes } else { 0 };
        let named_bytes = makeup.weight_bytes + makeup.state_bytes + gradient_bytes + update_bytes;
        Some(Self {
            weight_bytes: makeup.weight_bytes,
            gradient_bytes,
            optimizer_state_bytes: makeup.state_bytes,
            update_bytes,
            activation_bytes: held.saturating_sub(named_bytes),
            fragmentation_bytes: need.needed_bytes?.saturating_sub(held),
            benchmark_bytes: need.benchmark_bytes(),
            idle_checkpointing: need.script().has_idle_checkpointing,
        })
    }
}
