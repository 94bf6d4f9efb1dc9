//! Arrays whose values lie at strides, which only the general ops read.
//!
//! A view counts as strided even if its values happen to be contiguous, since it need not be aligned. That way a model
//! which runs at one batch size runs at all.

use super::{Array, MAX_RANK, Shape};

impl Array {
    pub fn is_strided(&self) -> bool {
        self.strides.is_some()
    }

    /// How many values apart neighbours lie on each side. It is zero on a side that repeats, or has only one place.
    pub fn strides(&self) -> [usize; MAX_RANK] {
        std::array::from_fn(|side| match (self.shape.get(side), self.strides) {
            (None | Some(1), _) => 0,
            (_, Some(strides)) => strides[side],
            (_, None) => self.shape[side + 1..].iter().product(),
        })
    }

    /// The values at these strides from the one that lies `start` after the first.
    pub fn strided(&self, start: usize, shape: Shape, strides: &[usize; MAX_RANK]) -> Self {
        let view = Self { offset: self.offset + start, shape, strides: Some(*strides), ..self.clone() };
        assert!(start + view.reach() <= self.reach(), "a view of {shape:?} lies outside {:?}", self.shape);
        view
    }

    /// All that lies from the first value to the last, as a flat array.
    pub fn span(&self) -> Self {
        Self { shape: [self.reach()].into(), strides: None, ..self.clone() }
    }

    fn reach(&self) -> usize {
        1 + self.shape.iter().zip(self.strides()).map(|(len, stride)| (len - 1) * stride).sum::<usize>()
    }

    /// With sides of one, and missing ones in front, repeated to `shape`.
    pub fn expanded(&self, shape: Shape) -> Self {
        let mut strides = self.strides();
        strides.rotate_right(shape.len() - self.shape.len());
        self.strided(0, shape, &strides)
    }

    pub fn sliced(&self, side: usize, start: usize, len: usize) -> Self {
        let strides = self.strides();
        self.strided(start * strides[side], self.shape.with_side(side, len), &strides)
    }

    /// With the other sides in their order before it.
    pub fn with_side_last(&self, side: usize) -> Self {
        let (mut shape, mut strides) = (self.shape, self.strides());
        shape.sides[side..shape.rank].rotate_left(1);
        strides[side..shape.rank].rotate_left(1);
        self.strided(0, shape, &strides)
    }

    /// The same values in the same order under `shape`, if any strides give that. Contiguous values stay so.
    pub fn reshaped(&self, shape: Shape) -> Option<Self> {
        if !self.is_strided() {
            return Some(self.part(0, shape));
        }
        let mut old = self.shape.iter().copied().zip(self.strides()).filter(|&(len, _)| len > 1).rev();
        // Old sides gather into a run of evenly spaced values, from which the new ones are cut.
        let (mut strides, mut run, mut stride) = ([0; MAX_RANK], 1usize, 0);
        for (side, &len) in shape.iter().enumerate().rev() {
            while !run.is_multiple_of(len) {
                let (old_len, old_stride) = old.next()?;
                if run == 1 {
                    stride = old_stride;
                } else if old_stride != stride * run {
                    return None;
                }
                run *= old_len;
            }
            (strides[side], stride, run) = (stride, stride * len, run / len);
        }
        Some(self.strided(0, shape, &strides))
    }
}
