//! The Python hook's files, its settings, and the environment that makes a command load them.
//!
//! The worker tells the hook one [`Settings`], and the hook answers with [events](super::events).

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use include_dir::{Dir, include_dir};
use serde::Serialize;

use super::emulation::in_front_of_users;
use super::{AllowedHost, Changes, Emulation, PLACEHOLDER, Plan, RecordingMode, Rehearsal};

static HOOK_FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/hook");

/// The variables that turn each experiment tracker off, or keep it from its server.
const TRACKER_VARIABLES: [(&str, &str); 7] = [
    ("WANDB_MODE", "disabled"),
    ("WANDB_ERROR_REPORTING", "false"),
    ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ("COMET_AUTO_LOG_DISABLE", "1"),
    ("NEPTUNE_MODE", "debug"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
];

/// The variables for the Hugging Face Hub's client. Xet downloads from compiled code, whose connections are blocked,
/// and telemetry is sent by HEAD, which would pass as a download.
const HUB_VARIABLES: [(&str, &str); 2] = [("HF_HUB_DISABLE_XET", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1")];

/// What hook/sweep_hook/link.py reads and explains. It travels in the environment and not in a file, so that a process
/// that was started on another machine or as another user still finds out that it is not protected.
#[derive(Serialize)]
struct Settings<'a> {
    steps: usize,
    rehearsal: Option<&'a Rehearsal>,
    skips_evaluations: bool,
    changes: Option<&'a Changes>,
    keeps_gradients: bool,
    batch: Option<usize>,
    inspection: Option<RecordingMode>,
    on_gpu: bool,
    cap_bytes: Option<u64>,
    host_cap_bytes: Option<u64>,
    emulation: Option<&'a Emulation>,
    free_bytes_by_gpu: BTreeMap<String, u64>,
    user_folder: &'a str,
    sweep_folder: &'a str,
    trial_folder: &'a str,
    guard: Guard,
    in_template: bool,
    forking: Option<&'a Forking>,
}

/// What hook/sweep_hook/guard/ needs to know of the protection. Paths have one character for each byte.
#[derive(Serialize)]
pub(super) struct Guard {
    pub kept: Vec<String>,
    /// The path of each edited copy, by that of its original.
    pub edited: BTreeMap<String, String>,
    pub overlay: bool,
    pub overlay_marker: Option<String>,
    pub listener: bool,
    pub network: Vec<AllowedHost>,
    pub launcher_advice: &'static str,
}

/// What hook/sweep_hook/forking/ needs to be a template, or to ask one for a fork.
#[derive(Serialize)]
pub(super) struct Forking {
    #[serde(skip)]
    pub is_template: bool,
    /// The command inherits it. A request hands a trial's streams and namespaces over, which only a socket can do.
    #[serde(serialize_with = "serialize_descriptor")]
    pub socket: OwnedFd,
    pub worker: u32,
    /// The file in which trials list their imports for the template. The worker does not read it.
    pub imports: String,
    pub unsafe_packages: Vec<String>,
}

fn serialize_descriptor<S: serde::Serializer>(descriptor: &OwnedFd, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_i32(descriptor.as_raw_fd())
}

/// The GPUs that a command gets.
pub(super) struct Gpus {
    pub total_bytes: u64,
    /// What is free now on each real one, by its name in CUDA_VISIBLE_DEVICES.
    pub free_bytes: BTreeMap<String, u64>,
}

/// Writes the hook's files into `sweep_folder`, and returns the folder in which Python is to look for them.
pub(crate) fn install(sweep_folder: &Path) -> io::Result<PathBuf> {
    let hook_folder = sweep_folder.join("hook");
    fs::create_dir_all(&hook_folder)?;
    HOOK_FILES.extract(&hook_folder).map(|()| hook_folder)
}

/// What to tell the user about a trial in which the hook did not load, if anything.
///
/// A command that runs no Python has no use for the hook.
pub(super) fn warning_when_not_loaded(plan: &Plan, sweep_folder: &Path) -> Option<String> {
    let runs_python = plan.command.iter().flat_map(|word| word.split_whitespace()).any(names_python);
    let cause = if sweep_folder.as_os_str().as_encoded_bytes().contains(&b':') {
        "TMPDIR has a colon, which PYTHONPATH cannot hold"
    } else if runs_python {
        "it needs Python 3.8 or later, without -I, -E or -S, and with the PYTHONPATH that sweep sets"
    } else {
        return None;
    };
    Some(format!(
        "sweep's hook did not load ({cause}), so training steps are not counted, and a download counts as sending"
    ))
}

fn names_python(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word);
    name.starts_with("python") || name.ends_with(".py")
}

/// Sets the environment that loads the hook and gives it its settings.
///
/// `gpus` is `None` on the CPU.
pub(super) fn attach(
    command: &mut Command,
    plan: &Plan,
    sweep_folder: &Path,
    trial_folder: &Path,
    guard: Guard,
    forking: Option<Forking>,
    gpus: Option<Gpus>,
) {
    let gpu_bytes = gpus.as_ref().map(|gpus| gpus.total_bytes);
    let user_folder = env::current_dir().unwrap_or_default();
    let settings = Settings {
        steps: plan.steps,
        rehearsal: plan.rehearsal.as_ref(),
        skips_evaluations: plan.skips_evaluations && plan.emulation.is_some() && plan.inspection.is_none(),
        changes: plan.changes.as_ref(),
        keeps_gradients: plan.keeps_gradients,
        batch: plan.batch,
        inspection: plan.inspection,
        on_gpu: gpus.is_some(),
        cap_bytes: plan.cap_bytes.filter(|_| gpus.is_some()),
        host_cap_bytes: plan.cap_bytes.filter(|_| gpus.is_none()),
        emulation: plan.emulation.as_ref(),
        free_bytes_by_gpu: gpus.map(|gpus| gpus.free_bytes).unwrap_or_default(),
        user_folder: &user_folder.to_string_lossy(),
        sweep_folder: &sweep_folder.to_string_lossy(),
        trial_folder: &trial_folder.to_string_lossy(),
        guard,
        in_template: forking.as_ref().is_some_and(|forking| forking.is_template),
        forking: forking.as_ref(),
    };
    // A template gets the placeholder, so that the hook can tell which variables hold the batch.
    let batch = if settings.in_template { Some(PLACEHOLDER.into()) } else { plan.batch.map(|batch| batch.to_string()) };
    command
        // The batch has a variable of its own because users' scripts read it.
        .envs(batch.map(|batch| ("SWEEP_BATCH", batch)))
        .env("SWEEP_HOOK", serde_json::to_string(&settings).expect("the settings' maps have strings for keys"))
        .env("PYTHONPATH", in_front_of_users("PYTHONPATH", &sweep_folder.join("hook")))
        .env("PYTHONUNBUFFERED", "1")
        // Without this, PyTorch's profiler logs each of its starts and stops.
        .envs(plan.inspection.map(|_| ("KINETO_LOG_LEVEL", "6")))
        .envs(HUB_VARIABLES)
        .envs(TRACKER_VARIABLES)
        .env("TRACKIO_DIR", sweep_folder.join("trackio"))
        .env("MLFLOW_TRACKING_URI", format!("file://{}/mlruns", trial_folder.display()))
        .env("MLFLOW_ALLOW_FILE_STORE", "true")
        .env_remove("MLFLOW_RUN_ID")
        .env_remove("MLFLOW_EXPERIMENT_ID");
    if let Some(Forking { socket, .. }) = forking {
        // SAFETY: this `fcntl` takes no pointer, and is safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                // Clearing the flags keeps the socket open across exec.
                libc::fcntl(socket.as_raw_fd(), libc::F_SETFD, 0);
                Ok(())
            });
        }
    }
    if plan.inspection == Some(RecordingMode::Leak) {
        // Each chunk in malloc's per-thread cache pins a page, so resident memory would creep for a hundred steps.
        let users_tunables = env::var("GLIBC_TUNABLES").map_or(String::new(), |tunables| format!(":{tunables}"));
        command.env("GLIBC_TUNABLES", format!("glibc.malloc.tcache_count=0{users_tunables}"));
    }
    match gpu_bytes {
        // JAX takes its cap as a fraction of the GPU, and would otherwise reserve most of the GPU at once.
        Some(gpu_bytes) => command
            .env("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            .env("XLA_CLIENT_MEM_FRACTION", (plan.limit_bytes as f64 / gpu_bytes as f64).to_string())
            .env_remove("XLA_PYTHON_CLIENT_MEM_FRACTION"),
        None => command.env("CUDA_VISIBLE_DEVICES", "").env("JAX_PLATFORMS", "cpu"),
    };
}
