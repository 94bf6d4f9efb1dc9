//! Bilinear resizing with pixel centres at half steps (`align_corners=False`). It saves nothing.

mod cpu;
mod guide;
#[cfg(test)]
mod tests;

pub use guide::{Guide, GuideMode};

use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Argument, Launch, VECTOR, Words};
use crate::ledger::Kind;
use crate::tensor::Tensor;

/// `x` at another height and width.
#[track_caller]
pub fn resize(x: Tensor, [height, width]: [usize; 2]) -> Result<Tensor> {
    let device = &x.device;
    device.charge_line();
    let [batch, _, _, channels] = x.expect_images()?;
    let y = device.empty([batch, height, width, channels], x.array.dtype(), Kind::Activation)?;
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::forward(&x.array, &y)),
        Target::Cuda => Launch::lanes("resize_forward", &y, VECTOR, y.rows())
            .run(device, &[&x.array, &geometry(&x.array, &y, channels), &y]),
    }?;
    let (x_grad, shape) = (x.grad.clone(), x.array.shape());
    Ok(device.record(y, move |device, dy| {
        let dx = device.empty(shape, dy.dtype(), Kind::Gradient)?;
        gather(device, channels, (&dy, 0), (&dx, 0))?;
        x_grad.add(device, dx)
    }))
}

/// `Geometry` in the kernels.
fn geometry(small: &Array, large: &Array, channels: usize) -> [usize; 6] {
    let ([batch, height, width, _], [_, out_height, out_width, _]) = (small.nhwc(), large.nhwc());
    [batch, height, width, out_height, out_width, channels]
}

/// The adjoint of resizing, on `channels` channels of each array from the one given.
fn gather(device: &Device, channels: usize, (dy, from): (&Array, usize), (dx, to): (&Array, usize)) -> Result<()> {
    if device.target() == Target::Cpu {
        return device.on_cpu(|| cpu::gather(channels, (dy, from), (dx, to)));
    }
    let (source, target) = (SomeChannels::of(dy, from, channels), SomeChannels::of(dx, to, channels));
    Launch::lanes("resize_backward", &target.0, VECTOR, dx.rows())
        .run(device, &[&source, &dy.channels(), &geometry(dx, dy, channels), &target, &dx.channels()])
}

/// A pointer to a run of each pixel's channels, for a kernel that knows how far apart the pixels lie.
struct SomeChannels(Array);

impl SomeChannels {
    fn of(images: &Array, first: usize, count: usize) -> Self {
        Self(images.sliced(3, first, count))
    }
}

impl Argument for SomeChannels {
    fn words(&self) -> Words {
        self.0.span().words()
    }

    fn arrays(&self) -> Vec<&Array> {
        vec![&self.0]
    }
}
