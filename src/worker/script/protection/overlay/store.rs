//! The temporary folder that holds a trial's writes.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use crate::worker::script::protection::folders;

pub(super) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(folder)?;
    // A file system that has no limit reports no blocks at all.
    Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail.saturating_mul(status.f_frsize) })
}

/// A private temporary folder. Unlike `TempDir`, it is removed even if folders in it are read-only.
pub(super) struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(parent: &Path) -> io::Result<Self> {
        let private = Permissions::from_mode(0o700);
        let scratch =
            Self(tempfile::Builder::new().prefix("sweep-writes-").permissions(private).tempdir_in(parent)?.keep());
        // In a lab's folder it would hand its group on, which a user namespace does not know.
        chown(&scratch.0, None, Some(folders::group_id()))?;
        folders::set_mode(&scratch.0, 0o700).map(|()| scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = folders::remove_all(&self.0);
    }
}
