//! Arithmetic value by value, and changes of precision.
//!
//! `mul` saves each factor if the other wants a gradient, `abs` its input and `relu` its output. The rest save nothing.

use super::map::{Function, map};
use super::{pass_back, reduce, result};
use crate::Precision;
use crate::array::{Array, Shape};
use crate::device::Device;
use crate::error::Result;
use crate::ledger::Kind;
use crate::ops::sum;
use crate::tape::Grad;
use crate::tensor::{Saved, Tensor};

#[expect(clippy::should_implement_trait, reason = "an operator could not name the line that called it")]
impl Tensor {
    /// `self + other`. The shapes are lined up at their last sides, and a side of one, or a missing one, is repeated to
    /// match the other. Both tensors have one precision.
    #[track_caller]
    pub fn add(self, other: &Self) -> Result<Self> {
        self.binary("add", Function::Add, other)
    }

    /// `self - other`, broadcast as in [`add`](Self::add).
    #[track_caller]
    pub fn sub(self, other: &Self) -> Result<Self> {
        self.binary("sub", Function::Sub, other)
    }

    /// `self * other` value by value, broadcast as in [`add`](Self::add). It saves each factor if the other one wants a
    /// gradient.
    #[track_caller]
    pub fn mul(self, other: &Self) -> Result<Self> {
        self.binary("mul", Function::Mul, other)
    }

    /// Each value times `factor`.
    #[track_caller]
    pub fn scale(self, factor: f32) -> Result<Self> {
        let y = self.apply(Function::Scale(factor), None, self.array.shape())?;
        let (device, share) = (self.device.clone(), Share::of(&self, factor, None));
        Ok(result(&device, y, self.grad.is_wanted(), move |device, dy| share.receive(device, dy)))
    }

    /// Each value's size. It saves its input.
    #[track_caller]
    pub fn abs(self) -> Result<Self> {
        let saved = self.wants_gradient().then(|| self.save());
        let y = self.apply(Function::Abs, None, self.array.shape())?;
        Ok(self.with_slope(y, Function::AbsSlope, saved))
    }

    /// Each value, or zero if it is negative. It saves its output.
    #[track_caller]
    pub fn relu(self) -> Result<Self> {
        let y = self.apply(Function::Relu, None, self.array.shape())?;
        Ok(self.with_slope(y.clone(), Function::ReluSlope, Some(Saved::Kept(y))))
    }

    /// The values in f32: this tensor, if they are already.
    #[track_caller]
    pub fn into_f32(self) -> Result<Self> {
        self.cast(Precision::F32)
    }

    /// The values in the trial's precision, which is what layers take: this tensor, if they are already.
    #[track_caller]
    pub fn into_trial_precision(self) -> Result<Self> {
        let dtype = self.device.precision();
        self.cast(dtype)
    }

    /// A copy of a strided view, which layers can take. Any other tensor is returned as it is.
    #[track_caller]
    pub fn contiguous(self) -> Result<Self> {
        if self.array.is_strided() { self.scale(1.0) } else { Ok(self) }
    }

    #[track_caller]
    fn cast(self, dtype: Precision) -> Result<Self> {
        let from = self.array.dtype();
        if from == dtype {
            return Ok(self);
        }
        let Self { device, array, grad, .. } = self.contiguous()?;
        device.charge_line();
        let y = sum::converted(&device, array, dtype, Kind::Activation)?;
        Ok(result(&device, y, grad.is_wanted(), move |device, dy| {
            grad.accumulate(device, dy.shape(), from, |so_far, dx| sum::add_up(device, &dy, so_far, dx))
        }))
    }

    /// Writes over this tensor if nothing else can see it.
    #[track_caller]
    fn apply(&self, function: Function, other: Option<&Array>, shape: Shape) -> Result<Array> {
        self.device.charge_line();
        let spare = Some(&self.array).filter(|array| array.shape() == shape);
        let y = self.device.overwriting(spare, shape, self.array.dtype(), Kind::Activation)?;
        map(&self.device, function, (&self.array, other), None, &y).map(|()| y)
    }

    /// `y` as a result whose input gets `slope(dy, saved)`.
    fn with_slope(self, y: Array, slope: Function, saved: Option<Saved>) -> Self {
        let Self { device, grad, .. } = self;
        result(&device, y, grad.is_wanted(), move |device, dy| {
            let saved = saved.map(|saved| saved.load(device)).transpose()?;
            pass_back(device, &grad, dy, |dy, so_far, dx| map(device, slope, (dy, saved.as_ref()), so_far, dx))
        })
    }

    #[track_caller]
    fn binary(self, op: &str, function: Function, other: &Self) -> Result<Self> {
        self.device.charge_line();
        let shape = self.broadcast_with(op, other)?;
        let factor = |of: &Self, by: &Self| (function == Function::Mul && of.wants_gradient()).then(|| by.save());
        let first = Share::of(&self, 1.0, factor(&self, other));
        let second = Share::of(other, if function == Function::Sub { -1.0 } else { 1.0 }, factor(other, &self));
        let y = self.apply(function, Some(&other.array), shape)?;
        Ok(result(&self.device, y, self.grad.is_wanted() || other.grad.is_wanted(), move |device, dy| {
            // The last one may write over `dy`.
            let [first, last] = if first.grad.is_wanted() { [second, first] } else { [first, second] };
            first.receive(device, dy.clone())?;
            last.receive(device, dy)
        }))
    }

    fn broadcast_with(&self, op: &str, other: &Self) -> Result<Shape> {
        let (ours, theirs) = (self.array.dtype(), other.array.dtype());
        if ours != theirs {
            let advice = "call into_f32() or into_trial_precision() on one";
            return Err(self.refusal(op, format_args!("it is {ours}, but the other is {theirs}; {advice}")));
        }
        let rank = self.shape().len().max(other.shape().len());
        let [a, b] = [self, other].map(|x| [&vec![1; rank - x.shape().len()], x.shape()].concat());
        if let Some((a, b)) = a.iter().zip(&b).find(|&(&a, &b)| a != b && a != 1 && b != 1) {
            let reason = format_args!("the other is {:?}, and sides of {a} and {b} do not broadcast", other.shape());
            return Err(self.refusal(op, reason));
        }
        self.checked_shape(op, &a.iter().zip(&b).map(|(&a, &b)| a.max(b)).collect::<Vec<_>>())
    }
}

/// What one input gets of a result's gradient: that times `scale` or `factor`, summed to the input's shape.
pub(super) struct Share {
    grad: Grad,
    shape: Shape,
    scale: f32,
    factor: Option<Saved>,
}

impl Share {
    pub fn of(input: &Tensor, scale: f32, factor: Option<Saved>) -> Self {
        Self { grad: input.grad.clone(), shape: input.array.shape(), scale, factor }
    }

    pub fn receive(self, device: &Device, dy: Array) -> Result<()> {
        let Self { grad, shape, scale, factor } = self;
        if !grad.is_wanted() {
            return Ok(());
        }
        let factor = factor.map(|factor| factor.load(device)).transpose()?;
        if shape.iter().product::<usize>() < dy.len() {
            return grad.accumulate(device, shape, dy.dtype(), |so_far, dx| {
                reduce(device, (&dy, factor.as_ref()), scale, so_far, dx)
            });
        }
        // The shapes differ at most by ones in front.
        let factor = factor.map(|factor| factor.expanded(dy.shape()).reshaped(shape).expect("only ones are dropped"));
        let function = if factor.is_some() { Function::Mul } else { Function::Scale(scale) };
        let gradient = dy.part(0, shape);
        drop(dy);
        if function == Function::COPY {
            return grad.add(device, gradient);
        }
        pass_back(device, &grad, gradient, |dy, so_far, dx| map(device, function, (dy, factor.as_ref()), so_far, dx))
    }
}
