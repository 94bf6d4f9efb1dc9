//! Decides when a trial of a command is over, and why.

use std::time::Duration;

use super::End;

/// How long the processes that have taken their steps wait for a rank that has exited or has never stepped. A launcher
/// needs some of this time to report a rank that has crashed.
const ABSENT_RANK_WAIT: Duration = Duration::from_secs(30);
/// How long a script that is profiled may stay above its cap, so that the hook can record what was alive.
const OVER_CAP_GRACE: Duration = Duration::from_secs(30);

/// What is known of a running trial at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    /// The command's wait status, once it has ended.
    pub wait_status: Option<i32>,
    pub is_past_timeout: bool,
    /// The command has run for the plan's `watch` time, and has not begun to import a framework.
    pub has_outlived_watch: bool,
    /// How long ago the memory went above the cap.
    pub over_cap_for: Option<Duration>,
    /// The peak is below what the device can give.
    pub fits_device: bool,
    /// The processes together have taken the host's free memory.
    pub is_host_full: bool,
    /// The hook is recording a profile.
    pub is_profiling: bool,
    /// The hook has stopped recording, and is writing what it recorded.
    pub is_writing_profile: bool,
    pub all_stepped: bool,
    /// For how long a process has had all its steps while no other one was part of the way through its own.
    pub none_stepping_for: Option<Duration>,
    /// The hook has reported a failure.
    pub has_failed: bool,
}

/// Whether a script that is above its cap may run on, so that the hook notices it too and saves its profile.
fn over_cap_grace(progress: &Progress) -> bool {
    let is_within_grace = progress.over_cap_for.is_some_and(|time| time < OVER_CAP_GRACE);
    is_within_grace && progress.is_profiling && progress.fits_device
}

/// Why the trial is over, or `None` if it goes on.
pub(super) fn end_of_trial(progress: &Progress) -> Option<End> {
    let has_exited = progress.wait_status.is_some();
    let profile_is_coming = over_cap_grace(progress) || progress.is_writing_profile;
    let can_wait = !has_exited && !progress.is_past_timeout && !progress.is_host_full;
    if profile_is_coming && can_wait {
        return None;
    }

    if progress.over_cap_for.is_some() {
        return Some(End::OverCap);
    }
    if progress.is_host_full {
        return Some(End::HostFull);
    }
    if progress.all_stepped {
        return Some(End::Stepped);
    }
    if let Some(status) = progress.wait_status {
        return Some(End::Exited(status));
    }
    if progress.has_failed {
        return Some(End::Failed);
    }
    if progress.none_stepping_for.is_some_and(|time| time > ABSENT_RANK_WAIT) {
        return Some(End::Stepped);
    }
    if progress.has_outlived_watch {
        return Some(End::Outlived);
    }
    progress.is_past_timeout.then_some(End::TimedOut)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Option<Duration> {
        Some(Duration::from_secs(count))
    }

    #[test]
    fn a_running_command_goes_on_until_it_exits_or_its_time_is_up() {
        let running = Progress::default();
        assert_eq!(end_of_trial(&running), None);
        assert_eq!(end_of_trial(&Progress { wait_status: Some(256), ..running }), Some(End::Exited(256)));
        assert_eq!(end_of_trial(&Progress { is_past_timeout: true, ..running }), Some(End::TimedOut));
        assert_eq!(end_of_trial(&Progress { has_outlived_watch: true, ..running }), Some(End::Outlived));
        assert_eq!(end_of_trial(&Progress { is_host_full: true, ..running }), Some(End::HostFull));
    }

    #[test]
    fn the_last_step_ends_a_trial_at_once() {
        let stepped = Progress { all_stepped: true, ..Progress::default() };
        assert_eq!(end_of_trial(&stepped), Some(End::Stepped));
        assert_eq!(end_of_trial(&Progress { is_past_timeout: true, ..stepped }), Some(End::Stepped));
        assert_eq!(end_of_trial(&Progress { wait_status: Some(256), ..stepped }), Some(End::Stepped));
        assert_eq!(end_of_trial(&Progress { over_cap_for: seconds(0), ..stepped }), Some(End::OverCap));
    }

    #[test]
    fn a_failure_ends_a_trial_at_once_unless_a_profile_is_being_written() {
        let failed = Progress { has_failed: true, ..Progress::default() };
        assert_eq!(end_of_trial(&failed), Some(End::Failed));
        assert_eq!(end_of_trial(&Progress { is_writing_profile: true, ..failed }), None);
    }

    #[test]
    fn an_absent_rank_is_awaited_for_a_while_in_which_its_launcher_can_fail() {
        let waiting = Progress { none_stepping_for: seconds(29), ..Progress::default() };
        assert_eq!(end_of_trial(&waiting), None);
        assert_eq!(end_of_trial(&Progress { wait_status: Some(256), ..waiting }), Some(End::Exited(256)));
        assert_eq!(end_of_trial(&Progress { none_stepping_for: seconds(31), ..waiting }), Some(End::Stepped));
    }

    #[test]
    fn only_a_profile_that_fits_the_device_may_stay_above_its_cap_for_a_while() {
        let over = Progress { over_cap_for: seconds(29), is_profiling: true, fits_device: true, ..Progress::default() };
        assert!(over_cap_grace(&over));
        assert_eq!(end_of_trial(&over), None);
        assert_eq!(end_of_trial(&Progress { is_profiling: false, is_writing_profile: true, ..over }), None);
        for progress in [
            Progress { over_cap_for: seconds(30), ..over },
            Progress { is_profiling: false, ..over },
            Progress { fits_device: false, ..over },
            Progress { is_host_full: true, ..over },
            Progress { is_past_timeout: true, ..over },
            Progress { wait_status: Some(0), ..over },
        ] {
            assert_eq!(end_of_trial(&progress), Some(End::OverCap), "{progress:?}");
        }
    }
}
