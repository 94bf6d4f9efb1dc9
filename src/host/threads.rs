//! Starts threads where the system may refuse them, as a login node's limit on processes does.

use std::{io, thread};

/// Runs `work` in a thread that nothing waits for. The error says which limit to look at.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop).map_err(name_the_limit)
}

/// Adds advice to the error with which the system refuses a thread or a process. Other errors stay as they are.
pub(crate) fn name_the_limit(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::WouldBlock {
        return error;
    }
    let advice =
        "the system allows no more threads or processes; end some of yours, or raise `ulimit -u` or `ulimit -v`";
    io::Error::new(error.kind(), advice)
}
