//! The folder in which the user's command runs, and a check that its program exists.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::PLACEHOLDER;

/// The folder in which the user typed the command. A launcher may start the worker in another.
pub(crate) fn folder() -> Option<String> {
    env::current_dir().ok()?.into_os_string().into_string().ok()
}

/// Changes the worker's working directory to the user's folder, if this machine has it.
pub(super) fn enter(folder: Option<&str>) {
    let _ = folder.map(env::set_current_dir);
}

/// The file name of the command's program. In `env NAME=VALUE python ...` that is `python`.
pub(super) fn name_in(command: &[String]) -> Option<&str> {
    command
        .iter()
        .filter(|word| !word.contains('='))
        .filter_map(|word| word.rsplit('/').next())
        .find(|name| *name != "env")
}

/// Makes sure that `program` can be started from `folder`.
pub(crate) fn find(program: &str, folder: Option<&str>) -> Result<(), String> {
    enter(folder);
    // A name that holds the batch size is not known before the trial.
    if program.contains(PLACEHOLDER) || exists(program) {
        return Ok(());
    }
    let remedy = if program.contains([' ', '=']) {
        "no shell is involved, so give each word by itself, and put `env` before NAME=VALUE"
    } else if Path::new(program).is_file() {
        "put its interpreter first, as in `python train.py`"
    } else {
        "check its name and PATH"
    };
    Err(format!("cannot run {program}: there is no such program; {remedy}"))
}

/// Looks for a program as a shell does: on PATH, unless its name has a slash.
fn exists(program: &str) -> bool {
    if program.contains('/') {
        return is_executable(Path::new(program));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| is_executable(&folder.join(program)))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

pub(crate) fn default_python() -> &'static str {
    if find("python", None).is_ok() { "python" } else { "python3" }
}
