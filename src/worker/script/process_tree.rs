//! A command and every process that it starts, whatever process group or session those move to.
//!
//! The worker adopts orphans and has no other children but the templates, so the command's processes are all the rest
//! of its descendants.

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// How long the processes have to exit after SIGTERM.
const SIGTERM_GRACE: Duration = Duration::from_secs(2);
/// How long to wait after SIGKILL. A process that is releasing GPU memory takes a while to go, and the next trial must
/// not start before it has.
const SIGKILL_WAIT: Duration = Duration::from_secs(60);

/// Dropping it kills every process of the command.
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
        let mut unvisited = all_processes();
        unvisited.retain(|process| !self.template_sessions.contains(&process.session));

        // A breadth-first search from the worker, which is left out of the result.
        let mut found = vec![process::id()];
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            found.extend(unvisited.extract_if(.., |process| process.parent == parent).map(|process| process.pid));
            next += 1;
        }
        found.split_off(1)
    }

    /// Asks every process to exit, and gives them a moment to do so.
    pub fn terminate(&mut self) {
        self.signal_all(libc::SIGTERM);
        // A stopped process acts on SIGTERM only once it runs again.
        self.signal_all(libc::SIGCONT);
        self.wait_until_empty(SIGTERM_GRACE, None);
    }

    fn signal_all(&self, signal: libc::c_int) {
        for pid in self.processes() {
            // SAFETY: `kill` takes no pointer, and the process descends from this one.
            unsafe { libc::kill(pid as libc::pid_t, signal) };
        }
    }

    /// Sends `signal` again and again while it waits, since a process may fork just before the signal reaches it.
    fn wait_until_empty(&mut self, timeout: Duration, signal: Option<libc::c_int>) {
        let start = Instant::now();
        while self.has_processes() && start.elapsed() < timeout {
            if let Some(signal) = signal {
                self.signal_all(signal);
            }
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
        self.wait_until_empty(SIGKILL_WAIT, Some(libc::SIGKILL));
    }
}

/// Starts a command that is killed if the worker dies. Returns its process id, which is also that of its session.
pub(super) fn spawn_in_session(mut command: Command) -> io::Result<u32> {
    adopt_orphans(true);
    // SAFETY: these calls take no pointer, and are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // A new session has no terminal, so a prompt fails instead of stopping the trial.
            libc::setsid();
            #[cfg(target_os = "linux")]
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
#[cfg_attr(not(target_os = "linux"), allow(unused_variables, reason = "only Linux can do it"))]
pub(super) fn adopt_orphans(adopts: bool) {
    // SAFETY: this `prctl` takes no pointer.
    #[cfg(target_os = "linux")]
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

fn all_processes() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| read_process(entry.file_name().to_str()?.parse().ok()?)).collect()
}

fn read_process(pid: u32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The line reads `PID (NAME) STATE PARENT GROUP SESSION ...`, and the name may itself hold spaces and brackets.
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(") ")?;
    let field = |index| after_name.split(' ').nth(index)?.parse().ok();
    Some(Process { pid, parent: field(1)?, group: field(2)?, session: field(3)? })
}
