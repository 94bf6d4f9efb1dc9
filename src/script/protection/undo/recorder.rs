//! Saves what is at a path before a trial first changes it.
//!
//! The worker may be killed between any two lines here, so:
//!
//! - The journal's line is on disk before its original is saved, and the original is saved before the call proceeds.
//! - An original is saved as a second hard link, which takes no room. Before a write, a copy takes its name in one
//!   rename. Where that cannot be done, the trial writes to the original, of which a backup is made first.
//! - If anything fails, as on a full disk, the trial's call fails with that error and the change does not happen.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use rustix::io::Errno;

use super::journal::{Before, Journal, Line, Original, Stamp, Writer, has_real_parent, make_folder_for};
use super::moved_folders::set_aside;
use super::own_files::OwnFiles;
use super::{JOURNAL_PREFIX, ORIGINALS_PREFIX};
use crate::script::protection::folders::{self, Content, exists, is_folder, is_writable};
use crate::script::protection::kept::Kept;
use crate::script::protection::listener::{Effect, Verdict};
use crate::script::protection::open_files::Writers;

/// How much of a file's name its saved original bears, for a person who must look for it.
const NAME_CHARS: usize = 50;

/// What may be done with an original that cannot be saved as a hard link.
#[derive(Clone, Copy)]
enum Saving {
    /// It may be moved away, if a copy takes its place.
    Movable(Content),
    InPlace,
}

/// All paths are the worker's, absolute and free of symbolic links.
pub(in crate::script::protection) struct Recorder {
    writer: Writer,
    own_files: OwnFiles,
    journal_folder: PathBuf,
    /// The name of this trial's folders of originals.
    originals_name: String,
    originals_folders: BTreeSet<PathBuf>,
    originals_saved: usize,
    is_journal_on_disk: bool,
    kept: Kept,
}

impl Recorder {
    pub(super) fn new(journal_file: File, journal_path: &Path, kept: &Kept) -> io::Result<Self> {
        let journal_folder = journal_path.parent().unwrap_or(journal_path);
        let name = journal_path.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self {
            writer: Writer::new(journal_file, journal_folder.parent().unwrap_or(journal_folder))?,
            own_files: OwnFiles::new(),
            journal_folder: journal_folder.into(),
            originals_name: name.replace(JOURNAL_PREFIX, ORIGINALS_PREFIX),
            originals_folders: BTreeSet::new(),
            originals_saved: 0,
            is_journal_on_disk: false,
            kept: kept.clone(),
        })
    }

    pub fn file_events(&self) -> Option<Arc<OwnedFd>> {
        self.own_files.events.clone()
    }

    pub fn catch_up(&mut self) {
        self.own_files.catch_up(&mut self.writer);
    }

    /// Must come before the other methods, for each call of the trial.
    pub fn on_call_of(&mut self, thread: u32) {
        self.own_files.on_next_call_of(thread, &mut self.writer);
    }

    /// For a change that has one path.
    pub fn before_change(&mut self, thread: u32, effect: Effect, path: &Path) -> io::Result<Verdict> {
        // `git clean` and `chmod -R` meet these files in the working folder, and must not fail on them.
        if self.is_journal_or_original(path) && matches!(effect, Effect::Remove | Effect::SetAttributes { .. }) {
            return Ok(Verdict::Done);
        }
        let file = self.look_at(path);
        let is_permitted = match (&file, effect) {
            (Some(_), Effect::Write { .. }) => is_writable(path),
            (Some(_), Effect::SetAttributes { .. }) => true,
            _ => path.parent().is_some_and(is_writable),
        };
        if !is_permitted {
            return Err(Errno::ACCESS.into());
        }
        let content = match effect {
            Effect::Write { emptied: true, .. } | Effect::Remove => Content::Dropped,
            _ => Content::Copied,
        };
        self.record(path, Saving::Movable(content))?;

        let is_opened = matches!(effect, Effect::Write { opened: true, .. });
        match file {
            None => self.own_files.expect(path, thread, is_opened),
            Some(file) if file.is_dir() && effect == Effect::Remove && set_aside(&self.writer.journal, path) => {
                return Ok(Verdict::Done);
            }
            Some(file) if effect == Effect::Remove => {
                self.own_files.before_losing_name(path, &file, thread, &self.writer)
            }
            Some(file) if file.is_dir() => {}
            Some(_) => {
                self.detach_from_original(path, content)?;
                self.own_files.claim(path, &path.symlink_metadata()?, is_opened, &mut self.writer);
            }
        }
        Ok(Verdict::Proceed)
    }

    /// The change reaches the open file whatever is at its path, so an original needs a backup.
    pub fn before_change_through_descriptor(&mut self, path: Option<&Path>, file: &Metadata) -> io::Result<()> {
        if let Some(path) = path.filter(|path| !self.is_journal_or_original(path)) {
            self.record(path, Saving::InPlace)?;
        }
        if self.writer.journal.is_own(file) {
            self.writer.announce(Line::OwnFile { inode: file.ino() })?;
        }
        let originals = self.writer.journal.originals_like(file);
        let linked = originals.iter().rfind(|original| original.is_linked_to(file)).cloned();
        linked.map_or(Ok(()), |original| self.back_up(&original, file))
    }

    /// For a write that stays. The file may be another link to an original.
    pub fn before_kept_write(&mut self, path: &Path) -> io::Result<()> {
        self.detach_from_original(path, Content::Copied)
    }

    /// For a rename or a link. A name is `None` if its change is not to be undone.
    pub fn before_new_name(
        &mut self,
        thread: u32,
        effect: Effect,
        old: Option<&Path>,
        new: Option<&Path>,
    ) -> io::Result<()> {
        // A folder's new name counts as removing everything in it, and making it again under that name.
        let mut unvisited = vec![[old.map(PathBuf::from), new.map(PathBuf::from)]];
        while let Some(pair) = unvisited.pop() {
            pair.iter().flatten().try_for_each(|path| self.record(path, Saving::Movable(Content::Copied)))?;
            // An original that moves into a kept path would come back as a second link to a file that trials may
            // change for good.
            if let [Some(old), new] = &pair
                && new.as_ref().is_none_or(|new| self.kept.contains(new))
                && !self.kept.contains(old)
                && self.look_at(old).is_some_and(|file| !file.is_dir())
            {
                self.detach_from_original(old, Content::Copied)?;
            }
            // Both may be folders, if the two are exchanged.
            for folder in pair.iter().flatten().filter(|path| is_folder(path) && has_real_parent(path)) {
                pair.iter().flatten().for_each(|path| self.own_files.watch(folder, path));
                for entry in fs::read_dir(folder)? {
                    let name = entry?.file_name();
                    unvisited.push(pair.clone().map(|path| Some(path?.join(&name))));
                }
            }
        }
        let Some(new) = new else { return Ok(()) };
        self.own_files.watch_folder_of(new);
        match self.look_at(new) {
            // A folder can be renamed onto an empty one.
            Some(file) if file.is_dir() => {
                let replaces_it =
                    effect == Effect::Rename { replaces: true } && old.is_some_and(|old| old != new && is_folder(old));
                if replaces_it {
                    set_aside(&self.writer.journal, new);
                }
            }
            Some(file) => self.own_files.before_losing_name(new, &file, thread, &self.writer),
            None if old.is_none() => self.own_files.expect(new, thread, false),
            None => {}
        }
        Ok(())
    }

    /// The journal's paths for which `is_chosen` holds.
    pub fn paths(&self, is_chosen: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
        self.writer.journal.paths.keys().filter(|path| is_chosen(path)).cloned().collect()
    }

    pub fn is_open(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| self.own_files.is_open(&file))
    }

    pub fn was_absent(&self, path: &Path) -> bool {
        matches!(self.writer.journal.paths.get(path), Some(Before::Absent { .. }))
    }

    /// Lets the changes so far to this path stay.
    pub fn keep(&mut self, path: &Path) {
        if let Some(Before::File(original)) = self.writer.journal.paths.get(path) {
            [original.backup(), original.saved.clone()].iter().for_each(|path| _ = fs::remove_file(path));
        }
        self.writer.note(Line::Kept { path: self.writer.encode(path) });
    }

    /// The trial's processes must all have ended.
    pub(super) fn finish(mut self) -> Journal {
        self.catch_up();
        let writers = Writers::default();
        for path in self.paths(|path| path.symlink_metadata().is_ok_and(|file| file.is_file())) {
            // Opening a file also makes a network file system fetch its present size and date.
            let Ok((status, file)) = File::open(&path).and_then(|file| Ok((file.metadata()?, file))) else { continue };
            // What another job writes to it from now on would be lost with it.
            if self.writer.journal.is_own(&status) && writers.has_writer(&path, &file) {
                self.writer.note(Line::Shared { inode: status.ino() });
            }
        }
        self.writer.journal
    }

    fn look_at(&mut self, path: &Path) -> Option<Metadata> {
        // A folder may be about to take the place of a symbolic link, behind which lie other files.
        let file = path.symlink_metadata().ok().filter(|_| has_real_parent(path))?;
        // Another thread's call may have made the file just now.
        self.own_files.adopt_new_files(&mut self.writer);
        Some(file)
    }

    fn is_journal_or_original(&self, path: &Path) -> bool {
        path.starts_with(&self.journal_folder) || self.originals_folders.iter().any(|folder| path.starts_with(folder))
    }

    /// Writes down what is at the path and saves it, unless that has been done.
    fn record(&mut self, path: &Path, saving: Saving) -> io::Result<()> {
        if self.is_journal_or_original(path) {
            return Err(Errno::ACCESS.into());
        }
        let file = self.look_at(path);
        let journal = &self.writer.journal;
        let before = journal.paths.get(path);
        let needs_saving = |file: &Metadata| match before {
            None => true,
            Some(Before::File(original)) if !exists(&original.saved) => true,
            // Another job may have put a newer file there.
            Some(_) => !journal.accounts_for(file),
        };
        let encoded = self.writer.encode(path);
        match file {
            Some(file) if !file.is_dir() && needs_saving(&file) => self.save(path, &file, saving),
            _ if before.is_some() => Ok(()),
            Some(folder) => {
                let (mode, group, owner) = (folder.mode() & 0o7777, folder.gid(), Some(folder.uid()));
                // A kept folder's removal may stay.
                let saved = (!self.kept.contains(path)).then(|| self.new_saved_path(path)).transpose()?;
                let (saved, inode) = (saved.map(|saved| self.writer.encode(&saved)), Some(folder.ino()));
                self.writer.announce(Line::Folder { path: encoded, mode, group, owner, saved, inode })
            }
            None => self.writer.announce(Line::Absent { path: encoded, leads_to_kept: self.kept.has_path_in(path) }),
        }
    }

    fn save(&mut self, path: &Path, file: &Metadata, saving: Saving) -> io::Result<()> {
        let saved = self.new_saved_path(path)?;
        // The trial may have changed this very file already, under another of its names.
        let journal = &self.writer.journal;
        let earlier = journal.originals_like(file).iter().rfind(|original| exists(&original.saved));
        let earlier = earlier.filter(|_| file.nlink() > 1 && journal.is_own(file)).cloned();
        let Stamp { inode, size, modified_ns } = earlier.as_ref().map_or(Stamp::of(file), |earlier| earlier.stamp);
        let (encoded, mode) = (self.writer.encode(path), earlier.as_ref().map_or(file.mode() & 0o7777, |it| it.mode));
        let line = Line::File { path: encoded, saved: self.writer.encode(&saved), mode, inode, size, modified_ns };
        self.writer.announce(line)?;
        self.writer.sync()?;
        if !mem::replace(&mut self.is_journal_on_disk, true) {
            File::open(&self.journal_folder)?.sync_all()?;
        }
        make_folder_for(&saved)?;
        if fs::hard_link(path, &saved).is_ok() {
            return Ok(());
        }

        if let Some(earlier) = earlier {
            return save_copy(&earlier.saved, &saved);
        }
        // The file system has no hard links, or the file is another user's. If the file itself is moved away and a
        // copy takes its place, it comes back with its owner.
        let staging = partial(&saved);
        if let Saving::Movable(content) = saving
            && !self.kept.contains(path)
            && path.parent().is_some_and(is_writable)
            && folders::copy_with_owner(path, &staging, content).is_ok()
        {
            self.writer.note(Line::Closed(Stamp::of(&staging.symlink_metadata()?)));
            if fs::rename(path, &saved).is_ok() {
                return fs::rename(&staging, path);
            }
        }
        save_copy(path, &saved)
    }

    fn new_saved_path(&mut self, path: &Path) -> io::Result<PathBuf> {
        let name: String = path.file_name().unwrap_or_default().to_string_lossy().chars().take(NAME_CHARS).collect();
        self.originals_saved += 1;
        let folder = self.originals_folder(path)?;
        self.originals_folders.insert(folder.clone());
        Ok(folder.join(format!("{}-{name}.saved", self.originals_saved)))
    }

    /// A folder on the file's own file system, as far as possible from the folders that the script works in.
    ///
    /// It lies above the file, so what wipes it, as the end of a job wipes /tmp, would have taken the file too.
    fn originals_folder(&self, path: &Path) -> io::Result<PathBuf> {
        let in_journal_folder = self.journal_folder.join(&self.originals_name);
        let device = path.parent().unwrap_or(path).metadata()?.dev();
        let is_on_device = |folder: &&Path| folder.metadata().is_ok_and(|status| status.dev() == device);
        let home = folders::home();
        let mut best = None;
        for folder in path.ancestors().skip(1).take_while(is_on_device) {
            if folder == self.writer.journal.base {
                return Ok(in_journal_folder);
            }
            if is_writable(folder) && (folder != "/" || best.is_none()) {
                best = Some(folder.join(&self.originals_name));
            }
            if home.as_deref() == Some(folder) {
                break;
            }
        }
        Ok(best.unwrap_or(in_journal_folder))
    }

    /// The saved originals that are this very file, unless a change to it would lose nothing.
    fn links_at_risk(&self, file: &Metadata) -> Vec<Original> {
        let journal = &self.writer.journal;
        let links: Vec<_> = journal.originals_like(file).iter().filter(|it| it.is_linked_to(file)).cloned().collect();
        let is_backed_up = journal.is_own(file) && links.iter().any(|original| exists(&original.backup()));
        if is_backed_up || file.is_dir() { Vec::new() } else { links }
    }

    /// Lets the trial change the original itself.
    fn back_up(&mut self, original: &Original, file: &Metadata) -> io::Result<()> {
        if !exists(&original.backup()) && !self.links_at_risk(file).is_empty() {
            save_copy(&original.saved, &original.backup())?;
        }
        self.writer.announce(Line::OwnFile { inode: file.ino() })
    }

    /// If the path is a link to a saved original, parts the two.
    fn detach_from_original(&mut self, path: &Path, content: Content) -> io::Result<()> {
        let Some(file) = path.symlink_metadata().ok().filter(|file| file.nlink() > 1) else { return Ok(()) };
        let links = self.links_at_risk(&file);
        let Some(newest) = links.last() else { return Ok(()) };

        // A cache's file keeps its inode, by which other jobs may lock it.
        let has_no_other_name = file.nlink() as usize == links.len() + 1;
        if !(has_no_other_name && self.kept.contains(path) && self.writer.journal.paths.contains_key(path)) {
            let staging = partial(&newest.saved);
            folders::copy_with_owner(path, &staging, content)?;
            self.writer.note(Line::Closed(Stamp::of(&staging.symlink_metadata()?)));
            if fs::rename(&staging, path).is_ok() {
                return Ok(());
            }
            fs::remove_file(staging)?;
        }
        // The copy cannot take the name, as in a folder that is read-only.
        self.back_up(newest, &file)
    }
}

fn partial(saved: &Path) -> PathBuf {
    saved.with_added_extension("partial")
}

/// The copy gets its name only once it is whole and on disk.
fn save_copy(path: &Path, saved: &Path) -> io::Result<()> {
    let staging = partial(saved);
    if exists(&staging) {
        fs::remove_file(&staging)?;
    }
    folders::copy_with_owner(path, &staging, Content::Copied)?;
    if !staging.is_symlink() {
        File::open(&staging)?.sync_all()?;
    }
    fs::rename(staging, saved)
}
