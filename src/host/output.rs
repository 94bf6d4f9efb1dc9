//! Where results go: stdout, or a file that is replaced whole or not at all.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sweep_engine::{temporary_file_beside, write_atomically};
use tempfile::TempDir;

/// Writes to stdout. A reader that has gone, such as `head`, is not an error.
pub(crate) fn print(text: &str) -> Result<(), String> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write to stdout: {error}")),
        _ => Ok(()),
    }
}

/// Writes to `file`, or else to stdout. Results that the file does not take go to stdout, so that they are not lost.
pub(crate) fn deliver(text: &str, file: Option<&Path>) -> Result<(), String> {
    let Some(path) = file else { return print(text) };
    replace(path, text).or_else(|error| {
        print(text)?;
        Err(format!("--output: cannot write {}: {error}; the results went to stdout", path.display()))
    })
}

/// Finds out, without changing `path`, whether it can be written.
pub(crate) fn check_writable(flag: &str, path: &Path) -> Result<(), String> {
    let problem = if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        Some("it is a folder; name a file".to_owned())
    } else if is_stream(path) {
        None
    } else {
        temporary_file_beside(&destination(path))
            .err()
            .map(|error| error.kind().to_string().replace("entity", "folder"))
    };
    problem.map_or(Ok(()), |problem| Err(format!("{flag}: cannot write {}: {problem}", path.display())))
}

/// The absolute path of the file that `path` names, or will name, once links are followed.
pub(crate) fn destination(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let in_real_folder = || Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?));
    absolute.canonicalize().ok().or_else(in_real_folder).unwrap_or(absolute)
}

/// Devices, pipes and open descriptors are written in place: a rename would replace them.
pub(crate) fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|prefix| path.starts_with(prefix))
        || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

pub(crate) fn replace(path: &Path, text: &str) -> io::Result<()> {
    if is_stream(path) {
        return OpenOptions::new().append(true).open(path)?.write_all(text.as_bytes());
    }
    write_atomically(&destination(path), |temporary| fs::write(temporary, text))
}

/// A temporary folder in `parent` that no other user can look into.
pub(crate) fn private_folder(prefix: &str, parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(0o700)).tempdir_in(parent)
}
