//! The one constructor of buffers.

use crate::Precision;
use crate::arena::Lease;
use crate::array::Shape;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::history::{Block, Event};
use crate::ledger::{Entry, Kind};
use crate::memory::Memory;

enum Home {
    /// The place that the plan gave it.
    Arena(Lease),
    /// An allocation of its own, for a buffer that has no planned place.
    Own(Memory),
}

pub(crate) struct Buffer {
    home: Home,
    _entry: Entry,
}

impl Buffer {
    /// The values are unspecified until an op writes them.
    pub fn new(device: &Device, shape: Shape, dtype: Precision, kind: Kind) -> Result<Self> {
        let what = || format!("{kind} of {shape:?} {dtype} in {}", device.owner());
        let too_large = || Error::SizeLimit(format!("{} has more bytes than can be addressed", what()));
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &dimension| bytes.checked_mul(dimension));
        let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(too_large)?;
        let mut entry = device.ledger().enter(bytes as u64).ok_or_else(too_large)?;
        let home = match device.next_place(bytes, what)? {
            Some(lease) => Ok(Home::Arena(lease)),
            None => Memory::new(device.backend(), bytes, dtype, what).map(Home::Own),
        };
        let block = || {
            let owner = device.owner();
            Block {
                id: entry.id,
                bytes: bytes as u64,
                kind,
                module: Some(owner.module.to_string()),
                site: Some(owner.line.into()),
                shape: Some(shape.to_vec()),
                dtype: Some(dtype.to_string()),
                shares: Vec::new(),
            }
        };
        let home = home.inspect_err(|error| device.note_refusal(error, || Some(block())))?;
        device.ledger().note(|| Event::Made(block()));
        entry.made = true;
        Ok(Self { home, _entry: entry })
    }

    pub fn address(&self) -> usize {
        match &self.home {
            Home::Arena(lease) => lease.address(),
            Home::Own(memory) => memory.address(),
        }
    }
}
