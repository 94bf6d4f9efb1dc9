//! A command's output in the worker, which keeps the beginning and the end and passes them on as they come.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Write};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anstream::adapter::strip_str;
use serde::{Deserialize, Serialize};

use crate::host::threads;
use crate::trial::death::LOG_LINE_CHARS;

const HEAD_BYTES: usize = 128 << 10;
const TAIL_BYTES: usize = 384 << 10;
/// How long to wait for the pipe to close after the command's processes are gone. Only an outside process that was
/// handed the pipe can keep it open then.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the worker tells of a trial that is running.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Update {
    /// Such as "importing" or "step 2 of 3".
    pub phase: String,
    pub last_line: Option<String>,
    pub output: String,
    /// `output` replaces all that came before: this is a new attempt, or the middle of a long log has been left out.
    pub starts_over: bool,
}

/// The output and the phase of one attempt. Its clones share them.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    phase: Option<String>,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// The size of what came between the two.
    dropped_bytes: u64,
    /// What the next update adds, or `None` if it starts over.
    unsent: Option<Vec<u8>>,
    /// How much has come since an update last started over. Its bound is that of the log file too.
    added_bytes: usize,
}

impl Log {
    /// Reads the pipe on a thread of its own until it closes. The channel that is returned disconnects then.
    pub(super) fn capture(&self, pipe: PipeReader) -> io::Result<Receiver<()>> {
        let (sender, reader_ended) = mpsc::channel();
        let mut writer = self.clone();
        threads::spawn(move || {
            let _dropped_at_the_end = sender;
            let _ = io::copy(&mut io::BufReader::with_capacity(64 << 10, pipe), &mut writer);
        })?;
        Ok(reader_ended)
    }

    pub(super) fn text_after(&self, reader_ended: &Receiver<()>) -> String {
        let _ = reader_ended.recv_timeout(CLOSE_TIMEOUT);
        String::from_utf8_lossy(&self.lock().kept()).into_owned()
    }

    pub(super) fn set_phase(&self, phase: String) {
        self.lock().phase = Some(phase);
    }

    pub fn take_update(&self) -> Update {
        let mut state = self.lock();
        let (kept, starts_over) = (state.kept(), state.unsent.is_none());
        let last_line = visible_lines(&String::from_utf8_lossy(&kept)).next_back();
        let mut output = state.unsent.take().unwrap_or(kept);
        if starts_over {
            state.added_bytes = 0;
        }
        // A character of which only the first bytes have come waits for the next update.
        let unfinished_bytes = output.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        state.unsent = Some(output.split_off(output.len() - unfinished_bytes));
        Update {
            phase: state.phase.clone().unwrap_or("starting".into()),
            last_line: last_line.map(|line| line.chars().take(LOG_LINE_CHARS).collect()),
            output: String::from_utf8_lossy(&output).into_owned(),
            starts_over,
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn kept(&self) -> Vec<u8> {
        let gap = match self.dropped_bytes {
            0 => String::new(),
            count => format!("\n[{count} bytes left out]\n"),
        };
        let (older, newer) = self.tail.as_slices();
        [&self.head, gap.as_bytes(), older, newer].concat()
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.lock();
        let room_in_head = HEAD_BYTES - state.head.len();
        let (for_head, for_tail) = bytes.split_at(bytes.len().min(room_in_head));
        state.head.extend(for_head);
        state.tail.extend(for_tail);
        let excess = state.tail.len().saturating_sub(TAIL_BYTES);
        state.tail.drain(..excess);
        state.dropped_bytes += excess as u64;

        state.added_bytes += bytes.len();
        let has_room = state.added_bytes <= TAIL_BYTES;
        match &mut state.unsent {
            Some(unsent) if has_room => unsent.extend(bytes),
            unsent => *unsent = None,
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that are not blank, without colour codes. A progress bar's redrawings count as lines.
pub(super) fn visible_lines(text: &str) -> impl DoubleEndedIterator<Item = String> {
    text.split(['\n', '\r']).map(|line| strip_str(line).to_string()).filter(|line| !line.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_add_up_to_the_output_although_a_character_is_split() {
        let (mut log, text) = (Log::default(), "loading\n\x1b[1m50% █\x1b[0m\r\n");
        let updates = text.bytes().map(|byte| log.write_all(&[byte]).map(|()| log.take_update()).unwrap());
        let updates: Vec<_> = updates.collect();
        assert_eq!(updates.iter().map(|update| update.output.as_str()).collect::<String>(), text);
        assert!(updates[0].starts_over && !updates[1..].iter().any(|update| update.starts_over));
        assert_eq!(updates[text.len() - 1].last_line.as_deref(), Some("50% █"));
    }
}
