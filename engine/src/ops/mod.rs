//! The layers and functions that models are made of.
//!
//! Each op has a folder. Its `mod.rs` gives its shapes, its scratch memory, what it saves for backward and its
//! launches; `cpu.rs` and `kernels.cu` do the arithmetic. Layers name their parameters as PyTorch's do.

mod attention;
mod batchnorm;
mod checkpoint;
mod conv;
mod depthwise;
mod distortion;
mod frequency;
mod gelu;
mod general;
mod layernorm;
mod linear;
mod loss;
mod mse;
mod pointwise;
mod resize;
mod scan;
pub(crate) mod sum;
mod wavelet;

pub use attention::causal_attention;
pub use batchnorm::BatchNormSilu;
pub use checkpoint::checkpoint;
pub use conv::Conv3x3;
pub(crate) use conv::Convolution;
pub use depthwise::Depthwise3x3;
pub use distortion::{distortion, flat_distortion};
pub use frequency::FrequencyRefine;
pub use gelu::gelu;
pub use layernorm::{LayerNorm, MAX_LAYER_NORM_WIDTH};
pub use linear::Linear;
pub(crate) use linear::Product;
pub(crate) use linear::cpu::Matrix;
pub use loss::Loss;
pub use mse::mean_squared_error;
pub use resize::{Guide, GuideMode, resize};
pub use scan::{ScanKind, ScanSettings, SelectiveScan};
pub use wavelet::{Wavelet, WaveletBranch};
#[cfg(feature = "gpu")]
pub(crate) use {conv::Wanted, linear::Form};
