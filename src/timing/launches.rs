//! The time of a built-in model's step, from its launches and from those that cuda/examples/sample_launches.rs timed.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, LazyLock};

use flate2::bufread::GzDecoder;
use itertools::Itertools;
use sweep_engine::{KernelTime, LaunchWork, Precision};

use super::prices::{Prices, Samples};
use super::rates::KERNEL_SECONDS;
use super::record::{Bound, Time};
use super::work::{Arithmetic, Work};
use crate::host::gpus::GpuModel;

const SAMPLED_GPU: &str = "h100-80gb";
/// What the shortest launch adds to a step, which is a CUDA graph on two streams.
const LAUNCH_SECONDS: f64 = KERNEL_SECONDS / 2.0;
/// Launches that share no memory run side by side. This saved 0 to 10% of the 26 steps it is fitted to.
const NOT_OVERLAPPED: f64 = 0.96;
/// How much the logarithm of each of a launch's sizes counts in its distance from a sample.
const SIZE_WEIGHT: f64 = 0.5;

static SAMPLED: LazyLock<Sampled> = LazyLock::new(|| {
    let text = io::read_to_string(GzDecoder::new(&include_bytes!("launches.jsonl.gz")[..])).expect("it is built in");
    let times: Vec<KernelTime> = text.lines().map(|line| serde_json::from_str(line).expect("it is built in")).collect();
    let mut samples = Samples::new(SAMPLED_GPU, 0.0);
    times.iter().for_each(|time| samples.add(work_of(&time.work), time.nanoseconds as f64, 0.0));
    let shortest = times.iter().map(|time| time.nanoseconds).sorted().nth(times.len() / 100).unwrap_or(0);
    Sampled { samples: Arc::new(samples), latency_seconds: shortest as f64 / 1e9 }
});

struct Sampled {
    samples: Arc<Samples>,
    /// What even the shortest launches take between two events: all but one in a hundred take longer.
    latency_seconds: f64,
}

impl Prices {
    /// Those of the engine's kernels. `None` for a GPU of which no data sheet is known.
    pub fn of_launches(gpu: &GpuModel) -> Option<Self> {
        Self::from_samples(SAMPLED.samples.clone(), gpu)
    }

    pub fn time_of_launches(&self, launches: &[LaunchWork]) -> Time {
        let mut known = HashMap::new();
        let price =
            |launch| (self.of_work([work_of(launch)]).on_gpu - SAMPLED.latency_seconds).max(0.0) + LAUNCH_SECONDS;
        let in_turn: f64 = launches.iter().map(|it| *known.entry(it).or_insert_with(|| price(it))).sum();
        let seconds = NOT_OVERLAPPED * in_turn;
        let [low, _, high] = self.factors().map(|factor| factor * seconds);
        Time { seconds, range: [low, high], bound: Bound::Gpu, workers_needed: None }
    }
}

fn work_of(launch: &LaunchWork) -> Work {
    let uses_tensor_cores = !launch.name.starts_with("scan");
    Work {
        family: launch.name.clone(),
        traits: vec![(launch.precision == Precision::F32).into(), launch.is_aligned.into()],
        position: launch.sizes.iter().map(|&size| SIZE_WEIGHT * (size.max(1) as f64).ln()).collect(),
        operations: launch.operations as f64,
        arithmetic: match launch.precision {
            Precision::F16 | Precision::Bf16 if uses_tensor_cores => Arithmetic::Half,
            _ => Arithmetic::Single,
        },
        bytes: launch.bytes as f64,
        ..Work::default()
    }
}
