//! One worker process as the parent sees it: its pipes, its log and its end.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::protocol::{REPLY_PREFIX, Reply, Request};
use crate::host::interrupt::{self, Interrupted};
use crate::host::threads;
use crate::script::Update;
use crate::trial::death::{LOG_LINE_CHARS, LOG_LINES};

/// How often a wait looks for a signal and for the worker's exit.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a process that has been asked to end, or its last output, is waited for.
const EXIT_GRACE: Duration = Duration::from_secs(5);
/// This is more than the longest reply, which holds a profile's events. A longer line is read in pieces.
const LONGEST_LINE_BYTES: u64 = 256 << 20;

/// Why no reply came.
pub(super) enum NoReply {
    Ended(Option<ExitStatus>),
    TimedOut,
    Interrupted(Interrupted),
}

enum Event {
    Reply(Reply),
    Log(String),
    StdoutClosed,
}

/// A running worker. Dropping it ends the worker and everything in its process group.
pub(super) struct WorkerProcess {
    child: Child,
    events: Receiver<Event>,
    log: VecDeque<String>,
    /// A launcher gets SIGTERM and time to cancel its job, and so does a worker that must end a script.
    stop_signal: libc::c_int,
    /// Whether the worker is waiting for a request, and so will end by itself when its stdin closes.
    idle: bool,
}

impl WorkerProcess {
    pub fn spawn(mut command: Command, cleans_up: bool) -> io::Result<Self> {
        let stop_signal = if cleans_up { libc::SIGTERM } else { libc::SIGKILL };
        // In a group of its own the worker does not get the terminal's Ctrl-C, which would look like a crash.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        // It is signalled if sweep dies, since a launcher that is still in the queue does not notice a closed stdin.
        // SAFETY: `prctl` is one system call, which is safe between fork and exec.
        #[cfg(target_os = "linux")]
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, stop_signal as libc::c_ulong);
                Ok(())
            });
        }
        let mut child = command.spawn().map_err(threads::name_the_limit)?;
        let (sender, events) = mpsc::sync_channel(16);
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        // If a thread cannot start, dropping this value ends the worker.
        let process = Self { child, events, log: VecDeque::new(), stop_signal, idle: false };
        let log_sender = sender.clone();
        threads::spawn(move || forward(stderr, &log_sender))?;
        threads::spawn(move || {
            forward(stdout, &sender);
            let _ = sender.send(Event::StdoutClosed);
        })?;
        Ok(process)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends a request and waits for its reply. The updates that come meanwhile do not extend the time-out.
    pub fn ask(
        &mut self,
        request: &Request,
        timeout: Duration,
        on_update: &mut dyn FnMut(Update),
    ) -> Result<Reply, NoReply> {
        self.log.clear();
        let line = serde_json::to_string(request).expect("a request's paths were checked to be UTF-8") + "\n";
        // A write fails only if the worker has ended, and `receive` then reports how.
        let _ = self.child.stdin.as_mut().map(|stdin| stdin.write_all(line.as_bytes()));
        self.receive(Some(timeout), &|_| {}, on_update)
    }

    /// Waits for a reply, and shows `on_log` whatever else is printed meanwhile.
    pub fn receive(
        &mut self,
        timeout: Option<Duration>,
        on_log: &dyn Fn(&str),
        on_update: &mut dyn FnMut(Update),
    ) -> Result<Reply, NoReply> {
        self.idle = false;
        let start = Instant::now();
        let mut ended_at = None;
        loop {
            interrupt::check().map_err(NoReply::Interrupted)?;
            match self.events.recv_timeout(POLL_INTERVAL) {
                Ok(Event::Reply(Reply::Running(update))) => on_update(update),
                Ok(Event::Reply(reply)) => {
                    self.idle = true;
                    return Ok(reply);
                }
                Ok(Event::Log(line)) => {
                    on_log(&line);
                    self.remember(line);
                }
                Ok(Event::StdoutClosed) => _ = ended_at.get_or_insert_with(Instant::now),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            match ended_at {
                // Something that the worker left behind is holding a pipe open.
                Some(ended_at) if ended_at.elapsed() > EXIT_GRACE => break,
                None if !self.is_running() => ended_at = Some(Instant::now()),
                None if timeout.is_some_and(|timeout| start.elapsed() > timeout) => return Err(NoReply::TimedOut),
                _ => {}
            }
        }
        let exit = self.wait();
        // A scheduler signals every process of a job at once, and the worker may be the first to get it.
        interrupt::check().map_err(NoReply::Interrupted)?;
        Err(NoReply::Ended(exit))
    }

    /// The last lines printed since the latest request.
    pub fn log(&self) -> Vec<&str> {
        self.log.iter().map(String::as_str).collect()
    }

    fn remember(&mut self, line: String) {
        if self.log.len() == LOG_LINES {
            self.log.pop_front();
        }
        self.log.push_back(line);
    }

    /// Waits for the exit for at most [`EXIT_GRACE`].
    fn wait(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        while self.is_running() && start.elapsed() < EXIT_GRACE {
            // A launcher must not block on a full pipe while it ends.
            if self.events.try_recv().is_err() {
                thread::sleep(Duration::from_millis(2));
            }
        }
        self.child.try_wait().ok().flatten()
    }

    fn signal_group(&self, signal: libc::c_int) {
        // SAFETY: `killpg` takes no pointer, and the group is the one that `spawn` made.
        unsafe { libc::killpg(self.child.id() as libc::pid_t, signal) };
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        if !self.idle || self.wait().is_none() {
            self.signal_group(self.stop_signal);
            self.signal_group(libc::SIGCONT);
            self.wait();
        }
        self.signal_group(libc::SIGKILL);
        self.wait();
    }
}

/// Passes on each line of a stream until it closes.
fn forward(stream: impl Read, events: &SyncSender<Event>) {
    let mut stream = BufReader::new(stream);
    let mut bytes = Vec::new();
    while stream.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
        let line = String::from_utf8_lossy(&bytes);
        let reply = line.split_once(REPLY_PREFIX).and_then(|(_, json)| serde_json::from_str(json).ok());
        let _ = match reply {
            Some(reply) => events.send(Event::Reply(reply)),
            None if line.trim().is_empty() => Ok(()),
            None => events.send(Event::Log(line.trim_end().chars().take(LOG_LINE_CHARS).collect())),
        };
        bytes.clear();
    }
}
