//! The emulator's library, and the environment that runs a command on an emulated GPU.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::host::output;
use crate::host::overhead::Communication;
use crate::trial::{GuessEnd, GuessKey};

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/emulator.so"));

const DRIVER_NAME: &str = "libcuda.so.1";
/// The other names under which programs open the driver and NVML, or link to them.
const OTHER_NAMES: [&str; 3] = ["libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];

/// Compilers keep what they timed in these caches. The emulator's times are made up, and must not reach a real run.
const CACHE_VARIABLES: [&str; 3] = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"];

/// The GPU that a trial is emulated on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Emulation {
    pub name: String,
    pub total_bytes: u64,
    /// What is taken of the total before the script allocates anything.
    pub context_bytes: u64,
    /// Whether it hands out more memory than it has. The script's own limit is then reported, but not kept to.
    pub is_unlimited: bool,
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: u32,
    /// Of each multiprocessor.
    pub shared_memory_bytes: u64,
    pub l2_bytes: u64,
    /// How many ranks the one process stands for. With 1, the command's own launcher decides.
    pub ranks: usize,
    /// The guesses that the trial holds at an end. The first entry for a guess counts.
    pub ends: Vec<(GuessKey, GuessEnd)>,
    pub communication: Communication,
}

/// The emulator's files. Dropping it removes them.
pub(super) struct Emulator {
    folder: TempDir,
}

impl Emulator {
    /// Writes the library into `sweep_folder`, or elsewhere if no library can be loaded from there.
    pub fn install(sweep_folder: &Path) -> io::Result<Self> {
        let users_folders = ["XDG_RUNTIME_DIR", "HOME"].into_iter().filter_map(env::var_os).map(PathBuf::from);
        let parents = [sweep_folder, Path::new("/dev/shm"), Path::new("/var/tmp")].map(PathBuf::from);
        let mut usable = parents.into_iter().chain(users_folders).filter(|parent| can_preload_from(parent));
        let folder = usable.find_map(|parent| output::private_folder("sweep-emulator-", &parent).ok());
        let folder = folder.ok_or_else(|| {
            io::Error::other("the emulator needs a folder that is not mounted noexec; set TMPDIR to one")
        })?;

        fs::write(folder.path().join(DRIVER_NAME), LIBRARY)?;
        for name in OTHER_NAMES {
            symlink(DRIVER_NAME, folder.path().join(name))?;
        }
        for variable in CACHE_VARIABLES {
            fs::create_dir(folder.path().join(variable))?;
        }
        Ok(Self { folder })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Makes the command see the emulated GPU, and no real one.
    ///
    /// The library has two variables of its own, since it has no parser for JSON and also serves programs that are not
    /// Python. Its `gpu.rs` reads the description, and its `events.rs` appends to the hook's `events`.
    pub fn attach(&self, command: &mut Command, emulation: &Emulation, events: &Path) {
        let folder = self.folder.path();
        let Emulation { name, total_bytes, context_bytes, architecture, multiprocessors, .. } = emulation;
        let Emulation { is_unlimited, shared_memory_bytes, l2_bytes, .. } = emulation;
        let memory = format!("{total_bytes},{context_bytes},{is_unlimited}");
        let chip = format!("{architecture},{multiprocessors},{shared_memory_bytes},{l2_bytes}");
        command
            .env("SWEEP_EMULATED_GPU", format!("{memory},{chip},{name}"))
            .env("SWEEP_EVENTS", events)
            .env("LD_PRELOAD", in_front_of_users("LD_PRELOAD", &folder.join(DRIVER_NAME)))
            .env("LD_LIBRARY_PATH", in_front_of_users("LD_LIBRARY_PATH", folder))
            // Triton links its launchers to the driver, and looks for it here.
            .env("TRITON_LIBCUDA_PATH", folder)
            .envs(CACHE_VARIABLES.map(|variable| (variable, folder.join(variable))))
            // Values are worked out in many small ops. On a busy machine, threads that spin make those five times slower.
            .env("OMP_WAIT_POLICY", "PASSIVE")
            .env_remove("CUDA_VISIBLE_DEVICES");
    }
}

/// LD_PRELOAD cannot hold a path with a space or a colon.
fn can_preload_from(folder: &Path) -> bool {
    let has_separator = folder.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte));
    let allows_code = statvfs(folder).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
    folder.is_absolute() && allows_code && !has_separator
}

/// The value of a variable that lists paths, with `path` put first.
pub(super) fn in_front_of_users(variable: &str, path: &Path) -> OsString {
    let mut list = OsString::from(path);
    if let Some(users_list) = env::var_os(variable).filter(|list| !list.is_empty()) {
        list.extend([":".into(), users_list]);
    }
    list
}
