//! The command line: flags as they were typed, and the options that they resolve to.

mod flags;
mod format;
mod gpu_choice;
mod module;
mod options;
mod rehearsal;
mod request;
mod script_subjects;
pub(crate) mod values;

pub(crate) use flags::{
    DataFlags, DeviceFlags, ExecFlags, ModelFlags, OutputFlags, ProtectionFlags, ReportFlags, SweepFlags,
};
pub(crate) use format::Format;
pub(crate) use gpu_choice::GpuChoice;
pub(crate) use module::ModuleOptions;
pub(crate) use options::Options;
pub(crate) use rehearsal::RehearsalFlag;
pub(crate) use request::{SweepRequest, trial_timeout};
pub(crate) use script_subjects::check_edits;
