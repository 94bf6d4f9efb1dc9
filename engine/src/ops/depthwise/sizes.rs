//! The sizes that the kernels and their launches share. `launch/sizes.rs` says what this file may hold.

/// The bytes of a pixel's channels that a block takes.
pub const SLAB_BYTES: usize = 64;

/// The bytes of a slab that a thread computes, and those that it copies to shared memory at a time.
pub const COMPUTED_BYTES: usize = 4;
pub const COPIED_BYTES: usize = 16;

pub const TILE_COLUMNS: usize = 16;
pub const TILE_ROWS: usize = 8;
