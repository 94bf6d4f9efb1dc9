//! How an op describes a launch of one of its CUDA kernels. This much needs no toolkit, so an estimate for CUDA runs
//! the same code as a trial does, down to the launch.

mod argument;
#[cfg(any(feature = "gpu", test))]
pub(crate) mod schedule;
mod sizes;
#[cfg(test)]
mod tests;
mod work;

pub(crate) use argument::{Argument, Words, longs};
pub(crate) use sizes::{THREADS, VECTOR};
pub use work::LaunchWork;

use crate::Precision;
use crate::array::Array;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::gpu_limits::{LARGEST_GRID, shared_bytes_per_block};

/// One compiled variant of a kernel. The name starts with its family: the folder of its `kernels.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub dtype: Precision,
    /// Whether every thread's run of channels is whole and can be moved by one wide load.
    pub aligned: bool,
}

#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub(crate) struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub block: [usize; 2],
    pub dynamic_shared_bytes: usize,
    /// The size of the kernel's `__shared__` variables. A launch with no dynamic shared memory may leave this at 0,
    /// because the compiler allows at most 48 KiB, which every GPU has.
    pub static_shared_bytes: usize,
    /// The kernel strides along x, so the grid may be cut to the blocks that the GPU holds at once.
    pub strides: bool,
    /// Whether no other launch of a recorded step may run beside this one.
    pub runs_alone: bool,
    /// See [`LaunchWork::operations`].
    pub operations: usize,
}

impl Launch {
    /// Exactly this grid of one-dimensional blocks.
    pub fn grid(name: &'static str, dtype: Precision, grid: [usize; 3], threads: usize) -> Self {
        let kernel = Kernel { name, dtype, aligned: true };
        Self {
            kernel,
            grid,
            block: [threads, 1],
            dynamic_shared_bytes: 0,
            static_shared_bytes: 0,
            strides: false,
            runs_alone: false,
            operations: 0,
        }
    }

    /// Threads stride over `items`.
    pub fn over(name: &'static str, dtype: Precision, items: usize) -> Self {
        Self { strides: true, ..Self::grid(name, dtype, [items.div_ceil(THREADS), 1, 1], THREADS) }
    }

    /// A thread keeps `vector` channels of `like` (x) and strides over `items`, which are rows or tiles of rows (y).
    /// See `Lane` in `cuda/common.cuh`.
    pub fn lanes(name: &'static str, like: &Array, vector: usize, items: usize) -> Self {
        Self::across(THREADS, name, like, vector, items)
    }

    /// The same, but a block keeps to a slab of 64 channels and so covers more items. That leaves fewer sums to add
    /// across blocks, and lets neighbouring pixels meet in its cache.
    pub fn slabs(name: &'static str, like: &Array, vector: usize, items: usize) -> Self {
        Self::across(64 / vector, name, like, vector, items)
    }

    fn across(most: usize, name: &'static str, like: &Array, vector: usize, items: usize) -> Self {
        let lanes = like.channels().div_ceil(vector);
        let across = lanes.div_ceil(lanes.div_ceil(most));
        let down = THREADS / across;
        Self {
            kernel: Kernel { name, dtype: like.dtype(), aligned: like.channels().is_multiple_of(vector) },
            grid: [items.div_ceil(down), lanes.div_ceil(across), 1],
            block: [across, down],
            dynamic_shared_bytes: 0,
            static_shared_bytes: 0,
            strides: true,
            runs_alone: false,
            operations: 0,
        }
    }

    pub fn aligned(mut self, aligned: bool) -> Self {
        self.kernel.aligned = aligned;
        self
    }

    /// For a kernel with a few long blocks. Beside another kernel, they would crowd onto the multiprocessors that are
    /// free when it starts, and stay there.
    pub fn alone(self) -> Self {
        Self { runs_alone: true, ..self }
    }

    pub fn operations(self, operations: usize) -> Self {
        Self { operations, ..self }
    }

    pub fn dynamic_shared(self, dynamic_shared_bytes: usize) -> Self {
        Self { dynamic_shared_bytes, ..self }
    }

    pub fn static_shared(self, static_shared_bytes: usize) -> Self {
        Self { static_shared_bytes, ..self }
    }

    /// The arguments must be those of the kernel's signature, in its order.
    pub fn run(self, device: &Device, arguments: &[&dyn Argument]) -> Result<()> {
        self.check_grid()?;
        self.check_shared_memory(device)?;
        device.launch(|| self.work(arguments), |gpu| gpu.launch(&self, arguments))
    }

    fn work(&self, arguments: &[&dyn Argument]) -> LaunchWork {
        let (Kernel { name, dtype, aligned }, [x, y, z]) = (self.kernel, self.grid);
        let operands: Vec<_> = arguments.iter().flat_map(|argument| argument.arrays()).collect();
        let channels = operands.iter().max_by_key(|array| array.len()).map_or(1, |array| array.channels());
        LaunchWork {
            is_aligned: aligned,
            operations: self.operations,
            sizes: vec![x * y * z, self.block[0], channels],
            ..LaunchWork::on(name, dtype, operands)
        }
    }

    fn check_grid(&self) -> Result<()> {
        let ([x, y, z], [most_x, most_y, most_z]) = (self.grid, LARGEST_GRID);
        if (x > most_x && !self.strides) || y > most_y || z > most_z {
            return Err(Error::SizeLimit(format!("{} needs a grid of {x} × {y} × {z} blocks", self.kernel.name)));
        }
        Ok(())
    }

    fn check_shared_memory(&self, device: &Device) -> Result<()> {
        let Some(architecture) = device.architecture() else { return Ok(()) };
        let needed_bytes = self.dynamic_shared_bytes + self.static_shared_bytes;
        match shared_bytes_per_block(architecture) {
            Some(limit_bytes) if needed_bytes > limit_bytes => Err(Error::SizeLimit(format!(
                "{} is too wide for sm_{architecture} at any batch: {} needs {} KiB of shared memory, and may have {}",
                device.owner(),
                self.kernel.name,
                needed_bytes.div_ceil(1024),
                limit_bytes / 1024,
            ))),
            _ => Ok(()),
        }
    }
}
