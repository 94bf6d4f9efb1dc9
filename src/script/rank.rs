//! The steps of one training process, as the hook reports them.

use serde::{Deserialize, Serialize};

use crate::host::overhead::HEAP_NOISE_BYTES;
use crate::timing::OpRecord;
use crate::trial::{Loader, Makeup};

/// One step's event. What a framework or a device does not tell is absent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Step {
    pub framework: String,
    /// How many ranks run on this machine.
    pub ranks: usize,
    seconds: Option<f64>,
    backward_passes: usize,
    accumulation: usize,
    live_bytes: Option<u64>,
    activation_bytes: Option<u64>,
    loader: Option<Loader>,
    data: Option<String>,
    batches: usize,
    parameters: u64,
    untrained_parameters: u64,
    idle_optimizers: usize,
    has_cudnn_benchmark: bool,
    record: Option<OpRecord>,
    pinned_bytes: u64,
    makeup: Option<Makeup>,
    #[serde(flatten)]
    peaks: Peaks,
}

/// The peaks so far on the GPU. They are absent on the CPU.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Peaks {
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// What the process holds outside its framework's allocator.
    pub outside_bytes: Option<u64>,
}

/// A process that has taken a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub steps: usize,
    pub peaks: Peaks,
    /// The allocated peak so far, after each step.
    pub peak_bytes_by_step: Vec<u64>,
    /// The time of each step after the first.
    pub seconds: Vec<f64>,
    /// What the forward pass of each step after the first had added to memory when the backward pass began.
    pub activation_bytes: Vec<u64>,
    /// What was in use after each step.
    live_bytes: Vec<u64>,
    /// How many backward passes the last step had.
    pub backward_passes: usize,
    /// How many batches the script accumulates for one update.
    pub accumulation_steps: usize,
    pub loader: Option<Loader>,
    /// The share of the optimizers' parameters that have had no gradient.
    pub untrained_share: f64,
    pub idle_optimizers: usize,
    pub has_cudnn_benchmark: bool,
    /// The ops of its last step, if that was emulated.
    pub record: Option<OpRecord>,
    /// The most that it had pinned by then.
    pub pinned_bytes: u64,
    pub makeup: Option<Makeup>,
    /// What the hook calls the data of its training loader.
    pub data: Option<String>,
    /// How many batches that loader delivered in the last step.
    pub batches_in_step: usize,
}

impl Rank {
    pub(super) fn add(&mut self, step: Step) {
        self.steps += 1;
        self.peaks = step.peaks;
        self.peak_bytes_by_step.extend(step.peaks.allocated_bytes);
        self.seconds.extend(step.seconds);
        if self.steps > 1 {
            self.activation_bytes.extend(step.activation_bytes);
        }
        self.live_bytes.extend(step.live_bytes);
        self.backward_passes = step.backward_passes;
        self.accumulation_steps = step.accumulation;
        (self.loader, self.data, self.batches_in_step) = (step.loader, step.data, step.batches);
        (self.record, self.pinned_bytes, self.makeup) = (step.record, step.pinned_bytes, step.makeup);
        self.untrained_share = step.untrained_parameters as f64 / step.parameters.max(1) as f64;
        (self.idle_optimizers, self.has_cudnn_benchmark) = (step.idle_optimizers, step.has_cudnn_benchmark);
    }

    /// What memory gained in a step, if each of the last two raised it. The first step's own gain is warm-up.
    pub fn growth_bytes_per_step(&self) -> Option<u64> {
        let &[first, second, third] = self.live_bytes.last_chunk()?;
        let smaller_gain = second.saturating_sub(first).min(third.saturating_sub(second));
        (smaller_gain > HEAP_NOISE_BYTES).then_some(smaller_gain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::size::MIB;

    #[test]
    fn only_memory_that_keeps_rising_is_growth() {
        let growth_of = |mib: &[u64]| {
            Rank { live_bytes: mib.iter().map(|mib| mib * MIB).collect(), ..Rank::default() }.growth_bytes_per_step()
        };
        assert_eq!(growth_of(&[10, 30, 32]), Some(2 * MIB));
        for steady in [&[10, 30, 30][..], &[30, 10, 30], &[10, 20, 30, 30], &[10, 20]] {
            assert_eq!(growth_of(steady), None, "{steady:?}");
        }
    }
}
