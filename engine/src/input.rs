//! The data that a model trains on.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// One part of a sample. A model gets a batch of it as one f32 tensor.
#[derive(Clone, Debug)]
pub struct Input {
    pub(crate) name: &'static str,
    /// Of one sample, as the model gets it.
    pub(crate) sides: Vec<usize>,
    /// Whether files hold the last side first.
    pub(crate) is_image: bool,
    pub(crate) values: Values,
    pub(crate) wants_gradient: bool,
    pub(crate) maker: Option<Maker>,
    /// Where the workload declared it.
    pub(crate) line: &'static Location<'static>,
}

impl Input {
    /// A sample with these sides, of which there are at most four. The model gets `[batch, ...sides]`, and files hold
    /// the same under `name`.
    #[track_caller]
    pub fn new(name: &'static str, sides: &[usize], values: Values) -> Self {
        let line = Location::caller();
        Self { name, sides: sides.into(), is_image: false, values, wants_gradient: false, maker: None, line }
    }

    /// An image. The model gets `[batch, height, width, channels]`, and files hold `[batch, channels, height, width]`.
    #[track_caller]
    pub fn image(name: &'static str, channels: usize, [height, width]: [usize; 2], values: Values) -> Self {
        Self { is_image: true, ..Self::new(name, &[height, width, channels], values) }
    }

    /// Makes backward find this input's gradient, which a dump holds under the input's name.
    pub fn with_gradient(self) -> Self {
        Self { wants_gradient: true, ..self }
    }

    /// Replaces the synthetic samples. `make(index, values)` gets one sample's values as seeded random numbers from 0
    /// up to 1, and rewrites them. It is called for the first few samples, which the rest of the batch repeats.
    pub fn with_samples(self, make: impl Fn(usize, &mut [f32]) + Send + Sync + 'static) -> Self {
        Self { maker: Some(Maker(Arc::new(make))), ..self }
    }

    /// The values in one sample. It saturates, so that an absurd size fails when it is given memory.
    pub(crate) fn len(&self) -> usize {
        self.sides.iter().fold(1, |len, &side| len.saturating_mul(side))
    }

    /// The last side.
    pub(crate) fn row_len(&self) -> usize {
        self.sides.last().copied().unwrap_or(1)
    }
}

type Make = dyn Fn(usize, &mut [f32]) + Send + Sync;

#[derive(Clone)]
pub(crate) struct Maker(pub Arc<Make>);

impl fmt::Debug for Maker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the workload's own samples")
    }
}

/// What an input may hold, and what a synthetic one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Values {
    /// Any number; synthetic ones are standard normal.
    Real,
    /// From 0 to 1; synthetic ones are either.
    Probability,
    /// A whole number below this count of classes.
    Class(usize),
    /// Numbers that never fall along the last side; synthetic ones run from 0 to 1.
    Ascending,
    /// One whole number throughout a sample, and another in the next. The numbers repeat, so f32 holds them exactly in
    /// a batch of any size. They are never read from a file.
    SampleId,
}
