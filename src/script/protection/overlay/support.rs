//! Finds a way to mount overlays on this machine, and explains the failures that they cause.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::XattrFlags;

use super::layout::Layout;
use super::places::Places;
use super::store::Scratch;
use super::{Reach, foreign};
use crate::script::Run;
use crate::script::protection::folders::{self, is_writable};
use crate::script::protection::kept::Kept;
use crate::script::protection::mounts::Mounts;
use crate::script::protection::steps::{self, Action, c_path};

/// How many of a failed trial's last lines are searched for an error that the overlay may have caused.
const LAST_LINES: usize = 100;
/// How many foreign folders are copied at first. Each costs every trial about a tenth of a millisecond.
const FIRST_FOREIGN_FOLDERS: usize = 200;
/// Another program may make new foreign folders as fast as trials find them.
const MOST_RESTARTS: usize = 20;

/// A way to mount overlays that has been seen to work on this machine.
pub(in crate::script::protection) struct OverlaySupport {
    pub(super) working_folder: PathBuf,
    pub(super) places: Places,
    /// Only root can do without one, and thereby keeps its rights over other users' files.
    pub(super) needs_user_namespace: bool,
    /// The folders and files of another owner or group that are copied into each trial's overlay before it is mounted.
    pub(super) foreign_paths: BTreeSet<PathBuf>,
    /// How many trials have run again for one of those.
    restarts: usize,
    pub(super) reach: Reach,
    /// The folder in which each trial's writes are stored.
    pub store: PathBuf,
    pub(super) store_is_in_memory: bool,
}

impl OverlaySupport {
    /// Mounts the overlays once, and writes through them. The error is the reason why trials cannot use them.
    pub fn probe(working_folder: &Path, command: &[String], kept: &Kept, reach: Reach) -> Result<Self, String> {
        let places = Places::find(working_folder, command);
        let mounts = Mounts::read().map_err(|error| format!("cannot read the table of mounts: {error}"))?;
        // Its subfolders would be mount points, which a script can neither remove nor rename.
        if let Some(point) = mounts.under(working_folder).next().filter(|_| is_writable(working_folder)) {
            return Err(format!("the working folder has a mount inside it, at {}", point.display()));
        }

        let mut first_problem = None;
        let namespace_options: &[bool] = if folders::user_id() == 0 { &[false, true] } else { &[true] };
        for &needs_user_namespace in namespace_options {
            // What stops root from doing without a user namespace is not the reason to report.
            first_problem = None;
            for (store, store_is_in_memory) in stores(&mounts) {
                let mut support = Self {
                    working_folder: working_folder.to_owned(),
                    places: places.clone(),
                    needs_user_namespace,
                    foreign_paths: BTreeSet::new(),
                    restarts: 0,
                    reach,
                    store,
                    store_is_in_memory,
                };
                match support.try_once(kept) {
                    Ok(()) if needs_user_namespace => {
                        support.foreign_paths = foreign::folders_in(working_folder, FIRST_FOREIGN_FOLDERS);
                        return Ok(support);
                    }
                    Ok(()) => return Ok(support),
                    Err(error) => _ = first_problem.get_or_insert(error.to_string()),
                }
            }
        }
        Err(first_problem.unwrap_or("there is no temporary folder; set TMPDIR".into()))
    }

    /// Lets later trials change this foreign folder or file. Returns whether it is worth running one again.
    pub fn add_foreign(&mut self, path: PathBuf) -> bool {
        let is_new = self.foreign_paths.insert(path.clone());
        // A script that needs one folder may need its neighbours, and each miss costs a trial. So their number doubles.
        let count = 2 * self.foreign_paths.len().max(FIRST_FOREIGN_FOLDERS);
        for folder in path.ancestors().take(2).filter(|_| path.is_dir()) {
            self.foreign_paths.extend(foreign::folders_in(folder, count));
        }
        self.restarts += 1;
        is_new && self.restarts <= MOST_RESTARTS
    }

    fn try_once(&self, kept: &Kept) -> io::Result<()> {
        let scratch = Scratch::for_overlay(&self.store)?;
        // Without such attributes the kernel mounts an overlay all the same, but a removed folder cannot be made anew.
        rustix::fs::setxattr(&scratch.0, "user.sweep", b"", XattrFlags::empty()).map_err(|error| {
            io::Error::other(format!("{} does not take extended attributes: {error}", self.store.display()))
        })?;

        let mut layout = Layout::build(self, &scratch.0, kept, &[])?;
        let unique_name = scratch.0.file_name().unwrap_or_default();
        for place in &self.places.essential {
            let new_folder = place.join(unique_name).with_extension("probe");
            layout.require(
                Action::TryNewFolder(c_path(&new_folder)),
                format!("write in {} through an overlay", place.display()),
            );
        }
        steps::run_in_child(&layout.steps)
    }

    /// What to try if the overlay may be why a trial failed.
    pub fn advice_after(&self, run: &Run) -> Option<String> {
        let last_output = last_output_of_failure(run)?;
        if last_output.contains("No space left on device") {
            return Some(self.no_room("may have run out of space"));
        }
        let errors = [
            // This is what a file of another owner or group gives if sweep could not copy it.
            "Value too large for defined data type",
            "Read-only file system",
            "Invalid cross-device link",
            "Device or resource busy",
            // This is what an automounted folder gives if it was not mounted when the trial began.
            "Too many levels of symbolic links",
        ];
        let error = errors.into_iter().find(|error| last_output.contains(error))?;
        Some(format!(
            "a trial failed with \"{error}\", which the overlay that protects your files can cause; if the script \
             runs without sweep, pass --protection undo"
        ))
    }

    pub(super) fn no_room(&self, what_happened: &str) -> String {
        let store = self.store.display();
        format!(
            "the trial's writes are held in {store}, which {what_happened}; set TMPDIR to a local disk with more \
             room, or let a cache through with --keep"
        )
    }
}

/// The folders that might store a trial's writes, best first, and whether each is in memory.
fn stores(mounts: &Mounts) -> Vec<(PathBuf, bool)> {
    let candidates = [env::temp_dir(), "/var/tmp".into(), "/tmp".into(), "/dev/shm".into()];
    let existing = candidates.iter().filter_map(|folder| folder.canonicalize().ok());
    let is_in_memory = |folder: &Path| mounts.holding(folder).is_some_and(|mount| mount.is_in_memory());
    let mut stores: Vec<_> = existing.map(|folder| (folder.clone(), is_in_memory(&folder))).collect();
    // A disk is better than memory, which the script needs, unless the user has chosen the folder.
    if env::var_os("TMPDIR").is_none() {
        stores.sort_by_key(|(_, is_in_memory)| *is_in_memory);
    }
    stores
}

/// The end of the log, or `None` if the trial had no error.
fn last_output_of_failure(run: &Run) -> Option<String> {
    run.error()?;
    let lines = run.lines();
    Some(lines[lines.len().saturating_sub(LAST_LINES)..].join("\n"))
}
