//! Which streams are being captured into a graph.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::ffi::{Handle, lock, new_handle};

/// For each stream that is being captured, the graph. The graph's handle is also the capture's id.
static STREAM_GRAPHS: Mutex<BTreeMap<Handle, Handle>> = Mutex::new(BTreeMap::new());
/// The same for each event that was recorded in such a stream.
static EVENT_GRAPHS: Mutex<BTreeMap<Handle, Handle>> = Mutex::new(BTreeMap::new());

pub fn begin_capture(stream: Handle) {
    lock(&STREAM_GRAPHS).insert(stream, new_handle());
}

/// Ends the capture for every stream that has joined it.
pub fn end_capture(stream: Handle) -> Option<Handle> {
    let graph = graph_of(stream)?;
    lock(&STREAM_GRAPHS).retain(|_, other| *other != graph);
    lock(&EVENT_GRAPHS).retain(|_, other| *other != graph);
    Some(graph)
}

pub fn graph_of(stream: Handle) -> Option<Handle> {
    lock(&STREAM_GRAPHS).get(&stream).copied()
}

pub fn record_event(event: Handle, stream: Handle) {
    match graph_of(stream) {
        Some(graph) => lock(&EVENT_GRAPHS).insert(event, graph),
        None => lock(&EVENT_GRAPHS).remove(&event),
    };
}

/// A stream joins a capture by waiting for one of its events. PyTorch then allocates from that graph's own pool.
pub fn wait_for_event(stream: Handle, event: Handle) {
    let graph = lock(&EVENT_GRAPHS).get(&event).copied();
    lock(&STREAM_GRAPHS).extend(graph.map(|graph| (stream, graph)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_captured_from_its_wait_until_the_capture_ends() {
        let (first, second, event) = (new_handle(), new_handle(), new_handle());
        begin_capture(first);
        record_event(event, first);
        assert_eq!(graph_of(second), None);
        wait_for_event(second, event);
        let graph = graph_of(second).unwrap();
        assert_eq!(end_capture(first), Some(graph));
        wait_for_event(second, event);
        assert_eq!(graph_of(second), None);
    }
}
