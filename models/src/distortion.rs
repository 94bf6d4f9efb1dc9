//! The distortion loss of Mip-NeRF 360, computed in four ways. It has no parameters: the gradient is the weights'.

use serde::{Deserialize, Serialize};
use sweep_engine::ops::{distortion, flat_distortion};
use sweep_engine::{
    Defaults, Error, Input, InvalidSetting, Model, Prediction, Result, Scope, Tensor, Values, Workload,
};

/// Far more than a renderer takes, and few enough for f32 to tell the samples apart.
const MAX_SAMPLES: usize = 1 << 16;

/// For a batch of rays, the mean of `Σ interval·w² / 3 + Σᵢⱼ wᵢwⱼ|mᵢ − mⱼ|`. It is f32 in every precision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Distortion {
    pub variant: DistortionVariant,
    /// Along each ray.
    pub samples: usize,
}

impl Default for Distortion {
    fn default() -> Self {
        Self { variant: DistortionVariant::Fused, samples: 128 }
    }
}

/// How [`Distortion`] is computed. All give the same loss and gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DistortionVariant {
    /// Every pair of samples, as the formula has it.
    Pairwise,
    /// Running sums, differentiated by the tape.
    Prefix,
    /// Running sums in one op with its own backward pass.
    Fused,
    /// The same on flattened samples with ray ids, as rays of different lengths need.
    Flat,
}

impl Workload for Distortion {
    fn inputs(&self) -> Vec<Input> {
        let input = |name, values| Input::new(name, &[self.samples], values);
        let mut inputs = vec![
            input("weights", Values::Real).with_samples(|_, drawn| make_weights(drawn)).with_gradient(),
            input("midpoints", Values::Ascending).with_samples(from_edges(|near, far| (near + far) / 2.0)),
            input("intervals", Values::Real).with_samples(from_edges(|near, far| far - near)),
        ];
        if self.variant == DistortionVariant::Flat {
            inputs.push(input("ray_id", Values::SampleId));
        }
        inputs
    }

    fn build(&self, _: &Scope) -> Result<Box<dyn Model>> {
        Ok(Box::new(self.variant))
    }

    fn check(&self) -> std::result::Result<(), InvalidSetting> {
        if (1..=MAX_SAMPLES).contains(&self.samples) {
            return Ok(());
        }
        Err(InvalidSetting { field: "samples", problem: format!("must be from 1 to {MAX_SAMPLES}") })
    }

    fn defaults(&self) -> Defaults {
        let mut defaults = Defaults::default();
        defaults.batch_sizes = vec![8192];
        defaults.compared = vec!["model.variant=pairwise,prefix,fused,flat", "model.samples=32,64,128,256,384,512"];
        defaults.repeats = 100;
        defaults.has_half_precision = false;
        defaults.same_result = vec!["model.variant"];
        defaults
    }
}

/// Renders random densities: each sample stops a share of the light that is left, so the weights sum to at most 1.
fn make_weights(drawn: &mut [f32]) {
    let (thickness, mut light) = (4.0 / drawn.len() as f32, 1.0);
    for value in drawn {
        *value = light * -(-*value * thickness).exp_m1();
        light -= *value;
    }
}

/// A value for each interval from its two edges. These run from 0 to 1, and each ray spaces them in its own way.
fn from_edges(value: fn(f64, f64) -> f64) -> impl Fn(usize, &mut [f32]) {
    move |ray, values| {
        let len = values.len() as f64;
        let edge = |at: usize| (at as f64 / len).powf(1.0 + ray as f64 / 8.0);
        values.iter_mut().enumerate().for_each(|(at, out)| *out = value(edge(at), edge(at + 1)) as f32);
    }
}

impl Model for DistortionVariant {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        let loss = match (self, inputs) {
            (Self::Pairwise, [w, m, interval]) => with_own_term(pairwise(w, m)?, w, interval),
            (Self::Prefix, [w, m, interval]) => with_own_term(prefix(w, m)?, w, interval),
            (Self::Fused, [w, m, interval]) => distortion(w, m, interval),
            (Self::Flat, [w, m, interval, ray_id]) => {
                let flat = |x: &Tensor| x.reshape(&[x.shape().iter().product()]);
                flat_distortion(&flat(w)?, &flat(m)?, &flat(interval)?, &flat(ray_id)?, w.shape()[0])
            }
            _ => Err(Error::Failed("distortion takes weights, midpoints, intervals and, if flat, ray ids".into())),
        };
        loss.map(Prediction::new)
    }
}

/// `Σᵢⱼ wᵢwⱼ|mᵢ − mⱼ|` for each ray.
fn pairwise(w: &Tensor, m: &Tensor) -> Result<Tensor> {
    let distances = m.unsqueeze(2)?.sub(&m.unsqueeze(1)?)?.abs()?;
    let products = w.unsqueeze(2)?.mul(&w.unsqueeze(1)?)?;
    products.mul(&distances)?.sum(2)?.sum(1)
}

/// The same as `2·Σᵢ wᵢ(mᵢ·Σⱼ wⱼ − Σⱼ wⱼmⱼ)` over `j ≤ i`, since the midpoints ascend.
fn prefix(w: &Tensor, m: &Tensor) -> Result<Tensor> {
    let mass = w.clone().cumsum()?;
    let moment = w.clone().mul(m)?.cumsum()?;
    mass.mul(m)?.sub(&moment)?.mul(w)?.sum(1)?.scale(2.0)
}

/// The loss, from each ray's term between its samples.
fn with_own_term(between: Tensor, w: &Tensor, interval: &Tensor) -> Result<Tensor> {
    let within = w.clone().mul(w)?.mul(interval)?.sum(1)?.scale(1.0 / 3.0)?;
    between.add(&within)?.mean()
}
