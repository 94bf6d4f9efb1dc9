//! Files and folders of another owner or group, as a lab's shared folder has them.
//!
//! A user namespace maps only the user's own id and primary group, and the kernel will not copy anything else into an
//! overlay's upper folder. So sweep makes those copies: a file's just before the trial changes it, and a folder's before
//! the overlay is mounted, since a mounted overlay would not notice it.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::script::protection::folders::{self, Content, is_writable};

/// How many entries are examined for each folder that is asked for. A folder may hold a whole data set.
const ENTRIES_FOR_EACH_FOLDER: usize = 50;

pub(super) fn is_foreign(metadata: &Metadata) -> bool {
    metadata.uid() != folders::user_id() || metadata.gid() != folders::group_id()
}

/// Up to `count` foreign folders inside `top` in which the user may write, nearest first.
pub(super) fn folders_in(top: &Path, count: usize) -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::new();
    let mut unvisited = VecDeque::from([top.to_owned()]);
    let mut entries_left = count * ENTRIES_FOR_EACH_FOLDER;
    while let Some(folder) = unvisited.pop_front().filter(|_| found.len() < count) {
        if folder.metadata().is_ok_and(|metadata| is_foreign(&metadata)) && is_writable(&folder) {
            found.insert(folder.clone());
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(entries_left) {
            entries_left -= 1;
            unvisited.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
    }
    found
}

/// The user owns `imitation`, so its owner gets the rights that the user has on `original`, whoever owns that.
pub(super) fn imitate_permissions(original: &Path, imitation: &Path) -> io::Result<()> {
    // A folder that has just been removed has no rights to imitate.
    let Ok(metadata) = original.metadata() else { return Ok(()) };
    let rights = [(Access::READ_OK, 0o400), (Access::WRITE_OK, 0o200), (Access::EXEC_OK, 0o100)];
    let owner_bits: u32 = rights.iter().filter(|(access, _)| folders::can(*access, original)).map(|(_, bit)| bit).sum();
    folders::set_mode(imitation, metadata.mode() & 0o1077 | owner_bits)
}

/// Copies a file or link so that the copy is wholly the user's, and can be used as the original can.
pub(super) fn copy_as_own(original: &Path, copy: &Path, content: Content) -> io::Result<()> {
    folders::copy_entry(original, copy, content)?;
    lchown(copy, Some(folders::user_id()), Some(folders::group_id()))?;
    if copy.is_symlink() { Ok(()) } else { imitate_permissions(original, copy) }
}

/// Puts a copy in the place of a foreign file. `file` must lead through the overlay.
pub(super) fn replace_by_copy(file: &Path, content: Content) -> io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    // The user may write a file in a folder that is read-only. The overlay's copy of that folder is the user's own.
    let locked_mode = (!is_writable(folder)).then(|| folder.metadata()).transpose()?.map(|folder| folder.mode());
    locked_mode.into_iter().try_for_each(|mode| folders::set_mode(folder, mode | 0o200))?;
    let copy = folder.join(".sweep-copy");
    let replaced = copy_as_own(file, &copy, content).and_then(|()| fs::rename(&copy, file));
    locked_mode.into_iter().try_for_each(|mode| folders::set_mode(folder, mode))?;
    replaced
}
