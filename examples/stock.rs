//! Sweeps a model written in stock candle: `cargo run --release --example stock -- --batch-sizes 64 256`.

use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use sweep::Workloads;
use sweep::engine::CandleWorkload;
use sweep::engine::candle_core::{DType, Device, Module, Result, Tensor};
use sweep::engine::candle_nn::{Activation, Sequential, VarBuilder, linear, loss, seq};

/// Each field is a config key: `--set model.width=1024`.
#[derive(Serialize, Deserialize)]
struct Classifier {
    features: usize,
    width: usize,
    num_classes: usize,
}

impl Default for Classifier {
    fn default() -> Self {
        Self { features: 784, width: 256, num_classes: 10 }
    }
}

impl CandleWorkload for Classifier {
    type Model = Sequential;

    fn build(&self, variables: VarBuilder) -> Result<Sequential> {
        Ok(seq().add(linear(self.features, self.width, variables.pp("hidden"))?).add(Activation::Relu).add(linear(
            self.width,
            self.num_classes,
            variables.pp("head"),
        )?))
    }

    fn batch(&self, size: usize, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
        let features = Tensor::rand(0f32, 1.0, (size, self.features), device)?.to_dtype(dtype)?;
        Ok(vec![features, Tensor::zeros(size, DType::U32, device)?])
    }

    fn loss(&self, model: &Sequential, batch: &[Tensor]) -> Result<Tensor> {
        loss::cross_entropy(&model.forward(&batch[0])?, &batch[1])
    }
}

fn main() -> ExitCode {
    sweep::main(Workloads::new().with_candle::<Classifier>("classifier"))
}
