//! `cudaDataType`, by which NVIDIA's libraries name the type of a matrix's values.

use std::ffi::c_int;

pub const REAL_F32: c_int = 0;
pub const REAL_F64: c_int = 1;
pub const REAL_F16: c_int = 2;
pub const COMPLEX_F32: c_int = 4;
pub const COMPLEX_F64: c_int = 5;
const REAL_BF16: c_int = 14;

/// Of a floating-point type. The complex types of half precision are as wide as `REAL_F32`.
pub fn value_bytes(value_type: c_int) -> usize {
    match value_type {
        REAL_F16 | REAL_BF16 => 2,
        REAL_F64 | COMPLEX_F32 => 8,
        COMPLEX_F64 => 16,
        _ => 4,
    }
}
