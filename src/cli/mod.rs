//! The command line: flags as they were typed, and the options that they resolve to.

mod flags;
mod options;
mod question;
pub(crate) mod values;
mod vary;

pub(crate) use flags::{
    Cli, Command, DataFlags, DeviceFlags, ExecFlags, ModelFlags, OutputFlags, ReportFlags, SweepFlags,
};
pub(crate) use options::Options;
pub(crate) use question::{Batches, Question, trial_timeout};
pub(crate) use vary::{Axis, Variant};
