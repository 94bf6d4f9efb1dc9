//! What a real run asks of the host, worked out from what an emulated one took of this machine.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::HookReport;
use crate::host::size::MIB;
use crate::timing::Feed;
use crate::trial::statistics::median;

/// What the driver, cuBLAS and cuDNN keep on the host beyond what they do in an emulated trial. Scripts on an H100
/// took up to 868 MiB more.
const CUDA_LIBRARY_BYTES: u64 = 896 * MIB;

/// The worker processes of one data loader.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LoaderWorkers {
    pub(super) workers: usize,
    /// How many batches they build ahead.
    pub(super) queued_batches: usize,
    pub(super) pins: bool,
    /// What each of their first batches took.
    pub(super) seconds: Vec<f64>,
    /// The size of the largest of those batches.
    pub(super) batch_bytes: u64,
}

impl LoaderWorkers {
    /// The work of loading so many batches. `None` if no batch was timed.
    fn feed(&self, batches: usize) -> Option<Feed> {
        Some(Feed { workers: self.workers, seconds: median(&self.seconds)? * batches as f64 })
    }

    /// A full queue, and the samples that each worker is stacking. Pinned blocks are rounded up to a power of two.
    ///
    /// The batches in the `pinned_bytes` that the emulated trial had are left out, since its peak has them.
    fn queue_bytes(&self, pinned_bytes: u64) -> u64 {
        let block_bytes = if self.pins { self.batch_bytes.next_power_of_two() } else { self.batch_bytes };
        let counted_batches = if self.pins { (pinned_bytes / block_bytes).min(self.queued_batches as u64) } else { 0 };
        block_bytes * self.queued_batches as u64 + self.batch_bytes * self.workers as u64
            - self.batch_bytes * counted_batches
    }
}

impl HookReport {
    /// The workers of the training loader.
    pub(super) fn feed(&self) -> Option<Feed> {
        let rank = self.largest.as_ref()?;
        let loader = self.loaders.get(rank.data.as_ref()?).filter(|loader| loader.workers > 0)?;
        loader.feed(rank.batches_in_step.max(1))
    }

    /// For so many batches of each loader.
    pub(super) fn feed_of(&self, batches: &BTreeMap<String, usize>) -> Option<Feed> {
        let feed_of = |(data, &count): (&String, &usize)| self.loaders.get(data)?.feed(count);
        let together = |a: Feed, b: Feed| Feed { workers: a.workers.min(b.workers), seconds: a.seconds + b.seconds };
        batches.iter().filter_map(feed_of).reduce(together)
    }

    pub(super) fn most_workers(&self) -> usize {
        self.loaders.values().map(|loader| loader.workers).max().unwrap_or(0)
    }

    /// That of one rank. `emulated_bytes` is the peak of the trial's processes, whose queues a few steps do not fill.
    pub(super) fn real_host_bytes(&self, emulated_bytes: u64) -> u64 {
        let (training, pinned_bytes) =
            self.largest.as_ref().map_or((None, 0), |it| (it.data.as_ref(), it.pinned_bytes));
        let of_loader = |(data, it): (&String, &LoaderWorkers)| {
            it.queue_bytes(if Some(data) == training { pinned_bytes } else { 0 })
        };
        let queue_bytes: u64 = self.loaders.iter().map(of_loader).sum();
        // The weights have left the host before the libraries are loaded and the queues fill.
        emulated_bytes + (CUDA_LIBRARY_BYTES + queue_bytes).max(self.absent_weight_bytes)
    }
}
