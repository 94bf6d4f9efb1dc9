//! The files that processes have open for writing.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::folders::children;
use crate::script::process_tree;

/// The numbers by which `statfs` names NFS, CIFS and SMB2. They deny a lease for reasons of their own.
const LEASED_BY_SERVER: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];
/// `fcntl`'s command that chooses the signal for a broken lease. The libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// Tells whether a process of this machine has a file open for writing.
#[derive(Default)]
pub(super) struct Writers {
    /// Of the processes that the user may look into. It is read only where a lease gives no answer.
    in_proc: OnceCell<BTreeSet<PathBuf>>,
}

impl Writers {
    /// `file` must be open for reading only, and be closed soon.
    pub fn has_writer(&self, path: &Path, file: &File) -> bool {
        let read_proc = || process_tree::all_pids().flat_map(|pid| by_descriptor(pid, |_| true)).collect();
        is_denied_a_lease(file).unwrap_or_else(|| self.in_proc.get_or_init(read_proc).contains(path))
    }
}

/// The kernel grants a read lease only while nobody has the file open for writing, be it another user or container.
fn is_denied_a_lease(file: &File) -> Option<bool> {
    rustix::fs::fstatfs(file).ok().filter(|file_system| !LEASED_BY_SERVER.contains(&(file_system.f_type as u32)))?;
    // SAFETY: these commands take no pointer. The usual signal would end the worker, and SIGURG is ignored.
    let is_granted = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    if is_granted {
        Some(false)
    } else {
        (io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)).then_some(true)
    }
}

/// The files that the trial's processes have open for writing, by their paths as those processes see them.
pub(super) struct TrialOpenFiles {
    /// The mapped ones too.
    pub all: BTreeSet<PathBuf>,
    write_only: BTreeSet<PathBuf>,
}

impl TrialOpenFiles {
    pub fn find() -> Self {
        let pids = process_tree::descendants(&[]);
        let all = pids.iter().flat_map(|&pid| by_descriptor(pid, |_| true).chain(mapped(pid)));
        let write_only = pids.iter().flat_map(|&pid| by_descriptor(pid, |mode| mode & 0o400 == 0));
        Self { all: all.collect(), write_only: write_only.collect() }
    }

    /// `stored` is where the worker finds the file that the trial has open at `path`.
    pub fn at_seal(&self, path: &Path, stored: PathBuf) -> OpenAtSeal {
        // The rest of a file that is only being written may wait in a buffer, and is lost when the trial is killed.
        OpenAtSeal { checksum: (!self.write_only.contains(path)).then(|| checksum(&stored)).flatten(), path: stored }
    }
}

fn by_descriptor(pid: u32, has_mode: fn(u32) -> bool) -> impl Iterator<Item = PathBuf> + use<> {
    // The mode of a descriptor's link says what the file was opened for.
    let is_for_writing = move |link: &PathBuf| {
        link.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0 && has_mode(link.mode()))
    };
    children(Path::new(&format!("/proc/{pid}/fd"))).filter(is_for_writing).filter_map(|link| fs::read_link(link).ok())
}

fn mapped(pid: u32) -> Vec<PathBuf> {
    let table = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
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
    /// Ask once the trial has ended.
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
