//! Sweeps a model on sweep's tape: `cargo run --release --example tape -- --find-max --gpu l4`.

use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use sweep::Workloads;
use sweep::engine::ops::{Linear, mean_squared_error};
use sweep::engine::{Input, InvalidSetting, Model, Prediction, Result, Scope, Tensor, Values, Workload};

/// Each field is a config key: `--set model.hidden=1024`.
#[derive(Serialize, Deserialize)]
struct Autoencoder {
    features: usize,
    hidden: usize,
}

impl Default for Autoencoder {
    fn default() -> Self {
        Self { features: 784, hidden: 256 }
    }
}

impl Workload for Autoencoder {
    fn inputs(&self) -> Vec<Input> {
        vec![Input::new("features", &[self.features], Values::Real)]
    }

    fn build(&self, scope: &Scope) -> Result<Box<dyn Model>> {
        Ok(Box::new(Layers {
            encoder: Linear::biased(&scope.sub("encoder"), self.features, self.hidden),
            decoder: Linear::biased(&scope.sub("decoder"), self.hidden, self.features),
        }))
    }

    fn check(&self) -> Result<(), InvalidSetting> {
        match [("features", self.features), ("hidden", self.hidden)].into_iter().find(|&(_, size)| size == 0) {
            Some((field, _)) => Err(InvalidSetting { field, problem: "must be at least 1".into() }),
            None => Ok(()),
        }
    }
}

struct Layers {
    encoder: Linear,
    decoder: Linear,
}

impl Model for Layers {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        let features = inputs[0].clone().into_trial_precision()?;
        let code = self.encoder.forward(&features, None)?.relu()?;
        let decoded = self.decoder.forward(&code, None)?;
        Ok(Prediction::new(mean_squared_error(&decoded, &inputs[0])?))
    }
}

fn main() -> ExitCode {
    sweep::main(Workloads::new().with::<Autoencoder>("autoencoder"))
}
