//! The sizes that the kernels and their launches share. `launch/sizes.rs` says what this file may hold.

/// Threads in a block, each with a channel of its own.
pub const BLOCK: usize = 128;

/// The states that a block takes.
pub const STATES: usize = 16;

/// The positions that lie in shared memory together.
pub const TILE: usize = 16;

/// The ranks of dt_proj that lie in shared memory together. Further ones take turns, so that a scan of any width fits
/// in the 64 KiB of the smallest GPU.
pub const RANKS: usize = 16;

// Backward carries τ, the gradient of log a (see the top of kernels.cu), from position to position, and computes it
// afresh after a chunk of this many. Its rounding error grows with this number, and shows only in f32.
pub const CHUNK_IN_F32: usize = 16;
pub const CHUNK_IN_HALF_PRECISION: usize = 64;

// What each kernel keeps in shared memory: numbers in f32, and values in the precision of its operands. A
// `static_assert` checks them against the kernel's own type.
pub const TILE_LEN: usize = TILE * BLOCK;
pub const FORWARD_FLOATS: usize = TILE_LEN + 2 * TILE * STATES + RANKS * TILE + RANKS * BLOCK + BLOCK;
pub const FORWARD_VALUES: usize = TILE_LEN;
pub const AHEAD_FLOATS: usize = FORWARD_FLOATS + TILE_LEN;
pub const BEHIND_FLOATS: usize = AHEAD_FLOATS + TILE_LEN + TILE;
pub const BACKWARD_VALUES: usize = FORWARD_VALUES + TILE_LEN;
