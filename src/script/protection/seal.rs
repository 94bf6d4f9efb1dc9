//! Keeps made-up values out of the caches and the paths of `--keep`. They come from the emulator, or from the response
//! to a withheld request.
//!
//! Just before the script first reads one, the hook asks for the seal. From then on, changes to the kept paths are
//! journaled and undone like any other, and the overlay covers those paths so that no other job sees them meanwhile.
//!
//! An emulated trial is sure to be sealed, perhaps with a file half written. So its changes are journaled from the
//! start, and the seal takes those that are finished out of the journal.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::folders::is_folder;
use super::kept::Kept;
use super::open_files::{OpenAtSeal, TrialOpenFiles};
use super::overlay::Overlay;
use super::undo::Recorder;

#[derive(Default)]
pub(super) struct Seal {
    is_emulated: bool,
    is_closed: bool,
    open_files: Vec<OpenAtSeal>,
    /// The folders that the trial had made in kept paths by then. A folder comes before those inside it.
    new_folders: Vec<PathBuf>,
    /// The caches and the paths of `--keep` in which a write was dropped.
    dropped: BTreeSet<PathBuf>,
}

impl Seal {
    pub fn new(is_emulated: bool) -> Self {
        Self { is_emulated, ..Self::default() }
    }

    /// Whether a change to this path, made now, stays in any case.
    pub fn lets_stay(&self, path: &Path, kept: &Kept) -> bool {
        if self.is_emulated || self.is_closed { kept.is_never_sealed(path) } else { kept.contains(path) }
    }

    pub fn close(&mut self, recorder: &mut Recorder, overlay: Option<&mut Overlay>, kept: &Kept) {
        if self.is_closed {
            return;
        }
        self.is_closed = true;
        // Finding them reads all of /proc, which is large on a login node.
        let open_files: LazyCell<TrialOpenFiles> = LazyCell::new(TrialOpenFiles::find);
        if let Some(overlay) = overlay {
            overlay.cover_kept_paths(&open_files);
        }
        recorder.catch_up();
        for path in recorder.paths(|path| self.is_emulated && kept.contains(path)) {
            if recorder.is_open(&path) {
                self.open_files.push(open_files.at_seal(&path, path.clone()));
                continue;
            }
            if recorder.was_absent(&path) && is_folder(&path) {
                self.new_folders.push(path.clone());
            }
            recorder.keep(&path);
        }
    }

    pub fn on_change(&mut self, path: &Path, kept: &Kept) {
        // Libraries lock a cache in order to read it, and the loss of a lock file is no news.
        let is_lock = path.extension().is_some_and(|ending| ending == "lock");
        if self.is_closed && !is_lock {
            self.dropped.extend(kept.sealed_path_holding(path).cloned());
        }
    }

    /// Call it once the trial has ended, and before the rollback.
    pub fn keep_finished_files(&mut self, recorder: &mut Recorder, kept: &Kept) {
        if self.is_emulated && !self.is_closed {
            recorder.paths(|path| kept.contains(path)).iter().for_each(|path| recorder.keep(path));
        }
        for file in std::mem::take(&mut self.open_files) {
            if file.was_finished() { recorder.keep(&file.path) } else { self.on_change(&file.path, kept) }
        }
    }

    /// Call it after the rollback. `unfinished` are the files that the overlay has dropped. Returns the warnings.
    pub fn end(mut self, unfinished: &[PathBuf], kept: &Kept) -> Vec<String> {
        unfinished.iter().for_each(|path| self.on_change(path, kept));
        // A script may take the folder that it made for its cache as the sign that the cache is filled.
        let lost_its_files = |folder: &&PathBuf| self.dropped.iter().any(|path| folder.starts_with(path));
        self.new_folders.iter().rev().filter(lost_its_files).for_each(|folder| _ = fs::remove_dir(folder));
        let warning = |path: &PathBuf| {
            let path = path.display();
            format!("what the script wrote to {path} after it had read a made-up value was dropped; the rest stays")
        };
        self.dropped.iter().map(warning).collect()
    }
}
