//! The sizes that the kernels and their launches share. `launch/sizes.rs` says what this file may hold.

// A tile has as many rows as make this many values on the wider side of the product.
pub const FORWARD_TILE_VALUES: usize = 8192;
pub const BACKWARD_TILE_VALUES: usize = 4096;
