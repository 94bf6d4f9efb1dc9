//! A convolution, batch norm and SiLU.

use sweep_engine::ops::{BatchNormSilu, Conv3x3, Depthwise3x3, Linear};
use sweep_engine::{Result, Scope, Tensor};

enum Conv {
    Dense(Conv3x3),
    Depthwise(Depthwise3x3),
    Pointwise(Linear),
}

pub(super) struct ConvBnAct {
    conv: Conv,
    norm: BatchNormSilu,
}

impl ConvBnAct {
    pub fn dense(scope: &Scope, inputs: usize, outputs: usize, stride: usize) -> Self {
        Self::new(scope, Conv::Dense(Conv3x3::new(&scope.sub("conv"), inputs, outputs, stride)), outputs)
    }

    pub fn depthwise(scope: &Scope, channels: usize) -> Self {
        Self::new(scope, Conv::Depthwise(Depthwise3x3::new(&scope.sub("conv"), channels)), channels)
    }

    pub fn pointwise(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::new(scope, Conv::Pointwise(Linear::conv1x1(&scope.sub("conv"), inputs, outputs)), outputs)
    }

    fn new(scope: &Scope, conv: Conv, channels: usize) -> Self {
        Self { conv, norm: BatchNormSilu::new(&scope.sub("norm"), channels) }
    }

    /// The layer's output, plus `addend`.
    #[track_caller]
    pub fn forward(&self, x: Tensor, addend: Option<Tensor>) -> Result<Tensor> {
        let convolved = match &self.conv {
            Conv::Dense(conv) => conv.forward(&x),
            Conv::Depthwise(conv) => conv.forward(&x),
            Conv::Pointwise(conv) => return self.norm.forward_after(conv, x, addend),
        }?;
        drop(x);
        self.norm.forward(convolved, addend)
    }
}
