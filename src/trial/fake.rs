//! A runner that runs nothing, for testing the search and the advice.

use super::Runner;
use crate::host::interrupt::Interrupted;
use crate::host::size::MIB;
use crate::trial::{Source, Status, Trial};

/// A model whose memory is a line in the batch, with exceptions.
pub(crate) struct FakeRunner {
    /// The largest batch that passes.
    pub largest: usize,
    /// How the larger ones end.
    pub beyond: Status,
    pub exceptions: Vec<(usize, Status)>,
    /// The reserved bytes that a passing batch reports.
    pub reading: fn(usize) -> Option<u64>,
}

impl FakeRunner {
    pub fn new(largest: usize) -> Self {
        Self { largest, beyond: Status::Oom, exceptions: Vec::new(), reading: |batch| Some(Self::bytes(batch)) }
    }

    /// 100 MiB, and 60 MiB for each image.
    pub fn bytes(batch: usize) -> u64 {
        (100 + 60 * batch as u64) * MIB
    }

    pub fn trials(&mut self, batches: &[usize]) -> Vec<Trial> {
        batches.iter().map(|&batch| self.run(batch).unwrap()).collect()
    }
}

impl Runner for FakeRunner {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        let usual = if batch <= self.largest { Status::Ok } else { self.beyond };
        let status = self.exceptions.iter().find(|(size, _)| *size == batch).map_or(usual, |(_, status)| *status);
        let reserved_bytes = (self.reading)(batch).filter(|_| status == Status::Ok);
        Ok(Trial { reserved_bytes, needed_bytes: reserved_bytes, ..Trial::new(batch, status, Source::Measured) })
    }
}
