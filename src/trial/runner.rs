//! The trait through which a search runs its trials. A size is a batch, or a value of the key of `--maximize`.

use crate::host::interrupt::Interrupted;
use crate::trial::Trial;

pub(crate) trait Runner {
    /// Tries one size under the limit. A trial that fails still gives a record, and does not affect the next.
    fn run(&mut self, size: usize) -> Result<Trial, Interrupted>;

    /// Estimates one size with no limit. `None` if the subject cannot be estimated, or that would not be quicker.
    fn estimate(&mut self, _size: usize) -> Result<Option<Trial>, Interrupted> {
        Ok(None)
    }

    /// What the allocator can have, in the light of the trials so far.
    fn limit_bytes(&self) -> Option<u64> {
        None
    }

    /// Makes later trials take this many steps. Returns false, and changes nothing, if steps cannot be counted.
    fn set_steps(&mut self, _steps: usize) -> bool {
        false
    }

    /// Makes later trials accumulate their batches up to this many samples, where that takes more memory.
    fn accumulate_to(&mut self, _samples: Option<usize>) {}

    /// What the console calls the trial at this size.
    fn name_of(&self, size: usize) -> String {
        format!("batch {size}")
    }
}

#[cfg(test)]
impl<F: FnMut(usize) -> Trial> Runner for F {
    fn run(&mut self, size: usize) -> Result<Trial, Interrupted> {
        Ok(self(size))
    }
}
