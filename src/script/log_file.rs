//! A trial's log on the user's machine, written while the trial runs.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use tempfile::TempDir;

use super::{Plan, Update};
use crate::host::output;

/// A script may print its tokens and its data.
const ONLY_FOR_THE_USER: u32 = 0o600;

/// The file is opened anew for each write, because under undo the script may remove it and have it put back.
pub(crate) struct LogFile {
    pub path: PathBuf,
}

impl LogFile {
    /// The logs are numbered on from those that the folder already holds.
    pub fn create(folder: &Path, plan: &Plan) -> io::Result<Self> {
        let name = plan.batch.map_or("script".into(), |batch| format!("batch-{batch}"));
        let suffix = if plan.emulation.is_some() { "-emulated" } else { "" };
        let number = fs::read_dir(folder)?.count() + 1;
        let path = folder.join(format!("{number:02}-{name}{suffix}.log"));
        File::options().write(true).create_new(true).mode(ONLY_FOR_THE_USER).open(&path).map(|_| Self { path })
    }

    /// Errors are dropped, since [`Self::finish`] makes up for them or reports its own.
    pub fn add(&self, Update { output, starts_over, .. }: &Update) {
        if *starts_over || !output.is_empty() {
            let file = File::options().write(true).truncate(*starts_over).append(!starts_over).open(&self.path);
            let _ = file.and_then(|mut file| file.write_all(output.as_bytes()));
        }
    }

    /// Makes the file hold the run's whole log. If it does already, it is left alone, so `tail -f` repeats nothing.
    pub fn finish(&self, log: &str) -> io::Result<()> {
        if fs::read(&self.path).is_ok_and(|written| written == log.as_bytes()) {
            return Ok(());
        }
        let file = File::options().write(true).create(true).truncate(true).mode(ONLY_FOR_THE_USER).open(&self.path);
        file?.write_all(log.as_bytes())
    }
}

/// The folder for the trials' logs: the one that `--logs` names, or a new temporary one that stays after sweep exits.
/// All variants of a sweep get the same.
pub(crate) fn log_folder(named: Option<&Path>) -> Result<PathBuf, String> {
    static TEMPORARY_FOLDER: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let Some(folder) = named else {
        let problem =
            |error| format!("cannot keep logs in {}: {error}; name a folder with --logs", env::temp_dir().display());
        let make = || output::private_folder("sweep-logs-", &env::temp_dir()).map(TempDir::keep).map_err(problem);
        return TEMPORARY_FOLDER.get_or_init(make).clone();
    };
    fs::create_dir_all(folder).map_err(|error| format!("--logs: cannot make {}: {error}", folder.display()))?;
    output::check_writable("--logs", &folder.join("log"))?;
    Ok(output::destination(folder))
}
