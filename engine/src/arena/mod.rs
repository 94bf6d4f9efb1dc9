//! The arena is one allocation in which every buffer of a run has a planned place.
//!
//! A [`Layout`] says where each buffer goes, and a [`Cursor`] hands those places out in order. The arena does not trust
//! the layout: it knows which bytes are in use, and never lends them twice.

mod layout;
mod packing;
mod spreading;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

pub(crate) use layout::Layout;

use crate::Precision;
use crate::error::{Error, Result};
use crate::hardware::Backend;
use crate::memory::Memory;

pub(crate) struct Arena {
    memory: Memory,
    bytes: usize,
    /// The end of each place that is in use, by its start.
    in_use: RefCell<BTreeMap<usize, usize>>,
    vacant_bytes: Cell<usize>,
    least_vacant_bytes: Cell<usize>,
}

impl Arena {
    /// `purpose` explains a refusal.
    pub fn new(backend: &Backend, bytes: usize, purpose: impl Fn() -> String) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            memory: Memory::new(backend, bytes, Precision::F32, purpose)?,
            bytes,
            in_use: RefCell::default(),
            vacant_bytes: bytes.into(),
            least_vacant_bytes: bytes.into(),
        }))
    }

    /// The bytes that no buffer uses now.
    pub fn vacant_bytes(&self) -> u64 {
        self.vacant_bytes.get() as u64
    }

    /// The fewest bytes that were vacant since the last call.
    pub fn take_least_vacant_bytes(&self) -> u64 {
        self.least_vacant_bytes.replace(self.vacant_bytes.get()) as u64
    }

    /// `None` if any of the bytes are in use.
    fn lend(self: &Rc<Self>, start: usize, bytes: usize) -> Option<Lease> {
        let end = start + bytes;
        let mut in_use = self.in_use.borrow_mut();
        let last_before_end = in_use.range(..end).next_back();
        if last_before_end.is_some_and(|(_, &other_end)| other_end > start) {
            return None;
        }
        in_use.insert(start, end);
        self.vacant_bytes.set(self.vacant_bytes.get() - bytes);
        self.least_vacant_bytes.set(self.least_vacant_bytes.get().min(self.vacant_bytes.get()));
        Some(Lease { arena: self.clone(), start, bytes })
    }
}

/// A buffer's hold on its place, and so on the arena.
pub(crate) struct Lease {
    arena: Rc<Arena>,
    start: usize,
    bytes: usize,
}

impl Lease {
    pub fn address(&self) -> usize {
        self.arena.memory.address() + self.start
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.arena.in_use.borrow_mut().remove(&self.start);
        self.arena.vacant_bytes.set(self.arena.vacant_bytes.get() + self.bytes);
    }
}

/// How far a run has come through a layout.
pub(crate) struct Cursor {
    arena: Rc<Arena>,
    layout: Rc<Layout>,
    /// Where in the arena the layout begins.
    base: usize,
    next: usize,
}

impl Cursor {
    pub fn new(arena: &Rc<Arena>, layout: &Rc<Layout>, base: usize) -> Self {
        Self { arena: arena.clone(), layout: layout.clone(), base, next: 0 }
    }

    /// The place of the next buffer, which `what` describes. It is `None` for a buffer that must be allocated by
    /// itself, because the model keeps it or because its place lies beyond the arena's end.
    pub fn next_place(&mut self, bytes: usize, what: impl Fn() -> String) -> Result<Option<Lease>> {
        let Some(place) = self.layout.places.get(self.next) else {
            return Err(departure(format!("{} is one buffer more than was planned", what())));
        };
        self.next += 1;
        if place.bytes != bytes {
            return Err(departure(format!("{} takes {bytes} bytes, where {} were planned", what(), place.bytes)));
        }
        let start = place.offset.map(|offset| self.base + offset);
        let Some(start) = start.filter(|start| start + bytes <= self.arena.bytes) else { return Ok(None) };
        let lease = self.arena.lend(start, bytes);
        lease
            .map(Some)
            .ok_or_else(|| departure(format!("the place of {} holds a buffer that should have gone", what())))
    }

    /// Fails unless every planned buffer was made.
    pub fn finish(self) -> Result<()> {
        let (made, planned) = (self.next, self.layout.places.len());
        if made < planned {
            return Err(departure(format!("it made {made} buffers, where {planned} were planned")));
        }
        Ok(())
    }
}

fn departure(how: String) -> Error {
    Error::Failed(format!(
        "the model does not take the same step twice: {how}; its ops must depend on the shapes of its inputs alone"
    ))
}
