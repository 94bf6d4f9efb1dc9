//! The memory that a script's process may take of a GPU, inside and outside its framework's allocator.

use serde::{Deserialize, Serialize};

use crate::trial::Trial;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuRoom {
    /// The memory of which a script's own limit is a fraction, where that is not the total that the script sees.
    pub planned_total_bytes: Option<u64>,
    /// For the whole process, its CUDA context included.
    pub bytes: u64,
    /// `--memory` or the script's own limit, which hold for the allocator alone.
    pub allocator_cap_bytes: Option<u64>,
}

impl GpuRoom {
    /// What the allocator can have if the process holds so much outside it.
    pub fn limit_beside(&self, context_bytes: u64) -> u64 {
        let left_bytes = self.bytes.saturating_sub(context_bytes);
        self.allocator_cap_bytes.map_or(left_bytes, |cap_bytes| cap_bytes.min(left_bytes))
    }

    /// The same for the most that a passing trial held there. `None` if none was read.
    pub fn limit_beside_context_of<'a>(&self, trials: impl IntoIterator<Item = &'a Trial>) -> Option<u64> {
        let passes = trials.into_iter().filter(|trial| trial.passed());
        Some(self.limit_beside(passes.filter_map(|trial| trial.context_bytes).max()?))
    }
}
