//! One trial of a script for `sweep profile` or `sweep leak`, in which the hook also follows its memory.

use std::path::Path;
use std::time::Duration;

use crate::cli::{DeviceFlags, ProtectionFlags};
use crate::config::vary::Variant;
use crate::report::RunInfo;
use crate::runner::placement::Placement;
use crate::runner::{Shortfall, Subject, SubjectRunner};
use crate::script::{Allocations, LeakStep, Module, PLACEHOLDER, RecordingMode, Records, ScriptSettings};
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::trial::{Source, Status};
use crate::worker::Role;

/// How long a command may run without importing a framework.
const WATCH: Duration = Duration::from_secs(60);

pub(crate) struct ScriptRequest<'a> {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// What the command builds and trains, if it is sweep's script for a user's module.
    pub module: Option<Box<Module>>,
    /// The warnings that came from reading the module's config.
    pub warnings: Vec<Warning>,
    /// What `{batch}` in the command stands for.
    pub batch: Option<usize>,
    pub steps: usize,
    pub timeout: Duration,
    pub logs: Option<&'a Path>,
    pub protection: &'a ProtectionFlags,
    pub device: &'a DeviceFlags,
}

/// What one inspection found, and what it ran on.
pub(crate) struct Observed<T> {
    pub placement: Placement,
    pub run_info: RunInfo,
    pub source: Source,
    /// After a failure, what was found until then.
    pub findings: T,
    pub failure: Option<(Status, String)>,
    /// For a script that ran out of an emulated GPU's memory.
    pub shortfall: Option<Shortfall>,
}

/// The allocations of the rank that ran out of memory, or else of the one with the highest peak.
pub(crate) fn profile(request: &ScriptRequest, console: &Console) -> Result<Observed<Allocations>, Stop> {
    observe(RecordingMode::Profile, request, console, |records| records.allocations)
}

/// A reading after each step, of the rank whose memory grew most.
pub(crate) fn readings(request: &ScriptRequest, console: &Console) -> Result<Observed<Vec<LeakStep>>, Stop> {
    let mut observed = observe(RecordingMode::Leak, request, console, |records| records.steps)?;
    if observed.source == Source::Estimated {
        // The host's memory holds the emulator's own, and none of the real driver's.
        for step in &mut observed.findings {
            step.reading.host_bytes = None;
            step.clues.host_requests = None;
        }
    }
    Ok(observed)
}

fn observe<T: Default>(
    mode: RecordingMode,
    request: &ScriptRequest,
    console: &Console,
    take: impl FnOnce(Records) -> T,
) -> Result<Observed<T>, Stop> {
    request.check()?;
    request.warnings.iter().for_each(|warning| console.warn(warning.clone()));
    console.begin("starting".into());
    let (placement, mut method) = Placement::choose(&request.device.device_request(Role::Script)?, console)?;
    let source = method.source();
    let settings = ScriptSettings {
        variant: Variant::default(),
        command: request.command.clone(),
        steps: request.steps,
        timeout: request.timeout,
        watch: WATCH.min(request.timeout),
        // An inspection is a single run, so no import would be saved.
        fresh: true,
        logs: request.logs.map(Into::into),
        protection: request.protection.request(),
        module: request.module.clone(),
    };
    let subject = Subject::Script(Box::new(settings.clone()));
    let mut runner = SubjectRunner::open(&subject, None, &placement, &mut method, console)?;
    console.begin("running the script".into());
    let (trial, records) = runner.run_script(&settings, request.batch, Some(mode))?;
    runner.facts.check_edits_arrived()?;
    if let Some(reason) = &trial.script().refusal {
        return Err(reason.clone().into());
    }
    let records = records.filter(|_| !trial.script().is_not_emulated);

    // A script that fills the memory after its first steps has a leak, which no larger GPU cures.
    let has_stepped = records.as_ref().is_some_and(|records| records.steps.len() > 1);
    let does_not_fit = runner.is_emulated() && trial.status == Status::Oom && !has_stepped;
    let shortfall = if does_not_fit { Shortfall::of_script_at(request.batch, &mut runner)? } else { None };

    let failure = (!trial.passed()).then(|| (trial.status, trial.message.clone().unwrap_or_default()));
    let refusal = match runner.facts.framework.as_ref().map(|framework| &*framework.name) {
        _ if trial.script().is_not_emulated => None,
        None if failure.is_none() => Some(
            "the command imported no PyTorch that sweep could see, and only a PyTorch script's memory can be followed; \
             `python -I`, a replaced PYTHONPATH and a container all hide it",
        ),
        Some("jax") => Some("only a PyTorch script's memory can be followed, not JAX's; `sweep exec` gives its peak"),
        _ if failure.is_none() && records.is_none() => Some("the script ended before its allocations could be read"),
        _ => None,
    };
    let mut run_info = RunInfo::of(&subject, &runner, None);
    // A profile's header has the batch already.
    let batch = request.batch.filter(|_| mode == RecordingMode::Leak);
    run_info.description.extend(batch.map(|batch| ("Batch", batch.to_string())));
    run_info.description.extend(records.iter().flat_map(|records| records.describe(mode, &trial)));
    Ok(Observed {
        placement,
        run_info,
        source,
        shortfall,
        findings: records.map(take).unwrap_or_default(),
        failure: refusal.map(|message| (Status::Error, message.into())).or(failure),
    })
}

impl ScriptRequest<'_> {
    fn check(&self) -> Result<(), String> {
        let edits = self.protection.request().edits;
        let is_in_command = self.command.iter().any(|word| word.contains(PLACEHOLDER));
        match (is_in_command || edits.iter().any(|edit| edit.has(PLACEHOLDER)), self.batch) {
            (true, None) => Err(format!("the command has {PLACEHOLDER}; say what it stands for with --batch-size N")),
            (false, Some(_)) if self.module.is_none() => Err(format!(
                "--batch-size: the command has no {PLACEHOLDER} for it to replace; put one where the script takes its \
                 batch size, or leave the flag out"
            )),
            _ => Ok(()),
        }
    }
}
