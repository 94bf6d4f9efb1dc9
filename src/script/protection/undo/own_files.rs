//! Tells the files that a trial has written from those that another job has written meanwhile.
//!
//! The listener sees a file being opened, but not being written or closed. inotify reports the closing, and the file's
//! size and date are noted then. A later change to them is another job's, on whatever machine that runs. So is a
//! closing for which the trial has made no opening.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::journal::{Line, Stamp, Writer};

pub(super) struct OwnFiles {
    /// Where the user's limit on inotify is used up, the trial's files count as open until it ends.
    pub events: Option<Arc<OwnedFd>>,
    /// By the number of the watch.
    folders: BTreeMap<i32, WatchedFolder>,
    expected: Vec<Expected>,
    /// The files that a thread's call may have removed. Each handle keeps its inode from being used again meanwhile.
    leaving: Vec<(u32, File)>,
    /// How often the trial has each file open for writing, by device and inode.
    openings: BTreeMap<(u64, u64), usize>,
}

/// A watch follows its folder through a rename, so the folder is at whichever of the paths has its inode.
#[derive(Default)]
struct WatchedFolder {
    inode: u64,
    paths: BTreeSet<PathBuf>,
}

/// A file that a call is about to make.
struct Expected {
    path: PathBuf,
    thread: u32,
    is_opened: bool,
}

impl OwnFiles {
    pub fn new() -> Self {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Arc::new);
        Self { events, folders: BTreeMap::new(), expected: Vec::new(), leaving: Vec::new(), openings: BTreeMap::new() }
    }

    /// Watches the folder, which may be about to get the name `path`.
    pub fn watch(&mut self, folder: &Path, path: &Path) {
        let flags = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB | WatchFlags::EXCL_UNLINK;
        let number = self.events.as_ref().and_then(|events| inotify::add_watch(events, folder, flags).ok());
        if let (Some(number), Ok(status)) = (number, folder.metadata()) {
            let watched = self.folders.entry(number).or_default();
            watched.inode = status.ino();
            watched.paths.insert(path.into());
        }
    }

    pub fn watch_folder_of(&mut self, path: &Path) {
        path.parent().into_iter().for_each(|folder| self.watch(folder, folder));
    }

    /// The thread's call is about to make a file at `path`.
    pub fn expect(&mut self, path: &Path, thread: u32, is_opened: bool) {
        self.watch_folder_of(path);
        self.expected.push(Expected { path: path.into(), thread, is_opened });
    }

    /// The trial is about to change a file that exists.
    pub fn claim(&mut self, path: &Path, file: &Metadata, is_opened: bool, writer: &mut Writer) {
        self.watch_folder_of(path);
        self.count(file, is_opened, writer);
    }

    fn count(&mut self, file: &Metadata, is_opened: bool, writer: &mut Writer) {
        if !writer.journal.changing.contains(&file.ino()) {
            writer.note(Line::OwnFile { inode: file.ino() });
        }
        if is_opened {
            *self.openings.entry((file.dev(), file.ino())).or_default() += 1;
        }
    }

    /// The thread's call may remove or replace the file.
    pub fn before_losing_name(&mut self, path: &Path, file: &Metadata, thread: u32, writer: &Writer) {
        if writer.journal.changing.contains(&file.ino()) {
            let handle = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path);
            self.leaving.extend(handle.map(|handle| (thread, handle)));
        }
    }

    /// The inode of a file that has lost its last name may go to another job's file next.
    fn forget_removed_files(&mut self, writer: &mut Writer) {
        self.leaving.retain(|(_, handle)| {
            let Some(file) = handle.metadata().ok().filter(|file| file.nlink() == 0) else { return true };
            self.openings.remove(&(file.dev(), file.ino()));
            writer.note(Line::Closed(Stamp::of(&file)));
            false
        });
    }

    pub fn is_open(&self, file: &Metadata) -> bool {
        self.openings.contains_key(&(file.dev(), file.ino()))
    }

    /// Takes note of the expected files that have appeared.
    pub fn adopt_new_files(&mut self, writer: &mut Writer) {
        for expected in mem::take(&mut self.expected) {
            match expected.path.symlink_metadata() {
                Err(_) => self.expected.push(expected),
                Ok(file) if file.is_dir() => {}
                Ok(file) if file.is_symlink() => writer.note(Line::Closed(Stamp::of(&file))),
                Ok(file) => self.count(&file, expected.is_opened, writer),
            }
        }
    }

    /// The thread has made another call. So if its last one has made or removed no file, it has failed.
    pub fn on_next_call_of(&mut self, thread: u32, writer: &mut Writer) {
        // A thread that has ended makes no further call. That is asked first, since a call may end at any moment.
        let waiting = self.expected.iter().map(|it| it.thread).chain(self.leaving.iter().map(|(other, _)| *other));
        let is_over = |other: &u32| *other == thread || !Path::new(&format!("/proc/{other}")).exists();
        let over: BTreeSet<u32> = waiting.filter(is_over).collect();
        self.catch_up(writer);
        self.expected.retain(|expected| !over.contains(&expected.thread));
        self.leaving.retain(|(other, _)| !over.contains(other));
    }

    /// Takes note of all that has happened since the last call.
    pub fn catch_up(&mut self, writer: &mut Writer) {
        let events = self.read_events();
        self.adopt_new_files(writer);
        self.forget_removed_files(writer);
        for (path, kind) in events {
            // A pipe or a socket holds no data, whoever uses it.
            let Some(file) = path.symlink_metadata().ok().filter(|file| file.is_file() || file.is_symlink()) else {
                continue;
            };
            let key = (file.dev(), file.ino());
            let was_open = self.is_open(&file);
            if kind.contains(ReadFlags::CLOSE_WRITE) {
                match self.openings.remove(&key) {
                    Some(count @ 2..) => _ = self.openings.insert(key, count - 1),
                    Some(_) => {}
                    None if writer.journal.has_owned(&file) => writer.note(Line::Shared { inode: file.ino() }),
                    None => {}
                }
            }
            let is_finished = !self.is_open(&file) && (was_open || kind.contains(ReadFlags::ATTRIB));
            if is_finished && writer.journal.changing.contains(&file.ino()) {
                writer.note(Line::Closed(Stamp::of(&file)));
            }
        }
    }

    fn read_events(&self) -> Vec<(PathBuf, ReadFlags)> {
        let Some(events) = &self.events else { return Vec::new() };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let mut found = Vec::new();
        while let Ok(event) = reader.next() {
            let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) else { continue };
            // A creation only wakes the listener, so that it adopts the file at once.
            if event.events().contains(ReadFlags::CREATE) {
                continue;
            }
            let is_current = |path: &&PathBuf| path.metadata().is_ok_and(|status| status.ino() == folder.inode);
            let path = folder.paths.iter().find(is_current).map(|path| path.join(OsStr::from_bytes(name.to_bytes())));
            found.extend(path.map(|path| (path, event.events())));
        }
        found
    }
}
