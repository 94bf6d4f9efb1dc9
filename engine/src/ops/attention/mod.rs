//! Causal self-attention with several heads, in tiles: the scores of all pairs of positions never exist at once.
//!
//! Saves its input, its output, and for each query the logarithm of its softmax's total. Scores are computed again in
//! backward.

mod cpu;
mod sizes;
#[cfg(test)]
mod tests;

use sizes::{BLOCK, SIDE};

use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hardware::Target;
use crate::launch::{Launch, VECTOR};
use crate::ledger::Kind;
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
struct Sides {
    batch: usize,
    length: usize,
    heads: usize,
    head_size: usize,
}

/// Lets each position attend to itself and to those before it. `qkv` is `[.., length, 3 × width]`: each position's
/// queries, keys and values, with the heads side by side in each. The result is `[.., length, width]`.
#[track_caller]
pub fn causal_attention(qkv: &Tensor, heads: usize) -> Result<Tensor> {
    let (device, shape) = (&qkv.device, qkv.array.shape());
    device.charge_line();
    qkv.expect_shape(shape)?;
    let sides = Sides::of(&qkv.array, heads).ok_or_else(|| {
        let owner = device.owner();
        Error::Failed(format!("attention in {owner} takes [.., length, 3 × {heads} heads × their size], not {shape:?}"))
    })?;
    let y = device.empty(shape.with_channels(sides.width()), qkv.array.dtype(), Kind::Activation)?;
    let log_totals = device.empty([sides.batch, heads, sides.padded_length()], Precision::F32, Kind::Activation)?;
    match device.target() {
        Target::Cpu => device.on_cpu(|| cpu::forward(sides, &qkv.array, &y, &log_totals)),
        Target::Cuda => sides
            .launch("attention_forward", y.dtype(), 3)
            .run(device, &[&qkv.array, &sides.for_kernels(), &sides.scale(), &y, &log_totals]),
    }?;

    let (saved, grad) = (qkv.save(), qkv.grad.clone());
    Ok(device.record(y.clone(), move |device, dy| {
        let dqkv = backward(device, sides, &saved.load(device)?, &y, &log_totals, &dy)?;
        grad.add(device, dqkv)
    }))
}

fn backward(device: &Device, sides: Sides, qkv: &Array, y: &Array, log_totals: &Array, dy: &Array) -> Result<Array> {
    let dqkv = device.empty_like(qkv, Kind::Gradient)?;
    let means = &device.empty_like(log_totals, Kind::Scratch)?;
    if device.target() == Target::Cpu {
        device.on_cpu(|| cpu::backward(sides, [qkv, y, log_totals], dy, means, &dqkv))?;
    } else {
        let (launch, numbers, scale) = (|name| sides.launch(name, y.dtype(), 4), sides.for_kernels(), sides.scale());
        launch("attention_query_gradient").run(device, &[qkv, y, dy, log_totals, &numbers, &scale, means, &dqkv])?;
        launch("attention_key_value_gradient").run(device, &[qkv, dy, log_totals, means, &numbers, &scale, &dqkv])?;
    }
    Ok(dqkv)
}

impl Sides {
    fn of(qkv: &Array, heads: usize) -> Option<Self> {
        let [.., length, channels] = *qkv.shape() else { return None };
        let head_size = (channels / 3).checked_div(heads)?;
        (qkv.len() > 0 && head_size * heads * 3 == channels).then(|| Self {
            batch: qkv.rows() / length,
            length,
            heads,
            head_size,
        })
    }

    fn width(self) -> usize {
        self.heads * self.head_size
    }

    /// The kernels keep a number for each query of a whole tile.
    fn padded_length(self) -> usize {
        self.length.next_multiple_of(SIDE)
    }

    fn scale(self) -> f32 {
        (self.head_size as f32).sqrt().recip()
    }

    fn for_kernels(self) -> [usize; 3] {
        [self.length, self.heads, self.head_size]
    }

    /// A block for each tile of each head, with room for `tiles` in its shared memory.
    fn launch(self, name: &'static str, dtype: Precision, tiles: usize) -> Launch {
        let blocks = self.batch * self.heads * self.head_size.div_ceil(SIDE) * self.length.div_ceil(SIDE);
        Launch::grid(name, dtype, [blocks, 1, 1], BLOCK)
            .dynamic_shared(tiles * SIDE * SIDE * dtype.size())
            .operations(blocks * 2 * SIDE * self.padded_length() * self.head_size.next_multiple_of(SIDE))
            .aligned(self.head_size.is_multiple_of(VECTOR))
    }
}
