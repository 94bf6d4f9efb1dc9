//! Turns the readings of one stage into a verdict. [`super::growth`] has the rules for a single series.
//!
//! 1. Each metric is judged on its own, from the narrowest to the widest.
//! 2. A wider metric includes the narrower ones, so one leak shows on several. A wider metric is reported too only if
//!    it grows more than twice as fast, which points to a second leak.
//! 3. In a GPU run the host's memory includes none of the GPU's, so its growth is always reported.
//! 4. On a GPU that other processes use, a fall in free memory may be theirs, so it is never called a leak.
//! 5. A run that ran out of memory may be too short for the usual rules, so growth in its last two steps is enough.
//! 6. In a script, growth that goes away when a harmless [`Cause`] is taken out is noted, and is not a leak.
//! 7. A script whose autograd graphs pile up leaks on the host, even if that is too little for resident memory to show.
//!
//! For example, suppose that tensors leak 8 MiB a step on a GPU. Reserved memory then grows, and free memory falls, by
//! about 8 MiB a step too, and only the allocated memory is reported. If free memory falls by 20 MiB a step, something
//! outside the allocator leaks as well, and both are reported.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;
use sweep_engine::Target;
use sweep_engine::inspection::leak::{Reading, Readings};

use super::clues::{Cause, KeptGraphs};
use super::growth::{after_warm_up, final_rate, find_rises, sustained_rate};
use super::metric::Metric;
use crate::script::LeakClues;
use crate::trial::Status;

/// A verdict takes two steps to warm up and two to judge.
pub(super) const MIN_STEPS: usize = 4;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Verdict {
    /// `None` if the run failed or ended early, and showed no leak until then.
    pub leaks: Option<bool>,
    /// The metrics that grow, narrowest first. A metric that only repeats a narrower one's growth is left out.
    pub growth: Vec<Growth>,
    /// The source lines whose tensors pile up, the fastest first.
    pub lines: Vec<LeakingLine>,
    /// The bytes that were taken after the warm-up and never given back. It is set only if they are not a leak.
    pub unsteady_gain: Option<(Metric, u64)>,
    pub kept_graphs: Option<KeptGraphs>,
    pub harmless_growth: Vec<HarmlessGrowth>,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct HarmlessGrowth {
    #[serde(rename = "meter")]
    pub metric: Metric,
    pub bytes_per_step: u64,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Growth {
    #[serde(rename = "meter")]
    pub metric: Metric,
    pub bytes_per_step: u64,
    /// This is counted from the last step that finished.
    pub steps_until_full: Option<u64>,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct LeakingLine {
    /// The line, as `file:number`.
    pub line: String,
    pub bytes_per_step: u64,
    pub modules: Vec<String>,
}

impl Verdict {
    /// `limit_bytes` is the most that the allocator can have.
    pub fn from_readings(
        readings: &Readings,
        clues: &[LeakClues],
        status: Status,
        target: Target,
        limit_bytes: Option<u64>,
        is_gpu_shared: bool,
    ) -> Self {
        let out_of_memory = matches!(status, Status::Oom | Status::HostOom);
        let detector = LeakDetector { readings, clues, target, limit_bytes, is_gpu_shared, out_of_memory };
        let (growth, harmless_growth) = detector.growing_metrics();
        let lines = growth.first().map(|narrowest| detector.leaking_lines(narrowest.metric)).unwrap_or_default();
        let mut verdict = Self { growth, lines, harmless_growth, ..Self::default() };
        if let Some(graphs) = KeptGraphs::find(&readings.steps, clues, target) {
            verdict.add_kept_graphs(graphs, &detector);
        }

        if !verdict.growth.is_empty() || verdict.kept_graphs.is_some() {
            verdict.leaks = Some(true);
        } else if status == Status::Ok && readings.steps.len() >= MIN_STEPS {
            verdict.leaks = Some(false);
            verdict.unsteady_gain = detector.unsteady_gain().filter(|_| verdict.harmless_growth.is_empty());
        }
        verdict
    }

    /// Applies rule 7. The graphs' line leads the others unless tensors leak too.
    fn add_kept_graphs(&mut self, graphs: KeptGraphs, detector: &LeakDetector) {
        if let Some(bytes_per_step) = graphs.bytes_per_step {
            let has_host = self.growth.iter().any(|growth| growth.metric == Metric::Host);
            let narrower_rates = self.growth.iter().map(|growth| growth.bytes_per_step);
            if !has_host && detector.is_a_further_leak(Metric::Host, bytes_per_step, narrower_rates) {
                self.growth.push(detector.growth(Metric::Host, bytes_per_step));
            }
            if let (Some(line), Some(Metric::Host)) = (&graphs.line, self.narrowest_growing_metric()) {
                self.lines.retain(|other| other.line != *line);
                self.lines.insert(0, LeakingLine { line: line.clone(), bytes_per_step, modules: Vec::new() });
            }
        }
        self.kept_graphs = Some(graphs);
    }

    /// The rate of the narrowest metric that grows. It is 0 if nothing leaks, and `None` if there is no verdict or if
    /// only kept graphs leak, whose size is not known.
    pub fn bytes_per_step(&self) -> Option<u64> {
        if self.leaks? { self.growth.first().map(|growth| growth.bytes_per_step) } else { Some(0) }
    }

    pub fn narrowest_growing_metric(&self) -> Option<Metric> {
        let of_kept_graphs = self.kept_graphs.is_some().then_some(Metric::Host);
        self.growth.first().map(|growth| growth.metric).or(of_kept_graphs)
    }

    pub fn steps_until_full(&self) -> Option<u64> {
        self.growth.iter().filter_map(|growth| growth.steps_until_full).min()
    }

    pub fn worst_line(&self) -> Option<&str> {
        let of_kept_graphs = self.kept_graphs.as_ref().and_then(|graphs| graphs.line.as_deref());
        self.lines.first().map(|line| line.line.as_str()).or(of_kept_graphs)
    }
}

/// The bytes that `line` has allocated and that are still alive.
fn held_by_line(reading: &Reading, line: &str) -> u64 {
    reading.lines.get(line).copied().unwrap_or(0)
}

struct LeakDetector<'a> {
    readings: &'a Readings,
    clues: &'a [LeakClues],
    target: Target,
    limit_bytes: Option<u64>,
    is_gpu_shared: bool,
    out_of_memory: bool,
}

impl LeakDetector<'_> {
    /// Applies rules 1 to 6. Returns the leaks, and the growth that has a harmless cause.
    fn growing_metrics(&self) -> (Vec<Growth>, Vec<HarmlessGrowth>) {
        let mut leaks: Vec<Growth> = Vec::new();
        let mut harmless: Vec<HarmlessGrowth> = Vec::new();
        for metric in Metric::ALL {
            if self.is_gpu_shared && metric == Metric::DeviceFree {
                continue;
            }
            let Some(values) = metric.usage_series(&self.readings.steps) else { continue };
            let Some(bytes_per_step) = self.leak_rate(metric, &values) else { continue };

            let leak_rates = leaks.iter().map(|growth| growth.bytes_per_step);
            let narrower_rates = leak_rates.chain(harmless.iter().map(|growth| growth.bytes_per_step));
            if !self.is_a_further_leak(metric, bytes_per_step, narrower_rates) {
                continue;
            }
            match self.rate_without_harmless_causes(metric, values, bytes_per_step) {
                Ok(bytes_per_step) => leaks.push(self.growth(metric, bytes_per_step)),
                Err(cause) => harmless.push(HarmlessGrowth { metric, bytes_per_step, cause }),
            }
        }
        (leaks, harmless)
    }

    /// Applies rules 2 and 3.
    fn is_a_further_leak(&self, metric: Metric, rate: u64, mut narrower_rates: impl Iterator<Item = u64>) -> bool {
        let is_separate_memory = metric == Metric::Host && self.target == Target::Cuda;
        is_separate_memory || narrower_rates.all(|narrower| rate / 2 > narrower)
    }

    /// Takes the causes out of a growing series one after another. The error is the one after which no leak is left.
    fn rate_without_harmless_causes(&self, metric: Metric, mut values: Vec<u64>, mut rate: u64) -> Result<u64, Cause> {
        for cause in Cause::ALL {
            let Some(rest) = cause.remove_from(metric, &values, self.clues) else { continue };
            let rest_rate = self.leak_rate(metric, &rest).ok_or(cause)?;
            // Scalars do pile up beside a leak, and what is allowed for new shapes is a bound and not a measurement.
            if cause == Cause::Preallocated {
                rate = rest_rate;
            }
            values = rest;
        }
        Ok(rate)
    }

    fn growth(&self, metric: Metric, bytes_per_step: u64) -> Growth {
        Growth { metric, bytes_per_step, steps_until_full: self.headroom(metric).map(|bytes| bytes / bytes_per_step) }
    }

    /// The bytes that a series leaks in a step, if it leaks. `values` has every step, including the warm-up.
    fn leak_rate(&self, metric: Metric, values: &[u64]) -> Option<u64> {
        let noise_floor = metric.noise_floor(self.readings.threads);
        let mut rate = sustained_rate(after_warm_up(values), noise_floor);
        if rate.is_none() && self.last_steps_are_enough(metric, values.len()) {
            rate = final_rate(values, noise_floor);
        }
        rate.filter(|&rate| rate >= metric.min_leak_rate())
    }

    /// Whether rule 5 applies. Caches and the host's memory grow in the first steps of any run, so only allocated
    /// memory is judged by a single gain, and the host's memory in a GPU run is never judged this way.
    fn last_steps_are_enough(&self, metric: Metric, steps: usize) -> bool {
        if !self.out_of_memory {
            return false;
        }
        match metric {
            Metric::Allocated => true,
            Metric::Host if self.target == Target::Cuda => false,
            _ => steps > 2,
        }
    }

    /// How many more bytes can leak on this metric before a step fails.
    fn headroom(&self, metric: Metric) -> Option<u64> {
        let last = self.readings.steps.last()?;
        let host_free = self.readings.host_free_bytes;
        let under_limit = self.headroom_under_limit(last);
        match metric {
            Metric::Host if self.target == Target::Cuda => host_free,
            _ if self.out_of_memory => Some(0),
            Metric::Allocated | Metric::Reserved => [under_limit, last.device_free_bytes].into_iter().flatten().min(),
            Metric::DeviceFree => last.device_free_bytes,
            Metric::Host => host_free.or(under_limit),
        }
    }

    /// The limit less what the last step needed, by the best figure that there is for that.
    fn headroom_under_limit(&self, last: &Reading) -> Option<u64> {
        let resident = last.host_bytes.filter(|_| self.target == Target::Cpu);
        let needed = self.readings.peak_bytes.or(last.reserved_bytes).or(resident).or(last.allocated_bytes)?;
        Some(self.limit_bytes?.saturating_sub(needed))
    }

    /// The source lines whose live bytes leak by the same rules as allocated memory. If tensors leak but no line passes
    /// those rules, as when only some steps recorded lines, it gives the lines that hold more at the end.
    fn leaking_lines(&self, narrowest_growing: Metric) -> Vec<LeakingLine> {
        let mut lines = self.lines_with_rate(|line| self.line_leak_rate(line));
        if lines.is_empty() && narrowest_growing == Metric::Allocated {
            lines = self.lines_with_rate(|line| self.line_net_rate(line));
        }
        lines.sort_by_key(|line| Reverse(line.bytes_per_step));
        lines
    }

    /// Every recorded line for which `rate` gives more than 0 bytes a step.
    fn lines_with_rate(&self, rate: impl Fn(&str) -> Option<u64>) -> Vec<LeakingLine> {
        let recorded: BTreeSet<_> = self.readings.steps.iter().flat_map(|reading| reading.lines.keys()).collect();
        let mut lines = Vec::new();
        for line in recorded {
            if let Some(bytes_per_step @ 1..) = rate(line) {
                let modules = self.readings.modules.get(line).cloned().unwrap_or_default();
                lines.push(LeakingLine { line: line.clone(), bytes_per_step, modules });
            }
        }
        lines
    }

    /// `None` if the line does not leak, or if any step recorded no lines.
    fn line_leak_rate(&self, line: &str) -> Option<u64> {
        let steps = &self.readings.steps;
        if steps.iter().any(|reading| reading.lines.is_empty()) {
            return None;
        }
        let held: Vec<_> = steps.iter().map(|reading| held_by_line(reading, line)).collect();
        self.leak_rate(Metric::Allocated, &held)
    }

    /// The line's mean gain in a step, between the first and the last judged steps that recorded lines.
    fn line_net_rate(&self, line: &str) -> Option<u64> {
        let judged = after_warm_up(&self.readings.steps).iter().enumerate();
        let mut with_lines = judged.filter(|(_, reading)| !reading.lines.is_empty());
        let (first_index, first) = with_lines.next()?;
        let (last_index, last) = with_lines.next_back()?;
        let gain = held_by_line(last, line).checked_sub(held_by_line(first, line))?;
        Some(gain.div_ceil((last_index - first_index) as u64))
    }

    /// The narrowest metric that rose at all after the warm-up, and by how many bytes.
    fn unsteady_gain(&self) -> Option<(Metric, u64)> {
        let judged = after_warm_up(&self.readings.steps);
        Metric::ALL.into_iter().find_map(|metric| {
            let values = metric.usage_series(judged)?;
            let rises = find_rises(&values, metric.noise_floor(self.readings.threads));
            let gain: u64 = rises.iter().map(|rise| rise.bytes).sum();
            (gain > 0).then_some((metric, gain))
        })
    }
}
