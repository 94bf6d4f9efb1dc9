//! cuDNN's CTC loss. The real library cannot size its workspace without a GPU, so this follows cuDNN 9.19 on an H100.

use std::ffi::c_int;
use std::{ptr, slice};

use super::real;
use crate::ffi::{Handle, Out, Status, succeed};

/// cuDNN takes no longer target. It makes room for this length if the lengths lie on the GPU.
const MOST_LABELS: usize = 255;

succeed!(cudnnCTCLoss cudnnCTCLoss_v8);

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossWorkspaceSize_v8(
    _handle: Handle,
    _algorithm: c_int,
    _loss: Handle,
    scores: Handle,
    _gradients: Handle,
    bytes: Out<usize>,
) -> Status {
    bytes.set(workspace_bytes(sizes_of(scores), MOST_LABELS))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnGetCTCLossWorkspaceSize(
    _handle: Handle,
    scores: Handle,
    _gradients: Handle,
    _labels: *const c_int,
    label_counts: *const c_int,
    _frame_counts: *const c_int,
    _algorithm: c_int,
    _loss: Handle,
    bytes: Out<usize>,
) -> Status {
    let sizes @ [_, batch, _] = sizes_of(scores);
    // SAFETY: the caller gives a count on the host for each sample.
    let label_counts = unsafe { slice::from_raw_parts(label_counts, batch) };
    bytes.set(workspace_bytes(sizes, label_counts.iter().max().map_or(0, |&count| count as usize)))
}

/// The frames, the batch and the classes.
fn sizes_of(scores: Handle) -> [usize; 3] {
    let (mut value_type, mut rank, mut sizes, mut strides) = (0, 0, [0; 3], [0; 3]);
    real!(cudnnGetTensorNdDescriptor(
        scores => Handle, 3 => c_int, ptr::from_mut(&mut value_type) => *mut c_int,
        ptr::from_mut(&mut rank) => *mut c_int, sizes.as_mut_ptr() => *mut c_int, strides.as_mut_ptr() => *mut c_int
    ) -> Status);
    sizes.map(|size| size as usize)
}

/// It holds the probabilities, and for each frame two floats for every label and every blank around one.
fn workspace_bytes([frames, batch, classes]: [usize; 3], labels: usize) -> usize {
    let states = 2 * labels + 1;
    4 * batch * (frames * (classes + 2 * states) + states + 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workspaces_are_those_of_an_h100() {
        for (sizes, bytes) in [([400, 1, 32], 1_688_452), ([737, 38, 1755], 311_168_624), ([988, 15, 212], 73_182_300)]
        {
            assert_eq!(workspace_bytes(sizes, MOST_LABELS), bytes);
        }
    }
}
