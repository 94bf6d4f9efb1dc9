//! Values with a shape and no history: what kernels read and write.

mod strided;

use std::fmt;
use std::ops::{Deref, Range};
use std::rc::Rc;

use crate::Precision;
use crate::buffer::Buffer;

pub(crate) const MAX_RANK: usize = 5;

/// The sides of an array, outermost first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    sides: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    pub fn new(sides: &[usize]) -> Self {
        let mut shape = Self { sides: [1; MAX_RANK], rank: sides.len() };
        shape.sides[..sides.len()].copy_from_slice(sides);
        shape
    }

    pub fn with_side(mut self, side: usize, len: usize) -> Self {
        self.sides[side] = len;
        self
    }

    pub fn with_channels(self, channels: usize) -> Self {
        self.with_side(self.rank - 1, channels)
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Shape {
    fn from(sides: [usize; RANK]) -> Self {
        Self::new(&sides)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sides[..self.rank]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(formatter)
    }
}

/// A part of a buffer, channels last. A clone shares the values.
#[derive(Clone)]
pub(crate) struct Array {
    buffer: Rc<Buffer>,
    offset: usize,
    shape: Shape,
    dtype: Precision,
    /// `None` if the values are contiguous.
    strides: Option<[usize; MAX_RANK]>,
}

impl Array {
    pub fn new(buffer: Buffer, shape: Shape, dtype: Precision) -> Self {
        Self { buffer: Rc::new(buffer), offset: 0, shape, dtype, strides: None }
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn sides(&self) -> &[usize] {
        &self.shape
    }

    pub fn dtype(&self) -> Precision {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The last side.
    pub fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The product of all sides but the last: the pixels of a batch of images.
    pub fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    /// Batch, height, width and channels of a batch of images.
    pub fn nhwc(&self) -> [usize; 4] {
        (*self.shape).try_into().expect("a batch of images has four sides")
    }

    /// Every kernel gets its arrays through this, so none can take a strided one for contiguous.
    pub fn address(&self) -> usize {
        assert!(!self.is_strided(), "a strided view of {:?} was taken for contiguous", self.shape);
        self.buffer.address() + self.offset * self.dtype.size()
    }

    /// The values from `start` on, under another shape.
    pub fn part(&self, start: usize, shape: impl Into<Shape>) -> Self {
        assert!(!self.is_strided(), "a strided view of {:?} has no parts", self.shape);
        let part = Self { offset: self.offset + start, shape: shape.into(), ..self.clone() };
        assert!(start + part.len() <= self.len(), "{:?} at {start} lies outside {:?}", part.shape, self.shape);
        part
    }

    /// A range along the first side.
    pub fn narrow(&self, range: Range<usize>) -> Self {
        self.part(range.start * (self.len() / self.shape[0]), self.shape.with_side(0, range.len()))
    }

    /// Whether these values are contiguous and nothing else can see them, so that an op may overwrite them.
    pub fn is_unshared(&self) -> bool {
        Rc::strong_count(&self.buffer) == 1 && !self.is_strided()
    }
}
