//! cuFFT. PyTorch asks a plan how much workspace it needs, and allocates that itself.

use std::ffi::c_int;
use std::slice;

use crate::ffi::{Out, Status, new_handle, succeed};
use crate::types::{COMPLEX_F32, COMPLEX_F64, REAL_F16, REAL_F32, REAL_F64};

/// The longest transform that needed no workspace on an H100.
const LONGEST_IN_ONE_PASS: usize = 1 << 14;

succeed!(cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea cufftXtExec);

#[unsafe(no_mangle)]
extern "C" fn cufftCreate(plan: Out<c_int>) -> Status {
    plan.set(new_handle() as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cufftXtMakePlanMany(
    _plan: c_int,
    rank: c_int,
    sizes: *const usize,
    _input_layout: usize,
    _input_stride: i64,
    _input_distance: i64,
    input_type: c_int,
    _output_layout: usize,
    _output_stride: i64,
    _output_distance: i64,
    output_type: c_int,
    batch: usize,
    workspace_bytes: Out<usize>,
) -> Status {
    // SAFETY: the caller gives a size of 64 bits for each dimension.
    let sizes = unsafe { slice::from_raw_parts(sizes, rank as usize) };
    let is_real = [input_type, output_type].iter().any(|&kind| matches!(kind, REAL_F32 | REAL_F64 | REAL_F16));
    let complex_bytes = match input_type {
        REAL_F64 | COMPLEX_F64 => 16,
        REAL_F32 | COMPLEX_F32 => 8,
        _ => 4,
    };
    workspace_bytes.set(batch * workspace_values(sizes, is_real) * complex_bytes)
}

/// The complex values for one transform. A real one of odd length is made complex, and a long one needs a copy.
fn workspace_values(sizes: &[usize], is_real: bool) -> usize {
    let Some((&last_size, other_sizes)) = sizes.split_last() else { return 0 };
    let rows: usize = other_sizes.iter().product();
    if is_real && last_size % 2 == 1 {
        return rows * last_size;
    }
    if sizes.iter().all(|&size| size <= LONGEST_IN_ONE_PASS) {
        return 0;
    }
    rows * if is_real { last_size / 2 + 1 } else { last_size }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workspaces_are_those_of_an_h100() {
        // The batch, the sizes, whether the transform is real, and the bytes that PyTorch allocated for it in f32.
        let measurements: [(usize, &[usize], bool, usize); 8] = [
            (4096, &[400], true, 0),
            (256, &[16_384], false, 0),
            (16, &[64, 64, 64], true, 0),
            (64, &[65_536], false, 33_554_432),
            (64, &[65_536], true, 16_777_728),
            (64, &[160_000], true, 40_960_512),
            (1024, &[1021], true, 8_364_032),
            (1024, &[401], true, 3_284_992),
        ];
        for (batch, sizes, is_real, bytes) in measurements {
            assert_eq!(batch * workspace_values(sizes, is_real) * 8, bytes, "{sizes:?}");
        }
    }
}
