//! The sizes that the kernels and their launches share. `launch/sizes.rs` says what this file may hold.

/// The threads in a block.
pub const BLOCK: usize = 128;

/// The channels that are multiplied together.
pub const SLAB: usize = 32;

/// The pixels down and across a tile.
pub const TILE: usize = 16;

// In shared memory: a slab of a tile with its halo, and the weights between one slab of inputs and one of outputs.
pub const WINDOW_BYTES: usize = (TILE + 2) * (TILE + 2) * SLAB * 2;
pub const WEIGHT_BYTES: usize = 9 * SLAB * SLAB * 2;
