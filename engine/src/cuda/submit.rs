//! The one way by which work reaches the GPU: onto its stream, or into the graph that is being recorded.

use cudarc::driver::sys;

use super::Gpu;
use crate::array::Array;
use crate::error::Result;
use crate::launch::schedule::Access;

/// An array that a launch reads or writes. It may be strided.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub array: &'a Array,
    pub is_written: bool,
}

impl<'a> Operand<'a> {
    pub fn read(array: &'a Array) -> Self {
        Self { array, is_written: false }
    }

    pub fn written(array: &'a Array) -> Self {
        Self { array, is_written: true }
    }

    fn access(&self) -> Access {
        let span = self.array.span();
        Access { addresses: span.address()..span.address() + span.bytes(), writes: self.is_written }
    }
}

impl Gpu {
    /// `launch` must touch only the operands and the workspace, and use the stream that it is given.
    pub(super) fn submit(
        &self,
        operands: &[Operand<'_>],
        workspace: Option<&Array>,
        launch: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        if let Some(recording) = &mut *self.recording.borrow_mut() {
            let operands = operands.iter().copied().chain(workspace.map(Operand::written));
            return recording.add(operands.map(|operand| operand.access()).collect(), launch);
        }
        launch(self.stream.cu_stream())
    }

    /// Like `submit`, but no other launch of a recorded step runs beside this one.
    pub(super) fn submit_exclusive(
        &self,
        operands: &[Operand<'_>],
        launch: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        if let Some(recording) = &mut *self.recording.borrow_mut() {
            return recording.add(vec![Access::EVERYTHING], launch);
        }
        self.submit(operands, None, launch)
    }
}
