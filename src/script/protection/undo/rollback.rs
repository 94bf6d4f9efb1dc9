//! Puts back what a journal says was there.
//!
//! A rollback may be killed at any point and started again. An original leaves its saved place only by a rename, or
//! after its copy is on disk. And only what the trial wrote is ever removed or replaced: a file that another program
//! may have put there stays, with the original beside it.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::journal::{Before, Journal, Original, Stamp, has_real_parent};
use super::{moved_folders, originals_folders_above};
use crate::script::protection::folders::{self, Content, NANOSECONDS, exists, is_folder, modified_ns};

/// How many of the paths that stay are named in the warning.
const PATHS_NAMED: usize = 3;
const CHANGED_BY_ANOTHER: &str = "it has changed since, by another program";

/// When the trial ran, in nanoseconds since 1970.
#[derive(Clone, Copy)]
pub(super) struct Period {
    pub start_ns: i64,
    /// When its worker was killed. It is `None` if the trial has only just ended.
    pub end_ns: Option<i64>,
}

/// An error means that an original is still in its saved place, so the journal must be kept.
pub(super) fn roll_back(journal: &Journal, period: Period, warnings: &mut Vec<String>) -> io::Result<()> {
    let mut rollback = Rollback { journal, period, disposable: BTreeSet::new() };
    rollback.make_folders_writable();
    // This is decided first, because removing one link to a file makes its other links look changed.
    let files = journal.paths.keys().filter_map(|path| path.symlink_metadata().ok());
    rollback.disposable =
        files.filter(|file| rollback.can_be_discarded(file)).map(|file| (file.dev(), file.ino())).collect();
    journal.originals().rev().try_for_each(|original| rollback.restore_backup(original))?;
    let mut left = rollback.remove_new_entries();
    // Each folder that goes home may leave one of the trial's empty, which was in the way of another.
    while moved_folders::bring_home(journal) {
        left = rollback.remove_new_entries();
    }
    warnings.extend(describe_left(&left));

    // One path that cannot be restored must not keep the others from it.
    let mut result = Ok(());
    for (path, before) in &journal.paths {
        match before {
            Before::File(original) if exists(&original.saved) => {
                if exists(path) && !rollback.is_disposable(path) && rollback.hand_to_other_sweep(path, original) {
                    continue;
                }
                let restored = restore(path, original, rollback.is_disposable(path));
                result = result.and(restored.or_else(|reason| keep_both(path, original, &reason, warnings)));
            }
            // If this fails, so does the restoring of each file in the folder, which says so.
            Before::Folder { .. } => moved_folders::put_back(journal, path),
            _ => {}
        }
    }
    for (path, original) in journal.superseded.iter().filter(|(_, original)| exists(&original.saved)) {
        result = result.and(keep_both(path, original, CHANGED_BY_ANOTHER, warnings));
    }
    rollback.restore_folder_permissions();
    journal.saved_folders.values().for_each(|unused| _ = fs::remove_dir(unused));
    let saved = journal.originals().map(|original| &original.saved).chain(journal.saved_folders.values());
    for folder in saved.filter_map(|saved| saved.parent()).collect::<BTreeSet<_>>() {
        remove_if_it_holds_no_original(folder);
    }
    result
}

struct Rollback<'a> {
    journal: &'a Journal,
    period: Period,
    /// The device and inode of each file at a path of the journal that may be removed or replaced.
    disposable: BTreeSet<(u64, u64)>,
}

impl Rollback<'_> {
    fn is_disposable(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| self.disposable.contains(&(file.dev(), file.ino())))
    }

    /// Whether the file is the trial's doing or a saved original, and has not been changed since.
    fn can_be_discarded(&self, file: &Metadata) -> bool {
        let is_known = self.journal.accounts_for(file) || (self.journal.version == 1 && self.is_new(file));
        !file.is_dir() && is_known && !self.has_changed_since_kill(file)
    }

    fn has_changed_since_kill(&self, file: &Metadata) -> bool {
        let changed_ns = file.ctime().saturating_mul(NANOSECONDS).saturating_add(file.ctime_nsec());
        self.period.end_ns.is_some_and(|end_ns| changed_ns > end_ns)
    }

    /// Writes the backup into an original that the trial has changed, which also restores its other hard links.
    fn restore_backup(&self, original: &Original) -> io::Result<()> {
        let (Ok(file), true) = (original.saved.symlink_metadata(), exists(&original.backup())) else { return Ok(()) };
        if original.stamp == Stamp::of(&file) {
            let _ = folders::set_mode(&original.saved, original.mode);
            return fs::remove_file(original.backup());
        }
        let is_changed_by_trial_alone = self.journal.is_own(&file) && !self.has_changed_since_kill(&file);
        if is_changed_by_trial_alone && write_back(&original.backup(), &original.saved).is_ok() {
            return Ok(());
        }
        // The backup is then all that is left of the original.
        fs::rename(original.backup(), &original.saved)
    }

    fn is_new(&self, file: &Metadata) -> bool {
        // Some file systems keep whole seconds only.
        let rounding_ns = if file.mtime_nsec() == 0 { NANOSECONDS } else { 0 };
        modified_ns(file).saturating_add(rounding_ns) >= self.period.start_ns
    }

    /// A sweep in another folder may have changed the file after this trial, and saved this trial's version as its
    /// original. If so, this puts the true original there, which that sweep then restores.
    fn hand_to_other_sweep(&self, path: &Path, original: &Original) -> bool {
        let is_this_trials = |saved: &PathBuf| saved.symlink_metadata().is_ok_and(|file| self.journal.is_own(&file));
        let folders = originals_folders_above(path).filter(|folder| !original.saved.starts_with(folder));
        let Some(theirs) = folders.flat_map(|folder| folders::children(&folder)).find(is_this_trials) else {
            return false;
        };
        // Unlike a plain rename, an exchange fails if the other sweep has just rolled back.
        let is_exchanged = renameat_with(CWD, &original.saved, CWD, &theirs, RenameFlags::EXCHANGE).is_ok();
        is_exchanged && fs::remove_file(&original.saved).is_ok()
    }

    fn make_folders_writable(&self) {
        for path in self.journal.paths.keys().filter(|path| has_real_parent(path)) {
            if let Ok(folder) = path.symlink_metadata()
                && folder.is_dir()
                && folder.mode() & 0o700 != 0o700
            {
                let _ = folders::set_mode(path, folder.mode() | 0o700);
            }
        }
    }

    fn restore_folder_permissions(&self) {
        for (path, before) in self.journal.paths.iter().rev() {
            if let Before::Folder { mode, group, owner, .. } = before
                && has_real_parent(path)
                && is_folder(path)
            {
                folders::set_owner(path, *owner, *group);
                // This fails for a folder of another user, which the trial could not have changed either.
                let _ = folders::set_mode(path, *mode);
            }
        }
    }

    /// Whether the path is, or lies in, a folder of the trial's that stands where one of the user's was.
    fn is_in_replaced_folder(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| {
            let Some(Before::Folder { inode: Some(inode), .. }) = self.journal.paths.get(folder) else { return false };
            folder.symlink_metadata().is_ok_and(|status| status.ino() != *inode)
        })
    }

    /// Removes the files and folders that are where there was none, and clears the replaced folders away.
    /// Returns those that must stay.
    fn remove_new_entries(&self) -> Vec<PathBuf> {
        let mut left: Vec<PathBuf> = Vec::new();
        for (path, before) in self.journal.paths.iter().rev().filter(|(path, _)| has_real_parent(path) && exists(path))
        {
            let is_gone = match (before, is_folder(path)) {
                (Before::File(original), _) if !exists(&original.saved) => continue,
                (Before::Folder { .. }, true) => {
                    if self.is_in_replaced_folder(path) {
                        self.remove_folder(path);
                    }
                    continue;
                }
                (Before::File(_), false) => {
                    if self.is_disposable(path) && self.is_in_replaced_folder(path) {
                        let _ = fs::remove_file(path);
                    }
                    continue;
                }
                (_, true) => self.remove_folder(path),
                (_, false) => self.is_disposable(path) && fs::remove_file(path).is_ok(),
            };
            if !is_gone && !matches!(before, Before::Absent { leads_to_kept: true }) {
                left.retain(|inner| !inner.starts_with(path));
                left.push(path.clone());
            }
        }
        left
    }

    /// A file that the journal does not have is another job's, and stays with its folder. A journal of version 1 also
    /// lacks what compiled code wrote, which goes if it is in a temporary folder of the trial's.
    fn remove_folder(&self, folder: &Path) -> bool {
        if folder.ancestors().any(|ancestor| self.journal.temporary_folders.contains(ancestor)) {
            for child in folders::children(folder) {
                if is_folder(&child) {
                    self.remove_folder(&child);
                } else if child.symlink_metadata().is_ok_and(|file| self.can_be_discarded(&file)) {
                    let _ = fs::remove_file(child);
                }
            }
        }
        moved_folders::remove_or_set_aside(self.journal, folder)
    }
}

/// Puts an original back. The error is the reason why it cannot go there.
fn restore(path: &Path, original: &Original, may_replace: bool) -> Result<(), String> {
    if !has_real_parent(path) {
        return Err("its folder is gone".into());
    }
    let result = match path.symlink_metadata() {
        Ok(file) if original.preserves(&file) => fs::remove_file(&original.saved),
        Ok(_) if !may_replace => return Err(CHANGED_BY_ANOTHER.into()),
        // The trial changed the original itself, which so keeps its owner and its other links.
        Ok(file) if file.ino() == original.stamp.inode && write_back(&original.saved, path).is_ok() => Ok(()),
        _ => fs::rename(&original.saved, path).or_else(|_| copy_back(&original.saved, path)),
    };
    result.map_err(|error| error.to_string())?;
    // A file that was changed in place may have another mode.
    if path.symlink_metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o7777 != original.mode) {
        let _ = folders::set_mode(path, original.mode);
    }
    Ok(())
}

/// For a file that cannot be renamed into place, such as one that is a mount point or whose folder is read-only.
fn copy_back(saved: &Path, path: &Path) -> io::Result<()> {
    // Writing in place must be the last resort, since it also changes the other links to a file.
    if fs::remove_file(path).is_err() && exists(path) {
        return write_back(saved, path);
    }
    folders::copy_with_owner(saved, path, Content::Copied)?;
    if !path.is_symlink() {
        File::open(path)?.sync_all()?;
    }
    fs::remove_file(saved)
}

fn write_back(saved: &Path, path: &Path) -> io::Result<()> {
    let original = saved.symlink_metadata()?;
    if !path.symlink_metadata()?.is_file() || !original.is_file() || original.nlink() > 1 {
        return Err(io::Error::other("it cannot be replaced"));
    }
    // The trial may have made the file read-only.
    let _ = folders::set_mode(path, original.mode() | 0o200);
    let mut file = File::create(path)?;
    io::copy(&mut File::open(saved)?, &mut file)?;
    // Only a file's owner may set its time and its mode.
    let _ = file.set_modified(original.modified()?).and_then(|()| file.set_permissions(original.permissions()));
    file.sync_all()?;
    fs::remove_file(saved)
}

/// Moves the original to a new name beside the file, or else beside the folder in which it was saved.
fn keep_both(path: &Path, original: &Original, reason: &str, warnings: &mut Vec<String>) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // The suffix must fit into the 255 bytes that a name may have.
    let name = &name[..name.floor_char_boundary(200)];
    let move_into = |folder: &Path| {
        let suffixes = [String::new()].into_iter().chain((2..).map(|number| format!("-{number}")));
        let mut candidates = suffixes.map(|suffix| folder.join(format!("{name}.sweep-original{suffix}")));
        let free = candidates.find(|candidate| !exists(candidate))?;
        fs::rename(&original.saved, &free).is_ok().then_some(free)
    };
    let folders = [path.parent().filter(|_| has_real_parent(path)), original.saved.ancestors().nth(2)];
    let describe = |place: &Path| {
        let (path, place) = (path.display(), place.display());
        format!("a trial changed {path}, and it was not put back because {reason}; the original is {place}")
    };
    let place = folders.into_iter().flatten().find_map(move_into);
    warnings.push(describe(&place.ok_or_else(|| io::Error::other(describe(&original.saved)))?));
    Ok(())
}

/// The worker may have been killed while it was making a copy, whose name ends in `.partial`.
fn remove_if_it_holds_no_original(folder: &Path) {
    for child in folders::children(folder).filter(|child| child.extension().is_some_and(|ending| ending == "partial")) {
        let _ = fs::remove_file(child);
    }
    let _ = fs::remove_dir(folder);
}

fn describe_left(left: &[PathBuf]) -> Option<String> {
    let named: Vec<_> = left.iter().take(PATHS_NAMED).map(|path| path.display().to_string()).collect();
    let others = left.len() - named.len();
    let others = if others > 0 { format!(" and {others} more") } else { String::new() };
    let named = named.join(", ");
    (!left.is_empty()).then(|| format!("not removed after a trial, since another program wrote there: {named}{others}"))
}
