//! Brings strided arrays into the one form that the kernels take: five sides, the last as long as it can be.

use super::sizes::{AHEAD, VECTOR_BYTES};
use crate::Precision;
use crate::array::{Array, MAX_RANK, Shape};
use crate::launch::{Argument, Launch, THREADS, Words, longs};

pub(super) const LAST: usize = MAX_RANK - 1;

/// The same values with ones before their sides.
pub(super) fn padded(array: &Array) -> Array {
    let shape = array.shape();
    array.expanded(Shape::new(&[&[1; MAX_RANK][shape.len()..], &shape].concat()))
}

/// Arrays of one shape, with neighbouring sides joined wherever all of them allow it.
pub(super) fn merged<const ARRAYS: usize>(arrays: [&Array; ARRAYS]) -> [Array; ARRAYS] {
    let (shape, old) = (arrays[0].shape(), arrays.map(Array::strides));
    let (mut sides, mut strides, mut at) = ([1; MAX_RANK], [[0; MAX_RANK]; ARRAYS], MAX_RANK);
    for side in (0..shape.len()).rev().filter(|&side| shape[side] > 1) {
        if at == MAX_RANK || old.iter().zip(&strides).any(|(old, new)| old[side] != new[at] * sides[at]) {
            at -= 1;
            strides.iter_mut().zip(&old).for_each(|(new, old)| new[at] = old[side]);
        }
        sides[at] *= shape[side];
    }
    std::array::from_fn(|index| arrays[index].strided(0, sides.into(), &strides[index]))
}

/// The values that a thread moves at once along `side`: a vector if every array allows it, or else one.
pub(super) fn vector(arrays: &[&Array], side: usize) -> usize {
    let wide = VECTOR_BYTES / arrays[0].dtype().size();
    let allows = |array: &&Array| {
        let strides = array.strides();
        let rows_align = (0..MAX_RANK).all(|other| other == side || strides[other].is_multiple_of(wide));
        strides[side] == 0 || (strides[side] == 1 && rows_align && array.span().address().is_multiple_of(VECTOR_BYTES))
    };
    if arrays[0].shape()[side].is_multiple_of(wide) && arrays.iter().all(allows) { wide } else { 1 }
}

/// A launch in which up to a warp (x) shares each of the `items` (y) that it strides over.
pub(super) struct Teams {
    vector: usize,
    width: usize,
}

impl Teams {
    /// For items that are `len` values along the last side.
    pub fn new(arrays: &[&Array], len: usize) -> Self {
        let vector = vector(arrays, LAST);
        let lanes = len.div_ceil(vector).min(32 * AHEAD).next_power_of_two();
        Self { vector, width: (lanes / AHEAD).max(lanes.min(4)) }
    }

    /// The values that a team fetches at once.
    pub fn reach(&self) -> usize {
        self.width * AHEAD * self.vector
    }

    pub fn launch(&self, name: &'static str, dtype: Precision, items: usize) -> Launch {
        let launch = Launch::over(name, dtype, items * self.width).aligned(self.vector > 1);
        Launch { block: [self.width, THREADS / self.width], ..launch }
    }
}

/// For `Sides`.
impl Argument for Shape {
    fn words(&self) -> Words {
        longs((0..MAX_RANK).map(|side| self.get(side).copied().unwrap_or(0)))
    }
}

/// For `Strided`, whose pointer may be null.
pub(super) struct Strided<'a>(pub Option<&'a Array>);

impl Argument for Strided<'_> {
    fn words(&self) -> Words {
        let (address, strides) = self.0.map_or((0, [0; MAX_RANK]), |array| (array.span().address(), array.strides()));
        longs([address].into_iter().chain(strides))
    }

    fn arrays(&self) -> Vec<&Array> {
        self.0.into_iter().collect()
    }
}
