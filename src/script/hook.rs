//! The Python hook's files, and the environment that makes a command load them.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use super::emulation::in_front_of_users;
use super::{Plan, RecordingMode};
use crate::host::overhead::COMMUNICATION_BYTES;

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

/// The variables for the Hugging Face Hub's client. Xet downloads from compiled code, whose connections are refused,
/// and telemetry is sent by HEAD, which would pass as a download.
const HUB_VARIABLES: [(&str, &str); 2] = [("HF_HUB_DISABLE_XET", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1")];

/// Writes the hook's files into `sweep_folder`.
pub(super) fn install(sweep_folder: &Path) -> io::Result<()> {
    let hook_folder = sweep_folder.join("hook");
    fs::create_dir_all(&hook_folder)?;
    HOOK_FILES.extract(hook_folder)
}

/// Whether any of the trial's processes loaded the hook, which leaves this file to say so.
pub(super) fn has_loaded(trial_folder: &Path) -> bool {
    trial_folder.join("hook-loaded").exists()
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
/// `gpu_bytes` is the GPU's total memory, or `None` on the CPU.
pub(super) fn attach(
    command: &mut Command,
    plan: &Plan,
    sweep_folder: &Path,
    trial_folder: &Path,
    guard_settings: Value,
    gpu_bytes: Option<u64>,
) {
    let settings = json!({
        "steps": plan.steps,
        "on_gpu": gpu_bytes.is_some(),
        "cap_bytes": gpu_bytes.and(plan.cap_bytes),
        "emulation": plan.emulation,
        "communication_bytes": COMMUNICATION_BYTES,
        "batch": plan.batch,
        "host_cap_bytes": plan.cap_bytes.filter(|_| gpu_bytes.is_none()),
        "inspection": plan.inspection,
        "user_folder": env::current_dir().unwrap_or_default().to_string_lossy(),
        "sweep_folder": sweep_folder.to_string_lossy(),
        "trial_folder": trial_folder.to_string_lossy(),
        "guard": guard_settings,
    });
    command
        .envs(plan.batch.map(|batch| ("SWEEP_BATCH", batch.to_string())))
        .env("SWEEP_HOOK", settings.to_string())
        .env("SWEEP_EVENTS", trial_folder.join("events"))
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
