//! Sums over sides. They save nothing.
//!
//! A pass sums over one side. Where that would leave too few sums to fill a GPU, it sums chunks of the side into f32
//! scratch memory, and another pass sums those. Nothing is added atomically, so a sum is the same every time.

use super::layout::{LAST, Strided, Teams, merged, vector};
use super::map::{Function, map};
use super::{cpu, result};
use crate::Precision;
use crate::array::{Array, MAX_RANK, Shape};
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;
use crate::launch::{Argument, Launch, Words, longs};
use crate::ledger::Kind;
use crate::tensor::Tensor;

impl Tensor {
    /// The sums over `side`, which is dropped. A tensor with one side gives `[1]`.
    #[track_caller]
    pub fn sum(self, side: usize) -> Result<Self> {
        self.device.charge_line();
        self.side("sum", side)?;
        let (shape, dtype) = (self.array.shape(), self.array.dtype());
        let (kept, rest) = (shape.with_side(side, 1), [&shape[..side], &shape[side + 1..]].concat());
        let Self { device, array, grad, .. } = self;
        let y = device.empty(Shape::new(if rest.is_empty() { &[1] } else { &rest }), dtype, Kind::Activation)?;
        reduce(&device, (&array, None), 1.0, None, &y.part(0, kept))?;
        Ok(result(&device, y, grad.is_wanted(), move |device, dy| {
            let dy = dy.part(0, kept);
            grad.accumulate(device, shape, dtype, |so_far, dx| map(device, Function::COPY, (&dy, None), so_far, dx))
        }))
    }

    /// The mean of all values as `[1]`, in f32 whatever their precision: a loss.
    #[track_caller]
    pub fn mean(self) -> Result<Self> {
        let Self { device, array, grad, .. } = self;
        device.charge_line();
        let (shape, dtype, share) = (array.shape(), array.dtype(), (array.len() as f64).recip() as f32);
        let y = device.empty([1], Precision::F32, Kind::Activation)?;
        reduce(&device, (&array, None), share, None, &y)?;
        Ok(result(&device, y, grad.is_wanted(), move |device, dy| {
            // A scaled loss's gradient may fit in f16 only once it is shared out.
            let (each, function) = match dtype {
                Precision::F32 => (dy, Function::Scale(share)),
                _ => {
                    let each = device.empty([1], dtype, Kind::Scratch)?;
                    reduce(device, (&dy, None), share, None, &each).map(|()| (each, Function::COPY))?
                }
            };
            grad.accumulate(device, shape, dtype, |so_far, dx| map(device, function, (&each, None), so_far, dx))
        }))
    }
}

/// `out = addend + scale * Σ a * b`, over the sides that `out` lacks or has only one place on. `b` is expanded to the
/// shape of `a`. `out` is contiguous, may be `addend`, and may have another precision.
pub(crate) fn reduce(
    device: &Device,
    (a, b): (&Array, Option<&Array>),
    scale: f32,
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    if out.len() == a.len() && out.dtype() == a.dtype() && b.is_none() {
        return map(device, Function::Scale(scale), (a, None), addend, &out.part(0, a.shape()));
    }
    let [a, second, spread] = merged([a, b.unwrap_or(a), out].map(|array| array.expanded(a.shape())).each_ref());
    let (shape, is_summed) = (a.shape(), spread.strides().map(|stride| stride == 0));
    let side = (0..MAX_RANK).filter(|&side| is_summed[side]).max_by_key(|&side| shape[side]).expect("a side is summed");
    let [a, second] = [a, second].map(|array| array.with_side_last(side));
    let pass = Pass::new(&a, b.and(Some(&second)), side == LAST);
    if pass.chunks() * a.rows() == out.len() {
        return pass.run(device, scale, addend, out);
    }
    let others = || (0..MAX_RANK).filter(|&other| other != side);
    let sides: Vec<_> = [pass.chunks()].into_iter().chain(others().map(|side| shape[side])).collect();
    let kept: Vec<_> = others().map(|side| if is_summed[side] { 1 } else { shape[side] }).collect();
    let partial = device.empty(Shape::new(&sides), Precision::F32, Kind::Scratch)?;
    pass.run(device, 1.0, None, &partial)?;
    reduce(device, (&partial, None), scale, addend, &out.part(0, Shape::new(&kept)))
}

/// The sums of `a * b` over each chunk of the last side, as `[chunks, rows]`.
pub(super) struct Pass<'a> {
    pub a: &'a Array,
    pub b: Option<&'a Array>,
    pub chunk: usize,
    /// Whether neighbours in memory lie along the last side, rather than along the one before it.
    pub is_along: bool,
}

impl<'a> Pass<'a> {
    /// The chunk depends on shapes alone, as scratch memory must.
    fn new(a: &'a Array, b: Option<&'a Array>, is_along: bool) -> Self {
        let (enough_sums, shortest) = if is_along { (1 << 13, 2048) } else { (1 << 19, 32) };
        let chunks = (enough_sums / a.rows()).min(a.channels() / shortest).max(1);
        Self { a, b, chunk: a.channels().div_ceil(chunks).next_multiple_of(8), is_along }
    }

    pub fn chunks(&self) -> usize {
        self.a.channels().div_ceil(self.chunk)
    }

    fn run(&self, device: &Device, scale: f32, addend: Option<&Array>, out: &Array) -> Result<()> {
        if device.target() == Target::Cpu {
            return device.on_cpu(|| cpu::sum(self, scale, addend, out));
        }
        let Self { a, b, chunk, is_along } = *self;
        let arrays = [a, b.unwrap_or(a)];
        let launch = if is_along {
            Teams::new(&arrays, chunk).launch("general_sum_along", a.dtype(), out.len())
        } else {
            let vector = vector(&arrays, LAST - 1);
            Launch::over("general_sum_across", a.dtype(), out.len() / vector).aligned(vector > 1)
        };
        launch.run(device, &[&a.shape(), &chunk, &scale, &Strided(Some(a)), &Strided(b), &Totals { addend, out }])
    }
}

struct Totals<'a> {
    addend: Option<&'a Array>,
    out: &'a Array,
}

impl Argument for Totals<'_> {
    fn words(&self) -> Words {
        let dtype = match self.out.dtype() {
            Precision::F32 => 0,
            Precision::F16 => 1,
            Precision::Bf16 => 2,
        };
        longs([self.addend.map_or(0, Array::address), self.out.address(), dtype])
    }

    fn arrays(&self) -> Vec<&Array> {
        self.addend.into_iter().chain([self.out]).collect()
    }
}
