//! The host's processor, and the memory that this process may use.

use std::fs;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::{cgroup, threads};
use crate::error::{Error, Result};
use crate::hardware::HardwareInfo;

pub(crate) fn describe_host() -> Result<HardwareInfo> {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
    let system =
        system.map_err(|error| Error::Unavailable(format!("cannot read how much memory this host has: {error}")))?;
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    let threads = threads::count();
    let limits = cgroup::memory_limits();
    Ok(HardwareInfo {
        name: format!("{}, {threads} thread{}", brand.unwrap_or("CPU"), if threads == 1 { "" } else { "s" }),
        capacity_bytes: limits.iter().map(|limit| limit.total_bytes).fold(system.total_memory(), u64::min),
        free_bytes: limits.iter().map(|limit| limit.free_bytes).fold(system.available_memory(), u64::min),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resident_memory_counts_what_is_shared_or_swapped_but_no_files() {
        let status = "VmRSS:\t 111 kB\nRssAnon:\t 1 kB\nRssFile:\t 100 kB\nRssShmem:\t 10 kB\nVmSwap:\t 1000 kB\n";
        assert_eq!(resident_in(status), Some(1011 * 1024));
        assert_eq!(resident_in("VmRSS:\t 7 kB\n"), Some(7 * 1024));
        assert_eq!(resident_in("Name:\tsweep\n"), None);
    }
}
