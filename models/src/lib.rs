//! The workloads built into `sweep`.

mod distortion;
mod gpt;
mod segmentation;
mod xnet2d;

pub use distortion::{Distortion, DistortionVariant};
pub use gpt::Gpt;
pub use segmentation::Segmentation;
use sweep_engine::Workloads;
pub use sweep_engine::ops::{GuideMode, Loss, Wavelet};
pub use xnet2d::XNet2dConfig;

/// Every built-in workload, under its `model.name`.
pub fn workloads() -> Workloads {
    Workloads::new().with::<Segmentation>(Segmentation::NAME).with::<Gpt>("gpt").with::<Distortion>("distortion")
}
