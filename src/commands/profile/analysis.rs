//! Derives three things from a history of allocations: memory over time, the peak of each phase, and the tensors that
//! were alive at the peak.
//!
//! Totals come from the allocator's own readings wherever it gave any. The events are used only to break them down.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use serde::Serialize;
use sweep_engine::history::{Block, Event, Kind, Phase, Reading, Site};

use super::tensors::{Tensor, saturating_sum};
use crate::script::{Allocations, Omitted};

/// A "position" here is a place between two timeline events, given as the number of events before it.
#[derive(Default)]
pub(super) struct Analysis {
    /// Every allocation and every free, in order.
    pub timeline: Vec<TimelineEvent>,
    /// Each phase of each step, in order. Together they cover the timeline.
    pub spans: Vec<PhaseSpan>,
    /// `None` if nothing was recorded.
    pub snapshot: Option<Snapshot>,
    /// Every block that was allocated, in order.
    pub blocks: Vec<Block>,
    /// For each block, the line in a library that allocated it.
    block_library_lines: Vec<Option<String>>,
    pub omitted: Omitted,
}

/// The allocation or the freeing of one block.
pub(super) struct TimelineEvent {
    pub kind: Kind,
    pub bytes: u64,
    pub is_allocation: bool,
    /// The sum of the blocks that are alive after this event.
    pub total_bytes: u64,
    /// The source line that was running.
    pub site: Option<Site>,
    /// The line in a library that it had called.
    pub library_line: Option<String>,
    /// The block's index in [`Analysis::blocks`].
    pub block_index: usize,
}

/// One phase of one step.
#[derive(Clone, Serialize)]
pub(super) struct PhaseSpan {
    pub phase: Phase,
    pub step: usize,
    #[serde(flatten)]
    pub reading: Reading,
    /// The indices of its events in the timeline.
    #[serde(skip)]
    pub events: Range<usize>,
}

/// The state of memory at the peak or, if memory ran out, at that moment.
pub(super) struct Snapshot {
    pub out_of_memory: bool,
    pub phase: Phase,
    pub step: usize,
    /// The number of timeline events before the snapshot.
    pub position: usize,
    /// The source line that was running.
    pub site: Option<Site>,
    /// The line in a library that it had called.
    pub library_line: Option<String>,
    /// What the allocator itself counted. `None` if memory ran out and the allocator was not read then.
    pub allocator_bytes: Option<u64>,
    /// The tensors that were alive, largest first.
    pub tensors: Vec<Tensor>,
    /// The allocation for which there was no room.
    pub failed_request: Option<Tensor>,
}

impl Snapshot {
    pub fn tensor_bytes(&self) -> u64 {
        saturating_sum(self.tensors.iter().map(|tensor| tensor.bytes))
    }

    /// The allocator's count if there is one, and otherwise the sum of the tensors.
    pub fn total_bytes(&self) -> u64 {
        self.allocator_bytes.unwrap_or_else(|| self.tensor_bytes())
    }

    /// The allocator's count less the sum of the tensors. Every view shows it unless it is 0.
    pub fn unexplained_bytes(&self) -> Option<i64> {
        Some(signed_difference(self.allocator_bytes?, self.tensor_bytes()))
    }
}

/// `after - before`, clamped to the range of `i64`.
pub(super) fn signed_difference(after: u64, before: u64) -> i64 {
    after.checked_signed_diff(before).unwrap_or(if after > before { i64::MAX } else { i64::MIN })
}

/// An allocation for which there was no room.
struct FailedAllocation {
    span_index: usize,
    position: usize,
    request: Option<Tensor>,
    allocator_bytes: Option<u64>,
}

impl Analysis {
    /// If the run ended `out_of_memory`, the history is cut at its last failed allocation. Otherwise those are
    /// ignored, because the script caught them and went on.
    pub fn from_history(history: impl Into<Allocations>, out_of_memory: bool) -> Self {
        let Allocations { history, library_lines, omitted } = history.into();
        let mut analysis = Self { omitted, ..Self::default() };
        let last_failure = analysis.replay(history.events, library_lines);
        let fatal_failure = if out_of_memory { last_failure } else { None };
        if let Some(FailedAllocation { span_index, position, .. }) = fatal_failure {
            analysis.timeline.truncate(position);
            analysis.spans.truncate(span_index + 1);
            analysis.spans[span_index].events.end = position;
        }
        for index in 0..analysis.spans.len() {
            analysis.spans[index].reading = match history.readings.get(index) {
                Some(measured) => *measured,
                None => analysis.reading_from_events(&analysis.spans[index].events),
            };
        }
        analysis.snapshot = match fatal_failure {
            Some(failure) => Some(analysis.snapshot_at_failure(failure)),
            None => analysis.snapshot_at_peak(),
        };
        analysis
    }

    /// The most that was allocated in any phase.
    pub fn peak_bytes(&self) -> Option<u64> {
        self.spans.iter().map(|span| span.reading.peak_bytes).max()
    }

    /// The most that was reserved in any phase, if that was measured.
    pub fn reserved_bytes(&self) -> Option<u64> {
        self.spans.iter().filter_map(|span| span.reading.reserved_bytes).max()
    }

    /// One span for each phase: the one in which the run failed, or else the one with the highest peak. A tie goes to
    /// the later step, because the first steps are not typical.
    pub fn highest_span_of_each_phase(&self) -> Vec<&PhaseSpan> {
        let has_finished = |span: &PhaseSpan| span.reading.held_bytes.is_some();
        let mut spans: Vec<_> = self.spans.iter().rev().collect();
        spans.sort_by_key(|span| (span.phase, has_finished(span), Reverse(span.reading.peak_bytes)));
        spans.dedup_by_key(|span| span.phase);
        spans
    }

    /// The sum of the blocks that are alive after the first `position` events.
    pub fn total_at(&self, position: usize) -> u64 {
        self.timeline[..position].last().map_or(0, |event| event.total_bytes)
    }

    /// Whether the timeline has every block. If not, its totals are right only at the peak and at the end.
    pub fn has_whole_timeline(&self) -> bool {
        self.omitted.blocks == 0
    }

    pub fn tensor(&self, block_index: usize) -> Tensor {
        let library_line = self.block_library_lines[block_index].clone();
        Tensor { library_line, ..Tensor::from_block(&self.blocks[block_index]) }
    }

    /// Fills in the timeline, the spans and the blocks. Returns the last failed allocation.
    fn replay(&mut self, events: Vec<Event>, library_lines: Vec<Option<String>>) -> Option<FailedAllocation> {
        let mut live_block_indices = HashMap::new();
        let mut last_failure = None;
        let events = events.into_iter().zip(library_lines.into_iter().chain(std::iter::repeat(None)));
        for (event, library_line) in events.skip_while(|(event, _)| !matches!(event, Event::Began { .. })) {
            let position = self.timeline.len();
            match event {
                Event::Began { phase, step } => {
                    // The caller fills in the reading once every event is known.
                    let reading = Reading { peak_bytes: 0, held_bytes: None, reserved_bytes: None };
                    self.spans.push(PhaseSpan { phase, step, reading, events: position..position });
                }
                Event::Made(block) => {
                    let block_index = self.blocks.len();
                    let site = block.site.clone();
                    live_block_indices.insert(block.id, block_index);
                    self.blocks.push(block);
                    self.block_library_lines.push(library_line.clone());
                    self.push_event(block_index, true, site, library_line);
                }
                Event::Freed { id, site } => {
                    if let Some(block_index) = live_block_indices.remove(&id) {
                        self.push_event(block_index, false, site, library_line);
                    }
                }
                Event::OutOfMemory { asked, held_bytes: allocator_bytes } => {
                    let request = asked.map(|block| Tensor { library_line, ..Tensor::from_block(&block) });
                    let span_index = self.spans.len() - 1;
                    last_failure = Some(FailedAllocation { span_index, position, request, allocator_bytes });
                }
            }
        }
        last_failure
    }

    /// Adds an event to the timeline and to the current span.
    fn push_event(
        &mut self,
        block_index: usize,
        is_allocation: bool,
        site: Option<Site>,
        library_line: Option<String>,
    ) {
        let Block { kind, bytes, .. } = self.blocks[block_index];
        let before = self.total_at(self.timeline.len());
        let total_bytes = if is_allocation { before.saturating_add(bytes) } else { before.saturating_sub(bytes) };
        self.timeline.push(TimelineEvent { kind, bytes, is_allocation, total_bytes, site, library_line, block_index });
        if let Some(span) = self.spans.last_mut() {
            span.events.end = self.timeline.len();
        }
    }

    /// Stands in for the allocator's reading where there is none, as in an estimate.
    fn reading_from_events(&self, events: &Range<usize>) -> Reading {
        Reading {
            peak_bytes: self.total_at(self.peak_position(events)),
            held_bytes: Some(self.total_at(events.end)),
            reserved_bytes: None,
        }
    }

    /// The first position within `events` at which the total is at its highest.
    fn peak_position(&self, events: &Range<usize>) -> usize {
        // `max_by_key` gives the last of equal items, so the positions are reversed.
        let positions = (events.start..=events.end).rev();
        positions.max_by_key(|&position| self.total_at(position)).unwrap_or(events.start)
    }

    /// The snapshot is taken in the first span that reaches the peak of the run.
    fn snapshot_at_peak(&self) -> Option<Snapshot> {
        let span = self.spans.iter().rev().max_by_key(|span| span.reading.peak_bytes)?;
        let position = self.peak_position(&span.events);
        Some(self.snapshot_at(span, position, Some(span.reading.peak_bytes)))
    }

    fn snapshot_at_failure(
        &self,
        FailedAllocation { span_index, position, request, allocator_bytes }: FailedAllocation,
    ) -> Snapshot {
        Snapshot {
            out_of_memory: true,
            site: request.as_ref().and_then(|tensor| tensor.site.clone()),
            library_line: request.as_ref().and_then(|tensor| tensor.library_line.clone()),
            failed_request: request,
            ..self.snapshot_at(&self.spans[span_index], position, allocator_bytes)
        }
    }

    fn snapshot_at(&self, span: &PhaseSpan, position: usize, allocator_bytes: Option<u64>) -> Snapshot {
        let mut is_alive = vec![false; self.blocks.len()];
        for event in &self.timeline[..position] {
            is_alive[event.block_index] = event.is_allocation;
        }
        let mut tensors = Vec::new();
        for index in (0..self.blocks.len()).filter(|&index| is_alive[index]) {
            let library_line = &self.block_library_lines[index];
            let parts = Tensor::split_by_parameter(&self.blocks[index]);
            tensors.extend(parts.into_iter().map(|part| Tensor { library_line: library_line.clone(), ..part }));
        }
        tensors.sort_by_key(|tensor| Reverse(tensor.bytes));

        let last_event_in_span = self.timeline[span.events.start..position].last();
        Snapshot {
            out_of_memory: false,
            phase: span.phase,
            step: span.step,
            position,
            site: last_event_in_span.and_then(|event| event.site.clone()),
            library_line: last_event_in_span.and_then(|event| event.library_line.clone()),
            allocator_bytes,
            tensors,
            failed_request: None,
        }
    }
}
