//! Facts about this machine, read from `/dev`, `/proc` and `/sys`. Nothing here opens a GPU or loads its driver.

use std::fs;
use std::path::Path;

pub(crate) use sweep_engine::oom_kills;

const NVIDIA_VENDOR_ID: &str = "0x10de";
/// The PCI class of GPUs. NVIDIA's sound and bridge devices have the same vendor but another class.
const DISPLAY_CONTROLLER: &str = "0x03";

/// Whether this process can use an NVIDIA GPU, and if not, why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gpu {
    Present,
    /// There is a GPU on the PCI bus, but NVIDIA's driver is not bound to it.
    WithoutDriver,
    /// The machine has a working GPU, but this container or job was not given access to it.
    OutOfReach,
    /// There is none, or the user has hidden every GPU with `CUDA_VISIBLE_DEVICES`.
    Absent,
}

pub(crate) fn gpu() -> Gpu {
    gpu_under(Path::new("/"), std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())
}

/// Whether `--device auto` means CUDA. A GPU without a driver counts, so that the user is told to install one.
pub(crate) fn has_gpu() -> bool {
    matches!(gpu(), Gpu::Present | Gpu::WithoutDriver)
}

/// `root` is `/` except in tests. `visible_devices` is the value of `CUDA_VISIBLE_DEVICES`.
fn gpu_under(root: &Path, visible_devices: Option<&str>) -> Gpu {
    let found = if has_usable_gpu(root) { Gpu::Present } else { gpu_on_bus(root) };
    match visible_devices.map(str::trim) {
        // Slurm sets this value in a job that was given no GPU.
        Some("NoDevFiles") if found != Gpu::Absent => Gpu::OutOfReach,
        Some("" | "-1") => Gpu::Absent,
        _ => found,
    }
}

fn has_usable_gpu(root: &Path) -> bool {
    let is_gpu_file = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let has_device_file = entries(root, "dev").any(|entry| entry.file_name().to_str().is_some_and(is_gpu_file));

    // The device files are made on first use, so a machine that has just booted may list its GPUs only in /proc.
    // A container that was given no GPU sees that list too, but lacks nvidia-modprobe, which makes the files.
    let driver_lists_a_gpu = entries(root, "proc/driver/nvidia/gpus").next().is_some();
    let can_make_device_file = driver_lists_a_gpu && root.join("usr/bin/nvidia-modprobe").exists();

    let has_wsl_gpu = root.join("dev/dxg").exists() && root.join("usr/lib/wsl/lib/nvidia-smi").exists();
    has_device_file || can_make_device_file || has_wsl_gpu
}

/// Looks on the PCI bus for the reason why this process has no usable GPU. A container sees its host's bus.
fn gpu_on_bus(root: &Path) -> Gpu {
    let mut found = Gpu::Absent;
    for device in entries(root, "sys/bus/pci/devices") {
        let file_starts_with =
            |file, prefix| fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(prefix));
        if file_starts_with("vendor", NVIDIA_VENDOR_ID) && file_starts_with("class", DISPLAY_CONTROLLER) {
            let driver = fs::read_link(device.path().join("driver")).unwrap_or_default();
            match driver.file_name().and_then(|name| name.to_str()) {
                Some("nvidia") => return Gpu::OutOfReach,
                // These drivers reserve the GPU for a virtual machine.
                Some("vfio-pci" | "pci-stub" | "pciback") => {}
                _ => found = Gpu::WithoutDriver,
            }
        }
    }
    found
}

/// The entries of a folder. A folder that cannot be read has none.
fn entries(root: &Path, folder: &str) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(root.join(folder)).into_iter().flatten().flatten()
}

/// The version of NVIDIA's kernel module, if it is loaded.
pub(crate) fn driver_version() -> Option<String> {
    Some(fs::read_to_string("/sys/module/nvidia/version").ok()?.trim().into())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn machine(files: &[(&str, &str)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    /// Each device is its vendor, its class and its driver, if it has one.
    fn bus(devices: &[(&str, &str, &str)]) -> Gpu {
        let root = machine(&[]);
        for (index, (vendor, class, driver)) in devices.iter().enumerate() {
            let folder = root.path().join(format!("sys/bus/pci/devices/0000:0{index}:00.0"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(folder.join("class"), format!("{class}\n")).unwrap();
            if !driver.is_empty() {
                std::os::unix::fs::symlink(format!("../../drivers/{driver}"), folder.join("driver")).unwrap();
            }
        }
        assert_eq!(gpu_under(root.path(), Some("")), Gpu::Absent);
        gpu_under(root.path(), None)
    }

    #[test]
    fn a_gpu_counts_unless_it_is_hidden() {
        let root = machine(&[("dev/nvidia3", "")]);
        let seen = [None, Some("0"), Some(""), Some("-1"), Some("NoDevFiles")].map(|list| gpu_under(root.path(), list));
        assert_eq!(seen, [Gpu::Present, Gpu::Present, Gpu::Absent, Gpu::Absent, Gpu::OutOfReach]);
        assert_eq!(gpu_under(machine(&[]).path(), Some("NoDevFiles")), Gpu::Absent);
    }

    #[test]
    fn a_driver_alone_is_no_gpu() {
        assert!(!has_usable_gpu(machine(&[("dev/nvidiactl", ""), ("dev/nvidia-uvm", ""), ("dev/dxg", "")]).path()));
        assert!(has_usable_gpu(machine(&[("dev/dxg", ""), ("usr/lib/wsl/lib/nvidia-smi", "")]).path()));
    }

    #[test]
    fn the_bus_tells_a_missing_driver_from_a_container_without_the_gpu() {
        assert_eq!(bus(&[("0x10de", "0x030200", "")]), Gpu::WithoutDriver);
        assert_eq!(bus(&[("0x10de", "0x030000", "nouveau")]), Gpu::WithoutDriver);
        assert_eq!(bus(&[("0x10de", "0x030000", ""), ("0x10de", "0x030200", "nvidia")]), Gpu::OutOfReach);
        let others = [("0x1a03", "0x030000", "ast"), ("0x10de", "0x040300", ""), ("0x10de", "0x030200", "vfio-pci")];
        assert_eq!(bus(&others), Gpu::Absent);
    }
}
