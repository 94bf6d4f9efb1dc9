//! cuSPARSE. PyTorch asks how much workspace an operation needs, and allocates that itself.
//!
//! The descriptors of matrices need no GPU, and are left to the real library. That tells workspace sizes only with a GPU,
//! so these are the leading terms of what cuSPARSE 12.6 told on an H100.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::Mutex;

use crate::ffi::{Handle, Out, SUCCESS, Status, create_handle, export, lock, succeed};
use crate::hook;
use crate::libraries::call;
use crate::types::value_bytes;

/// CUDA 12 and 13 have the same name for it.
const LIBRARY: &std::ffi::CStr = c"libcusparse.so.12";
/// What an operation takes beside the terms that grow with it.
const FIXED_BYTES: usize = 1024;

/// How many entries the result of a product has, by its descriptor. The real library would write that into it.
static PRODUCT_ENTRIES: Mutex<BTreeMap<Handle, usize>> = Mutex::new(BTreeMap::new());

create_handle!(cusparseCreate cusparseSpGEMM_createDescr cusparseSpSV_createDescr cusparseSpSM_createDescr);
create_handle!(cusparseCreateBsrsv2Info cusparseCreateBsrsm2Info);
succeed!(cusparseDestroy cusparseSpGEMM_destroyDescr cusparseSpSV_destroyDescr cusparseSpSM_destroyDescr);
succeed!(cusparseDestroyBsrsv2Info cusparseDestroyBsrsm2Info cusparseSetStream cusparseSetPointerMode);

succeed!(cusparseXcoo2csr cusparseXcsr2coo cusparseCreateIdentityPermutation cusparseXcoosortByRow cusparseXcsrsort);
succeed!(cusparseSpMV cusparseSpMM cusparseSpMM_preprocess cusparseSDDMM cusparseSDDMM_preprocess cusparseSpGEMM_copy);
succeed!(cusparseSpSV_analysis cusparseSpSV_solve cusparseSpSM_analysis cusparseSpSM_solve);
succeed!(cusparseScsrgeam2 cusparseDcsrgeam2 cusparseCcsrgeam2 cusparseZcsrgeam2);
succeed!(cusparseSbsrmv cusparseDbsrmv cusparseCbsrmv cusparseZbsrmv);
succeed!(cusparseSbsrmm cusparseDbsrmm cusparseCbsrmm cusparseZbsrmm);
succeed!(cusparseSbsrsv2_analysis cusparseDbsrsv2_analysis cusparseCbsrsv2_analysis cusparseZbsrsv2_analysis);
succeed!(cusparseSbsrsm2_analysis cusparseDbsrsm2_analysis cusparseCbsrsm2_analysis cusparseZbsrsm2_analysis);
succeed!(cusparseSbsrsv2_solve cusparseDbsrsv2_solve cusparseCbsrsv2_solve cusparseZbsrsv2_solve);
succeed!(cusparseSbsrsm2_solve cusparseDbsrsm2_solve cusparseCbsrsm2_solve cusparseZbsrsm2_solve);

#[derive(Default)]
struct SparseMatrix {
    rows: usize,
    columns: usize,
    entries: usize,
}

impl SparseMatrix {
    fn described_by(descriptor: Handle) -> Self {
        let mut matrix = Self::default();
        let [rows, columns, entries] = [&mut matrix.rows, &mut matrix.columns, &mut matrix.entries].map(ptr::from_mut);
        call!(LIBRARY, cusparseSpMatGetSize(
            descriptor => Handle, rows => *mut usize, columns => *mut usize, entries => *mut usize
        ) -> Status);
        matrix
    }
}

fn columns_of_dense_matrix(descriptor: Handle) -> usize {
    let (mut columns, mut unwanted) = (0, 0);
    let (wanted, other) = (ptr::from_mut(&mut columns), ptr::from_mut(&mut unwanted));
    call!(LIBRARY, cusparseConstDnMatGet(
        descriptor => Handle, other => *mut usize, wanted => *mut usize, other => *mut usize, other => *mut usize,
        other => *mut usize, other => *mut usize
    ) -> Status);
    columns
}

/// The solver keeps a copy of the matrix, the levels of its rows, and a copy of the right-hand sides.
fn triangular_solve_bytes(descriptor: Handle, right_hand_sides: usize, value_type: c_int) -> usize {
    let (matrix, value_bytes) = (SparseMatrix::described_by(descriptor), value_bytes(value_type));
    matrix.entries * (8 + value_bytes) + matrix.rows * (60 + (1 + right_hand_sides) * value_bytes)
}

export! {
    [cusparseXcoosort_bufferSizeExt]
    (_: Handle, _: c_int, _: c_int, entries: c_int, _: Handle, _: Handle, bytes: Out<usize>) {
        bytes.set(16 * entries as usize + FIXED_BYTES)
    }

    [cusparseXcsrsort_bufferSizeExt]
    (_: Handle, _: c_int, _: c_int, entries: c_int, _: Handle, _: Handle, bytes: Out<usize>) {
        bytes.set(20 * entries as usize + FIXED_BYTES)
    }

    [cusparseSpMV_bufferSize]
    (_: Handle, _: c_int, _: Handle, matrix: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: c_int, bytes: Out<usize>) {
        bytes.set(SparseMatrix::described_by(matrix).entries / 384 + 16)
    }

    // This is for compressed rows. Coordinates took less.
    [cusparseSpMM_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, matrix: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: c_int,
        bytes: Out<usize>
    ) {
        bytes.set(SparseMatrix::described_by(matrix).entries / 3)
    }

    [cusparseSDDMM_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, _: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: c_int,
        bytes: Out<usize>
    ) {
        bytes.set(0)
    }

    [cusparseSpSV_bufferSize]
    (
        _: Handle, _: c_int, _: Handle, matrix: Handle, _: Handle, _: Handle, value_type: c_int, _: c_int, _: Handle,
        bytes: Out<usize>
    ) {
        bytes.set(triangular_solve_bytes(matrix, 1, value_type))
    }

    [cusparseSpSM_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, matrix: Handle, _: Handle, solution: Handle, value_type: c_int,
        _: c_int, _: Handle, bytes: Out<usize>
    ) {
        bytes.set(triangular_solve_bytes(matrix, columns_of_dense_matrix(solution), value_type))
    }

    [cusparseSbsrsv2_bufferSize cusparseDbsrsv2_bufferSize cusparseCbsrsv2_bufferSize cusparseZbsrsv2_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, block_rows: c_int, _: c_int,
        _: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: Handle, bytes: Out<c_int>
    ) {
        bytes.set(block_rows.saturating_mul(12))
    }

    [cusparseSbsrsm2_bufferSize cusparseDbsrsm2_bufferSize cusparseCbsrsm2_bufferSize cusparseZbsrsm2_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, _: c_int, block_rows: c_int, _: c_int, _: c_int,
        _: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: Handle, bytes: Out<c_int>
    ) {
        bytes.set(block_rows.saturating_mul(16))
    }

    // No pivot is zero.
    [cusparseXbsrsv2_zeroPivot cusparseXbsrsm2_zeroPivot]
    (_: Handle, _: Handle, position: Out<c_int>) {
        position.set_if_on_host(|| -1)
    }
}

// Sums and products of two sparse matrices. Their sizes depend on where the entries lie, which only the hook can know.

export! {
    [cusparseScsrgeam2_bufferSizeExt cusparseDcsrgeam2_bufferSizeExt
     cusparseCcsrgeam2_bufferSizeExt cusparseZcsrgeam2_bufferSizeExt]
    (
        _: Handle, rows: c_int, _: c_int,
        _: Handle, _: Handle, _: c_int, _: Handle, _: Handle, _: Handle,
        _: Handle, _: Handle, _: c_int, _: Handle, _: Handle, _: Handle,
        _: Handle, _: Handle, _: Handle, _: Handle, bytes: Out<usize>
    ) {
        bytes.set(rows as usize / 256 + FIXED_BYTES / 2)
    }

    [cusparseXcsrgeam2Nnz]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, _: c_int, _: Handle, _: Handle,
        _: Handle, _: c_int, _: Handle, _: Handle, _: Handle, _: Handle, entries: Out<c_int>
    ) {
        entries.set_if_on_host(|| hook::integer_read_back() as c_int)
    }

    [cusparseSpGEMM_workEstimation]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, left: Handle, _: Handle, _: Handle, _: Handle, _: c_int, _: c_int,
        _: Handle, bytes: Out<usize>
    ) {
        bytes.set(12 * SparseMatrix::described_by(left).entries + FIXED_BYTES)
    }

    // It is called twice: for the size of its workspace, which holds every product of two entries, and then with that.
    [cusparseSpGEMM_compute]
    (
        _: Handle, _: c_int, _: c_int, _: Handle, left: Handle, _: Handle, _: Handle, result: Handle,
        value_type: c_int, _: c_int, _: Handle, bytes: Out<usize>, workspace: Handle
    ) {
        if workspace != 0 {
            lock(&PRODUCT_ENTRIES).insert(result, hook::integer_read_back() as usize);
            return SUCCESS;
        }
        let product_bytes = 16 + 2 * value_bytes(value_type);
        bytes.set(hook::sparse_products() * product_bytes + 8 * SparseMatrix::described_by(left).rows + FIXED_BYTES)
    }

    [cusparseSpMatGetSize]
    (descriptor: Handle, rows: Out<usize>, columns: Out<usize>, entries: Out<usize>) {
        let matrix = SparseMatrix::described_by(descriptor);
        rows.set(matrix.rows);
        columns.set(matrix.columns);
        entries.set(lock(&PRODUCT_ENTRIES).get(&descriptor).copied().unwrap_or(matrix.entries))
    }

    [cusparseDestroySpMat]
    (descriptor: Handle) {
        lock(&PRODUCT_ENTRIES).remove(&descriptor);
        call!(LIBRARY, cusparseDestroySpMat(descriptor => Handle) -> Status)
    }
}
