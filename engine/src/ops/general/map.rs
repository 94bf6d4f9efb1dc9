//! One function of one or two arrays, value by value.

use super::cpu;
use super::layout::{LAST, Strided, Teams, merged};
use crate::array::Array;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Target;

/// Of `a` and, from `Add` on, of `b`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Function {
    Scale(f32),
    Abs,
    Relu,
    Add,
    Sub,
    Mul,
    /// `a` times the sign of `b`.
    AbsSlope,
    /// `a` where `b` is positive.
    ReluSlope,
}

impl Function {
    pub const COPY: Self = Self::Scale(1.0);

    /// `Function` in the kernels, and the factor.
    fn code(self) -> (usize, f32) {
        match self {
            Self::Scale(factor) => (0, factor),
            Self::Abs => (1, 1.0),
            Self::Relu => (2, 1.0),
            Self::Add => (3, 1.0),
            Self::Sub => (4, 1.0),
            Self::Mul => (5, 1.0),
            Self::AbsSlope => (6, 1.0),
            Self::ReluSlope => (7, 1.0),
        }
    }
}

/// `out = addend + function(a, b)`, all in one precision. `a` and `b` are expanded to the shape of `out`, which may be
/// strided, and may be any of the others.
pub(super) fn map(
    device: &Device,
    function: Function,
    (a, b): (&Array, Option<&Array>),
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let arrays = [a, b.unwrap_or(a), addend.unwrap_or(out), out].map(|array| array.expanded(out.shape()));
    let arrays = merged(arrays.each_ref());
    let [a, second, more, out] = &arrays;
    let (b, addend) = (b.and(Some(second)), addend.and(Some(more)));
    if device.target() == Target::Cpu {
        return device.on_cpu(|| cpu::map(function, (a, b), addend, out));
    }
    let (teams, (code, factor)) = (Teams::new(&arrays.each_ref(), out.shape()[LAST]), function.code());
    let name = if b.is_some() { "general_binary" } else { "general_unary" };
    let [a, b, addend, to] = [Some(a), b, addend, Some(out)].map(Strided);
    teams
        .launch(name, out.dtype(), out.rows() * out.channels().div_ceil(teams.reach()))
        .run(device, &[&out.shape(), &code, &factor, &a, &b, &addend, &to])
}
