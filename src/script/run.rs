//! What the worker saw of one run of a command, and which error ended it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::events::HookReport;
use super::failure::{Cause, last_error};
use super::log::visible_lines;
use super::protection_request::ProtectionOutcome;
use crate::trial::Status;
use crate::trial::death;

/// A signal is explained only by what was printed just before it.
const LINES_BEFORE_A_SIGNAL: usize = 4;

/// What came of a request to run a trial. Unless it ran, the parent asks again.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Attempt {
    Ran(Box<Run>),
    /// Another sweep's trial is changing the working folder under undo.
    FolderInUse,
    /// The script changed a folder or file of another owner or group, of which the next attempt's overlay has a copy.
    OverlayExtended,
    /// The trial may have failed only because it was forked, and the next attempt avoids that.
    ForkInDoubt,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub end: End,
    pub hook_report: HookReport,
    /// The peak of resident memory, or of what NVML showed.
    pub sampled_bytes: Option<u64>,
    /// The peak on the host, of all processes together.
    pub host_bytes: Option<u64>,
    /// Whether other processes took or freed GPU memory meanwhile.
    pub others_changed_gpu: bool,
    /// Whether the cgroup's count of kills for memory rose meanwhile.
    pub kernel_killed: bool,
    /// stdout and stderr together, less the middle if they are long.
    pub log: String,
    pub protection: ProtectionOutcome,
}

/// Why a run is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum End {
    /// Every rank has taken its steps.
    Stepped,
    /// The command ended by itself, with this wait status.
    Exited(i32),
    /// The command runs no framework, and is still running after `--watch`.
    Outlived,
    TimedOut,
    OverCap,
    /// The ranks together were about to exhaust the host.
    HostFull,
    /// The hook or the worker found a failure, and the command did not exit.
    Failed,
}

impl Run {
    pub fn lines(&self) -> Vec<String> {
        visible_lines(&self.log).collect()
    }

    /// What the hook reported, or else why the command ended by itself before it had taken its steps.
    pub fn error(&self) -> Option<(Cause, String)> {
        self.hook_report.failure.clone().or_else(|| self.exit_error())
    }

    /// For a run that has taken its first steps. What then ends a rehearsal is no failure of those.
    pub(super) fn with_later_error_set_aside(mut self, timeout: Duration) -> Self {
        let error = match self.end {
            End::TimedOut => Some(death::timed_out(timeout).1),
            _ => self.error().map(|(_, text)| text),
        };
        if let Some(rehearsal) = &mut self.hook_report.rehearsal {
            rehearsal.has_raised = rehearsal.error.is_none() && error.is_some() && matches!(self.end, End::Exited(_));
            rehearsal.error = rehearsal.error.take().or(error);
            (self.hook_report.failure, self.end) = (None, End::Stepped);
        }
        self
    }

    fn exit_error(&self) -> Option<(Cause, String)> {
        let End::Exited(raw) = self.end else { return None };
        let lines = self.lines();
        let exit = ExitStatus::from_raw(raw);
        let known_error = |lines| last_error(lines).filter(|(cause, _)| *cause != Cause::Other);
        if exit.success() {
            // A script that never stepped may have caught its error and printed it.
            let never_stepped = self.hook_report.framework.is_some() && self.hook_report.largest.is_none();
            return known_error(&lines).filter(|_| never_stepped);
        }
        let (status, how_it_ended) = death::explain("the command", Some(exit), &[], self.kernel_killed);
        if status == Status::HostOom {
            return Some((Cause::KilledForMemory, how_it_ended));
        }
        if let Some(signal) = death::signal_of(exit) {
            let last_lines = &lines[lines.len().saturating_sub(LINES_BEFORE_A_SIGNAL)..];
            let explains_signal = |cause: Cause| signal == libc::SIGABRT || cause == Cause::KilledForMemory;
            let error = known_error(last_lines).filter(|(cause, _)| explains_signal(*cause));
            return Some(error.unwrap_or((Cause::Other, how_it_ended)));
        }
        Some(match last_error(&lines) {
            // It was a rank or a loader's worker that was killed.
            Some((_, text)) if self.kernel_killed && (text.contains("SIGKILL") || text.contains("Killed")) => {
                (Cause::KilledForMemory, text)
            }
            Some(error) => error,
            None => (Cause::Other, how_it_ended),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status_on_a_gpu(wait_status: i32, log: &str, kernel_killed: bool) -> Status {
        let (end, hook_report) = (End::Exited(wait_status), HookReport::default());
        let protection = ProtectionOutcome::default();
        let run = Run {
            end,
            hook_report,
            sampled_bytes: None,
            host_bytes: None,
            others_changed_gpu: false,
            kernel_killed,
            log: log.into(),
            protection,
        };
        run.error().map_or(Status::Ok, |(cause, _)| cause.status(true))
    }

    #[test]
    fn every_known_failure_gets_its_status_on_a_gpu() {
        let cases: Vec<Value> = serde_json::from_str(include_str!("../../tests/cases/failures.json")).unwrap();
        for case in cases {
            let wait_status = case["signal"].as_i64().or(case["exit"].as_i64().map(|code| code << 8)).unwrap();
            let status = status_on_a_gpu(wait_status as i32, case["stderr"].as_str().unwrap(), false);
            assert_eq!(json!(status), case["status"], "{}", case["name"]);
        }
    }

    #[test]
    fn a_kill_of_the_command_or_of_a_rank_is_for_memory_only_if_the_cgroup_says_so() {
        let rank = "ChildFailedError:\n  traceback : Signal 9 (SIGKILL) received by PID 5";
        for (wait_status, log) in [(libc::SIGKILL, ""), (1 << 8, rank)] {
            assert_eq!(status_on_a_gpu(wait_status, log, true), Status::HostOom);
            assert_eq!(status_on_a_gpu(wait_status, log, false), Status::Error);
        }
    }
}
