//! Running sums along the last side. It saves nothing: the gradient is a running sum from the other end.

use super::layout::{Strided, Teams, padded};
use super::{cpu, pass_back, result};
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::ledger::Kind;
use crate::tensor::Tensor;

impl Tensor {
    /// Each value plus all that come before it on the last side. Rows are summed in parallel, but no row by more than
    /// one core or one warp.
    #[track_caller]
    pub fn cumsum(self) -> Result<Self> {
        let Self { device, array, grad, .. } = self;
        device.charge_line();
        let y = device.overwriting(Some(&array), array.shape(), array.dtype(), Kind::Activation)?;
        cumsum(&device, &array, false, None, &y)?;
        Ok(result(&device, y, grad.is_wanted(), move |device, dy| {
            pass_back(device, &grad, dy, |dy, so_far, dx| cumsum(device, dy, true, so_far, dx))
        }))
    }
}

/// `out` is contiguous, and may be `x` or `addend`.
fn cumsum(device: &Device, x: &Array, is_reversed: bool, addend: Option<&Array>, out: &Array) -> Result<()> {
    if device.target() == Target::Cpu {
        return device.on_cpu(|| cpu::cumsum(&padded(x), is_reversed, addend, out));
    }
    let arrays = [x, addend.unwrap_or(out), out].map(padded);
    let [x, more, out] = &arrays;
    let launch = Teams::new(&arrays.each_ref(), x.channels()).launch("general_cumsum", x.dtype(), x.rows());
    let [from, addend, to] = [Some(x), addend.and(Some(more)), Some(out)].map(Strided);
    launch.run(device, &[&x.shape(), &is_reversed, &from, &addend, &to])
}
