//! An encoder block. Each sum is handed to the next op as its addend, so no tensor is written only to be added.

use sweep_engine::ops::{BatchNormSilu, Linear, WaveletBranch};
use sweep_engine::{Result, Scope, Tensor};

use super::state_space::StateSpaceBranch;
use super::{ConvBnAct, XNet2dConfig};

pub(super) struct Block {
    local: ConvBnAct,
    wavelet: Option<WaveletBranch>,
    ssm: Option<StateSpaceBranch>,
    fuse: ConvBnAct,
    expand: Linear,
    expand_norm: BatchNormSilu,
    project: Linear,
}

impl Block {
    pub fn new(scope: &Scope, channels: usize, config: &XNet2dConfig, with_global: bool) -> Self {
        let wavelet = || WaveletBranch::new(&scope.sub("wavelet"), channels, config.wavelet_type, config.wavelet_level);
        Self {
            local: ConvBnAct::depthwise(&scope.sub("local"), channels),
            wavelet: config.use_wavelet_branch.then(wavelet),
            ssm: with_global.then(|| StateSpaceBranch::new(&scope.sub("ssm"), channels, config)),
            fuse: ConvBnAct::pointwise(&scope.sub("fuse"), channels, channels),
            expand: Linear::conv1x1(&scope.sub("expand").sub("conv"), channels, 2 * channels),
            expand_norm: BatchNormSilu::new(&scope.sub("expand").sub("norm"), 2 * channels),
            project: Linear::biased_conv1x1(&scope.sub("project"), 2 * channels, channels),
        }
    }

    pub fn forward(&self, x: Tensor) -> Result<Tensor> {
        let mut mixed = self.local.forward(x.clone(), None)?;
        if let Some(wavelet) = &self.wavelet {
            mixed = wavelet.forward(&x, Some(mixed))?;
        }
        if let Some(ssm) = &self.ssm {
            mixed = ssm.forward(&x, mixed)?;
        }
        let x = self.fuse.forward(mixed, Some(x))?;
        self.expand_norm.forward_between([&self.expand, &self.project], x.clone(), Some(x))
    }
}
