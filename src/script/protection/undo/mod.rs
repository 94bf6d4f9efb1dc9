//! Lets a trial write to the user's files, and rolls the writes back afterwards.
//!
//! The [`Recorder`] saves each original and writes the journal, before the listener lets a change proceed. The journal's
//! folder exists only while a trial runs or after a worker was killed. It lies in the working folder, so that it lasts as
//! long as the files do, and so that the next sweep there finds it from any machine. It holds:
//!
//! | name | purpose |
//! |---|---|
//! | `lock` | Locked while a trial runs. Its date is when the worker was last alive. |
//! | `started` | Its date is when the trial began. |
//! | `journal-*` | The journal. The rest of its name, which differs for each trial, is also that of its originals' folders. |
//! | `.sweep-originals-*/` | The saved originals. Those from outside the working folder are in such a folder above them. |

mod journal;
mod moved_folders;
mod own_files;
mod recorder;
mod rollback;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, PipeWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use self::journal::Journal;
pub(super) use self::journal::encode_path;
pub(super) use self::recorder::Recorder;
use self::rollback::{Period, roll_back};
use super::folders::{self, modified_ns};
use super::kept::Kept;
use crate::host::interrupt;
use crate::script::process_tree;

/// How long to wait for another sweep's trial before the parent is told, which then asks again.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const MARK_ALIVE_EVERY: Duration = Duration::from_secs(1);
const JOURNAL_PREFIX: &str = "journal-";
const ORIGINALS_PREFIX: &str = ".sweep-originals-";
const OVERLAY_FOLDER_PREFIX: &str = "sweep-undo-";

/// The journal of one trial.
pub(super) struct Undo {
    pub recorder: Recorder,
    folder: JournalFolder,
    journal_path: PathBuf,
    marked_alive: Instant,
    /// See [`start_witness`].
    witness: Option<PipeWriter>,
}

impl Undo {
    /// Returns `None` if another sweep's trial is running here. Two at once would save each other's files as originals.
    pub fn begin(working_folder: &Path, kept: &Kept, warnings: &mut Vec<String>) -> io::Result<Option<Self>> {
        let mut problem = io::Error::other("no folder is writable");
        for path in journal_folders(working_folder) {
            match JournalFolder::lock(&path) {
                Ok(Some(folder)) => return Self::begin_in(folder, kept, warnings).map(Some),
                Ok(None) => return Ok(None),
                Err(error) if has_journal(&path) => return Err(cannot_keep_journal(&path, &error)),
                Err(error) => problem = cannot_keep_journal(&path, &error),
            }
        }
        Err(problem)
    }

    /// For what gets past a trial's overlay. Such trials run side by side and leave the working folder alone, so each has
    /// a journal's folder of its own in `store`.
    pub fn begin_beside_overlay(store: &Path, kept: &Kept, warnings: &mut Vec<String>) -> io::Result<Self> {
        let mut name = tempfile::Builder::new();
        let locked = name
            .prefix(OVERLAY_FOLDER_PREFIX)
            .disable_cleanup(true)
            .make_in(store, |path| JournalFolder::lock(path)?.ok_or(io::ErrorKind::AlreadyExists.into()));
        let folder = locked.map_err(|error| cannot_keep_journal(store, &error))?.into_file();
        // The trial sees this folder, and with a lab's group it would be one more that the overlay cannot copy.
        folders::give_to_own_group(&folder.path)?;
        Self::begin_in(folder, kept, warnings)
    }

    fn begin_in(folder: JournalFolder, kept: &Kept, warnings: &mut Vec<String>) -> io::Result<Self> {
        folder.recover(warnings)?;
        let (recorder, journal_path) =
            folder.start_journal(kept).map_err(|error| cannot_keep_journal(&folder.path, &error))?;
        let witness = start_witness(&folder).ok();
        Ok(Self { recorder, folder, journal_path, marked_alive: Instant::now(), witness })
    }

    /// If the whole machine fails, this is all that tells the trial's changes from later ones.
    pub fn mark_alive(&mut self) {
        if self.marked_alive.elapsed() > MARK_ALIVE_EVERY {
            self.marked_alive = Instant::now();
            let _ = self.folder.mark_alive();
        }
    }

    pub fn end(self, warnings: &mut Vec<String>) {
        if let Err(error) = self.folder.roll_back(&self.recorder.finish(), &self.journal_path, None, warnings) {
            let _ = self.folder.mark_alive();
            warnings.push(format!("{error}; the next sweep in this folder will try again"));
        }
        if let Some(mut witness) = self.witness {
            let _ = witness.write_all(b"\n");
        }
    }
}

/// Finishes the rollback of a worker that was killed. Returns false if another sweep's trial is changing the folder.
pub(super) fn recover(working_folder: &Path, warnings: &mut Vec<String>) -> io::Result<bool> {
    let Some(path) = journal_folders(working_folder).next().filter(|path| path.exists()) else { return Ok(true) };
    match JournalFolder::lock(&path).map_err(|error| cannot_keep_journal(&path, &error))? {
        Some(folder) => folder.recover(warnings).map(|()| true),
        None => Ok(false),
    }
}

/// Finishes the rollbacks of the workers that were killed under an overlay whose writes were held in `store`.
pub(super) fn recover_beside_overlay(store: &Path, warnings: &mut Vec<String>) {
    for path in folders::children(store).filter(|path| is_named(path, OVERLAY_FOLDER_PREFIX) && has_journal(path)) {
        if let Ok(Some(lock)) = JournalFolder::try_lock(&path) {
            let recovered = JournalFolder { path, lock: Some(lock) }.recover(warnings);
            warnings.extend(recovered.err().map(|error| error.to_string()));
        }
    }
}

/// Where the journal may go, best first. The later ones are for a working folder that is read-only or has no locks.
fn journal_folders(working_folder: &Path) -> impl Iterator<Item = PathBuf> {
    let parents = [Some(working_folder.to_owned()), folders::home(), env::temp_dir().canonicalize().ok()];
    let writable = parents.into_iter().flatten().filter(|parent| folders::is_writable(parent));
    writable.map(|parent| journal_folder_in(&parent))
}

fn journal_folder_in(parent: &Path) -> PathBuf {
    parent.join(format!(".sweep-undo-{}", folders::user_id()))
}

/// The folders in which any trial may have saved an original of this path.
fn originals_folders_above(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = path
        .ancestors()
        .skip(1)
        .flat_map(|folder| folders::children(folder).chain(folders::children(&journal_folder_in(folder))));
    entries.filter(|entry| is_named(entry, ORIGINALS_PREFIX))
}

fn journals_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folders::children(folder).filter(|path| is_named(path, JOURNAL_PREFIX))
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn has_journal(folder: &Path) -> bool {
    journals_in(folder).next().is_some()
}

fn cannot_keep_journal(folder: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!("cannot keep the journal that protects your files in {}: {error}", folder.display()))
}

fn cannot_roll_back(journal_path: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!("cannot roll back {}: {error}", journal_path.display()))
}

/// The journal's folder while this worker has its lock. Dropping it removes the folder, unless a journal is left.
struct JournalFolder {
    path: PathBuf,
    lock: Option<File>,
}

impl JournalFolder {
    /// Returns `None` if another worker keeps the lock for longer than [`LOCK_WAIT`].
    fn lock(path: &Path) -> io::Result<Option<Self>> {
        let start = Instant::now();
        while start.elapsed() < LOCK_WAIT && interrupt::check().is_ok() {
            match Self::try_lock(path) {
                Ok(Some(lock)) => return Ok(Some(Self { path: path.into(), lock: Some(lock) })),
                Ok(None) => {}
                // The worker that had the lock has just removed the folder.
                Err(error) if error.kind() == io::ErrorKind::NotFound && path.parent().is_some_and(Path::exists) => {}
                Err(error) => {
                    let _ = fs::remove_dir(path);
                    return Err(error);
                }
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }

    fn try_lock(path: &Path) -> io::Result<Option<File>> {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        // A journal says which files to replace, so only one of the user's own is trusted.
        let metadata = path.symlink_metadata()?;
        if !metadata.is_dir() || metadata.uid() != folders::user_id() {
            return Err(io::Error::other("it is not a folder of yours"));
        }

        let lock_path = path.join("lock");
        let lock = File::options().read(true).write(true).create(true).truncate(false).open(&lock_path)?;
        match lock.try_lock() {
            // The lock is worth nothing if its last holder removed the file in the meantime.
            Ok(()) => Ok((lock_path.metadata()?.ino() == lock.metadata()?.ino()).then_some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                if !has_journal(path) {
                    let _ = fs::remove_file(lock_path);
                }
                Err(error)
            }
        }
    }

    fn start_journal(&self, kept: &Kept) -> io::Result<(Recorder, PathBuf)> {
        // Some scripts do not run unless `git status` is clean.
        fs::write(self.path.join(".gitignore"), "*\n")?;
        // A file server has a clock of its own, and the trial's files may be dated by either.
        let started = File::create(self.path.join("started"))?;
        started.set_modified(started.metadata()?.modified()?.min(SystemTime::now()))?;
        self.mark_alive()?;
        let journal = tempfile::Builder::new().prefix(JOURNAL_PREFIX).tempfile_in(&self.path)?;
        let recorder = Recorder::new(journal.reopen()?, journal.path(), kept)?;
        Ok((recorder, journal.keep()?.1))
    }

    fn mark_alive(&self) -> io::Result<()> {
        // This takes the time from the file system's clock, which also dates the user's files.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        Ok(self.lock.iter().try_for_each(|lock| rustix::fs::futimens(lock, &times))?)
    }

    /// Rolls back the journal that a killed worker left, if there is one.
    fn recover(&self, warnings: &mut Vec<String>) -> io::Result<()> {
        for journal_path in journals_in(&self.path).collect::<Vec<_>>() {
            let killed_ns = modified_ns(&self.path.join("lock").metadata()?);
            let text = fs::read(&journal_path).map_err(|error| cannot_roll_back(&journal_path, &error))?;
            let journal = Journal::parse(&text, self.path.parent().unwrap_or(&self.path));
            if !journal.paths.is_empty() {
                warnings.push("a trial that was killed had not been rolled back, so that was done first".into());
            }
            self.roll_back(&journal, &journal_path, Some(killed_ns), warnings)?;
        }
        Ok(())
    }

    fn roll_back(
        &self,
        journal: &Journal,
        journal_path: &Path,
        end_ns: Option<i64>,
        warnings: &mut Vec<String>,
    ) -> io::Result<()> {
        let started = self.path.join("started").metadata().map_err(|error| cannot_roll_back(journal_path, &error))?;
        roll_back(journal, Period { start_ns: modified_ns(&started), end_ns }, warnings)?;
        fs::remove_file(journal_path)
    }
}

impl Drop for JournalFolder {
    fn drop(&mut self) {
        if !has_journal(&self.path) {
            for name in ["started", ".gitignore", "lock"] {
                let _ = fs::remove_file(self.path.join(name));
            }
        }
        if let Some(lock) = self.lock.take() {
            let _ = lock.unlock();
        }
        // On NFS a removed file stays, under a name such as `.nfs0001`, until the witness too has closed it.
        let start = Instant::now();
        while folders::children(&self.path).any(|path| is_named(&path, ".nfs")) && start.elapsed() < LOCK_WAIT {
            thread::sleep(Duration::from_millis(10));
        }
        // This removes only an empty folder, so it can never take an original with it.
        let _ = fs::remove_dir(&self.path);
    }
}

/// Starts a process that outlives a killed worker, and dates the lock file at that moment. The next start can then tell
/// exactly which files have changed since.
///
/// The witness waits for a line on the returned pipe. It shares the lock, so no rollback begins before it is done.
fn start_witness(folder: &JournalFolder) -> io::Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    let lock = folder.lock.as_ref().map(File::try_clone).transpose()?;
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec 3<&0; (read -r line <&3 || touch -c "$0") &"#]).arg(folder.path.join("lock"));
    command.stdin(reader).stdout(lock.map_or(Stdio::null(), Stdio::from)).stderr(Stdio::null());
    // The shell exits at once and leaves the witness an orphan, which must not be taken for a process of the trial.
    process_tree::adopt_orphans(false);
    command.current_dir("/").process_group(0).status()?;
    Ok(writer)
}
