//! The values that a kernel can be given.

use crate::array::Array;

/// An argument as the kernel's parameter holds it.
pub(crate) type Words = Vec<u32>;

pub(crate) trait Argument {
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    fn words(&self) -> Words;

    /// Every array that the kernel can reach through this argument. A recorded step runs launches side by side unless
    /// these overlap, so one that is left out is a race.
    fn arrays(&self) -> Vec<&Array> {
        Vec::new()
    }
}

/// The words of a struct of `long`s and pointers.
pub(crate) fn longs(values: impl IntoIterator<Item = usize>) -> Words {
    values.into_iter().flat_map(|value| [value as u32, (value as u64 >> 32) as u32]).collect()
}

/// For a `long`, or for an `int`, which takes the first word.
impl Argument for usize {
    fn words(&self) -> Words {
        longs([*self])
    }
}

/// For an `int`.
impl Argument for bool {
    fn words(&self) -> Words {
        vec![u32::from(*self)]
    }
}

impl Argument for f32 {
    fn words(&self) -> Words {
        vec![self.to_bits()]
    }
}

/// For a struct of `float`s.
impl<const LEN: usize> Argument for [f32; LEN] {
    fn words(&self) -> Words {
        self.map(f32::to_bits).into()
    }
}

/// For a struct of `int`s.
impl<const LEN: usize> Argument for [usize; LEN] {
    fn words(&self) -> Words {
        self.map(|value| value as u32).into()
    }
}

impl Argument for Array {
    fn words(&self) -> Words {
        self.address().words()
    }

    fn arrays(&self) -> Vec<&Array> {
        vec![self]
    }
}

/// For a struct of four pointers, such as `Parts`. Those that are left over are null.
impl<const LEN: usize> Argument for [Array; LEN] {
    fn words(&self) -> Words {
        const { assert!(LEN <= 4) };
        longs((0..4).map(|index| self.get(index).map_or(0, Array::address)))
    }

    fn arrays(&self) -> Vec<&Array> {
        self.iter().collect()
    }
}

/// A pointer that may be null.
impl Argument for Option<&Array> {
    fn words(&self) -> Words {
        self.map_or(0, Array::address).words()
    }

    fn arrays(&self) -> Vec<&Array> {
        self.iter().copied().collect()
    }
}
