//! The rules by which a size is searched and recommended.

use super::{Cluster, Sizes};
use crate::trial::Trial;

/// The emulator's peaks have been up to this much too low. It is kept free on top of the headroom, so that the
/// recommended batch has that headroom on the real GPU.
const EMULATED_PEAK_DOUBT_PERCENT: u64 = 2;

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
    /// Whether the question is what this host holds. Otherwise a size that the host's memory fails decides nothing.
    pub is_about_host: bool,
    pub margin: Margin,
    pub sizes: Sizes,
    /// Whether the sizes are the values of `--maximize`.
    pub is_about_values: bool,
    pub cluster: Cluster,
    /// Whether to round down to a multiple that suits a GPU.
    pub round: bool,
    /// After a search, any size below the largest may be recommended. After a list, only one that was on it.
    pub after_search: bool,
    /// Estimates with no limit. They stand in at the sizes that were not run.
    pub estimates: Vec<Trial>,
    /// Whether the figures come from the emulator. The recommendation then allows for their error.
    pub is_emulated: bool,
    /// Nothing above this is recommended.
    pub at_most: usize,
}

impl Policy {
    /// The rules after a search on one GPU, with nothing kept free.
    pub fn without_margin(limit_bytes: u64) -> Self {
        Self {
            limit_bytes,
            is_about_host: false,
            margin: Margin { headroom_percent: 0.0, reserve_bytes: 0 },
            sizes: Sizes::ANY,
            is_about_values: false,
            cluster: Cluster { gpus: 1, effective_batch: None },
            round: false,
            after_search: true,
            estimates: Vec::new(),
            is_emulated: false,
            at_most: usize::MAX,
        }
    }

    /// The same with the default headroom, and rounded.
    #[cfg(test)]
    pub(super) fn for_tests(limit_bytes: u64) -> Self {
        Self {
            margin: Margin { headroom_percent: 10.0, reserve_bytes: 0 },
            round: true,
            ..Self::without_margin(limit_bytes)
        }
    }

    /// The limit less the margin.
    pub fn budget_bytes(&self) -> u64 {
        let Margin { headroom_percent, reserve_bytes } = self.margin;
        let headroom_bytes = (self.limit_bytes as f64 * headroom_percent / 100.0) as u64;
        let bytes = self.limit_bytes.saturating_sub(headroom_bytes + reserve_bytes);
        if self.is_emulated { bytes - bytes / 100 * EMULATED_PEAK_DOUBT_PERCENT } else { bytes }
    }
}
