//! Times single launches of the engine's kernels, from which sweep estimates a built-in model's step.
//!
//! The launches come from steps of models whose settings are drawn at random. It prints a line of JSON for each that
//! it keeps. To renew the samples, run it on an H100 and gzip its output into `src/timing/launches.jsonl.gz`.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use sweep_engine::{Hardware, Optimizer, Precision, TrialPlan, Workload, launches_of_step, time_kernels};
use sweep_models::{Distortion, DistortionVariant, Gpt, GuideMode, Loss, Segmentation, Wavelet, XNet2dConfig};

const DURATION: Duration = Duration::from_secs(60);
/// A step that moves more, or computes more, takes too much of that time.
const MOST_BYTES: usize = 300 << 30;
const MOST_OPERATIONS: usize = 4 << 40;
/// Of a kernel's different launches it keeps the first so many, and then one in so many, since every estimate reads them.
const ALL_KEPT: usize = 100;
const ONE_KEPT_IN: usize = 6;

struct Draws(Pcg64);

impl Draws {
    /// Each doubling is as likely as any other.
    fn size(&mut self, low: usize, high: usize) -> usize {
        self.0.random_range((low as f64).ln()..=(high as f64).ln()).exp().round() as usize
    }

    /// People mostly choose multiples of 8, 16 or 32.
    fn width(&mut self, low: usize, high: usize) -> usize {
        let step = self.one_of(&[4, 8, 16, 32, 32, 32, 32, 32]);
        self.size(low, high).next_multiple_of(step)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    fn segmentation(&mut self) -> (Box<dyn Workload>, usize) {
        let mut model = XNet2dConfig::new(self.one_of(&[1, 1, 1, 2, 4, 9, 21]));
        model.in_channels = self.one_of(&[1, 3, 3, 4]);
        model.stem_channels = self.one_of(&[16, 24, 24, 32, 48]);
        model.encoder_channels = [16, 32, 64, 96].map(|least| self.width(least, 4 * least)).into();
        model.decoder_channels = model.encoder_channels[..3].iter().rev().copied().collect();
        model.encoder_depths = vec![1; 4];
        model.global_ratio = self.one_of(&[1.0, 2.0, 2.0]);
        model.wavelet_type = self.one_of(&[Wavelet::Haar, Wavelet::Haar, Wavelet::Db2, Wavelet::Db3, Wavelet::Db4]);
        model.wavelet_level = self.one_of(&[1, 1, 2, 3]);
        model.use_global_branch_stage1 = self.0.random_ratio(1, 5);
        model.ssm_d_state = self.one_of(&[8, 16, 16, 16, 32]);
        model.guide_mode = self.one_of(&[GuideMode::Affine, GuideMode::Affine, GuideMode::Gate, GuideMode::None]);
        let is_plain = self.0.random_ratio(1, 20);
        model.ssm_backend = if is_plain { "plain" } else { "auto" }.into();
        let side = self.width(96, if is_plain { 192 } else { 768 });
        let loss = self.one_of(&[Loss::DiceCe, Loss::DiceCe, Loss::Ce, Loss::Focal]);
        let pixels = self.size(1 << 17, if is_plain { 1 << 19 } else { 1 << 24 });
        (Box::new(Segmentation { model, image_size: [side; 2], loss }), pixels.div_ceil(side * side))
    }

    fn gpt(&mut self) -> (Box<dyn Workload>, usize) {
        let (heads, length) = (self.size(2, 20), self.width(64, 8192));
        let width = heads * self.one_of(&[32, 48, 64, 64, 64, 96, 128]);
        (Box::new(Gpt { width, heads, length, depth: 1 }), self.size(1 << 10, 1 << 18).div_ceil(length))
    }

    fn distortion(&mut self) -> (Box<dyn Workload>, usize) {
        use DistortionVariant::{Flat, Fused, Pairwise, Prefix};
        let (variant, samples) = (self.one_of(&[Pairwise, Prefix, Fused, Flat]), self.width(16, 768));
        (Box::new(Distortion { variant, samples }), self.size(1 << 9, 1 << 17))
    }

    fn plan(&mut self, batch: usize) -> TrialPlan {
        let adam = Optimizer::AdamW { lr: 1e-4, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 };
        let sgd = Optimizer::Sgd { lr: 1e-3, momentum: 0.9, nesterov: false, weight_decay: 0.0 };
        let precision = self.one_of(&[Precision::Bf16, Precision::Bf16, Precision::F16, Precision::F32]);
        let mut plan = TrialPlan::new(batch, precision, self.one_of(&[adam, adam, sgd]));
        (plan.steps, plan.checkpointing, plan.ema) = (1, self.0.random_ratio(1, 6), self.0.random_ratio(1, 6));
        plan
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (hardware, mut draws) = (Hardware::cuda(0)?, Draws(Pcg64::seed_from_u64(0)));
    let (start, mut seen, mut counts) = (Instant::now(), HashSet::new(), HashMap::<_, usize>::new());
    let families = [Draws::segmentation, Draws::gpt, Draws::segmentation, Draws::distortion];
    for family in families.iter().cycle().take_while(|_| start.elapsed() < DURATION) {
        let (workload, batch) = family(&mut draws);
        let plan = draws.plan(batch);
        let Ok(launches) = launches_of_step(&*workload, &plan) else { continue };
        let (bytes, operations) = launches.iter().fold((0, 0), |sums, it| (sums.0 + it.bytes, sums.1 + it.operations));
        let cost_of_type = if plan.precision == Precision::F32 { 4 } else { 1 };
        if bytes > MOST_BYTES || operations * cost_of_type > 4 * MOST_OPERATIONS {
            continue;
        }
        match time_kernels(&hardware, &*workload, &plan) {
            Ok(times) => {
                for time in times.into_iter().filter(|time| seen.insert(time.work.clone())) {
                    let count = *counts.entry(time.work.name.clone()).and_modify(|count| *count += 1).or_insert(1);
                    if count <= ALL_KEPT || count.is_multiple_of(ONE_KEPT_IN) {
                        println!("{}", serde_json::to_string(&time)?);
                    }
                }
            }
            Err(error) => eprintln!("left out a model: {error}"),
        }
    }
    Ok(())
}
