//! A decoder's join: resizes the deep features, lets them guide the skip, and sets the two side by side.
//!
//! The guide is a 1×1 convolution of the resized features. Resizing only averages pixels, so the convolution is done
//! first, on a quarter as many, and its result is resized inside the kernel. Saves that result and the skip. The
//! output is made again rather than saved.

use serde::{Deserialize, Serialize};

use super::{SomeChannels, VECTOR, cpu, gather, geometry};
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::Launch;
use crate::ledger::Kind;
use crate::ops::Linear;
use crate::params::Scope;
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GuideMode {
    /// `skip * (1 + scale) + shift`.
    Affine,
    /// `skip * sigmoid(gate)`.
    Gate,
    None,
}

impl GuideMode {
    /// The guide's channels for each of the skip's. The kernels tell the modes apart by this too.
    fn width(self) -> usize {
        match self {
            Self::Affine => 2,
            Self::Gate => 1,
            Self::None => 0,
        }
    }
}

#[derive(Clone)]
pub struct Guide {
    mode: GuideMode,
    conv: Option<Linear>,
    channels: usize,
}

impl Guide {
    pub fn new(scope: &Scope, channels: usize, mode: GuideMode) -> Self {
        let conv = (mode != GuideMode::None).then(|| Linear::biased_conv1x1(scope, channels, mode.width() * channels));
        Self { mode, conv, channels }
    }

    /// `x` at the size of `skip`, and then the guided `skip`, along the channels.
    #[track_caller]
    pub fn forward(&self, x: Tensor, skip: Tensor) -> Result<Tensor> {
        let (device, mode, channels) = (&x.device, self.mode, self.channels);
        let guide = match &self.conv {
            Some(conv) => Some(conv.forward(&x, None)?),
            None => None,
        };
        device.charge_line();
        let ([batch, ..], [_, height, width, _]) = (x.expect_images()?, skip.expect_images()?);
        x.expect_channels(channels)?;
        skip.expect_shape([batch, height, width, channels].into())?;
        let y = join(device, mode, &x.array, guide.as_ref().map(|guide| &guide.array), &skip.array)?;

        let (x_saved, guide_saved, skip_saved) = (x.save(), guide.as_ref().map(Tensor::save), skip.save());
        let y = device.record(y, {
            let (guide_saved, skip_saved, x_shape) = (guide_saved.clone(), skip_saved.clone(), x.array.shape());
            let (x_grad, guide_grad, skip_grad) = (x.grad.clone(), guide.map(|guide| guide.grad), skip.grad.clone());
            move |device, dy| {
                let guide = guide_saved.map(|guide| guide.load(device)).transpose()?;
                let dx = device.empty(x_shape, dy.dtype(), Kind::Gradient)?;
                gather(device, channels, (&dy, 0), (&dx, 0))?;
                let (dskip, dguide) = join_backward(device, mode, &dx, guide.as_ref(), &skip_saved.load(device)?, &dy)?;
                x_grad.add(device, dx)?;
                skip_grad.add(device, dskip)?;
                guide_grad.zip(dguide).map_or(Ok(()), |(grad, dguide)| grad.add(device, dguide))
            }
        });
        Ok(y.recomputed_by(move |device| {
            let guide = guide_saved.clone().map(|guide| guide.load(device)).transpose()?;
            join(device, mode, &x_saved.clone().load(device)?, guide.as_ref(), &skip_saved.clone().load(device)?)
        }))
    }
}

fn join(device: &Device, mode: GuideMode, x: &Array, guide: Option<&Array>, skip: &Array) -> Result<Array> {
    let y = device.empty(skip.shape().with_channels(2 * skip.channels()), skip.dtype(), Kind::Activation)?;
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::join(mode, x, guide, skip, &y)),
        Target::Cuda => Launch::lanes("resize_join", skip, VECTOR, skip.rows())
            .run(device, &[x, &guide, &mode.width(), skip, &geometry(x, skip, skip.channels()), &y]),
    }?;
    Ok(y)
}

/// The gradients of the skip and of the guide.
fn join_backward(
    device: &Device,
    mode: GuideMode,
    like_x: &Array,
    guide: Option<&Array>,
    skip: &Array,
    dy: &Array,
) -> Result<(Array, Option<Array>)> {
    let channels = skip.channels();
    let dskip = device.empty_like(skip, Kind::Gradient)?;
    // The gradient of the scale or of the gate, at the skip's size.
    let dfactor = guide.map(|_| device.empty_like(skip, Kind::Scratch)).transpose()?;
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::join_backward(mode, guide.zip(dfactor.as_ref()), skip, dy, &dskip)),
        Target::Cuda => {
            let second_half = SomeChannels::of(dy, channels, channels);
            Launch::lanes("resize_join_backward", skip, VECTOR, skip.rows()).run(
                device,
                &[
                    &guide,
                    &mode.width(),
                    skip,
                    &second_half,
                    &geometry(like_x, skip, channels),
                    &dskip,
                    &dfactor.as_ref(),
                ],
            )
        }
    }?;
    let Some((guide, dfactor)) = guide.zip(dfactor) else { return Ok((dskip, None)) };
    let dguide = device.empty_like(guide, Kind::Gradient)?;
    gather(device, channels, (&dfactor, 0), (&dguide, 0))?;
    if mode == GuideMode::Affine {
        gather(device, channels, (dy, channels), (&dguide, channels))?;
    }
    Ok((dskip, Some(dguide)))
}
