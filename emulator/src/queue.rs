//! How far the GPU is behind the host, which decides when PyTorch can reuse a block that a second stream has used.
//!
//! PyTorch's allocator records an event as it frees such a block, and keeps the block until the event has happened. In
//! training the host mostly runs ahead, so the emulated GPU is as late as a real one can be: work is done only when the
//! host waits for it, or when the queue of launches is full. All streams share one queue here.
//!
//! Only the allocator is told that. Anything else may poll an event in a loop, and so finds it done.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use crate::ffi::{Handle, lock};
use crate::libraries;

/// On an H100 the host was made to wait once about this many launches were pending.
const MOST_PENDING_LAUNCHES: u64 = 1024;

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
static ALLOCATOR_LIBRARY: LazyLock<Range<usize>> = LazyLock::new(|| libraries::addresses_of("/libc10_cuda.so"));

pub fn launch() {
    lock(&QUEUE).launches += 1;
}

pub fn record(event: Handle) {
    lock(&QUEUE).record(event);
}

pub fn forget(event: Handle) {
    lock(&QUEUE).events.remove(&event);
}

pub fn wait_for(event: Handle) {
    lock(&QUEUE).wait_for(event);
}

pub fn wait_for_all() {
    let mut queue = lock(&QUEUE);
    queue.awaited_records = queue.records;
}

pub fn is_pending_for_caller(event: Handle) -> bool {
    let is_pending = lock(&QUEUE).is_pending(event);
    is_pending && is_allocator_calling()
}

/// The allocator's library also passes on the queries of `torch.Event`, but from a function that other libraries call.
fn is_allocator_calling() -> bool {
    let callers = libraries::return_addresses::<8>();
    callers.windows(2).any(|pair| pair.iter().all(|address| ALLOCATOR_LIBRARY.contains(address)))
}

struct Queue {
    launches: u64,
    records: u64,
    /// How many of the records the host has waited for.
    awaited_records: u64,
    events: BTreeMap<Handle, Record>,
}

/// An event's last record, by how long the queue had grown with it.
struct Record {
    launches: u64,
    records: u64,
}

impl Queue {
    const fn new() -> Self {
        Self { launches: 0, records: 0, awaited_records: 0, events: BTreeMap::new() }
    }

    fn record(&mut self, event: Handle) {
        self.records += 1;
        self.events.insert(event, Record { launches: self.launches, records: self.records });
    }

    fn wait_for(&mut self, event: Handle) {
        self.awaited_records = self.awaited_records.max(self.events.get(&event).map_or(0, |record| record.records));
    }

    fn is_pending(&self, event: Handle) -> bool {
        self.events.get(&event).is_some_and(|record| {
            record.records > self.awaited_records && self.launches < record.launches + MOST_PENDING_LAUNCHES
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_pending_until_a_later_one_is_waited_for_or_the_queue_is_full() {
        let mut queue = Queue::new();
        (1..=3).for_each(|event| queue.record(event));
        queue.wait_for(2);
        assert_eq!([1, 2, 3].map(|event| queue.is_pending(event)), [false, false, true]);
        queue.launches += MOST_PENDING_LAUNCHES - 1;
        assert!(queue.is_pending(3));
        queue.launches += 1;
        assert!(!queue.is_pending(3));
    }
}
