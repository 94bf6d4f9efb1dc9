//! Times each launch between two events, for the kernel benchmark and the samples of launches.

use cudarc::driver::{CudaEvent, sys};

use super::Gpu;
use crate::error::Result;

/// The events before and after a launch.
pub(super) struct Span(CudaEvent, CudaEvent);

impl Gpu {
    pub fn start_timing(&self) -> Result<()> {
        self.timing.replace(Some(Vec::new()));
        Ok(())
    }

    pub fn timed(&self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut timing = self.timing.borrow_mut();
        let Some(spans) = timing.as_mut() else { return launch() };
        let mark = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let start = mark()?;
        launch()?;
        spans.push(Span(start, mark()?));
        Ok(())
    }

    /// The seconds of each launch.
    pub fn finish_timing(&self) -> Result<Vec<f64>> {
        let seconds = |Span(start, end)| Ok(f64::from(start.elapsed_ms(&end)?) / 1e3);
        self.timing.take().unwrap_or_default().into_iter().map(seconds).collect()
    }
}
