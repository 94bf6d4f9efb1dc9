//! Says what a training script's error means.

mod log_reader;

pub(super) use log_reader::last_error;
use serde::{Deserialize, Serialize};

use crate::trial::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cause {
    DeviceMemory,
    /// Libraries give these errors when a workspace cannot be had, but also when they are badly installed.
    PerhapsMemory,
    /// An allocation on the host failed.
    HostMemory,
    KilledForMemory,
    SizeLimit,
    TooSmall,
    NonFinite,
    Other,
}

impl Cause {
    /// On the CPU the host's memory is the one under test.
    pub fn status(self, on_gpu: bool) -> Status {
        match self {
            Self::DeviceMemory => Status::Oom,
            Self::HostMemory if !on_gpu => Status::Oom,
            Self::HostMemory | Self::KilledForMemory => Status::HostOom,
            Self::SizeLimit => Status::SizeLimit,
            Self::TooSmall => Status::TooSmall,
            Self::NonFinite => Status::NonFinite,
            Self::PerhapsMemory | Self::Other => Status::Error,
        }
    }
}

/// Phrases in lower case. The first row that has a match decides.
const PHRASES: &[(Cause, &[&str])] = &[
    (Cause::KilledForMemory, &["oom-kill event", "oom_kill event"]),
    (
        Cause::HostMemory,
        &["defaultcpuallocator", "memory allocation of", "bad_alloc", "by allocator cpu", "cannot allocate memory"],
    ),
    (
        Cause::DeviceMemory,
        &[
            "out of memory",
            "out_of_memory",
            "outofmemoryerror",
            "out_of_device_memory",
            "oom when allocating",
            "cudaerrormemoryallocation",
            "cudnn_status_alloc_failed",
            "device_allocation_failed",
            "cufft_alloc_failed",
            "failed to cuda calloc",
            "failed to cuda malloc",
            "resource_exhausted: failed to allocate",
        ],
    ),
    (
        Cause::PerhapsMemory,
        &[
            "cublas_status_alloc_failed",
            "cublas_status_not_initialized",
            "unable to find a valid cudnn algorithm",
            "unable to find an engine",
            "cudnn_status_not_supported",
            "nvml_success == r",
        ],
    ),
    (Cause::SizeLimit, &["32bitindexmath", "32-bit index", "int_max", "when the batch size exceeds"]),
    (Cause::TooSmall, &["more than 1 value per channel"]),
];

/// The text of these exceptions quotes names and paths, which may hold any phrase.
const NEVER_ABOUT_MEMORY: &[&str] = &[
    "AttributeError",
    "FileNotFoundError",
    "KeyError",
    "ModuleNotFoundError",
    "NameError",
    "SyntaxError",
    "TypeError",
];

/// What one error means.
pub(super) fn cause_of(error: &str) -> Cause {
    let lower = error.to_lowercase();
    match exception_name(error) {
        Some(name) if NEVER_ABOUT_MEMORY.contains(&name) => Cause::Other,
        Some("MemoryError" | "_ArrayMemoryError") => Cause::HostMemory,
        _ if lower.starts_with("srun: error:") && lower.ends_with("out of memory") => Cause::KilledForMemory,
        _ => {
            let row = PHRASES.iter().find(|(_, phrases)| phrases.iter().any(|phrase| lower.contains(phrase)));
            row.map_or(Cause::Other, |(cause, _)| *cause)
        }
    }
}

/// The `Name` in a line of the form `module.Name: text`.
fn exception_name(text: &str) -> Option<&str> {
    let path = text.split(':').next()?;
    let is_path = !path.is_empty() && path.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    path.rsplit('.').next().filter(|_| is_path)
}
