//! The files that processes have open for writing.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::folders::{children, is_same_file};

/// Of all processes that the user may look into.
pub(super) fn written_by_any_process() -> BTreeSet<PathBuf> {
    processes().flat_map(|process| by_descriptor(&process)).collect()
}

/// Of the processes in this mount namespace, with the files that they have mapped.
pub(super) fn written_in(mount_namespace: &File) -> BTreeSet<PathBuf> {
    let Ok(namespace) = mount_namespace.metadata() else { return BTreeSet::new() };
    let is_inside = |process: &PathBuf| process.join("ns/mnt").metadata().is_ok_and(|it| is_same_file(&it, &namespace));
    processes().filter(is_inside).flat_map(|process| by_descriptor(&process).chain(mapped(&process))).collect()
}

fn processes() -> impl Iterator<Item = PathBuf> {
    let is_process = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_bytes()[0].is_ascii_digit());
    children(Path::new("/proc")).filter(is_process)
}

fn by_descriptor(process: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    // The mode of a descriptor's link says what the file was opened for.
    let is_for_writing = |link: &PathBuf| link.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0);
    children(&process.join("fd")).filter(is_for_writing).filter_map(|link| fs::read_link(link).ok())
}

fn mapped(process: &Path) -> Vec<PathBuf> {
    let table = fs::read(process.join("maps")).unwrap_or_default();
    // A line reads `RANGE PERMISSIONS OFFSET DEVICE INODE PATH`.
    let path_in = |line: &[u8]| {
        let mut columns = line.splitn(6, |&byte| byte == b' ');
        let is_shared_and_writable = matches!(columns.nth(1)?, [_, b'w', _, b's']);
        is_shared_and_writable.then_some(OsStr::from_bytes(columns.nth(3)?.trim_ascii_start()).into())
    };
    table.split(|&byte| byte == b'\n').filter_map(path_in).collect()
}

/// A kept file that was open for writing when the script first read a made-up value.
///
/// Writes through a descriptor or a mapping cannot be stopped, and half a cache could pass for a whole one. So the file
/// stays only if it turns out to have been finished.
pub(super) struct OpenAtSeal {
    pub path: PathBuf,
    /// Dates would not do, since a write to a mapped page need not change them.
    checksum: Option<u64>,
}

impl OpenAtSeal {
    pub fn new(path: PathBuf) -> Self {
        Self { checksum: checksum(&path), path }
    }

    /// Ask once the trial has ended. An empty file's content may have been lost in a buffer.
    pub fn was_finished(&self) -> bool {
        self.checksum.is_some() && self.checksum == checksum(&self.path)
    }
}

/// `None` for a file that is empty or cannot be read.
fn checksum(path: &Path) -> Option<u64> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path).ok()?);
    let mut hasher = None;
    loop {
        let bytes = reader.fill_buf().ok()?;
        let length = bytes.len();
        if length == 0 {
            return hasher.map(|hasher: DefaultHasher| hasher.finish());
        }
        hasher.get_or_insert_default().write(bytes);
        reader.consume(length);
    }
}
