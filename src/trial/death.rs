//! Why a worker or a user's command ended before its time.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::trial::Status;

/// How much of its last output the message of a failed trial keeps.
pub(crate) const LOG_LINES: usize = 20;
pub(crate) const LOG_LINE_CHARS: usize = 500;

/// The status and message of a trial whose process ended with `exit`, after printing `log`. The message calls it `who`.
///
/// `kernel_killed` says that the cgroup's count of kills for memory rose meanwhile.
pub(crate) fn explain(who: &str, exit: Option<ExitStatus>, log: &[&str], kernel_killed: bool) -> (Status, String) {
    let Some(exit) = exit else { return (Status::Error, format!("{who} closed its output")) };
    let signal = signal_of(exit);
    let how = match signal {
        Some(signal) => format!("was killed by {}", signal_name(signal).map_or(format!("signal {signal}"), Into::into)),
        None => format!("exited with status {}", exit.code().unwrap_or_default()),
    };
    let says = |test: fn(&str) -> bool| log.iter().any(|line| test(line));
    let out_of_memory = (signal == Some(libc::SIGKILL) && kernel_killed)
        || (signal == Some(libc::SIGABRT) && says(|line| line.starts_with("memory allocation of")))
        || says(|line| line.starts_with("srun: error:") && line.ends_with("Out Of Memory"));
    if out_of_memory {
        (Status::HostOom, format!("the host ran out of memory, and {who} {how}"))
    } else {
        (Status::Error, format!("{who} {how}"))
    }
}

/// Shells and srun report their child's signal as 128 plus its number.
pub(crate) fn signal_of(exit: ExitStatus) -> Option<libc::c_int> {
    let relayed = exit.code().and_then(|code| code.checked_sub(128)).filter(|&signal| signal_name(signal).is_some());
    exit.signal().or(relayed)
}

pub(crate) fn timed_out(timeout: Duration) -> (Status, String) {
    (Status::Timeout, format!("not finished after {} s; raise --timeout to wait longer", timeout.as_secs_f64()))
}

fn signal_name(signal: libc::c_int) -> Option<&'static str> {
    Some(match signal {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGTERM => "SIGTERM",
        libc::SIGXCPU => "SIGXCPU",
        libc::SIGXFSZ => "SIGXFSZ",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn killed(signal: libc::c_int) -> Option<ExitStatus> {
        Some(ExitStatus::from_raw(signal))
    }

    fn exited(code: i32) -> Option<ExitStatus> {
        Some(ExitStatus::from_raw(code << 8))
    }

    #[test]
    fn a_kill_is_for_memory_only_if_the_cgroup_says_so() {
        assert_eq!(
            explain("the worker", killed(libc::SIGKILL), &[], false),
            (Status::Error, "the worker was killed by SIGKILL".into())
        );
        assert_eq!(explain("the worker", killed(libc::SIGKILL), &[], true).0, Status::HostOom);
        assert_eq!(explain("the worker", killed(libc::SIGSEGV), &[], true).0, Status::Error);
    }

    #[test]
    fn a_failed_allocation_and_slurms_verdict_are_the_hosts_memory() {
        assert_eq!(
            explain("the worker", killed(libc::SIGABRT), &["memory allocation of 8 bytes failed"], false).0,
            Status::HostOom
        );
        assert_eq!(
            explain("the worker", exited(1), &["srun: error: node1: task 0: Out Of Memory"], false).0,
            Status::HostOom
        );
    }

    #[test]
    fn a_launchers_status_is_read_as_its_childs_signal() {
        assert_eq!(explain("the worker", exited(139), &[], false).1, "the worker was killed by SIGSEGV");
        assert_eq!(explain("the worker", exited(255), &[], false).1, "the worker exited with status 255");
    }
}
