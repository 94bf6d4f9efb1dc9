//! Dense 3×3 convolutions through cuDNN, channels last, inside the workspace that the op declared.
//!
//! This uses the graph interface and keeps a plan for each shape. The older calls search for an engine every time,
//! which costs the host more than the kernel costs the GPU at small batches.

mod descriptor;
mod plan;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use cudarc::cudnn::result::{self, CudnnError};
use cudarc::cudnn::sys::{self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type};

use super::{Gpu, Operand, common_alignment, end_of_workspace, pointer};
use crate::array::Array;
use crate::error::{Error, Result};
use crate::ops::{Convolution, Wanted};
use descriptor::Descriptor;
use plan::{OPERAND_IDS, Plan, Problem};

impl From<CudnnError> for Error {
    fn from(error: CudnnError) -> Self {
        let status = format!("{:?}", error.0);
        if status.contains("ALLOC") {
            Self::OutOfMemory(format!("cuDNN is out of memory ({status})"))
        } else {
            Self::Failed(format!("cuDNN failed with {status}"))
        }
    }
}

pub(super) struct Dnn {
    handle: sys::cudnnHandle_t,
    plans: RefCell<HashMap<Problem, Option<Rc<Plan>>>>,
}

impl Dnn {
    /// `None` if the batch must be split.
    fn plan(&self, problem: Problem) -> Result<Option<Rc<Plan>>> {
        if let Some(plan) = self.plans.borrow().get(&problem) {
            return Ok(plan.clone());
        }
        let plan = problem.plan(self.handle)?.map(Rc::new);
        self.plans.borrow_mut().insert(problem, plan.clone());
        Ok(plan)
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        self.plans.get_mut().clear();
        // SAFETY: nothing uses the handle again.
        let _ = unsafe { result::destroy_handle(self.handle) };
    }
}

impl Gpu {
    fn dnn(&self) -> Result<&Dnn> {
        if let Some(dnn) = self.dnn.get() {
            return Ok(dnn);
        }
        let dnn = Dnn { handle: result::create_handle()?, plans: RefCell::default() };
        Ok(self.dnn.get_or_init(|| dnn))
    }

    pub fn convolve(&self, convolution: &Convolution<'_>, workspace: &Array) -> Result<()> {
        self.convolve_part(convolution, workspace, false)
    }

    fn convolve_part(&self, convolution: &Convolution<'_>, workspace: &Array, adds: bool) -> Result<()> {
        let Convolution { wanted, stride, input, weight, output } = *convolution;
        let (dnn, operands) = (self.dnn()?, [input, weight, output]);
        let problem = Problem {
            wanted,
            input: input.nhwc(),
            output: output.nhwc(),
            stride,
            dtype: input.dtype(),
            adds,
            alignment: common_alignment(operands).min(32),
            workspace_bytes: workspace.bytes(),
        };
        let Some(plan) = dnn.plan(problem)? else {
            let batch = problem.input[0];
            for (images, adds) in [(0..batch / 2, adds), (batch / 2..batch, wanted == Wanted::Weight)] {
                let (input, output) = (&input.narrow(images.clone()), &output.narrow(images));
                self.convolve_part(&Convolution { input, output, ..*convolution }, workspace, adds)?;
            }
            return Ok(());
        };
        let workspace = end_of_workspace(workspace, plan.workspace_bytes, true);
        let workspace_pointer = workspace.as_ref().map_or(std::ptr::null_mut(), pointer);
        let addresses = Descriptor::new(sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with_numbers(Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &OPERAND_IDS)?
            .with(Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Type::CUDNN_TYPE_VOID_PTR, &operands.map(pointer))?
            .with(Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Type::CUDNN_TYPE_VOID_PTR, &[workspace_pointer])?
            .finish()?;
        let roles = [(input, Wanted::Input), (weight, Wanted::Weight), (output, Wanted::Output)];
        let operands = roles.map(|(array, role)| Operand { array, is_written: role == wanted });
        self.submit(&operands, workspace.as_ref(), |stream| {
            // SAFETY: the arrays have the shapes and the alignment for which the plan was made. The handle goes back
            // to the stream that outlives it.
            unsafe {
                result::set_stream(dnn.handle, stream.cast())?;
                let status = sys::cudnnBackendExecute(dnn.handle, plan.execution.raw(), addresses.raw());
                result::set_stream(dnn.handle, self.stream.cu_stream().cast())?;
                Ok(status.result()?)
            }
        })
    }
}
