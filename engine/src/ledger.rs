//! Who owns each buffer, the running total of what was asked for, and a journal of it for those who ask.
//!
//! Plans and estimates are made from the journal of a run of shapes. A trial's figures never are: see `Hardware::peaks`.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::Location;
use std::rc::Rc;

use crate::cpu::allocator::uncounted;
use crate::history::Event;
pub(crate) use crate::history::Kind;

/// The module and the source line that allocations are charged to, forward and backward alike.
#[derive(Clone, Debug)]
pub(crate) struct Owner {
    pub module: Rc<str>,
    pub line: &'static Location<'static>,
}

impl fmt::Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({}:{})", self.module, self.line.file(), self.line.line())
    }
}

pub(crate) struct Ledger {
    pub owner: RefCell<Owner>,
    live: Cell<u64>,
    peak: Cell<u64>,
    entered: Cell<u64>,
    journal: RefCell<Option<Vec<Event>>>,
}

impl Ledger {
    pub fn new(owner: Owner) -> Self {
        let zero = Cell::default;
        Self { owner: owner.into(), live: zero(), peak: zero(), entered: zero(), journal: RefCell::default() }
    }

    /// Counts `bytes` until the entry is dropped. `None` if the total would not fit in 64 bits.
    pub fn enter(self: &Rc<Self>, bytes: u64) -> Option<Entry> {
        self.live.set(self.live.get().checked_add(bytes)?);
        self.peak.set(self.peak.get().max(self.live.get()));
        Some(Entry { ledger: self.clone(), bytes, id: self.entered.replace(self.entered.get() + 1), made: false })
    }

    #[cfg(test)]
    pub fn peak(&self) -> u64 {
        self.peak.get()
    }

    /// Keeps every event from now on.
    pub fn open_journal(&self) {
        self.journal.borrow_mut().get_or_insert_default();
    }

    /// Calls `event` only if the journal is open. The CPU's meter and its cap do not see the journal's memory.
    pub fn note(&self, event: impl FnOnce() -> Event) {
        if let Some(journal) = &mut *self.journal.borrow_mut() {
            uncounted(|| journal.push(event()));
        }
    }

    /// The events since the last call.
    pub fn drain(&self) -> Vec<Event> {
        self.journal.borrow_mut().as_mut().map(std::mem::take).unwrap_or_default()
    }
}

pub(crate) struct Entry {
    ledger: Rc<Ledger>,
    bytes: u64,
    pub id: u64,
    /// Whether the memory was given, so that there is something to free.
    pub made: bool,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let ledger = &self.ledger;
        ledger.live.set(ledger.live.get() - self.bytes);
        if self.made {
            ledger.note(|| Event::Freed { id: self.id, site: Some(ledger.owner.borrow().line.into()) });
        }
    }
}
