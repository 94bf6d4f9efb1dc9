//! How fast each GPU is by its data sheet, and what a time on one GPU becomes on another.
//!
//! rates.csv has the dense rates with sums in f32, the share of those that large products sustain under the GPU's power
//! limit, and the bus bandwidth that NCCL reaches within a node. The last two are approximate.

use super::work::{Arithmetic, Work};
use crate::host::gpus::{self, GpuModel};

/// The share of the data sheet's bandwidth that a large copy reaches.
const REACHED_BANDWIDTH: f64 = 0.9;
/// The shortest kernel, with the gap before the next.
pub(super) const KERNEL_SECONDS: f64 = 2e-6;

/// All are for each second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rates {
    /// Operations, in the order of [`Arithmetic`].
    operations: [f64; 3],
    memory_bytes: f64,
    /// Those of all multiprocessors together.
    cycles: f64,
    pub link_bytes: f64,
}

impl Rates {
    /// A MIG slice has a share of its GPU's multiprocessors, and as large a share of the bandwidth as of the cache.
    pub fn of(gpu: &GpuModel) -> Option<Self> {
        let model = gpu.name.split('-').next()?;
        let is_own = |row: &&str| row.split(',').next() == Some(&gpu.name);
        let is_whole = |row: &&str| gpu.is_slice() && row.split(['-', ',']).next() == Some(model);
        let rows = || include_str!("rates.csv").lines();
        let (name, figures) = rows().find(is_own).or_else(|| rows().find(is_whole))?.split_once(',')?;
        let figures: Vec<f64> = figures.split(',').map(|figure| figure.parse().expect("it is a number")).collect();
        let [half, tf32, single, sustained_percent, memory, clock, link] = figures.try_into().ok()?;
        let whole = gpus::find(name).ok()?.chip;
        let share = f64::from(gpu.chip.multiprocessors) / f64::from(whole.multiprocessors);
        let memory_share = if gpu.is_slice() { gpu.chip.l2_bytes as f64 / whole.l2_bytes as f64 } else { 1.0 };
        Some(Self {
            operations: [half, tf32, single].map(|tflops| tflops * 1e10 * sustained_percent * share),
            memory_bytes: memory * 1e9 * REACHED_BANDWIDTH * memory_share,
            cycles: f64::from(gpu.chip.multiprocessors) * clock * 1e6,
            link_bytes: link * 1e9,
        })
    }

    /// The time of the work if nothing but arithmetic or bandwidth held it up.
    fn roofline_seconds(&self, work: &Work) -> f64 {
        let of = |arithmetic: Arithmetic| self.operations[arithmetic as usize];
        (work.operations / of(work.arithmetic)).max(work.bytes / self.memory_bytes)
    }

    pub fn least_seconds(&self, work: &Work) -> f64 {
        KERNEL_SECONDS * (1.0 + work.further_kernels) + self.roofline_seconds(work)
    }

    /// What takes `seconds` at these rates takes this long at the `other`.
    ///
    /// A kernel that is slower than its roofline is held up by instructions, whose rate goes with the multiprocessors
    /// and their clock. The two overlap in part, so they are added as the sides of a right triangle.
    pub fn carried_to(&self, other: &Self, work: &Work, seconds: f64) -> f64 {
        let launching = (KERNEL_SECONDS * (1.0 + work.further_kernels)).min(seconds);
        let (running, roofline) = (seconds - launching, self.roofline_seconds(work));
        let bounded = running.min(roofline);
        let issuing = (running.powi(2) - bounded.powi(2)).sqrt() * self.cycles / other.cycles;
        let speed_up = if roofline > 0.0 { other.roofline_seconds(work) / roofline } else { 1.0 };
        launching + issuing.hypot(bounded * speed_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates(name: &str) -> Rates {
        Rates::of(&gpus::find(name).unwrap()).unwrap()
    }

    #[test]
    fn every_known_gpu_has_rates_and_one_of_which_only_the_size_is_known_has_none() {
        for gpu in gpus::all() {
            assert!(Rates::of(&gpu).is_some(), "{}", gpu.name);
        }
        assert_eq!(Rates::of(&GpuModel::of_size(1 << 30)), None);
        assert_eq!(rates("h100-3g.40gb").memory_bytes, rates("h100-80gb").memory_bytes / 2.0);
    }

    #[test]
    fn more_bandwidth_helps_only_a_kernel_that_bandwidth_holds_up() {
        let (h100, h200, copy) = (rates("h100-80gb"), rates("h200"), Work { bytes: 3e9, ..Work::default() });
        let gain = |seconds: f64| seconds / h100.carried_to(&h200, &copy, seconds);
        assert!((gain(h100.least_seconds(&copy)) - 4800.0 / 3350.0).abs() < 0.01);
        assert!((gain(20.0 * h100.least_seconds(&copy)) - 1.0).abs() < 0.01);
    }
}
