//! The temporary folder that holds a trial's writes.

use std::io;
use std::path::{Path, PathBuf};

use crate::host::output;
use crate::script::protection::folders;

pub(super) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(folder)?;
    // A file system that has no limit reports no blocks at all.
    Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail.saturating_mul(status.f_frsize) })
}

/// A private temporary folder. Unlike `TempDir`, it is removed even if folders in it are read-only.
pub(super) struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(parent: &Path) -> io::Result<Self> {
        Ok(Self(output::private_folder("sweep-writes-", parent)?.keep()))
    }

    /// In a lab's folder it would otherwise hand on a group that a user namespace does not know.
    pub fn for_overlay(store: &Path) -> io::Result<Self> {
        let scratch = Self::new(store)?;
        folders::give_to_own_group(&scratch.0).map(|()| scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = folders::remove_all(&self.0);
    }
}
