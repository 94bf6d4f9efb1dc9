//! Launches recorded once and replayed as a whole, with those that share no memory side by side.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, sys};

use super::Gpu;
use crate::error::{Error, Result};
use crate::launch::schedule::{Access, STREAMS, Schedule};

pub(crate) struct Graph(CudaGraph);

impl Graph {
    pub fn launch(&self) -> Result<()> {
        Ok(self.0.launch()?)
    }
}

/// A graph in the making. Its streams and events only tell the driver which launch follows which.
pub(super) struct Recording {
    schedule: Schedule,
    streams: Vec<Arc<CudaStream>>,
    /// The start of the graph. A stream becomes part of the recording by waiting for it.
    start: CudaEvent,
    has_joined: [bool; STREAMS],
    /// The end of each launch.
    ends: Vec<CudaEvent>,
}

impl Recording {
    pub fn add(&mut self, accesses: Vec<Access>, launch: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let turn = self.schedule.add(accesses);
        let stream = &self.streams[turn.stream];
        if !std::mem::replace(&mut self.has_joined[turn.stream], true) {
            stream.wait(&self.start)?;
        }
        for &earlier in &turn.waits_for {
            stream.wait(&self.ends[earlier])?;
        }
        let launched = launch(stream.cu_stream());
        self.ends.push(stream.record_event(None)?);
        launched
    }

    fn join(&self, origin: &CudaStream) -> Result<()> {
        for end in self.schedule.last_launches().filter_map(|last| self.ends.get(last)) {
            origin.wait(end)?;
        }
        Ok(())
    }
}

impl Gpu {
    /// Records what `launch` launches instead of running it. It must allocate nothing and wait for nothing.
    pub fn capture<T>(&self, launch: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        let streams = (0..STREAMS).map(|_| self.stream.context().new_stream()).collect::<Result<Vec<_>, _>>()?;
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let result = self.record(streams.clone(), launch);
        // cudarc wants a flag, and this one does nothing to a graph without allocations.
        let graph =
            self.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        let (result, graph) = (result?, graph?.ok_or_else(|| Error::Failed("CUDA recorded no graph".into()))?);
        graph.upload()?;
        self.synchronize()?;
        Ok((Graph(graph), result))
    }

    fn record<T>(&self, streams: Vec<Arc<CudaStream>>, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = self.stream.record_event(None)?;
        let (schedule, has_joined) = Default::default();
        self.recording.replace(Some(Recording { schedule, streams, start, has_joined, ends: Vec::new() }));
        let result = launch();
        let recording = self.recording.take().expect("only this function ends a recording");
        let joined = recording.join(&self.stream);
        result.and_then(|value| joined.map(|()| value))
    }
}
