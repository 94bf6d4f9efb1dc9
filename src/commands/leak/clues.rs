//! What the hook knows of a script beyond the four metrics. It finds one leak that they miss, and explains three kinds
//! of growth that are no leak. A built-in model has no such clues.

#[cfg(test)]
mod tests;

use serde::Serialize;
use sweep_engine::Target;
use sweep_engine::inspection::leak::Reading;

use super::growth::{after_warm_up, sustained_rate};
use super::metric::Metric;
use crate::script::{HostRequests, LeakClues};

/// A script may keep this many one-number tensors a step. On a GPU they take 512 bytes each.
const MAX_SCALARS_PER_STEP: u64 = 32;

/// A harmless cause of steady growth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    /// The script keeps a few numbers from each step, as `history.append(loss.detach())` does.
    Scalars,
    /// Memory that was allocated earlier becomes resident as it is first written, as a replay buffer does.
    Preallocated,
    /// Libraries keep a plan, and a GPU's allocator a segment, for each shape that they have not seen before.
    NewShapes,
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Scalars, Self::Preallocated, Self::NewShapes];

    /// The series without the growth that this cause accounts for. It is `None` if the cause does not apply.
    pub fn remove_from(self, metric: Metric, values: &[u64], clues: &[LeakClues]) -> Option<Vec<u64>> {
        if clues.len() != values.len() {
            return None;
        }
        match (self, metric) {
            (Self::Scalars, Metric::Allocated) => without_scalars(values, clues),
            (Self::Preallocated, Metric::Host) => without_preallocated(values, clues),
            (Self::NewShapes, Metric::Host) => Some(without_gains(values, clues.iter().map(|step| step.plan_bytes))),
            (Self::NewShapes, Metric::Reserved | Metric::DeviceFree) => {
                let allowances = clues.iter().map(|step| if step.has_new_shapes { u64::MAX } else { 0 });
                Some(without_gains(values, allowances))
            }
            _ => None,
        }
    }
}

fn without_scalars(values: &[u64], clues: &[LeakClues]) -> Option<Vec<u64>> {
    let counts: Vec<_> = clues.iter().map(|step| step.scalars).collect();
    let scalars_per_step = sustained_rate(after_warm_up(&counts), 0)?;
    let others = values.iter().zip(clues).map(|(bytes, step)| bytes.saturating_sub(step.scalar_bytes));
    (scalars_per_step <= MAX_SCALARS_PER_STEP).then(|| others.collect())
}

/// After the warm-up, resident memory counts only as far as the process has also asked for more. It asks either malloc
/// and Python's pools, or the kernel directly.
fn without_preallocated(resident: &[u64], clues: &[LeakClues]) -> Option<Vec<u64>> {
    let requests = clues.iter().map(|step| step.host_requests).collect::<Option<Vec<_>>>()?;
    let baseline = resident.len() - after_warm_up(resident).len();
    let (first_resident, first) = (*resident.get(baseline)?, requests[baseline]);
    let in_heaps = |requests: &HostRequests| requests.heap_bytes + requests.small_object_bytes;

    let mut counted = resident.to_vec();
    for (bytes, now) in counted.iter_mut().zip(&requests).skip(baseline) {
        let requested_gain = (in_heaps(now) - in_heaps(&first)).max(now.mapped_bytes - first.mapped_bytes);
        *bytes = (*bytes).min(first_resident.saturating_add_signed(requested_gain));
    }
    Some(counted)
}

/// Takes each step's gain out of the series, up to that step's allowance.
fn without_gains(values: &[u64], allowances: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut removed = 0;
    let mut previous = values.first().copied().unwrap_or(0);
    let mut rest = Vec::new();
    for (&value, allowance) in values.iter().zip(allowances) {
        removed += value.saturating_sub(previous).min(allowance);
        previous = value;
        rest.push(value.saturating_sub(removed));
    }
    rest
}

/// Autograd graphs that outlive their step and pile up, as those of `total += loss` do.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct KeptGraphs {
    /// How many graphs of earlier steps were alive after the last step.
    pub count: u64,
    /// The line that made the tensor through which they are kept.
    pub line: Option<String>,
    /// The growth of the host's heap outside tensors. It is `None` if that was not read, or if caches were filling too.
    pub bytes_per_step: Option<u64>,
}

impl KeptGraphs {
    /// `None` unless their number grows by the same rules as memory does.
    pub fn find(readings: &[Reading], clues: &[LeakClues], target: Target) -> Option<Self> {
        let counts: Vec<_> = clues.iter().map(|step| step.kept_graphs).collect();
        sustained_rate(after_warm_up(&counts), 0)?;
        let last = clues.last()?;
        let bytes_per_step = heap_rate(after_warm_up(readings), after_warm_up(clues), target);
        Some(Self { count: last.kept_graphs, line: last.kept_graph_line.clone(), bytes_per_step })
    }
}

/// A small graph takes too little for resident memory to show, but malloc counts it to the byte.
fn heap_rate(readings: &[Reading], clues: &[LeakClues], target: Target) -> Option<u64> {
    let [first, later @ ..] = clues else { return None };
    if later.iter().any(|step| step.plan_bytes > 0) {
        return None;
    }
    let outside_tensors = |reading: &Reading, step: &LeakClues| {
        let tensor_bytes = if target == Target::Cpu { reading.allocated_bytes? } else { 0 };
        step.host_requests?.heap_bytes.checked_sub_unsigned(tensor_bytes)
    };
    let gain = outside_tensors(readings.last()?, later.last()?)? - outside_tensors(readings.first()?, first)?;
    let rate = u64::try_from(gain).ok()? / later.len() as u64;
    (rate > 0).then_some(rate)
}
