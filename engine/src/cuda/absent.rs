//! Stands in for the CUDA backend in a build without it. No `Gpu` can be opened, so nothing else here can be called.

use crate::array::Array;
use crate::error::{Error, Result};
use crate::hardware::{HardwareInfo, Peaks};
use crate::launch::{Argument, Launch};
use crate::memory::Storage;
use crate::ops::{Convolution, Product};

pub(crate) enum Gpu {}
pub(crate) enum Graph {}
pub(crate) struct Allocation;

macro_rules! uncallable {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        $(pub fn $name(&self, $(_: $argument),*) -> Result<$result> {
            match *self {}
        })*
    };
}

impl Graph {
    uncallable! {
        fn launch() -> ();
    }
}

impl Gpu {
    pub fn open(_ordinal: usize) -> Result<Self> {
        Err(Error::Unavailable("this program was built without CUDA; `make cuda` builds sweep-cuda".into()))
    }

    pub fn capture<T>(&self, _: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        match *self {}
    }

    pub fn timed(&self, _: impl FnOnce() -> Result<()>) -> Result<()> {
        match *self {}
    }

    uncallable! {
        fn info() -> HardwareInfo;
        fn synchronize() -> ();
        fn open_pool(Option<u64>) -> ();
        fn reset_peaks() -> ();
        fn peaks() -> Peaks;
        fn close_pool() -> bool;
        fn allocate(usize) -> Storage<Allocation>;
        fn fill_bytes(&Array, u8) -> ();
        fn copy(&Array, &Array) -> ();
        fn upload(&[u32], &Array) -> ();
        fn download(&Array, &mut [u32]) -> ();
        fn launch(&Launch, &[&dyn Argument]) -> ();
        fn multiply(&Product<'_>, &Array) -> ();
        fn convolve(&Convolution<'_>, &Array) -> ();
        fn start_timing() -> ();
        fn finish_timing() -> Vec<f64>;
    }
}
