//! cuDNN 9. The real library keeps the descriptors and chooses the engines of convolutions and attention.
//! Nothing is executed.

mod ctc;
mod graph;
mod rnn;

use crate::ffi::{Handle, Out, Status, launch, refuse, succeed};

const NOT_SUPPORTED: Status = 3000;

/// Calls a function of the real cuDNN.
macro_rules! real {
    ($($call:tt)*) => { crate::libraries::call!(c"libcudnn.so.9", $($call)*) };
}
use real;

/// The emulator answers every call of PyTorch's that takes a handle. For any other, the real library finds the handle
/// empty and returns an error.
#[unsafe(no_mangle)]
extern "C" fn cudnnCreate(handle: Out<Handle>) -> Status {
    const MORE_THAN_A_HANDLE_TAKES: usize = 1 << 16;
    handle.set(vec![0u64; MORE_THAN_A_HANDLE_TAKES].leak().as_ptr().expose_provenance())
}

succeed!(cudnnDestroy cudnnSetStream);

#[unsafe(no_mangle)]
extern "C" fn cudnnGetStream(_handle: Handle, stream: Out<Handle>) -> Status {
    stream.set(0)
}

launch!(cudnnBackendExecute cudnnPoolingForward);
succeed!(cudnnSpatialTfGridGeneratorForward cudnnSpatialTfGridGeneratorBackward);
succeed!(cudnnSpatialTfSamplerForward cudnnSpatialTfSamplerBackward);

// PyTorch takes the older interface to convolutions only with TORCH_CUDNN_V8_API_DISABLED.
refuse!(NOT_SUPPORTED;
    cudnnGetConvolutionForwardAlgorithm_v7 cudnnGetConvolutionForwardWorkspaceSize cudnnFindConvolutionForwardAlgorithmEx
);

// Batch norm. The real library asks for a workspace only in channels-last, and for less than 5% of the input.

launch!(cudnnBatchNormalizationForwardTrainingEx cudnnBatchNormalizationForwardInference);
launch!(cudnnBatchNormalizationBackwardEx);

/// Exports functions that write a size of zero to the parameter after those that are listed.
macro_rules! need_no_memory {
    ($($name:ident($($parameter:ident),*))*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: usize,)* bytes: Out<usize>) -> Status {
            bytes.set(0)
        }
    )*};
}

need_no_memory!(
    cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(_handle, _mode, _ops, _x, _z, _y, _scale, _activation)
    cudnnGetBatchNormalizationBackwardExWorkspaceSize(_handle, _mode, _ops, _x, _y, _dy, _dz, _dx, _scale, _activation)
    cudnnGetBatchNormalizationTrainingExReserveSpaceSize(_handle, _mode, _ops, _activation, _x)
);
