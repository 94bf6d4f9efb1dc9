//! A command's output, of which the beginning and the end are kept.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{env, fs};

use tempfile::TempDir;

use crate::host::{output, threads};

const HEAD_BYTES: usize = 128 << 10;
const TAIL_BYTES: usize = 384 << 10;
/// How long to wait for the pipe to close after the command's processes are gone. Only an outside process that was
/// handed the pipe can keep it open then.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Log {
    buffer: SharedBuffer,
    /// Nothing is sent on this channel. It disconnects when the reading thread ends.
    reader_ended: Receiver<()>,
}

#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<HeadAndTail>>);

#[derive(Default)]
struct HeadAndTail {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// The size of what came between the two.
    dropped_bytes: u64,
}

impl Log {
    /// Reads the pipe on a thread of its own until it closes.
    pub fn capture(pipe: PipeReader) -> io::Result<Self> {
        let buffer = SharedBuffer::default();
        let (sender, reader_ended) = mpsc::channel();
        let mut writer = buffer.clone();
        threads::spawn(move || {
            let _dropped_at_the_end = sender;
            let _ = io::copy(&mut io::BufReader::with_capacity(64 << 10, pipe), &mut writer);
        })?;
        Ok(Self { buffer, reader_ended })
    }

    pub fn into_text(self) -> String {
        let _: Result<(), RecvTimeoutError> = self.reader_ended.recv_timeout(CLOSE_TIMEOUT);
        let buffer = self.buffer.0.lock().unwrap_or_else(PoisonError::into_inner);
        let gap = match buffer.dropped_bytes {
            0 => String::new(),
            count => format!("\n[{count} bytes left out]\n"),
        };
        let (older, newer) = buffer.tail.as_slices();
        String::from_utf8_lossy(&[&buffer.head, gap.as_bytes(), older, newer].concat()).into_owned()
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut buffer = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let room_in_head = HEAD_BYTES - buffer.head.len();
        let (for_head, for_tail) = bytes.split_at(bytes.len().min(room_in_head));
        buffer.head.extend(for_head);
        buffer.tail.extend(for_tail);
        let excess = buffer.tail.len().saturating_sub(TAIL_BYTES);
        buffer.tail.drain(..excess);
        buffer.dropped_bytes += excess as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
