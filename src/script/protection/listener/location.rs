//! Finds what a path means to another process, which may have its own root, mounts and working folder.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::c_int;
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, StatVfsMountFlags};
use rustix::io::Errno;

use crate::script::protection::folders::is_same_file;
use crate::script::protection::mounts::Mounts;

/// Linux follows this many symbolic links in one path.
const MOST_LINKS: usize = 40;

/// What a symbolic link at the end of a path stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LastLink {
    Follow,
    Keep,
}

pub(in crate::script::protection) struct Location {
    /// Absolute and free of symbolic links, as the caller sees it.
    pub path: PathBuf,
    pub exists: bool,
    /// The call has the file open already, so it would not notice another at the path.
    pub is_descriptor: bool,
    /// Of what is at the path, or else of its folder. So is `handle`.
    pub status: Metadata,
    handle: File,
    thread: u32,
}

impl Location {
    pub(super) fn of_descriptor(thread: u32, descriptor: c_int) -> io::Result<Self> {
        Ok(Self { is_descriptor: true, ..Self::new(thread, open_descriptor(thread, descriptor)?, None)? })
    }

    /// Walks the path name by name, since the kernel would take absolute links and /proc/self to mean the worker's.
    pub(super) fn find(thread: u32, folder: c_int, path: &[u8], last_link: LastLink) -> io::Result<Self> {
        let root = || open(CWD, format!("/proc/{thread}/root").as_bytes(), OFlags::empty());
        let mut current = match path.first() {
            None => return Err(Errno::NOENT.into()),
            Some(b'/') => root()?,
            Some(_) => open_descriptor(thread, folder)?,
        };
        let mut names = names_backwards(path);
        let mut links = 0;
        while let Some(name) = names.pop() {
            if name == b".." && is_same_file(&current.metadata()?, &root()?.metadata()?) {
                continue;
            }
            let entry = match open(&current, &name, OFlags::NOFOLLOW) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && names.is_empty() => {
                    return Self::new(thread, current, Some(&name));
                }
                entry => entry?,
            };
            if !entry.metadata()?.is_symlink() || (names.is_empty() && last_link == LastLink::Keep) {
                current = entry;
                continue;
            }
            links += 1;
            if links > MOST_LINKS {
                return Err(Errno::LOOP.into());
            }
            if rustix::fs::fstatfs(&current)?.f_type != PROC_SUPER_MAGIC {
                let target = rustix::fs::readlinkat(&entry, c"", Vec::new())?;
                if target.as_bytes().starts_with(b"/") {
                    current = root()?;
                }
                names.extend(names_backwards(target.as_bytes()));
            } else if name == b"self" || name == b"thread-self" {
                current = open(CWD, format!("/proc/{thread}").as_bytes(), OFlags::empty())?;
            } else if names.is_empty() {
                let file = open(&current, &name, OFlags::empty())?;
                return Ok(Self { is_descriptor: true, ..Self::new(thread, file, None)? });
            } else {
                // A link such as /proc/PID/fd/3 leads to an open file, whatever its text says.
                current = open(&current, &name, OFlags::empty())?;
            }
        }
        Self::new(thread, current, None)
    }

    fn new(thread: u32, handle: File, missing_name: Option<&[u8]>) -> io::Result<Self> {
        let mut path = fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
        path.extend(missing_name.map(OsStr::from_bytes));
        Ok(Self {
            path,
            exists: missing_name.is_none(),
            is_descriptor: false,
            status: handle.metadata()?,
            handle,
            thread,
        })
    }

    pub fn is_read_only(&self) -> bool {
        rustix::fs::fstatvfs(&self.handle).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    pub fn is_in_overlay(&self) -> bool {
        rustix::fs::fstatfs(&self.handle).is_ok_and(|file_system| file_system.f_type == libc::OVERLAYFS_SUPER_MAGIC)
    }

    /// Whether the worker gets to the same place by `path`.
    pub fn is_at(&self, path: &Path) -> bool {
        let existing = if self.exists { Some(path) } else { path.parent() };
        existing.and_then(|path| path.symlink_metadata().ok()).is_some_and(|other| is_same_file(&other, &self.status))
    }

    /// The worker's path to a place that the caller reaches through mounts of its own, as in a container. `None` if
    /// the place is in no file system of the worker's, or has no name.
    pub fn path_outside_callers_mounts(&self) -> Option<PathBuf> {
        if self.status.nlink() == 0 || !self.path.is_absolute() {
            return None;
        }
        let (theirs, ours) = (Mounts::of_process(self.thread).ok()?, Mounts::read().ok()?);
        // The table gives the mount points from the caller's root.
        let root = fs::read_link(format!("/proc/{}/root", self.thread)).ok()?;
        let path = Path::new("/").join(self.path.strip_prefix(root).ok()?);
        ours.other_paths(theirs.holding(&path)?, &path).find(|other| self.is_at(other))
    }
}

fn open(folder: impl rustix::fd::AsFd, name: &[u8], flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn open_descriptor(thread: u32, descriptor: c_int) -> io::Result<File> {
    let name = if descriptor == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{descriptor}") };
    let opened = open(CWD, format!("/proc/{thread}/{name}").as_bytes(), OFlags::empty());
    opened.map_err(|error| if error.kind() == io::ErrorKind::NotFound { Errno::BADF.into() } else { error })
}

fn names_backwards(path: &[u8]) -> Vec<Vec<u8>> {
    path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(Vec::from).collect()
}
