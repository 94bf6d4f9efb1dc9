//! Matrix products through cuBLASLt, with one plan kept for each shape.
//!
//! cuBLAS is column-major, so it is asked for the transposed product: its A is our right operand, and its B our left.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutSetting,
};

use super::{Gpu, Operand, common_alignment, end_of_workspace, pointer};
use crate::Precision;
use crate::array::Array;
use crate::error::{Error, Result};
use crate::ops::{Form, Product};

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        match error.0 {
            sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Self::OutOfMemory("cuBLAS is out of memory".into()),
            status => Self::Failed(format!("cuBLAS failed with {status:?}")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    form: Form,
    inputs: Precision,
    output: Precision,
    with_bias: bool,
    /// In bytes: what all the addresses have in common.
    alignment: u32,
}

struct Plan {
    operation: sys::cublasLtMatmulDesc_t,
    /// Right, left, output.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
}

pub(super) struct Blas {
    handle: sys::cublasLtHandle_t,
    plans: RefCell<HashMap<Key, Plan>>,
}

impl Blas {
    pub fn new() -> Result<Self> {
        Ok(Self { handle: result::create_handle()?, plans: RefCell::default() })
    }

    fn plan(&self, key: Key, workspace_bytes: usize) -> Result<Plan> {
        let Form { batch, rows, columns, depth, left_transposed, right_transposed } = key.form;
        // This compute type never rounds f32 operands to TF32.
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, data_type(Precision::F32))?;
        set(operation, Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(right_transposed))?;
        set(operation, Setting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(left_transposed))?;
        if key.with_bias {
            set(operation, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
        }
        let stored = |sides: [usize; 2], transposed| if transposed { [sides[1], sides[0]] } else { sides };
        let layouts = [
            layout(key.inputs, stored([depth, columns], right_transposed), batch, depth * columns)?,
            layout(key.inputs, stored([rows, depth], left_transposed), batch, 0)?,
            layout(key.output, [rows, columns], batch, rows * columns)?,
        ];
        let preference = result::create_matmul_pref()?;
        // Only a deep product gains from a workspace, in which it is split. For the others cuBLAS would keep a counter
        // there, and clearing that takes a launch of its own.
        let workspace_bytes = if depth > rows { workspace_bytes } else { 0 };
        prefer(preference, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes as u64)?;
        // Partial sums of a split product stay in f32.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        prefer(preference, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32 as u32)?;
        for operand in [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            prefer(preference, operand, key.alignment)?;
        }
        let [right, left, output] = layouts;
        // SAFETY: every descriptor was made above, and the preference is not used again.
        let best = unsafe {
            let best =
                result::get_matmul_algo_heuristic(self.handle, operation, right, left, output, output, preference);
            result::destroy_matmul_pref(preference)?;
            best
        };
        let best =
            best.map_err(|error| Error::Failed(format!("cuBLAS has no algorithm for {key:?}: {:?}", error.0)))?;
        Ok(Plan { operation, layouts, algorithm: best.algo, workspace_bytes: best.workspaceSize })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: nothing uses these again. A failure here could only leak.
        unsafe {
            for plan in self.plans.get_mut().values() {
                let _ = result::destroy_matmul_desc(plan.operation);
                let _ = plan.layouts.map(|layout| result::destroy_matrix_layout(layout));
            }
            let _ = result::destroy_handle(self.handle);
        }
    }
}

fn data_type(dtype: Precision) -> sys::cudaDataType {
    match dtype {
        Precision::F32 => sys::cudaDataType::CUDA_R_32F,
        Precision::F16 => sys::cudaDataType::CUDA_R_16F,
        Precision::Bf16 => sys::cudaDataType::CUDA_R_16BF,
    }
}

/// `batch` row-major matrices, `stride` values apart.
fn layout(
    dtype: Precision,
    [rows, columns]: [usize; 2],
    batch: usize,
    stride: usize,
) -> Result<sys::cublasLtMatrixLayout_t> {
    if rows.max(columns) > i32::MAX as usize {
        return Err(Error::SizeLimit(format!("a matrix of {rows} × {columns} is too large for cuBLAS")));
    }
    let layout = result::create_matrix_layout(data_type(dtype), columns as u64, rows as u64, columns as i64)?;
    if batch > 1 {
        let (batch, stride) = (batch as i32, stride as i64);
        let set = result::set_matrix_layout_attribute;
        // SAFETY: each value has the type that its attribute is documented to have.
        unsafe {
            set(layout, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, (&raw const batch).cast(), 4)?;
            set(layout, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, (&raw const stride).cast(), 8)?;
        }
    }
    Ok(layout)
}

fn set<T>(operation: sys::cublasLtMatmulDesc_t, setting: Setting, value: T) -> Result<()> {
    // SAFETY: cuBLAS checks the size against the attribute's.
    Ok(unsafe { result::set_matmul_desc_attribute(operation, setting, (&raw const value).cast(), size_of::<T>()) }?)
}

fn prefer<T>(preference: sys::cublasLtMatmulPreference_t, setting: Preference, value: T) -> Result<()> {
    // SAFETY: as for `set`.
    Ok(unsafe { result::set_matmul_pref_attribute(preference, setting, (&raw const value).cast(), size_of::<T>()) }?)
}

impl Gpu {
    pub fn multiply(&self, product: &Product<'_>, workspace: &Array) -> Result<()> {
        let Product { form, left, right, bias, addend, out, .. } = *product;
        let alignment = common_alignment([left, right, out].into_iter().chain(bias).chain(addend)) as u32;
        let key = Key { form, inputs: left.dtype(), output: out.dtype(), with_bias: bias.is_some(), alignment };
        let mut plans = self.blas.plans.borrow_mut();
        let plan = match plans.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.blas.plan(key, workspace.bytes())?),
        };
        if let Some(bias) = bias {
            set(plan.operation, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer(bias))?;
        }
        let (alpha, beta) = (1f32, f32::from(addend.is_some()));
        let [right_layout, left_layout, out_layout] = plan.layouts;
        let inputs = [Some(left), Some(right), bias, addend].into_iter().flatten().map(Operand::read);
        let operands: Vec<_> = inputs.chain([Operand::written(out)]).collect();
        let workspace = end_of_workspace(workspace, plan.workspace_bytes, false);
        self.submit(&operands, workspace.as_ref(), |stream| {
            // SAFETY: the arrays have the sizes of `form`, for which the plan was made.
            Ok(unsafe {
                result::matmul(
                    self.blas.handle,
                    plan.operation,
                    (&raw const alpha).cast(),
                    (&raw const beta).cast(),
                    pointer(right),
                    right_layout,
                    pointer(left),
                    left_layout,
                    pointer(addend.unwrap_or(out)),
                    out_layout,
                    pointer(out),
                    out_layout,
                    &plan.algorithm,
                    workspace.as_ref().map_or(std::ptr::null_mut(), pointer),
                    workspace.as_ref().map_or(0, Array::bytes),
                    stream.cast(),
                )
            }?)
        })
    }
}
