//! A cell: the time and the memory that one variant takes at one size.

use serde::Serialize;
use sweep_engine::inspection::passes::{self, Passed};

use super::numbers::show_time;
use crate::config::vary::Variant;
use crate::host::size::show;
use crate::runner::placement::Placement;
use crate::trial::Status;
use crate::trial::statistics::{median, quantile};
use crate::worker::InspectionResult;

/// A figure that could not be obtained is `None`.
#[derive(Debug, Serialize)]
pub(super) struct Cell {
    pub variant: Variant,
    pub batch: usize,
    pub status: Status,
    /// How many repeats were timed.
    pub repeats: Option<usize>,
    pub forward: PassCost,
    pub backward: PassCost,
    pub resting_bytes: Option<u64>,
    /// The time of both passes together, divided by that of the fastest cell at this size.
    pub time_ratio: Option<f64>,
    /// The higher of the two passes' peaks, divided by that of the smallest cell at this size.
    pub peak_ratio: Option<f64>,
    pub loss: Option<f64>,
    pub message: Option<String>,
}

/// The cost of the forward pass or of the backward pass.
#[derive(Debug, Serialize)]
pub(super) struct PassCost {
    /// The median of the repeats.
    pub seconds: Option<f64>,
    /// Half the distance between the quartiles. It is `None` for a single repeat.
    pub spread_seconds: Option<f64>,
    pub min_seconds: Option<f64>,
    pub max_seconds: Option<f64>,
    pub peak_bytes: Option<u64>,
}

impl From<passes::Pass> for PassCost {
    fn from(passes::Pass { peak_bytes, seconds }: passes::Pass) -> Self {
        let quartiles = quantile(&seconds, 0.25).zip(quantile(&seconds, 0.75)).filter(|_| seconds.len() > 1);
        Self {
            seconds: median(&seconds),
            spread_seconds: quartiles.map(|(lower, upper)| (upper - lower) / 2.0),
            min_seconds: seconds.iter().copied().reduce(f64::min),
            max_seconds: seconds.iter().copied().reduce(f64::max),
            peak_bytes,
        }
    }
}

impl Cell {
    pub fn new(variant: Variant, batch: usize, result: InspectionResult<Passed>) -> Self {
        let InspectionResult { findings, failure, .. } = result;
        let repeats = findings.backward.seconds.len();
        let (status, message) = failure.unzip();
        Self {
            variant,
            batch,
            status: status.unwrap_or(Status::Ok),
            repeats: (repeats > 0).then_some(repeats),
            forward: findings.forward.into(),
            backward: findings.backward.into(),
            resting_bytes: findings.resting_bytes,
            time_ratio: None,
            peak_ratio: None,
            loss: findings.loss,
            message,
        }
    }

    /// An estimate ignores the memory limit while it runs, so the limit is applied afterwards, as in a sweep.
    pub fn fail_if_estimate_is_over_limit(&mut self, placement: &Placement) {
        let Some(peak_bytes) = self.peak_bytes() else { return };
        let estimate = placement.estimate_of(0, Some(peak_bytes)).under(placement.limit_bytes.unwrap_or(u64::MAX));
        if !estimate.passed() {
            (self.status, self.message) = (estimate.status, estimate.message);
        }
    }

    /// The time of both passes together. `None` unless the cell succeeded.
    pub fn seconds(&self) -> Option<f64> {
        let seconds = self.forward.seconds? + self.backward.seconds?;
        (self.status == Status::Ok).then_some(seconds)
    }

    /// The higher of the two passes' peaks. `None` unless the cell succeeded.
    pub fn peak_bytes(&self) -> Option<u64> {
        let peak_bytes = self.forward.peak_bytes?.max(self.backward.peak_bytes?);
        (self.status == Status::Ok).then_some(peak_bytes)
    }

    /// The cell's figures, or else its status, for the progress log.
    pub fn summary(&self) -> String {
        match (self.forward.seconds, self.backward.seconds, self.peak_bytes()) {
            (Some(forward), Some(backward), Some(peak)) => {
                format!("forward {}, backward {}, peak {}", show_time(forward), show_time(backward), show(peak))
            }
            (Some(forward), Some(backward), None) if self.status == Status::Ok => {
                format!("forward {}, backward {}", show_time(forward), show_time(backward))
            }
            _ => self.status.label().into(),
        }
    }
}

/// Sets the time ratio and the peak ratio of each of the cells of one size.
pub(super) fn set_ratios(cells: &mut [Cell]) {
    let fastest = cells.iter().filter_map(Cell::seconds).fold(f64::INFINITY, f64::min);
    let smallest = cells.iter().filter_map(Cell::peak_bytes).min();
    for cell in cells {
        cell.time_ratio = cell.seconds().map(|seconds| seconds / fastest);
        cell.peak_ratio = cell.peak_bytes().zip(smallest).map(|(peak, smallest)| peak as f64 / smallest as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(seconds: &[f64]) -> (Option<f64>, Option<f64>) {
        let pass = PassCost::from(passes::Pass { peak_bytes: None, seconds: seconds.into() });
        (pass.seconds, pass.spread_seconds)
    }

    #[test]
    fn one_slow_repeat_moves_neither_the_median_nor_the_spread() {
        assert_eq!(timed(&[900.0, 2.0, 3.0, 1.0, 4.0]), (Some(3.0), Some(1.0)));
        assert_eq!(timed(&[4.0, 2.0]), (Some(3.0), Some(0.5)));
        assert_eq!(timed(&[4.0]), (Some(4.0), None));
        assert_eq!(timed(&[]), (None, None));
    }
}
