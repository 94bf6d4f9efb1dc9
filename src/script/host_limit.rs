//! The most that an emulated trial may take of this machine, and the line of the script that asked for more.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::process_tree;
use crate::host::size::show;

/// On this signal, a process that has the hook writes its Python stacks into a file of the trial's folder.
/// hook/sweep_hook/host_memory.py is the other half.
fn stacks_signal() -> libc::c_int {
    libc::SIGRTMAX() - 1
}
const STACKS_FILE: &str = "stacks";
/// The process goes on taking memory while it is awaited, so the wait is short.
const STACKS_WAIT: Duration = Duration::from_millis(500);
/// Python writes a stack in many small pieces. The file is complete once it has not grown for this long.
const STACKS_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HostLimit {
    /// The value of `--host-memory`.
    Given(u64),
    HalfOfFree(u64),
    /// `--host-memory` allows more than the machine has free.
    AllThatIsFree(u64),
}

impl HostLimit {
    pub fn choose(given_bytes: Option<u64>, free_bytes: u64) -> Self {
        match given_bytes {
            Some(bytes) if bytes <= free_bytes => Self::Given(bytes),
            Some(_) => Self::AllThatIsFree(free_bytes),
            None => Self::HalfOfFree(free_bytes / 2),
        }
    }

    pub fn bytes(self) -> u64 {
        let (Self::Given(bytes) | Self::HalfOfFree(bytes) | Self::AllThatIsFree(bytes)) = self;
        bytes
    }

    /// The message for a trial that took more. `line` is the user's own, as `file:number`.
    pub fn explain(self, line: Option<&str>) -> String {
        let origin = match self {
            Self::Given(_) => "the value of --host-memory",
            Self::HalfOfFree(_) => "half of what is free; --host-memory can allow more",
            Self::AllThatIsFree(_) => "all that is free",
        };
        format!("{} asked the host for more than {}, {origin}", line.unwrap_or("the trial"), show(self.bytes()))
    }
}

/// The innermost of the user's lines at which the process is now. It is `None` if the process does not have the hook.
pub(super) fn current_line(pid: u32, trial_folder: &Path, sweep_folder: &Path) -> Option<String> {
    if !process_tree::signal_busy_thread(pid, stacks_signal()) {
        return None;
    }
    let (start, mut stacks) = (Instant::now(), Vec::new());
    while start.elapsed() < STACKS_WAIT {
        thread::sleep(STACKS_POLL_INTERVAL);
        let earlier = std::mem::replace(&mut stacks, fs::read(trial_folder.join(STACKS_FILE)).ok()?);
        if !stacks.is_empty() && stacks == earlier {
            break;
        }
    }
    users_line(&String::from_utf8_lossy(&stacks), &env::current_dir().unwrap_or_default(), sweep_folder)
}

/// `stacks` is the output of Python's `faulthandler`. It lists the main thread last, and each innermost frame first.
/// A library's thread has no line of the user's, and works for the main thread.
fn users_line(stacks: &str, user_folder: &Path, sweep_folder: &Path) -> Option<String> {
    let current = stacks.split("\n\n").filter(|stack| stack.starts_with("Current thread"));
    let main = stacks.trim_end().rsplit("\n\n").take(1);
    current.chain(main).flat_map(str::lines).find_map(|frame| {
        let (file, rest) = frame.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let number: u32 = rest.split(' ').next()?.parse().ok()?;
        let path = PathBuf::from(unescape(file));
        let is_users = !file.starts_with('<') && !path.starts_with(sweep_folder) && !is_installed(&path);
        is_users.then(|| format!("{}:{number}", path.strip_prefix(user_folder).unwrap_or(&path).display()))
    })
}

/// Whether the file belongs to a package or to Python itself.
fn is_installed(path: &Path) -> bool {
    let path = path.to_string_lossy();
    ["/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3"].iter().any(|part| path.contains(part))
}

/// `faulthandler` writes each character outside ASCII as `\xHH`, `\uHHHH` or `\UHHHHHHHH`.
fn unescape(text: &str) -> String {
    let decode = |part: &str| {
        let digits = [('x', 2), ('u', 4), ('U', 8)].into_iter().find(|(letter, _)| part.starts_with(*letter))?.1;
        let character = char::from_u32(u32::from_str_radix(part.get(1..=digits)?, 16).ok()?)?;
        Some(format!("{character}{}", &part[digits + 1..]))
    };
    let mut parts = text.split('\\');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |whole, part| whole + &decode(part).unwrap_or_else(|| format!("\\{part}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_half_of_what_is_free_unless_it_is_given_and_never_more_than_is_free() {
        assert_eq!([None, Some(70), Some(200)].map(|given| HostLimit::choose(given, 100).bytes()), [50, 70, 100]);
    }

    #[test]
    fn the_line_is_that_of_the_busy_thread_or_else_of_the_main_one() {
        let line_with = |busy_file: &str| {
            let stacks = format!(
                "Thread 0x3 (most recent call first):\n  File \"/run/idle.py\", line 1 in wait\n\n\
                 Current thread 0x2 (most recent call first):\n  File \"{busy_file}\", line 2 in load\n\n\
                 Thread 0x1 (most recent call first):\n  File \"/tmp/sweep/hook/tracker.py\", line 3 in run\n  \
                 File \"<string>\", line 4 in __init__\n  File \"/run/train.py\", line 5 in <module>\n"
            );
            users_line(&stacks, Path::new("/run"), Path::new("/tmp/sweep")).unwrap()
        };
        assert_eq!(line_with("/run/donn\\xe9es/\\u6570.py"), "données/数.py:2");
        assert_eq!(line_with("/run/.venv/lib/python3.12/site-packages/torch/serialization.py"), "train.py:5");
        assert_eq!(line_with("/usr/lib/python3.12/threading.py"), "train.py:5");
    }
}
