//! Views: the same values under another shape. They take no memory and save nothing, but keep the whole of their
//! tensor's memory alive.

use super::arithmetic::Share;
use super::map::{Function, map};
use super::result;
use crate::array::{MAX_RANK, Shape};
use crate::error::{Error, Result};
use crate::ledger::Kind;
use crate::tensor::Tensor;

impl Tensor {
    /// A view with a new side of one at `side`.
    #[track_caller]
    pub fn unsqueeze(&self, side: usize) -> Result<Self> {
        self.device.charge_line();
        let Some((before, after)) = self.shape().split_at_checked(side) else {
            let reason = format_args!("a new side goes from 0 to {}, not at {side}", self.shape().len());
            return Err(self.refusal("unsqueeze", reason));
        };
        self.reshape(&self.checked_shape("unsqueeze", &[before, &[1], after].concat())?)
    }

    /// A view of the same values, in the same order, with other sides. A strided view is copied if no strides give that
    /// order.
    #[track_caller]
    pub fn reshape(&self, sides: &[usize]) -> Result<Self> {
        self.device.charge_line();
        let shape = self.checked_shape("reshape", sides)?;
        let (len, new_len) = (self.array.len(), shape.iter().product::<usize>());
        if len != new_len {
            return Err(self.refusal("reshape", format_args!("it has {len} values, but {sides:?} has {new_len}")));
        }
        let Some(view) = self.array.reshaped(shape) else { return self.clone().contiguous()?.reshape(sides) };
        let (grad, before) = (self.grad.clone(), self.array.shape());
        Ok(result(&self.device, view, grad.is_wanted(), move |device, dy| grad.add(device, dy.part(0, before))))
    }

    /// A strided view that repeats sides of one to match `sides`, which may also have more sides in front.
    #[track_caller]
    pub fn expand(&self, sides: &[usize]) -> Result<Self> {
        self.device.charge_line();
        let shape = self.checked_shape("expand", sides)?;
        let grows = self.shape().iter().rev().zip(sides.iter().rev()).all(|(&old, &new)| old == new || old == 1);
        if !grows || sides.len() < self.shape().len() {
            return Err(self.refusal("expand", format_args!("only sides of 1 can grow, so it cannot become {sides:?}")));
        }
        let (view, share) = (self.array.expanded(shape), Share::of(self, 1.0, None));
        Ok(result(&self.device, view, self.grad.is_wanted(), move |device, dy| share.receive(device, dy)))
    }

    /// A strided view of `len` places along `side`, from `start` on.
    #[track_caller]
    pub fn narrow(&self, side: usize, start: usize, len: usize) -> Result<Self> {
        self.device.charge_line();
        let whole = self.side("narrow", side)?;
        if len == 0 || start.checked_add(len).is_none_or(|end| end > whole) {
            let reason = format_args!("side {side} has {whole} places, so it has no part of {len} from {start} on");
            return Err(self.refusal("narrow", reason));
        }
        let (view, grad, shape) = (self.array.sliced(side, start, len), self.grad.clone(), self.array.shape());
        Ok(result(&self.device, view, grad.is_wanted(), move |device, dy| {
            let total = match grad.take() {
                None => device.zeros(shape, dy.dtype(), Kind::Gradient)?,
                Some(so_far) if so_far.is_unshared() => so_far,
                Some(so_far) => {
                    let total = device.empty_like(&so_far, Kind::Gradient)?;
                    device.copy(&so_far, &total).map(|()| total)?
                }
            };
            let part = total.sliced(side, start, len);
            map(device, Function::COPY, (&dy, None), Some(&part), &part)?;
            grad.add(device, total)
        }))
    }

    /// Strided views of consecutive parts of `side`, whose lengths add up to it.
    #[track_caller]
    pub fn split(&self, side: usize, lens: &[usize]) -> Result<Vec<Self>> {
        self.device.charge_line();
        let whole = self.side("split", side)?;
        if lens.contains(&0) || lens.iter().try_fold(0usize, |sum, &len| sum.checked_add(len)) != Some(whole) {
            let reason = format_args!("the parts must be at least 1 and add up to {whole}, but they are {lens:?}");
            return Err(self.refusal("split", reason));
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for &len in lens {
            parts.push(self.narrow(side, start, len)?);
            start += len;
        }
        Ok(parts)
    }

    pub(super) fn checked_shape(&self, op: &str, sides: &[usize]) -> Result<Shape> {
        if !(1..=MAX_RANK).contains(&sides.len()) || sides.contains(&0) {
            let reason = format_args!("a tensor has from 1 to {MAX_RANK} sides, each at least 1, so not {sides:?}");
            return Err(self.refusal(op, reason));
        }
        // With room for the threads that a kernel gives each value.
        let len = sides.iter().try_fold(1usize, |len, &side| len.checked_mul(side));
        if len.is_none_or(|len| len > usize::MAX >> 8) {
            let refusal = self.refusal(op, format_args!("{sides:?} has more values than can be addressed"));
            return Err(Error::SizeLimit(refusal.to_string()));
        }
        Ok(Shape::new(sides))
    }
}
