//! cuSOLVER's dense solvers. PyTorch asks how much workspace each needs, and allocates that itself.
//!
//! The objects that hold a solver's options need no GPU, and are left to the real library.

mod workspace;

use std::ffi::c_int;

use crate::ffi::{Handle, Out, SUCCESS, Status, create_handle, export, succeed};
use crate::types::value_bytes;

const LEFT: c_int = 0;

create_handle!(cusolverDnCreate);
succeed!(cusolverDnDestroy cusolverDnSetStream);

// Each solver writes its `info` to the GPU. The hook says that those show no failure.
succeed!(cusolverDnSgetrf cusolverDnDgetrf cusolverDnCgetrf cusolverDnZgetrf);
succeed!(cusolverDnSgetrs cusolverDnDgetrs cusolverDnCgetrs cusolverDnZgetrs);
succeed!(cusolverDnSpotrf cusolverDnDpotrf cusolverDnCpotrf cusolverDnZpotrf cusolverDnXpotrf);
succeed!(cusolverDnSpotrs cusolverDnDpotrs cusolverDnCpotrs cusolverDnZpotrs cusolverDnXpotrs);
succeed!(cusolverDnSpotrfBatched cusolverDnDpotrfBatched cusolverDnCpotrfBatched cusolverDnZpotrfBatched);
succeed!(cusolverDnSpotrsBatched cusolverDnDpotrsBatched cusolverDnCpotrsBatched cusolverDnZpotrsBatched);
succeed!(cusolverDnSsytrf cusolverDnDsytrf cusolverDnCsytrf cusolverDnZsytrf cusolverDnXsytrs);
succeed!(cusolverDnSgeqrf cusolverDnDgeqrf cusolverDnCgeqrf cusolverDnZgeqrf cusolverDnXgeqrf);
succeed!(cusolverDnSorgqr cusolverDnDorgqr cusolverDnCungqr cusolverDnZungqr);
succeed!(cusolverDnSormqr cusolverDnDormqr cusolverDnCunmqr cusolverDnZunmqr);
succeed!(cusolverDnSsyevd cusolverDnDsyevd cusolverDnCheevd cusolverDnZheevd cusolverDnXsyevd);
succeed!(cusolverDnSsyevj cusolverDnDsyevj cusolverDnCheevj cusolverDnZheevj cusolverDnXsyevBatched cusolverDnXgeev);
succeed!(cusolverDnSsyevjBatched cusolverDnDsyevjBatched cusolverDnCheevjBatched cusolverDnZheevjBatched);
succeed!(cusolverDnSgesvd cusolverDnDgesvd cusolverDnCgesvd cusolverDnZgesvd);
succeed!(cusolverDnSgesvdj cusolverDnDgesvdj cusolverDnCgesvdj cusolverDnZgesvdj);
succeed!(cusolverDnSgesvdjBatched cusolverDnDgesvdjBatched cusolverDnCgesvdjBatched cusolverDnZgesvdjBatched);
// PyTorch does not ask these for their residuals, which would lie on the host.
succeed!(cusolverDnSgesvdaStridedBatched cusolverDnDgesvdaStridedBatched);
succeed!(cusolverDnCgesvdaStridedBatched cusolverDnZgesvdaStridedBatched);

/// A size in the older interface, which has a function for each type of value.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Size(c_int);

impl Size {
    fn get(self) -> usize {
        self.0.max(0) as usize
    }
}

/// That interface counts a workspace in values, and fails if an `int` cannot hold their number.
fn set_count(result: Out<c_int>, values: usize) -> Status {
    const INVALID_VALUE: Status = 3;
    c_int::try_from(values).map_or(INVALID_VALUE, |values| result.set(values))
}

export! {
    [cusolverDnSgetrf_bufferSize cusolverDnDgetrf_bufferSize cusolverDnCgetrf_bufferSize cusolverDnZgetrf_bufferSize]
    (_: Handle, rows: Size, columns: Size, _: Handle, _: Size, result: Out<c_int>) {
        set_count(result, workspace::factorization(rows.get(), columns.get()))
    }

    [cusolverDnSpotrf_bufferSize cusolverDnDpotrf_bufferSize cusolverDnCpotrf_bufferSize cusolverDnZpotrf_bufferSize]
    (_: Handle, _: c_int, order: Size, _: Handle, _: Size, result: Out<c_int>) {
        set_count(result, workspace::factorization(order.get(), order.get()))
    }

    [cusolverDnSsytrf_bufferSize cusolverDnDsytrf_bufferSize cusolverDnCsytrf_bufferSize cusolverDnZsytrf_bufferSize]
    (_: Handle, order: Size, _: Handle, _: Size, result: Out<c_int>) {
        set_count(result, workspace::symmetric_factorization(order.get()))
    }

    [cusolverDnSgeqrf_bufferSize cusolverDnDgeqrf_bufferSize cusolverDnCgeqrf_bufferSize cusolverDnZgeqrf_bufferSize]
    (_: Handle, _: Size, columns: Size, _: Handle, _: Size, result: Out<c_int>) {
        set_count(result, workspace::qr(columns.get()))
    }

    [cusolverDnSorgqr_bufferSize cusolverDnDorgqr_bufferSize cusolverDnCungqr_bufferSize cusolverDnZungqr_bufferSize]
    (_: Handle, rows: Size, columns: Size, reflections: Size, _: Handle, _: Size, _: Handle, result: Out<c_int>) {
        set_count(result, workspace::forming_q(rows.get(), columns.get(), reflections.get()))
    }

    [cusolverDnSormqr_bufferSize cusolverDnDormqr_bufferSize cusolverDnCunmqr_bufferSize cusolverDnZunmqr_bufferSize]
    (
        _: Handle, side: c_int, _: c_int, rows: Size, columns: Size, reflections: Size,
        _: Handle, _: Size, _: Handle, _: Handle, _: Size, result: Out<c_int>
    ) {
        set_count(result, workspace::applying_q(side == LEFT, rows.get(), columns.get(), reflections.get()))
    }

    [cusolverDnSsyevd_bufferSize cusolverDnDsyevd_bufferSize cusolverDnCheevd_bufferSize cusolverDnZheevd_bufferSize]
    (_: Handle, _: c_int, _: c_int, order: Size, _: Handle, _: Size, _: Handle, result: Out<c_int>) {
        set_count(result, workspace::symmetric_eigenvalues(order.get()))
    }

    [cusolverDnSsyevj_bufferSize cusolverDnDsyevj_bufferSize cusolverDnCheevj_bufferSize cusolverDnZheevj_bufferSize]
    (_: Handle, _: c_int, _: c_int, order: Size, _: Handle, _: Size, _: Handle, result: Out<c_int>) {
        set_count(result, workspace::jacobi_eigenvalues(order.get()))
    }

    [cusolverDnSsyevjBatched_bufferSize cusolverDnDsyevjBatched_bufferSize
     cusolverDnCheevjBatched_bufferSize cusolverDnZheevjBatched_bufferSize]
    (
        _: Handle, _: c_int, _: c_int, order: Size, _: Handle, _: Size, _: Handle, result: Out<c_int>,
        _: Handle, batch: Size
    ) {
        set_count(result, batch.get() * workspace::jacobi_eigenvalues(order.get()))
    }

    [cusolverDnSgesvd_bufferSize cusolverDnDgesvd_bufferSize cusolverDnCgesvd_bufferSize cusolverDnZgesvd_bufferSize]
    (_: Handle, rows: Size, columns: Size, result: Out<c_int>) {
        set_count(result, workspace::singular_values(rows.get(), columns.get()))
    }

    [cusolverDnSgesvdj_bufferSize cusolverDnDgesvdj_bufferSize
     cusolverDnCgesvdj_bufferSize cusolverDnZgesvdj_bufferSize]
    (
        _: Handle, _: c_int, is_economical: c_int, rows: Size, columns: Size,
        _: Handle, _: Size, _: Handle, _: Handle, _: Size, _: Handle, _: Size, result: Out<c_int>
    ) {
        set_count(result, workspace::jacobi_singular_values(is_economical != 0, rows.get(), columns.get()))
    }

    // These matrices are so small that each lies in a multiprocessor's shared memory.
    [cusolverDnSgesvdjBatched_bufferSize cusolverDnDgesvdjBatched_bufferSize
     cusolverDnCgesvdjBatched_bufferSize cusolverDnZgesvdjBatched_bufferSize]
    (
        _: Handle, _: c_int, _: Size, _: Size,
        _: Handle, _: Size, _: Handle, _: Handle, _: Size, _: Handle, _: Size, result: Out<c_int>
    ) {
        set_count(result, 992)
    }

    [cusolverDnSgesvdaStridedBatched_bufferSize cusolverDnCgesvdaStridedBatched_bufferSize]
    (
        _: Handle, _: c_int, _: Size, rows: Size, columns: Size, _: Handle, _: Size, _: i64, _: Handle, _: i64,
        _: Handle, _: Size, _: i64, _: Handle, _: Size, _: i64, result: Out<c_int>, batch: Size
    ) {
        set_count(result, batch.get() * workspace::approximate_singular_values(true, rows.get(), columns.get()))
    }

    [cusolverDnDgesvdaStridedBatched_bufferSize cusolverDnZgesvdaStridedBatched_bufferSize]
    (
        _: Handle, _: c_int, _: Size, rows: Size, columns: Size, _: Handle, _: Size, _: i64, _: Handle, _: i64,
        _: Handle, _: Size, _: i64, _: Handle, _: Size, _: i64, result: Out<c_int>, batch: Size
    ) {
        set_count(result, batch.get() * workspace::approximate_singular_values(false, rows.get(), columns.get()))
    }
}

/// The newer interface names the type of the values, and counts in bytes, on the GPU and on the host.
fn set_bytes(on_gpu: Out<usize>, on_host: Out<usize>, value_type: c_int, values: usize) -> Status {
    on_gpu.set(values * value_bytes(value_type));
    on_host.set(0);
    SUCCESS
}

export! {
    [cusolverDnXpotrf_bufferSize]
    (
        _: Handle, _: Handle, _: c_int, order: usize, value_type: c_int, _: Handle, _: usize, _: c_int,
        on_gpu: Out<usize>, on_host: Out<usize>
    ) {
        set_bytes(on_gpu, on_host, value_type, workspace::factorization(order, order))
    }

    [cusolverDnXsytrs_bufferSize]
    (
        _: Handle, _: c_int, _: usize, _: usize, value_type: c_int, _: Handle, _: usize, _: Handle,
        _: c_int, _: Handle, _: usize, on_gpu: Out<usize>, on_host: Out<usize>
    ) {
        set_bytes(on_gpu, on_host, value_type, 0)
    }

    [cusolverDnXgeqrf_bufferSize]
    (
        _: Handle, _: Handle, _: usize, columns: usize, value_type: c_int, _: Handle, _: usize,
        _: c_int, _: Handle, _: c_int, on_gpu: Out<usize>, on_host: Out<usize>
    ) {
        set_bytes(on_gpu, on_host, value_type, workspace::qr(columns))
    }

    [cusolverDnXsyevd_bufferSize]
    (
        _: Handle, _: Handle, _: c_int, _: c_int, order: usize, value_type: c_int, _: Handle, _: usize,
        _: c_int, _: Handle, _: c_int, on_gpu: Out<usize>, on_host: Out<usize>
    ) {
        set_bytes(on_gpu, on_host, value_type, workspace::symmetric_eigenvalues(order))
    }

    [cusolverDnXsyevBatched_bufferSize]
    (
        _: Handle, _: Handle, _: c_int, _: c_int, order: usize, value_type: c_int, _: Handle, _: usize,
        _: c_int, _: Handle, _: c_int, on_gpu: Out<usize>, on_host: Out<usize>, batch: usize
    ) {
        set_bytes(on_gpu, on_host, value_type, batch * workspace::symmetric_eigenvalues(order))
    }

    [cusolverDnXgeev_bufferSize]
    (
        _: Handle, _: Handle, _: c_int, _: c_int, order: usize, value_type: c_int, _: Handle, _: usize,
        _: c_int, _: Handle, _: c_int, _: Handle, _: usize, _: c_int, _: Handle, _: usize, _: c_int,
        on_gpu: Out<usize>, on_host: Out<usize>
    ) {
        set_bytes(on_gpu, on_host, value_type, workspace::eigenvalues(order))
    }
}
