//! The journal of a trial: lines of JSON that say what was at each path before the trial changed it, and which files
//! are the trial's own. They are only ever appended, and a crash may cut the last one short.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::script::protection::folders::{exists, is_same_file, modified_ns};

/// Version 1 has no line that says so. It was written from inside Python, and names few of the trial's own files.
pub(super) const VERSION: u32 = 2;

/// A path is bytes, which JSON cannot hold, so each byte is written as the character with its number.
pub(in crate::script::protection) fn encode_path(path: &Path) -> String {
    path.as_os_str().as_bytes().iter().copied().map(char::from).collect()
}

fn decode_path(text: &str) -> PathBuf {
    OsString::from_vec(text.chars().map(|character| character as u8).collect()).into()
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Line {
    Version {
        version: u32,
    },
    Absent {
        path: String,
        leads_to_kept: bool,
    },
    Folder {
        path: String,
        mode: u32,
        group: u32,
        owner: Option<u32>,
        saved: Option<String>,
        inode: Option<u64>,
    },
    File {
        path: String,
        saved: String,
        mode: u32,
        inode: u64,
        size: u64,
        modified_ns: i64,
    },
    /// The trial's changes to this path stay.
    Kept {
        path: String,
    },
    /// The trial made this file or is changing it.
    OwnFile {
        inode: u64,
    },
    /// The trial has finished changing a file of its own, and left it so.
    Closed(Stamp),
    /// Another program has written to a file of the trial's.
    Shared {
        inode: u64,
    },
    /// Only in version 1.
    TemporaryFolder {
        path: String,
    },
}

/// What tells a file, with one content, from all others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified_ns: i64,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), modified_ns: modified_ns(file) }
    }
}

/// What was at a path before the trial.
pub(super) enum Before {
    /// If it `leads_to_kept`, it may stay as the folder of a cache or of a path that `--keep` names.
    Absent {
        leads_to_kept: bool,
    },
    /// A journal of version 1 has neither the owner nor the inode.
    Folder {
        mode: u32,
        group: u32,
        owner: Option<u32>,
        inode: Option<u64>,
    },
    File(Original),
}

/// A file or symbolic link of the user's.
#[derive(Clone)]
pub(super) struct Original {
    /// The file itself under a second name, or else a copy. If this does not exist, the change never happened or has
    /// been rolled back.
    pub saved: PathBuf,
    pub mode: u32,
    pub stamp: Stamp,
}

impl Original {
    /// If the trial must change the original itself, its content and dates are copied here first.
    pub fn backup(&self) -> PathBuf {
        self.saved.with_added_extension("backup")
    }

    pub fn is_linked_to(&self, file: &Metadata) -> bool {
        self.saved.symlink_metadata().is_ok_and(|saved| is_same_file(&saved, file))
    }

    /// Whether `file` is this original, and nothing would be lost with it.
    pub fn preserves(&self, file: &Metadata) -> bool {
        (self.is_linked_to(file) && !exists(&self.backup())) || (self.stamp == Stamp::of(file) && exists(&self.saved))
    }
}

#[derive(Default)]
pub(super) struct Journal {
    /// Paths inside this folder are written relative to it, so that a project can be moved before its rollback.
    pub base: PathBuf,
    pub version: u32,
    /// A folder comes before what is in it.
    pub paths: BTreeMap<PathBuf, Before>,
    /// The originals of paths at which another program has since put a newer file, which `paths` has.
    pub superseded: Vec<(PathBuf, Original)>,
    originals_by_inode: BTreeMap<u64, Vec<Original>>,
    /// Where each of the user's folders goes in place of being removed, by its inode. It so keeps its owner and its
    /// access control list.
    pub saved_folders: BTreeMap<u64, PathBuf>,
    /// The inodes of the files that the trial is changing.
    pub changing: BTreeSet<u64>,
    closed: BTreeMap<u64, BTreeSet<Stamp>>,
    /// The folders from `tempfile.mkdtemp`, in which no other program has any business.
    pub temporary_folders: BTreeSet<PathBuf>,
}

impl Journal {
    pub fn parse(text: &[u8], base: &Path) -> Self {
        let mut journal = Self { base: base.into(), version: 1, ..Self::default() };
        // A line that a crash or a full disk cut short is skipped. The change that it announced was never made.
        for line in text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
            journal.apply(line);
        }
        journal
    }

    fn apply(&mut self, line: Line) {
        let absolute = |path: &str| self.base.join(decode_path(path));
        match line {
            Line::Version { version } => self.version = version,
            Line::Absent { path, leads_to_kept } => {
                self.paths.insert(absolute(&path), Before::Absent { leads_to_kept });
            }
            Line::Folder { path, mode, group, owner, saved, inode } => {
                self.saved_folders.extend(inode.zip(saved.as_deref().map(absolute)));
                self.paths.insert(absolute(&path), Before::Folder { mode, group, owner, inode });
            }
            Line::File { path, saved, mode, inode, size, modified_ns } => {
                let original = Original { saved: absolute(&saved), mode, stamp: Stamp { inode, size, modified_ns } };
                self.originals_by_inode.entry(inode).or_default().push(original.clone());
                if let Some(Before::File(older)) = self.paths.insert(absolute(&path), Before::File(original)) {
                    self.superseded.push((absolute(&path), older));
                }
            }
            Line::Kept { path } => _ = self.paths.remove(&absolute(&path)),
            Line::OwnFile { inode } => _ = self.changing.insert(inode),
            Line::Closed(stamp) => {
                self.changing.remove(&stamp.inode);
                self.closed.entry(stamp.inode).or_default().insert(stamp);
            }
            Line::Shared { inode } => {
                self.changing.remove(&inode);
                self.closed.remove(&inode);
            }
            Line::TemporaryFolder { path } => _ = self.temporary_folders.insert(absolute(&path)),
        }
    }

    /// Of those with one inode, the oldest comes first.
    pub fn originals(&self) -> impl DoubleEndedIterator<Item = &Original> {
        self.originals_by_inode.values().flatten()
    }

    /// The originals that had this file's inode.
    pub fn originals_like(&self, file: &Metadata) -> &[Original] {
        self.originals_by_inode.get(&file.ino()).map_or(&[], Vec::as_slice)
    }

    /// Whether the trial has ever changed a file with this inode.
    pub fn has_owned(&self, file: &Metadata) -> bool {
        self.changing.contains(&file.ino()) || self.closed.contains_key(&file.ino())
    }

    /// Whether this file holds what the trial wrote, and nothing newer.
    pub fn is_own(&self, file: &Metadata) -> bool {
        let is_as_left = self.closed.get(&file.ino()).is_some_and(|stamps| stamps.contains(&Stamp::of(file)));
        is_as_left || self.changing.contains(&file.ino())
    }

    /// Whether nothing of the user's would be lost with this file.
    pub fn accounts_for(&self, file: &Metadata) -> bool {
        self.is_own(file) || self.originals_like(file).iter().any(|original| original.preserves(file))
    }
}

/// The journal's paths held no symbolic links. If one does now, it leads to files that the journal knows nothing of.
pub(super) fn has_real_parent(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}

pub(super) fn make_folder_for(saved: &Path) -> io::Result<()> {
    saved.parent().into_iter().try_for_each(|folder| DirBuilder::new().mode(0o700).recursive(true).create(folder))
}

/// A journal that is being written.
pub(super) struct Writer {
    pub journal: Journal,
    file: File,
}

impl Writer {
    pub fn new(file: File, base: &Path) -> io::Result<Self> {
        let mut writer = Self { journal: Journal { base: base.into(), ..Journal::default() }, file };
        writer.announce(Line::Version { version: VERSION }).map(|()| writer)
    }

    pub fn encode(&self, path: &Path) -> String {
        let inside = path.strip_prefix(&self.journal.base).ok().filter(|rest| !rest.as_os_str().is_empty());
        encode_path(inside.unwrap_or(path))
    }

    /// Adds a line that must be written before its change may happen.
    pub fn announce(&mut self, line: Line) -> io::Result<()> {
        self.write(&line).map(|()| self.journal.apply(line))
    }

    /// Adds a line about what has happened. If it cannot be written, a rollback after a crash leaves a file too many.
    pub fn note(&mut self, line: Line) {
        let _ = self.write(&line);
        self.journal.apply(line);
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// The line break comes first, so that a line that was cut short does not spoil the next.
    fn write(&mut self, line: &Line) -> io::Result<()> {
        self.file.write_all(format!("\n{}", serde_json::to_string(line)?).as_bytes())
    }
}
