//! A kept path that does not exist when a trial begins. It cannot be mounted, so it is moved out of the overlay after.

use std::cell::LazyCell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::store::Scratch;
use crate::script::protection::folders::{self, exists, is_folder, moved};
use crate::script::protection::kept::Kept;
use crate::script::protection::open_files::{OpenAtSeal, TrialOpenFiles};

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

    /// Only downloads and what has been written so far will be moved out.
    pub fn seal(&mut self, copy: PathBuf, open_files: &LazyCell<TrialOpenFiles>, kept: &Kept) {
        let is_download =
            |path: &Path| moved(path, &self.written, &self.path).is_some_and(|path| kept.is_download(&path));
        // Half a copy, as on a full disk, could pass for a whole cache.
        if folders::copy_all_but(&self.written, &copy, &is_download).is_err() {
            let _ = folders::remove_all(&copy);
        }
        let at_seal = |path: &PathBuf| Some(open_files.at_seal(path, moved(path, &self.path, &self.written)?));
        let candidates = exists(&copy).then(|| &open_files.all).into_iter().flatten();
        let open_files = candidates.filter(|path| !kept.is_download(path)).filter_map(at_seal).collect();
        self.at_seal = Some(Snapshot { copy, open_files });
    }

    /// Returns the files that were dropped because they were unfinished at the seal.
    pub fn move_out(self, kept: &Kept) -> io::Result<Vec<PathBuf>> {
        let Some(Snapshot { copy, open_files }) = self.at_seal else {
            return merge(&self.written, &self.path).map(|()| Vec::new());
        };
        let unfinished: Vec<_> = open_files.iter().filter(|file| !file.was_finished()).collect();
        for file in unfinished.iter().filter_map(|file| moved(&file.path, &self.written, &copy)) {
            fs::remove_file(&file).or_else(|error| if exists(&file) { Err(error) } else { Ok(()) })?;
        }
        let hubs = kept.hubs.iter().filter_map(|hub| moved(hub, &self.path, &self.written));
        for written in hubs.flat_map(|hub| folders::children(&hub)) {
            let download = moved(&written, &self.written, &self.path).filter(|path| kept.is_download(path));
            download.into_iter().try_for_each(|download| merge(&written, &download))?;
        }
        remove_empty_folders(&copy);
        merge(&copy, &self.path)?;
        Ok(unfinished.iter().filter_map(|file| moved(&file.path, &self.written, &self.path)).collect())
    }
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
    // Only a copy gets the group that a lab's folder hands on, by which colleagues read it and quotas count it.
    let hands_group_on = parent.metadata()?.mode() & libc::S_ISGID != 0;
    if !hands_group_on && fs::rename(written, target).is_ok() {
        return Ok(());
    }
    let staging = Scratch::new(parent)?;
    let copy = staging.0.join("copy");
    folders::copy_all(written, &copy)?;
    fs::rename(copy, target)
}
