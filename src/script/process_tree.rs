//! A command and every process that it starts, whatever process group or session those move to.
//!
//! The worker adopts orphans and has no other children but the templates, so the command's processes are all the rest
//! of its descendants.

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// How long to wait for the processes to stop. One that runs as another user never does.
const SIGSTOP_WAIT: Duration = Duration::from_secs(2);
/// How long to wait after SIGKILL. A process that is releasing GPU memory takes a while to go, and the next trial must
/// not start before it has.
const SIGKILL_WAIT: Duration = Duration::from_secs(60);

/// Dropping it stops every process of the command, and then kills them all. No signal handler runs, and no process sees
/// another die, so neither a script nor its wrapper gets to publish or delete anything on its way out.
pub(super) struct ProcessTree {
    root_pid: u32,
    /// Of the worker's children that have ended, by process id.
    wait_statuses: HashMap<u32, i32>,
    /// The sessions of the templates, whose processes are not the command's.
    pub template_sessions: Vec<u32>,
    /// The highest resident memory of a process that has ended.
    pub ended_peak_bytes: u64,
}

impl ProcessTree {
    pub fn spawn(command: Command, template_sessions: Vec<u32>) -> io::Result<Self> {
        let root_pid = spawn_in_session(command)?;
        Ok(Self { root_pid, wait_statuses: HashMap::new(), template_sessions, ended_peak_bytes: 0 })
    }

    /// The command's wait status, once it has ended. If a fork has taken its place, `fork_pid` names that.
    pub fn wait_status(&self, fork_pid: Option<u32>) -> Option<i32> {
        self.wait_statuses.get(&fork_pid.unwrap_or(self.root_pid)).copied()
    }

    /// The ids of the command's processes. Parents come before their children.
    pub fn processes(&self) -> Vec<u32> {
        descendants(&self.template_sessions)
    }

    /// Stops parents before their children, since a parent is told when its child stops.
    fn stop_all(&self) {
        let start = Instant::now();
        let mut previous = Vec::new();
        while start.elapsed() < SIGSTOP_WAIT {
            // A process may fork just before it stops, so the list counts only if it was made after all had stopped.
            let had_stopped = previous.iter().all(|&pid| has_stopped(pid));
            let processes = self.processes();
            if had_stopped && processes.iter().all(|pid| previous.contains(pid)) {
                return;
            }
            processes.iter().for_each(|&pid| send_signal(pid, libc::SIGSTOP));
            previous = processes;
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Kills children before their parents, since the kernel wakes a stopped process group that has lost its parent.
    fn kill_all(&mut self) {
        let start = Instant::now();
        while self.has_processes() && start.elapsed() < SIGKILL_WAIT {
            self.processes().into_iter().rev().for_each(|pid| send_signal(pid, libc::SIGKILL));
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn has_processes(&mut self) -> bool {
        let has_children = self.reap();
        has_children && (self.template_sessions.is_empty() || !self.processes().is_empty())
    }

    /// Collects the worker's children that have ended, and returns whether any is still running.
    pub fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: zero is a valid `rusage`.
            let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
            // SAFETY: both pointers are to locals.
            let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage) };
            if pid <= 0 {
                // 0 means that children are running, and -1 that there are none.
                return pid == 0;
            }
            self.wait_statuses.entry(pid as u32).or_insert(status);
            if !self.template_sessions.contains(&(pid as u32)) {
                self.ended_peak_bytes = self.ended_peak_bytes.max(usage.ru_maxrss as u64 * 1024);
            }
        }
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.stop_all();
        self.kill_all();
    }
}

/// The ids of the worker's descendants, less those in these sessions. Parents come before their children.
pub(super) fn descendants(left_out_sessions: &[u32]) -> Vec<u32> {
    let mut unvisited = all_processes();
    unvisited.retain(|process| !left_out_sessions.contains(&process.session));

    // A breadth-first search from the worker, which is left out of the result.
    let mut found = vec![process::id()];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(unvisited.extract_if(.., |process| process.parent == parent).map(|process| process.pid));
        next += 1;
    }
    found.split_off(1)
}

fn send_signal(pid: u32, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

/// Sends the signal to a thread of the process that is running, or else to its main thread. Returns false, and sends
/// nothing, if the process has no handler for it.
pub(super) fn signal_busy_thread(pid: u32, signal: libc::c_int) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let handled = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    if handled.is_none_or(|signals| signals & (1 << (signal - 1)) == 0) {
        return false;
    }
    // The main thread is listed first.
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let busy = threads.find(|thread| read_stat(&thread.path()).is_some_and(|stat| stat.starts_with(['R', 'D'])));
    let thread: u32 = busy.and_then(|thread| thread.file_name().to_str()?.parse().ok()).unwrap_or(pid);
    // SAFETY: `tgkill` takes no pointer.
    unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, signal) == 0 }
}

/// Whether no thread of a process that was sent SIGSTOP can run any more of its code.
fn has_stopped(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    // A thread in state D, such as the parent of a `vfork`, stops as it leaves the kernel.
    threads.filter_map(|thread| read_stat(&thread.path())).all(|stat| !stat.starts_with(['R', 'S']))
}

/// Whether the process exists and has not exited.
pub(super) fn is_running(pid: u32) -> bool {
    read_stat(Path::new(&format!("/proc/{pid}"))).is_some_and(|stat| !stat.starts_with(['Z', 'X']))
}

/// Starts a command that is killed if the worker dies. Returns its process id, which is also that of its session.
pub(super) fn spawn_in_session(mut command: Command) -> io::Result<u32> {
    adopt_orphans(true);
    // SAFETY: these calls take no pointer, and are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // A new session has no terminal, so a prompt fails instead of stopping the trial.
            libc::setsid();
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        });
    }
    Ok(command.spawn()?.id())
}

/// Kills the processes of a session that [`spawn_in_session`] started, and waits until they have gone.
pub(super) fn kill_session(session: u32) {
    // Once a session has ended, its id may be given to another, whose processes are not children of the worker.
    let is_ours = |process: &Process| process.session == session && process.parent == process::id();
    let start = Instant::now();
    // Each round makes the worker the parent of the next generation.
    while start.elapsed() < SIGKILL_WAIT
        && let Some(child) = all_processes().into_iter().find(is_ours)
    {
        // SAFETY: the process is a child of this one, and `waitpid` accepts a null pointer.
        unsafe {
            libc::kill(child.pid as libc::pid_t, libc::SIGKILL);
            libc::waitpid(child.pid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG);
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Whether the process with this id, or each process of the group with the negative of it, descends from the worker.
pub(super) fn all_descend_from_worker(target: libc::c_int) -> bool {
    let descends = |pid: u32| {
        let mut line = std::iter::successors(read_process(pid), |process| read_process(process.parent)).peekable();
        line.peek().is_none() || line.any(|process| process.parent == process::id())
    };
    match u32::try_from(target) {
        Ok(pid) => descends(pid),
        Err(_) => {
            let mut members = all_processes().into_iter().filter(|process| process.group == target.unsigned_abs());
            members.all(|process| descends(process.pid))
        }
    }
}

/// Sets whether a descendant whose parent exits becomes the worker's child.
pub(super) fn adopt_orphans(adopts: bool) {
    // SAFETY: this `prctl` takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, libc::c_ulong::from(adopts));
    }
}

struct Process {
    pid: u32,
    parent: u32,
    group: u32,
    session: u32,
}

/// The ids of all processes of this machine.
pub(super) fn all_pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn all_processes() -> Vec<Process> {
    all_pids().filter_map(read_process).collect()
}

fn read_process(pid: u32) -> Option<Process> {
    let stat = read_stat(Path::new(&format!("/proc/{pid}")))?;
    let field = |index| stat.split(' ').nth(index)?.parse().ok();
    Some(Process { pid, parent: field(1)?, group: field(2)?, session: field(3)? })
}

/// The fields `STATE PARENT GROUP SESSION ...` of the process or thread that has this folder in /proc.
fn read_stat(folder: &Path) -> Option<String> {
    let stat = fs::read(folder.join("stat")).ok()?;
    // The line starts with `PID (NAME) `, and the name may itself hold spaces and brackets.
    Some(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.to_owned())
}
