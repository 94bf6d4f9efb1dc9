//! The history that PyTorch's allocator keeps, as the hook sends it, and the trace that is read from it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Event, LARGE_PAGE_BYTES, PAGE_BYTES, Request, Trace};

/// The model is trusted if its peak of reserved memory is within this share of PyTorch's. On an emulated GPU the two are
/// equal, but a real driver gives other addresses, and so breaks ties between blocks differently.
const TOLERANCE: f64 = 0.02;
/// From this version on, PyTorch takes the older of two equal blocks. Version 2.12 alone has a third order, which is not
/// modelled.
const FIRST_VERSION_PREFERRING_OLDER_SEGMENTS: [u32; 2] = [2, 13];

/// What happened on one GPU of one process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct History(Vec<Entry>);

/// An action, and the address, the size and the stream of its block or segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Entry(Action, u64, u64, u64);

/// These are PyTorch's names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Alloc,
    /// The block's tensor has ended. The hook leaves this out if the next entry completes it.
    FreeRequested,
    /// The block can be used again.
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    /// These two take and give back the pages of an expandable segment.
    SegmentMap,
    SegmentUnmap,
    /// A request could not be served. The trial went on, so cuDNN made do with less.
    Oom,
    /// The rest are the hook's own.
    EndOfPassage,
    /// A block was freed while the history was paused for skipped steps.
    Went,
    /// A block was allocated in such a pause.
    Came,
}

impl History {
    pub fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    pub fn followed_by(&self, later: &Self) -> Self {
        Self([&self.0[..], &later.0].concat())
    }

    /// The sum of all requests, by which the busiest of several GPUs or ranks is known.
    pub fn requested_bytes(&self) -> u128 {
        self.0.iter().filter(|entry| entry.0 == Action::Alloc).map(|entry| u128::from(entry.2)).sum()
    }

    /// The trace of a trial that ran in this `version` of PyTorch under `limit_bytes`, and peaked at `allocated_bytes`.
    /// `workspaces` has the sizes of the workspaces that cuDNN asked for, which only the emulator knows.
    ///
    /// `None` if the model of the allocator does not do what PyTorch did, as when the script changes its settings.
    pub fn trace(
        &self,
        version: &str,
        limit_bytes: u64,
        allocated_bytes: u64,
        workspaces: &BTreeSet<u64>,
    ) -> Option<Trace> {
        let (mut trace, peak_reserved_bytes) = self.read(version, limit_bytes, workspaces);
        let tolerated_bytes = (TOLERANCE * peak_reserved_bytes as f64) as u64;
        let peaks = trace.replay(limit_bytes).or_else(|| trace.replay(limit_bytes.saturating_add(tolerated_bytes)))?;
        trace.unrecorded_bytes = allocated_bytes.saturating_sub(peaks.allocated_bytes);
        (peaks.reserved_bytes.abs_diff(peak_reserved_bytes) <= tolerated_bytes).then_some(trace)
    }

    /// The same for a rehearsal. Its skipped steps reserve memory that is in no history, so the two cannot be compared.
    pub fn unchecked_trace(
        &self,
        version: &str,
        limit_bytes: u64,
        allocated_bytes: u64,
        workspaces: &BTreeSet<u64>,
    ) -> Option<Trace> {
        let (trace, _) = self.read(version, limit_bytes, workspaces);
        let unrecorded_bytes = allocated_bytes.saturating_sub(trace.replay(limit_bytes)?.allocated_bytes);
        Some(Trace { unrecorded_bytes, ..trace })
    }

    /// Also returns the peak of the memory that PyTorch reserved.
    fn read(&self, version: &str, limit_bytes: u64, workspaces: &BTreeSet<u64>) -> (Trace, u64) {
        let mut trace = Trace::default();
        let version = version.split('.').map_while(|number| number.parse::<u32>().ok());
        trace.settings.prefers_older_segments = version.ge(FIRST_VERSION_PREFERRING_OLDER_SEGMENTS);
        trace.settings.is_expandable = self.0.iter().any(|entry| entry.0 == Action::SegmentMap);
        let mut live = LiveBlocks::default();
        let (mut deferred, mut awaited) = (HashSet::new(), Vec::new());
        let (mut reserved_bytes, mut peak_reserved_bytes) = (0_u64, 0);
        let is_release = |entry: &Entry| matches!(entry.0, Action::SegmentFree | Action::SegmentUnmap);
        let is_of_pause = |entry: &Entry| matches!(entry.0, Action::Went | Action::Came);
        // Releases in a row are one emptying of the cache, so they form one group, as do the entries of one pause.
        let mut groups = self
            .0
            .chunk_by(|one, next| (is_release(one) && is_release(next)) || (is_of_pause(one) && is_of_pause(next)));
        while let Some(group) = groups.next() {
            let Entry(action, address, bytes, _) = group[0];
            let next = groups.clone().next().map(|group| group[0]);
            match action {
                Action::Alloc => {
                    let is_freed_next = next.is_some_and(|next| next.0 == Action::FreeCompleted && next.1 == address);
                    live.allocate(group[0], is_freed_next && workspaces.contains(&bytes), &mut trace);
                    trace.events.append(&mut awaited);
                }
                Action::FreeRequested => {
                    trace.events.extend(live.requests.get(&address).copied().map(Event::Defer));
                    deferred.extend(live.requests.get(&address).copied());
                }
                Action::FreeCompleted => trace.events.extend(live.requests.remove(&address).map(Event::Free)),
                Action::Went | Action::Came => live.bridge_pause(group, &mut trace),
                Action::SegmentAlloc | Action::SegmentMap => reserved_bytes += bytes,
                Action::SegmentFree | Action::SegmentUnmap => {
                    // A replay empties the cache by itself when it meets its limit.
                    let is_reserving = |entry: &Entry| matches!(entry.0, Action::SegmentAlloc | Action::SegmentMap);
                    let cause = groups.clone().map(|group| group[0]).find(|entry| !is_reserving(entry));
                    let has_met_limit = cause.is_some_and(|Entry(action, _, bytes, _)| {
                        !matches!(action, Action::FreeRequested | Action::FreeCompleted)
                            && reserved_bytes + bytes.max(LARGE_PAGE_BYTES) + PAGE_BYTES > limit_bytes
                    });
                    if has_met_limit {
                        // It also waits for the deferred blocks by itself, once it has found the cache without them.
                        let is_awaited = |event: &mut Event| matches!(event, Event::Free(it) if deferred.contains(it));
                        awaited.extend(std::iter::from_fn(|| trace.events.pop_if(is_awaited)));
                    } else {
                        trace.events.push(Event::EmptyCache);
                    }
                    reserved_bytes = reserved_bytes.saturating_sub(group.iter().map(|entry| entry.2).sum());
                }
                Action::EndOfPassage => trace.events.push(Event::EndOfPassage),
                Action::Oom => {}
            }
            peak_reserved_bytes = reserved_bytes.max(peak_reserved_bytes);
        }
        (trace, peak_reserved_bytes)
    }
}

/// The blocks that are in use at one moment of a history.
#[derive(Default)]
struct LiveBlocks {
    /// The index of each one's request, by its address.
    requests: HashMap<u64, u32>,
    /// The trace's number for each of PyTorch's streams.
    streams: HashMap<u64, u32>,
}

impl LiveBlocks {
    fn allocate(&mut self, Entry(_, address, bytes, stream): Entry, is_workspace: bool, trace: &mut Trace) {
        let (index, stream_count) = (trace.requests.len() as u32, self.streams.len() as u32);
        // The hook can miss another thread's release of the block that had this address.
        trace.events.extend(self.requests.insert(address, index).map(Event::Free));
        trace.events.push(Event::Allocate(index));
        let stream = *self.streams.entry(stream).or_insert(stream_count);
        trace.requests.push(Request { bytes, stream, is_workspace });
    }

    /// A real step leaves its gradients and its loss amid the segments of its activations, which then cannot go back to
    /// the driver. A skipped step puts them anywhere. So a block that came takes the place of one of its size that went.
    fn bridge_pause(&mut self, entries: &[Entry], trace: &mut Trace) {
        let (went, mut came): (Vec<Entry>, Vec<_>) = entries.iter().partition(|entry| entry.0 == Action::Went);
        let mut places = BTreeMap::<_, Vec<u32>>::new();
        for Entry(_, address, bytes, stream) in went {
            places.entry((bytes, stream)).or_default().extend(self.requests.remove(&address));
        }
        came.retain(|&Entry(_, address, bytes, stream)| {
            let place = places.get_mut(&(bytes, stream)).and_then(Vec::pop);
            self.requests.extend(place.map(|index| (address, index)));
            place.is_none()
        });
        trace.events.extend(places.into_values().flatten().map(Event::Free));
        came.into_iter().for_each(|entry| self.allocate(entry, false, trace));
    }
}
