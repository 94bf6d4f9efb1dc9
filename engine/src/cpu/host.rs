//! The host's processor, and the memory that this process may use.

use std::fs;
use std::path::Path;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::error::{Error, Result};
use crate::hardware::HardwareInfo;

pub(crate) fn describe_host() -> Result<HardwareInfo> {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
    let system =
        system.map_err(|error| Error::Unavailable(format!("cannot read how much memory this host has: {error}")))?;
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    let threads = rayon::current_num_threads();
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = group_limits(Path::new("/sys/fs/cgroup"), &membership);
    Ok(HardwareInfo {
        name: format!("{}, {threads} thread{}", brand.unwrap_or("CPU"), if threads == 1 { "" } else { "s" }),
        capacity_bytes: limits.iter().map(|limit| limit.total).fold(system.total_memory(), u64::min),
        free_bytes: limits.iter().map(|limit| limit.free).fold(system.available_memory(), u64::min),
        compute_capability: None,
    })
}

/// The memory that this process holds, less mapped files and what malloc merely keeps at hand.
pub(crate) fn resident_bytes() -> Option<u64> {
    // SAFETY: it gives back only memory that is free.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0)
    };
    resident_in(&fs::read_to_string("/proc/self/status").ok()?)
}

fn resident_in(status: &str) -> Option<u64> {
    let field = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
    };
    // Pinned memory counts as shared. Some sandboxes give only the total.
    let rest = ["RssShmem:", "VmSwap:"].into_iter().filter_map(field);
    field("RssAnon:").map(|anonymous| rest.fold(anonymous, u64::saturating_add)).or_else(|| field("VmRSS:"))
}

#[derive(Debug, PartialEq, Eq)]
struct Limit {
    total: u64,
    free: u64,
}

/// The limits of our control group and of each one above it: Slurm limits the job, and runs us two levels below.
fn group_limits(root: &Path, membership: &str) -> Vec<Limit> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (mount, files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), ["memory.max", "memory.current", "inactive_file"], group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"], group)
            }
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(groups.filter_map(|group| read_limit(&mount.join(group), files)));
    }
    limits
}

fn read_limit(folder: &Path, [limit, usage, cache]: [&str; 3]) -> Option<Limit> {
    let number = |file: &str| fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
    let (total, used) = (number(limit)?, number(usage)?);
    let statistics = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let reclaimable = statistics.lines().find_map(|line| line.strip_prefix(cache)?.trim().parse().ok());
    Some(Limit { total, free: total.saturating_sub(used.saturating_sub(reclaimable.unwrap_or(0))) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits_of(files: &[(&str, &str)], membership: &str) -> Vec<Limit> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        group_limits(root.path(), membership)
    }

    #[test]
    fn resident_memory_counts_what_is_shared_or_swapped_but_no_files() {
        let status = "VmRSS:\t 111 kB\nRssAnon:\t 1 kB\nRssFile:\t 100 kB\nRssShmem:\t 10 kB\nVmSwap:\t 1000 kB\n";
        assert_eq!(resident_in(status), Some(1011 * 1024));
        assert_eq!(resident_in("VmRSS:\t 7 kB\n"), Some(7 * 1024));
        assert_eq!(resident_in("Name:\tsweep\n"), None);
    }

    #[test]
    fn a_limit_above_our_own_group_counts_and_file_cache_is_free() {
        let files = [
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "10\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "400\n"),
            ("job/memory.stat", "anon 250\ninactive_file 150\n"),
        ];
        assert_eq!(limits_of(&files, "0::/job/step\n"), [Limit { total: 1000, free: 750 }]);
    }

    #[test]
    fn the_first_version_of_control_groups_is_read_too() {
        let files = [("memory/job/memory.limit_in_bytes", "800"), ("memory/job/memory.usage_in_bytes", "300")];
        assert_eq!(limits_of(&files, "5:cpu:/other\n4:memory:/job\n"), [Limit { total: 800, free: 500 }]);
    }
}
