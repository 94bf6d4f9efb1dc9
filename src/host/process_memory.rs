//! A process's memory on the host, as /proc shows it.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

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

/// The shared memory that these processes hold open and have not mapped, as a loader's workers do their queued batches.
pub(crate) fn unmapped_shared_bytes(pids: &[u32]) -> u64 {
    let descriptors = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    let is_shared = |path: &std::path::PathBuf| fs::read_link(path).is_ok_and(|file| file.starts_with("/dev/shm"));
    let files = descriptors.map(|entry| entry.path()).filter(is_shared).flat_map(fs::metadata);
    let mut bytes_by_inode: HashMap<_, _> = files.map(|file| (file.ino().to_string(), file.blocks() * 512)).collect();
    let holders = if bytes_by_inode.is_empty() { &[] } else { pids };
    for mappings in holders.iter().flat_map(|pid| fs::read(format!("/proc/{pid}/maps"))) {
        for line in String::from_utf8_lossy(&mappings).lines().filter(|line| line.contains("/dev/shm/")) {
            bytes_by_inode.remove(line.split_whitespace().nth(4).unwrap_or_default());
        }
    }
    bytes_by_inode.values().sum()
}

fn largest_field(pid: u32, file: &str, fields: &[&str]) -> Option<u64> {
    let contents = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let kib_in = |line: &str| {
        let value = fields.iter().find_map(|field| line.strip_prefix(field))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    String::from_utf8_lossy(&contents).lines().filter_map(kib_in).max().map(|kib| kib * 1024)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn shared_memory_that_two_processes_only_hold_open_counts_once() {
        let mut batch = tempfile::tempfile_in("/dev/shm").unwrap();
        batch.write_all(&[1; 1 << 20]).unwrap();
        let holder = || Command::new("cat").stdin(Stdio::piped()).stdout(batch.try_clone().unwrap()).spawn().unwrap();
        let mut holders = [holder(), holder()];
        assert_eq!(unmapped_shared_bytes(&holders.each_ref().map(|it| it.id())), 1 << 20);
        holders.iter_mut().for_each(|it| assert!(it.wait().unwrap().success()));
    }
}
