//! A set of blocks of the host's addresses, such as those that are pinned.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::ffi::lock;

/// The size of each block, by its address.
pub struct Blocks(Mutex<BTreeMap<usize, usize>>);

impl Blocks {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, address: usize, bytes: usize) {
        lock(&self.0).insert(address, bytes);
    }

    /// Returns the block's size, if one begins at this address.
    pub fn remove(&self, address: usize) -> Option<usize> {
        lock(&self.0).remove(&address)
    }

    pub fn contains(&self, address: usize) -> bool {
        lock(&self.0).range(..=address).next_back().is_some_and(|(start, bytes)| address < start + bytes)
    }

    pub fn total_bytes(&self) -> usize {
        lock(&self.0).values().sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_contained_while_it_lies_in_a_block() {
        let blocks = Blocks::new();
        blocks.add(100, 10);
        assert_eq!([99, 100, 109, 110].map(|address| blocks.contains(address)), [false, true, true, false]);
        blocks.remove(100);
        assert!(!blocks.contains(100));
    }
}
