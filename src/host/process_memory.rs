//! A process's memory on the host, as /proc shows it.

use std::fs;

/// The most that the process has had resident.
pub(crate) fn peak_resident_bytes(pid: u32) -> Option<u64> {
    // Some sandboxes keep no peak.
    largest_field(pid, "status", &["VmHWM:", "VmRSS:"])
}

/// What is resident now, with each shared page counted in full.
pub(crate) fn resident_bytes(pid: u32) -> Option<u64> {
    largest_field(pid, "status", &["VmRSS:"])
}

/// Makes [`peak_resident_bytes`] of this process start again from what is resident now. False if the kernel refuses.
pub(crate) fn reset_own_peak() -> bool {
    const RESET_PEAK: &str = "5";
    fs::write("/proc/self/clear_refs", RESET_PEAK).is_ok()
}

/// What is resident now, with each shared page divided among the processes that share it.
pub(crate) fn proportional_bytes(pid: u32) -> Option<u64> {
    largest_field(pid, "smaps_rollup", &["Pss:"])
}

fn largest_field(pid: u32, file: &str, fields: &[&str]) -> Option<u64> {
    let contents = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let kib_in = |line: &str| {
        let value = fields.iter().find_map(|field| line.strip_prefix(field))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    String::from_utf8_lossy(&contents).lines().filter_map(kib_in).max().map(|kib| kib * 1024)
}
