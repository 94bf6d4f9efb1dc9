//! A train step recorded as a CUDA graph, which saves the host from launching its kernels one by one.

use super::planned::PlannedTrainer;
use crate::array::Array;
use crate::cuda::Graph;
use crate::error::{Error, Result};
use crate::hardware::Backend;

pub(super) struct Replay {
    graph: Graph,
    loss: Array,
}

impl Replay {
    /// Records the trainer's next step without running it. The step must have fixed addresses, and must have run once,
    /// so that its kernels are loaded. `None` on the CPU, or if the driver has no room for the graph.
    pub fn record(planned: &PlannedTrainer) -> Result<Option<Self>> {
        let Backend::Cuda(gpu) = planned.trainer.device.backend() else { return Ok(None) };
        match gpu.capture(|| planned.launch_step()) {
            Ok((graph, loss)) => Ok(Some(Self { graph, loss })),
            Err(Error::OutOfMemory(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Launches the step, and returns where its loss will be.
    pub fn launch(&self) -> Result<Array> {
        self.graph.launch().map(|()| self.loss.clone())
    }
}
