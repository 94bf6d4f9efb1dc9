//! The GPU that is emulated, as sweep describes it.

use std::env;
use std::ffi::c_int;
use std::sync::LazyLock;

/// The newest CUDA that the driver claims to run. It is above that of every PyTorch.
pub const DRIVER_VERSION: c_int = 13_090;

/// It is read at its first use, so that each fork of a process that has not used it can have a GPU of its own.
pub static GPU: LazyLock<Gpu> = LazyLock::new(|| {
    let description = env::var("SWEEP_EMULATED_GPU").unwrap_or_default();
    Gpu::parse(&description).expect("sweep describes the GPU in SWEEP_EMULATED_GPU")
});

/// How many such GPUs the process sees. The hook sets this for a distributed run.
pub fn count() -> c_int {
    env::var("SWEEP_EMULATED_GPU_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(1)
}

/// The UUID of the GPU with this number.
pub fn uuid(device: c_int) -> [u8; 16] {
    (device as u128 + 1).to_be_bytes()
}

#[derive(Debug, PartialEq)]
pub struct Gpu {
    pub name: String,
    pub total_bytes: usize,
    pub context_bytes: usize,
    /// Whether it hands out more memory than it has, so that a trial can show what it needs.
    pub is_unlimited: bool,
    /// 90 for sm_90.
    pub architecture: c_int,
    multiprocessors: c_int,
    /// Of each multiprocessor.
    shared_memory_bytes: c_int,
    l2_bytes: c_int,
}

/// The numbers of the attributes, which are the same in the runtime and in the driver.
pub mod attribute {
    use std::ffi::c_int;

    pub const THREADS_PER_BLOCK: c_int = 1;
    pub const BLOCK_X: c_int = 2;
    pub const BLOCK_Y: c_int = 3;
    pub const BLOCK_Z: c_int = 4;
    pub const GRID_X: c_int = 5;
    pub const GRID_Y: c_int = 6;
    pub const GRID_Z: c_int = 7;
    pub const SHARED_MEMORY_PER_BLOCK: c_int = 8;
    pub const CONSTANT_MEMORY: c_int = 9;
    pub const WARP_SIZE: c_int = 10;
    pub const PITCH: c_int = 11;
    pub const REGISTERS_PER_BLOCK: c_int = 12;
    pub const CLOCK_KHZ: c_int = 13;
    pub const MULTIPROCESSORS: c_int = 16;
    pub const CAN_MAP_HOST_MEMORY: c_int = 19;
    pub const CONCURRENT_KERNELS: c_int = 31;
    pub const MEMORY_CLOCK_KHZ: c_int = 36;
    pub const MEMORY_BUS_BITS: c_int = 37;
    pub const L2_BYTES: c_int = 38;
    pub const THREADS_PER_MULTIPROCESSOR: c_int = 39;
    pub const UNIFIED_ADDRESSING: c_int = 41;
    pub const MAJOR: c_int = 75;
    pub const MINOR: c_int = 76;
    pub const STREAM_PRIORITIES: c_int = 78;
    pub const SHARED_MEMORY_PER_MULTIPROCESSOR: c_int = 81;
    pub const REGISTERS_PER_MULTIPROCESSOR: c_int = 82;
    pub const COOPERATIVE_LAUNCH: c_int = 95;
    pub const SHARED_MEMORY_PER_BLOCK_OPT_IN: c_int = 97;
    pub const VIRTUAL_MEMORY: c_int = 102;
    pub const BLOCKS_PER_MULTIPROCESSOR: c_int = 106;
    pub const RESERVED_SHARED_MEMORY: c_int = 111;
    pub const CLUSTER_LAUNCH: c_int = 120;
}

impl Gpu {
    /// `emulation.rs` in src/script/ writes seven values and then the name, with commas between them.
    fn parse(description: &str) -> Option<Self> {
        let mut fields = description.splitn(8, ',');
        Some(Self {
            total_bytes: fields.next()?.parse().ok()?,
            context_bytes: fields.next()?.parse().ok()?,
            is_unlimited: fields.next()?.parse().ok()?,
            architecture: fields.next()?.parse().ok()?,
            multiprocessors: fields.next()?.parse().ok()?,
            shared_memory_bytes: fields.next()?.parse().ok()?,
            l2_bytes: fields.next()?.parse().ok()?,
            name: fields.next()?.into(),
        })
    }

    /// Any attribute that is not listed here is a feature that the GPU lacks, or a number such as its place on the bus.
    pub fn attribute(&self, number: c_int) -> c_int {
        use attribute::*;
        let reserved_shared_bytes = if self.architecture >= 80 { 1024 } else { 0 };
        let (resident_threads, resident_blocks) = self.resident_threads_and_blocks();
        match number {
            THREADS_PER_BLOCK | BLOCK_X | BLOCK_Y => 1024,
            BLOCK_Z => 64,
            GRID_X | PITCH => c_int::MAX,
            GRID_Y | GRID_Z => 65_535,
            WARP_SIZE => 32,
            SHARED_MEMORY_PER_BLOCK => 48 << 10,
            CONSTANT_MEMORY | REGISTERS_PER_BLOCK | REGISTERS_PER_MULTIPROCESSOR => 64 << 10,
            MULTIPROCESSORS => self.multiprocessors,
            L2_BYTES => self.l2_bytes,
            MAJOR => self.architecture / 10,
            MINOR => self.architecture % 10,
            THREADS_PER_MULTIPROCESSOR => resident_threads,
            BLOCKS_PER_MULTIPROCESSOR => resident_blocks,
            SHARED_MEMORY_PER_MULTIPROCESSOR => self.shared_memory_bytes,
            SHARED_MEMORY_PER_BLOCK_OPT_IN => self.shared_memory_bytes - reserved_shared_bytes,
            RESERVED_SHARED_MEMORY => reserved_shared_bytes,
            // These three are an H100's, for every GPU.
            CLOCK_KHZ => 1_980_000,
            MEMORY_CLOCK_KHZ => 2_619_000,
            MEMORY_BUS_BITS => 5120,
            CAN_MAP_HOST_MEMORY | CONCURRENT_KERNELS | UNIFIED_ADDRESSING => 1,
            STREAM_PRIORITIES | COOPERATIVE_LAUNCH | VIRTUAL_MEMORY => 1,
            CLUSTER_LAUNCH => (self.architecture >= 90).into(),
            _ => 0,
        }
    }

    /// How many of each one multiprocessor holds at a time.
    fn resident_threads_and_blocks(&self) -> (c_int, c_int) {
        match self.architecture {
            75 => (1024, 16),
            86 | 87 => (1536, 16),
            89 | 110.. => (1536, 24),
            _ => (2048, 32),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_may_have_all_shared_memory_but_what_the_architecture_reserves() {
        for (description, bytes) in
            [("9,1,false,75,40,65536,4,t4", 65_536), ("9,1,false,90,132,233472,50,h100", 232_448)]
        {
            assert_eq!(Gpu::parse(description).unwrap().attribute(attribute::SHARED_MEMORY_PER_BLOCK_OPT_IN), bytes);
        }
    }

    #[test]
    fn a_name_may_hold_commas() {
        assert_eq!(Gpu::parse("9,1,false,75,40,65536,4,one, two").unwrap().name, "one, two");
        assert_eq!(Gpu::parse("9,1,false,75"), None);
    }
}
