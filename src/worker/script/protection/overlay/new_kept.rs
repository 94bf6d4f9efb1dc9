//! A kept path that does not exist when a trial begins. It cannot be mounted, so it is moved out of the overlay after.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::store::Scratch;
use crate::worker::script::protection::folders::{self, exists, is_folder};
use crate::worker::script::protection::open_files::OpenAtSeal;

pub(super) struct NewKept {
    pub path: PathBuf,
    /// Where the overlay stores it.
    written: PathBuf,
    at_seal: Option<Snapshot>,
}

/// A copy of what had been written when the script first read a made-up value.
struct Snapshot {
    copy: PathBuf,
    open_files: Vec<OpenAtSeal>,
}

impl NewKept {
    pub fn new(path: PathBuf, written: PathBuf) -> Self {
        Self { path, written, at_seal: None }
    }

    pub fn is_written(&self) -> bool {
        exists(&self.written)
    }

    /// Only what has been written so far will be moved out. `open_files` are paths as the trial sees them.
    pub fn seal(&mut self, copy: PathBuf, open_files: &BTreeSet<PathBuf>) {
        // Half a copy, as on a full disk, could pass for a whole cache.
        if folders::copy_all(&self.written, &copy).is_err() {
            let _ = folders::remove_all(&copy);
        }
        let open_files = open_files.iter().filter_map(|file| moved(file, &self.path, &self.written));
        self.at_seal = Some(Snapshot { copy, open_files: open_files.map(OpenAtSeal::new).collect() });
    }

    /// Returns the files that were dropped because they were unfinished at the seal.
    pub fn move_out(self) -> io::Result<Vec<PathBuf>> {
        let Some(Snapshot { copy, open_files }) = self.at_seal else {
            return merge(&self.written, &self.path).map(|()| Vec::new());
        };
        let unfinished: Vec<_> = open_files.iter().filter(|file| !file.was_finished()).collect();
        for file in unfinished.iter().filter_map(|file| moved(&file.path, &self.written, &copy)) {
            fs::remove_file(&file).or_else(|error| if exists(&file) { Err(error) } else { Ok(()) })?;
        }
        remove_empty_folders(&copy);
        merge(&copy, &self.path)?;
        Ok(unfinished.iter().filter_map(|file| moved(&file.path, &self.written, &self.path)).collect())
    }
}

/// Where `path` lies once `from`, which is the path or a folder above it, is at `to`.
pub(super) fn moved(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

/// A script may take the folder that it made for its cache as the sign that the cache is filled.
fn remove_empty_folders(folder: &Path) {
    if is_folder(folder) {
        folders::children(folder).for_each(|child| remove_empty_folders(&child));
        let _ = fs::remove_dir(folder);
    }
}

/// Each file or folder appears at `target` whole or not at all. What another program has put there is left alone.
fn merge(written: &Path, target: &Path) -> io::Result<()> {
    if is_folder(written) && is_folder(target) {
        let mut children = folders::children(written);
        return children.try_for_each(|child| merge(&child, &target.join(child.file_name().unwrap_or_default())));
    }
    if !exists(written) || exists(target) {
        return Ok(());
    }
    let parent = target.parent().unwrap_or(target);
    fs::create_dir_all(parent)?;
    if fs::rename(written, target).is_ok() {
        return Ok(());
    }
    let staging = Scratch::new(parent)?;
    let copy = staging.0.join("copy");
    folders::copy_all(written, &copy)?;
    fs::rename(copy, target)
}
