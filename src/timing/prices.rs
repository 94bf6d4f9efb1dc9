//! The time of an op on a GPU, from the most similar samples of a calibration.
//!
//! A sample tells how many times longer than its roofline it took. That factor changes slowly with the sizes, so it is
//! averaged over the neighbours of an op, and the op's own roofline supplies the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use serde::Deserialize;

use super::op::Op;
use super::rates::Rates;
use super::work::{self, TRANSFER, Work};
use crate::host::gpus::calibration::Calibration;
use crate::host::gpus::{self, GpuModel};

const NEIGHBOURS: usize = 8;
/// Below this distance a sample's weight hardly rises, so that one noisy sample cannot decide a price.
const NEAR: f64 = 0.4;
/// What a difference in the first trait adds to the square of a distance. Each later trait adds less by a factor.
const FIRST_TRAIT_DISTANCE: f64 = 40.0;
const TRAIT_FACTOR: f64 = 0.55;
/// How much the logarithm of the roofline's time counts in a distance.
const DURATION_WEIGHT: f64 = 0.6;
/// The first of these that has samples stands in for work that has none. `_foreach_mul` does so only for an optimizer's.
const SUBSTITUTES: [&str; 3] = ["_foreach_mul", "mul", "fill"];

/// By what a price is multiplied at the low end of a range, in the estimate, and at the high end.
const OF_MEASURED_GPU: [f64; 3] = [0.77, 1.0, 1.2];
const OF_SCALED_GPU: [f64; 3] = [0.7, 1.0, 1.6];

/// What an op takes, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Price {
    pub on_gpu: f64,
    /// The part of that which comes from the samples of another op.
    pub by_substitute: f64,
    pub on_host: f64,
}

/// The prices of ops on one GPU.
pub(crate) struct Prices {
    samples: Arc<Samples>,
    /// `None` if the samples are of this very GPU.
    scaled_to: Option<Rates>,
    pub(super) link_bytes_per_second: Option<f64>,
}

pub(super) struct Samples {
    /// The name of their GPU.
    gpu: String,
    rates: Rates,
    host_seconds_for_op: f64,
    /// By family, and then by traits.
    families: HashMap<String, BTreeMap<Vec<u8>, Vec<Sample>>>,
}

struct Sample {
    position: Vec<f64>,
    /// Its time over its roofline's.
    slowness: f64,
    /// What the host took beyond its time for any op.
    host_seconds_for_tensor: f64,
}

/// A line of a calibration.
#[derive(Deserialize)]
struct Measurement {
    op: Op,
    nanoseconds: f64,
    host_nanoseconds: f64,
}

impl Prices {
    /// `None` for a GPU of which only the size is known. Fails if the user's calibration cannot be read.
    pub fn of(gpu: &GpuModel) -> Result<Option<Self>, String> {
        static READ: Mutex<Vec<Arc<Samples>>> = Mutex::new(Vec::new());

        let (own, rates) = (Calibration::of(&gpu.name), Rates::of(gpu));
        let scaled_to = rates.filter(|_| own.is_none());
        let Some(calibration) = own.or_else(|| rates.map(|_| Calibration::reference())) else { return Ok(None) };
        let mut read = READ.lock().expect("reading does not panic");
        if !read.iter().any(|samples| samples.gpu == calibration.name) {
            read.push(Arc::new(Samples::of(calibration, calibration.samples()?)));
        }
        let samples = read.iter().find(|samples| samples.gpu == calibration.name).expect("it was just added").clone();
        Ok(Some(Self { samples, scaled_to, link_bytes_per_second: rates.map(|rates| rates.link_bytes) }))
    }

    /// `None` for a GPU of which no data sheet is known.
    pub(super) fn from_samples(samples: Arc<Samples>, gpu: &GpuModel) -> Option<Self> {
        let scaled_to = Some(Rates::of(gpu)?).filter(|_| gpu.name != samples.gpu);
        Some(Self { samples, scaled_to, link_bytes_per_second: None })
    }

    pub(super) fn factors(&self) -> [f64; 3] {
        if self.scaled_to.is_some() { OF_SCALED_GPU } else { OF_MEASURED_GPU }
    }

    /// The GPU whose measurements the data sheets have scaled. `None` if this one was measured itself.
    pub fn scaled_from(&self) -> Option<&str> {
        self.scaled_to.map(|_| self.samples.gpu.as_str())
    }

    pub(super) fn of_op(&self, op: &Op) -> Price {
        self.of_work(work::of(op))
    }

    pub(super) fn of_work(&self, parts: impl IntoIterator<Item = Work>) -> Price {
        let mut price = Price::default();
        for work in parts {
            let own = self.samples.price(&work);
            let factor = match self.scaled_to.filter(|_| work.family != TRANSFER) {
                Some(rates) => self.samples.rates.carried_to(&rates, &work, own.on_gpu) / own.on_gpu,
                None => 1.0,
            };
            price.on_gpu += own.on_gpu * factor;
            price.by_substitute += own.by_substitute * factor;
            price.on_host += own.on_host;
        }
        Price { on_host: price.on_host + self.samples.host_seconds_for_op, ..price }
    }
}

impl Samples {
    fn of(calibration: &Calibration, measurements: Vec<Measurement>) -> Self {
        let mut samples = Self::new(&calibration.name, calibration.header.host_nanoseconds_for_op / 1e9);
        for Measurement { op, nanoseconds, host_nanoseconds } in measurements {
            if let Ok([work]) = <[Work; 1]>::try_from(work::of(&op)) {
                samples.add(work, nanoseconds, host_nanoseconds);
            }
        }
        samples
    }

    pub fn new(gpu: &str, host_seconds_for_op: f64) -> Self {
        // Any GPU's rates would do to compare ops of different sizes. Only scaling needs the right ones.
        let rates_of = |name: &str| Rates::of(&gpus::find(name).ok()?);
        let rates = rates_of(gpu).or_else(|| rates_of(&Calibration::reference().name));
        let rates = rates.expect("rates.csv has the GPUs that we have calibrated");
        Self { gpu: gpu.into(), rates, host_seconds_for_op, families: HashMap::new() }
    }

    pub fn add(&mut self, work: Work, nanoseconds: f64, host_nanoseconds: f64) {
        let sample = Sample {
            position: self.position_of(&work),
            slowness: nanoseconds.max(1.0) / 1e9 / self.rates.least_seconds(&work),
            host_seconds_for_tensor: (host_nanoseconds / 1e9 - self.host_seconds_for_op).max(0.0)
                / (1.0 + work.further_tensors),
        };
        self.families.entry(work.family).or_default().entry(work.traits).or_default().push(sample);
    }

    fn position_of(&self, work: &Work) -> Vec<f64> {
        [&[DURATION_WEIGHT * self.rates.least_seconds(work).ln()], &work.position[..]].concat()
    }

    fn price(&self, work: &Work) -> Price {
        let is_measured = self.families.contains_key(&work.family);
        let mut substitutes = SUBSTITUTES.into_iter().skip(usize::from(work.further_tensors == 0.0));
        let substitute = substitutes.find(|name| self.families.contains_key(*name)).unwrap_or_default();
        let family = if is_measured { &work.family } else { substitute };
        let mut neighbours = self.neighbours(family, work);
        let weight = |squared_distance: f64| (squared_distance + NEAR * NEAR).powi(-2);
        let total_weight: f64 = neighbours.iter().map(|&(distance, _)| weight(distance)).sum();
        let slowness: f64 =
            neighbours.iter().map(|&(distance, it)| it.slowness * weight(distance) / total_weight).sum();
        let on_gpu = self.rates.least_seconds(work) * slowness;

        // One launch in many takes far longer. A copy that blocks has waited for the GPU, which the clocks count.
        neighbours.sort_by(|(_, a), (_, b)| a.host_seconds_for_tensor.total_cmp(&b.host_seconds_for_tensor));
        let typical = neighbours.get(neighbours.len() / 2).filter(|_| work.family != TRANSFER);
        let on_host = typical.map_or(0.0, |(_, it)| it.host_seconds_for_tensor * (1.0 + work.further_tensors));
        Price { on_gpu, by_substitute: if is_measured { 0.0 } else { on_gpu }, on_host }
    }

    /// The nearest samples, each with the square of its distance.
    fn neighbours(&self, family: &str, work: &Work) -> Vec<(f64, &Sample)> {
        let distance_of = |traits: &[u8]| {
            let differing = (0..).zip(traits.iter().zip(&work.traits)).filter(|(_, (a, b))| a != b);
            differing.map(|(index, _)| FIRST_TRAIT_DISTANCE * TRAIT_FACTOR.powi(index)).sum::<f64>()
        };
        let groups = self.families.get(family).into_iter().flatten();
        let mut groups: Vec<_> = groups.map(|(traits, samples)| (distance_of(traits), samples)).collect();
        groups.sort_by(|a, b| a.0.total_cmp(&b.0));

        let (position, mut nearest) = (self.position_of(work), Vec::<(f64, &Sample)>::new());
        for (least_distance, samples) in groups {
            if nearest.get(NEIGHBOURS - 1).is_some_and(|&(farthest, _)| farthest <= least_distance) {
                break;
            }
            for sample in samples {
                let squares = position.iter().zip(&sample.position).map(|(a, b)| (a - b) * (a - b));
                let distance = least_distance + squares.sum::<f64>();
                let rank = nearest.partition_point(|&(other, _)| other <= distance);
                if rank < NEIGHBOURS {
                    nearest.insert(rank, (distance, sample));
                    nearest.truncate(NEIGHBOURS);
                }
            }
        }
        nearest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step is a sum of ops, so errors that cancel matter little, and a bias matters most.
    #[test]
    fn samples_that_are_held_out_are_predicted_without_bias() {
        let calibration = Calibration::reference();
        let all = (0..).zip(calibration.samples::<Measurement>().unwrap());
        let (held_out, kept): (Vec<_>, Vec<_>) = all.partition(|(index, _)| index / 8 % 10 == 0);
        let samples = Arc::new(Samples::of(calibration, kept.into_iter().map(|(_, it)| it).collect()));
        let prices = Prices { samples, scaled_to: None, link_bytes_per_second: None };
        let long = held_out.iter().map(|(_, it)| it).filter(|it| it.nanoseconds > 30e3);
        let ratios: Vec<_> = long.map(|it| prices.of_op(&it.op).on_gpu * 1e9 / it.nanoseconds).collect();
        let share = |holds: fn(&&f64) -> bool| ratios.iter().filter(holds).count() as f64 / ratios.len() as f64;
        assert!((0.4..0.6).contains(&share(|ratio| **ratio > 1.0)));
        assert!(share(|ratio| (0.85..1.15).contains(*ratio)) > 0.6);
    }
}
