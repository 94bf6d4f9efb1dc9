//! cuBLAS and cuBLASLt. PyTorch gives both their workspace from its own allocator, so they take no memory here.
//!
//! cuBLASLt's descriptors need no GPU, and are left to the real library.

use std::ffi::c_int;

use crate::ffi::{Handle, Out, Status, create_handle, export, launch, succeed};

create_handle!(cublasCreate_v2 cublasLtCreate);
succeed!(cublasDestroy_v2 cublasLtDestroy cublasSetStream_v2 cublasSetWorkspace_v2);
succeed!(cublasSetMathMode cublasSetPointerMode_v2 cublasSetSmCountTarget);

launch!(cublasLtMatmul cublasGemmEx cublasSgemmEx cublasGemmBatchedEx cublasGemmStridedBatchedEx);
launch!(cublasGemmGroupedBatchedEx cublasHgemm cublasHgemmStridedBatched);
launch!(cublasSgemm_v2 cublasDgemm_v2 cublasCgemm_v2 cublasZgemm_v2);
launch!(cublasSgemmBatched cublasDgemmBatched cublasCgemmBatched cublasZgemmBatched);
launch!(cublasSgemmStridedBatched cublasDgemmStridedBatched cublasCgemmStridedBatched cublasZgemmStridedBatched);
launch!(cublasSgemv_v2 cublasDgemv_v2 cublasCgemv_v2 cublasZgemv_v2);
launch!(cublasStrsm_v2 cublasDtrsm_v2 cublasCtrsm_v2 cublasZtrsm_v2);
launch!(cublasStrsmBatched cublasDtrsmBatched cublasCtrsmBatched cublasZtrsmBatched);
launch!(cublasSgetrfBatched cublasDgetrfBatched cublasCgetrfBatched cublasZgetrfBatched);
// PyTorch has these write their result to the GPU.
launch!(cublasDotEx cublasSdot_v2 cublasDdot_v2 cublasCdotc_v2 cublasCdotu_v2 cublasZdotc_v2 cublasZdotu_v2);

// These tell the host whether their arguments are valid.
export! {
    [cublasSgetrsBatched cublasDgetrsBatched cublasCgetrsBatched cublasZgetrsBatched]
    (_: Handle, _: c_int, _: c_int, _: c_int, _: Handle, _: c_int, _: Handle, _: Handle, _: c_int, info: Out<c_int>) {
        info.set(0)
    }

    [cublasSgeqrfBatched cublasDgeqrfBatched cublasCgeqrfBatched cublasZgeqrfBatched]
    (_: Handle, _: c_int, _: c_int, _: Handle, _: c_int, _: Handle, info: Out<c_int>) {
        info.set(0)
    }

    [cublasSgelsBatched cublasDgelsBatched cublasCgelsBatched cublasZgelsBatched]
    (_: Handle, _: c_int, _: c_int, _: c_int, _: c_int, _: Handle, _: c_int, _: Handle, _: c_int, info: Out<c_int>) {
        info.set(0)
    }
}

/// Callers read a mode only to put it back afterwards.
#[unsafe(no_mangle)]
extern "C" fn cublasGetMathMode(_handle: Handle, mode: Out<c_int>) -> Status {
    mode.set(0)
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetPointerMode_v2(_handle: Handle, mode: Out<c_int>) -> Status {
    mode.set(0)
}

/// A `cublasLtMatmulHeuristicResult_t`. All zeros is an algorithm that works, with no workspace.
type Heuristic = [u8; 96];

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    _handle: Handle,
    _operation: Handle,
    _a: Handle,
    _b: Handle,
    _c: Handle,
    _d: Handle,
    _preference: Handle,
    _capacity: c_int,
    heuristics: Out<Heuristic>,
    count: Out<c_int>,
) -> Status {
    heuristics.set([0; size_of::<Heuristic>()]);
    count.set(1)
}
