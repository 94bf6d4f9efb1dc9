//! The sizes that the kernels and their launches share. `launch/sizes.rs` says what this file may hold.

/// Threads in a block, each with a channel of its own.
pub const BLOCK: usize = 128;

/// The states that a block takes.
pub const STATES: usize = 16;

/// The positions that lie in shared memory together.
pub const TILE: usize = 16;

/// The ranks of dt_proj that lie in shared memory. Any further ones stay in global memory, so that a scan of any width
/// fits in the 64 KiB of the smallest GPU.
pub const STAGED_RANKS: usize = 16;

// Backward carries τ, the gradient of log a (see the top of kernels.cu), from position to position, and computes it
// afresh after a chunk of this many. Its rounding error grows with this number, and shows only in f32.
pub const CHUNK_IN_F32: usize = 16;
pub const CHUNK_IN_HALF_PRECISION: usize = 64;

// The size of each kernel's `__shared__` variables, which a `static_assert` beside them checks. All are f32, of 4
// bytes. A column holds one value for each position and channel of a tile. Forward keeps B, C and two columns.
pub const COLUMN_BYTES: usize = TILE * BLOCK * 4;
pub const FORWARD_SHARED_BYTES: usize = 2 * TILE * STATES * 4 + 2 * COLUMN_BYTES;
pub const AHEAD_SHARED_BYTES: usize = FORWARD_SHARED_BYTES + 2 * COLUMN_BYTES;
pub const BEHIND_SHARED_BYTES: usize = FORWARD_SHARED_BYTES + 3 * COLUMN_BYTES;
