//! Somebody else's training script as the subject of a trial.
//!
//! The worker's [`ScriptExecutor`] runs the command and sends back what it saw, as a [`Run`]. The parent judges that.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux runs scripts"))]

mod changes;
pub(crate) mod delivery;
mod emulation;
mod ending;
mod events;
#[cfg_attr(not(target_os = "linux"), path = "no_executor.rs")]
mod executor;
mod facts;
mod failure;
mod hook;
#[cfg(target_os = "linux")]
mod host_limit;
mod host_needs;
mod log;
mod log_file;
#[cfg(target_os = "linux")]
mod meter;
mod module;
mod nvml;
#[cfg(target_os = "linux")]
mod process_tree;
mod program;
#[cfg(target_os = "linux")]
mod protection;
mod protection_request;
mod rank;
mod records;
mod rehearsal;
mod run;
mod settings;
#[cfg(target_os = "linux")]
mod templates;
mod verdict;

use std::time::Duration;

pub(crate) use changes::{Changes, DividedBatch};
pub(crate) use emulation::Emulation;
pub(crate) use events::{Framework, HookReport};
pub(crate) use executor::ScriptExecutor;
pub(crate) use facts::ScriptFacts;
pub(crate) use hook::install as install_hook;
pub(crate) use log::{Log, Update};
pub(crate) use log_file::{LogFile, log_folder};
pub(crate) use module::ModuleSummary;
pub(crate) use program::{default_python, find, folder};
pub(crate) use protection_request::{AllowedHost, Protection, ProtectionChoice, ProtectionRequest, Withheld};
pub(crate) use records::{Allocations, HostRequests, LeakClues, LeakStep, Omitted, Records};
pub(crate) use rehearsal::{Rehearsal, RehearsalReport, Route, Shortcuts, Stop};
pub(crate) use run::{Attempt, End, Run};
use serde::{Deserialize, Serialize};
pub(crate) use settings::ScriptSettings;
pub(crate) use verdict::trial_of;

/// How many steps a trial takes by default. The second has the optimizer's state, and the third shows what grows.
pub(crate) const FIRST_STEPS: usize = 3;
/// What stands for the batch size in a command's words.
pub(crate) const PLACEHOLDER: &str = "{batch}";
/// What stands for the accumulation steps that go with that batch.
pub(crate) const ACCUMULATION_PLACEHOLDER: &str = "{accumulation}";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RecordingMode {
    Profile,
    Leak,
}

/// One trial of a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// At least the program, and with the placeholder still in it.
    pub command: Vec<String>,
    pub folder: Option<String>,
    /// `None` leaves the script its own.
    pub batch: Option<usize>,
    pub steps: usize,
    /// What follows those steps. It needs an emulated GPU with no limit.
    pub rehearsal: Option<Rehearsal>,
    /// On an emulated GPU, the repeats of an evaluation within those steps are skipped, as they are with a rehearsal.
    pub skips_evaluations: bool,
    pub accumulation_steps: usize,
    /// The hook is to keep the gradients alive, since the command has no placeholder to make the script accumulate.
    pub keeps_gradients: bool,
    /// A trial that has them, even if they are none, reports its makeup for advice.
    pub changes: Option<Changes>,
    pub inspection: Option<RecordingMode>,
    pub cap_bytes: Option<u64>,
    /// The cap, or what the device can give.
    pub limit_bytes: u64,
    pub timeout: Duration,
    /// A command in which no framework is seen has passed once it has run for this long.
    pub watch: Duration,
    /// The trial must start a new interpreter, and not be forked from one that has done the imports.
    pub fresh: bool,
    /// The trial is emulated to propose sizes, and trials on the worker's real GPU will follow.
    pub is_proposal: bool,
    pub protection: ProtectionRequest,
    /// With this the command runs on an emulated GPU, whatever device the worker has.
    pub emulation: Option<Emulation>,
    /// The job of sweep's script for a user's module. The worker only hands it on.
    pub module: Option<serde_json::Value>,
}

impl Plan {
    /// A word of the command or the value of an edit, with the placeholders filled in.
    fn fill(&self, text: &str) -> String {
        let text = text.replace(ACCUMULATION_PLACEHOLDER, &self.accumulation_steps.to_string());
        self.batch.map_or(text.clone(), |batch| text.replace(PLACEHOLDER, &batch.to_string()))
    }

    fn emulated_ranks(&self) -> Option<usize> {
        self.emulation.as_ref().map(|emulation| emulation.ranks)
    }
}
