//! What the parent and the worker say to each other: one JSON value on each line.

use serde::{Deserialize, Serialize};
use sweep_engine::{Precision, TrialOutcome, TrialPlan, WorkloadSpec};

use super::{AnyInspection, InspectionResult};
use crate::host::device::DeviceInfo;
use crate::script;
use crate::trial::Status;

/// The package's version and a hash of its sources, as in `0.2.0+3f9c1a7be204`. Only equal builds talk to each other,
/// so everything after the greeting can change freely.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SWEEP_SOURCE_HASH"));

/// Comes before each reply, to tell it from what a launcher prints on the same stream or the same line.
pub(super) const REPLY_PREFIX: &str = "@sweep ";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    CheckPrecision(Precision),
    Trial { spec: WorkloadSpec, plan: Box<TrialPlan> },
    Inspection { inspection: AnyInspection, spec: WorkloadSpec, plan: Box<TrialPlan> },
    CheckProgram { program: String, folder: Option<String> },
    CheckProtection(script::Plan),
    Script(script::Plan),
}

/// A worker begins with `Hello`, then `Ready` or `Refused`, and then gives one reply to each request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    /// Never changes its form, so that any two builds can tell that they differ.
    Hello {
        version: String,
    },
    Ready(DeviceInfo),
    Accepted,
    Refused(String),
    Finished(Outcome),
    Inspected(InspectionResult<serde_json::Value>),
    /// Any number of these come before `Attempted`.
    Running(script::Update),
    Attempted(script::Attempt),
}

/// A [`TrialOutcome`] in a form that can be sent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub outside_pool_bytes: Option<u64>,
    /// The worker's peak of resident memory during the trial.
    pub host_bytes: Option<u64>,
    pub step_seconds: Vec<f64>,
    pub losses: Vec<f64>,
    pub failure: Option<(Status, String)>,
    pub reusable: bool,
}

impl Outcome {
    pub(super) fn lost(status: Status, message: String) -> Self {
        Self { failure: Some((status, message)), ..Self::default() }
    }
}

impl From<TrialOutcome> for Outcome {
    fn from(outcome: TrialOutcome) -> Self {
        Self {
            allocated_bytes: outcome.allocated_bytes,
            reserved_bytes: outcome.reserved_bytes,
            outside_pool_bytes: outcome.outside_pool_bytes,
            host_bytes: None,
            step_seconds: outcome.step_seconds,
            losses: outcome.losses,
            failure: outcome.error.map(|error| (Status::from(&error), error.to_string())),
            reusable: outcome.reusable,
        }
    }
}
