//! Runs a trial of the user's own command in the worker, keeps its log, and judges what came back.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use sweep_engine::{Precision, Target};

use super::measured::spilled_to_host;
use crate::config::edit::Edit;
use crate::config::module::ModuleJob;
use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::host::size::show;
use crate::runner::placement::{CapOrigin, Method, Placement, without_limit};
use crate::script::failure::{Cause, allocated_at_failure};
use crate::script::{
    self, End, Framework, Guess, HookReport, ModuleSummary, Plan, Protection, ProtectionRequest, Rank, RecordingMode,
    Records, Run, Withheld,
};
use crate::trial::console::Console;
use crate::trial::death::{self, LOG_LINE_CHARS, LOG_LINES};
use crate::trial::exit::Stop;
use crate::trial::statistics::median;
use crate::trial::warning::Warning;
use crate::trial::{OwnLimit, Runner, ScriptTrial, Source, Status, Trial, Undelivered};
use crate::worker::Supervisor;

/// A script can loop for ever on a value that the emulator made up. A proposal is not worth waiting longer for.
const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(180);
/// A command that has not begun to import PyTorch by then gets no proposal.
const PROPOSAL_WATCH: Duration = Duration::from_secs(10);

/// How the user's command is run, whatever its batch.
#[derive(Clone, Debug)]
pub(crate) struct ScriptSettings {
    /// Each of its values fills a `{NAME}` in the command and in the edits.
    pub variant: Variant,
    /// The program and its arguments, with the placeholders still in them.
    pub command: Vec<String>,
    pub steps: usize,
    pub timeout: Duration,
    /// A command in which no framework is seen has passed once it has run for this long.
    pub watch: Duration,
    /// Each trial starts a new interpreter.
    pub fresh: bool,
    /// The folder that `--logs` names.
    pub logs: Option<PathBuf>,
    pub protection: ProtectionRequest,
    /// What the command builds and trains, if it is sweep's script for a user's module.
    pub module: Option<Box<ModuleJob>>,
}

impl ScriptSettings {
    /// The command with only the batch left to fill in.
    fn filled_command(&self) -> Vec<String> {
        self.command.iter().map(|word| self.variant.fill(word)).collect()
    }

    pub fn filled_edits(&self) -> Vec<Edit> {
        self.protection.edits.iter().map(|edit| edit.filled(|text| self.variant.fill(text))).collect()
    }
}

pub(crate) struct ScriptRunner<'a> {
    supervisor: &'a mut Supervisor,
    pub settings: &'a ScriptSettings,
    /// Everything about a trial but its batch.
    plan: Plan,
    pub(super) placement: &'a Placement,
    console: &'a Console,
    pub log_folder: PathBuf,
    pub facts: ScriptFacts,
}

/// What the trials so far have shown of the script.
#[derive(Default)]
pub(crate) struct ScriptFacts {
    pub framework: Option<Framework>,
    pub precision: Option<Precision>,
    /// The weakest that any trial ran under. A worker that is started anew chooses again.
    pub protection: Option<Protection>,
    missed_edits: bool,
    /// Those of all emulated trials, each once.
    pub guesses: Vec<Guess>,
    pub withheld: BTreeSet<Withheld>,
    pub module: Option<ModuleSummary>,
    pub own_limit: Option<OwnLimit>,
}

impl Runner for ScriptRunner<'_> {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        // Every further trial would run on the unedited file too.
        if let Err(problem) = self.check_edits_arrived() {
            return Ok(Trial::new(batch, Status::Error, self.source(None)).failed(Status::Error, problem));
        }
        let (trial, _) = self.attempt(Plan { batch: Some(batch), ..self.plan.clone() })?;
        let is_jax = self.facts.framework.as_ref().is_some_and(|framework| framework.name == "jax");
        let is_capped_by_user = self.placement.cap.is_some_and(|cap| cap.origin == CapOrigin::MemoryFlag);
        if is_jax && trial.passed() && self.on_gpu() && !is_capped_by_user {
            self.console.warn(Warning::JaxFraction);
        }
        Ok(trial)
    }

    /// More steps get a longer time-out in proportion.
    fn set_steps(&mut self, steps: usize) -> bool {
        if self.facts.framework.is_none() {
            return false;
        }
        let times_as_long = (steps as f64 / self.plan.steps as f64).max(1.0);
        self.plan.timeout = self.plan.timeout.mul_f64(times_as_long);
        self.plan.steps = steps;
        true
    }

    fn emulator(&mut self) -> Option<Box<dyn Runner + '_>> {
        // Without forks, an emulated trial takes about as long as a real one.
        if self.is_emulated() || self.plan.fresh || self.placement.emulation.is_none() {
            return None;
        }
        let plan = Plan { is_proposal: true, ..self.plan_beside_real_gpu() };
        Some(Box::new(self.with_plan(plan)))
    }
}

impl<'a> ScriptRunner<'a> {
    /// Refuses a program or a protection that the worker's machine does not have, and makes the folder for the logs.
    pub fn open(
        settings: &'a ScriptSettings,
        method: &'a mut Method,
        placement: &'a Placement,
        console: &'a Console,
    ) -> Result<Self, Stop> {
        let (supervisor, emulation) = match method {
            Method::Measured(supervisor) => (supervisor, None),
            Method::Emulated(supervisor) => (supervisor, placement.emulation.clone()),
            Method::Estimated => unreachable!("a script is always placed in a worker"),
        };
        settings.module.iter().try_for_each(|job| job.check_inputs_are_filled())?;
        supervisor.check_program(&settings.filled_command()[0], console)?;
        let plan = Plan {
            command: settings.filled_command(),
            folder: script::folder(),
            batch: None,
            steps: settings.steps,
            inspection: None,
            cap_bytes: placement.enforced_bytes(),
            gpu_room: placement.gpu_room.filter(|_| placement.planned_gpu.is_some()),
            limit_bytes: placement.limit_bytes.unwrap_or(u64::MAX),
            timeout: settings.timeout,
            watch: settings.watch,
            fresh: settings.fresh,
            is_proposal: false,
            protection: ProtectionRequest { edits: settings.filled_edits(), ..settings.protection.clone() },
            emulation,
            module: settings.module.as_ref().map(|job| json!(job)),
        };
        supervisor.check_protection(&plan, console)?;
        let log_folder = script::log_folder(settings.logs.as_deref())?;
        Ok(Self { supervisor, settings, plan, placement, console, log_folder, facts: ScriptFacts::default() })
    }

    /// Runs one trial in which the hook also records the script's memory. With no `batch`, the script keeps its own.
    pub fn inspect(
        &mut self,
        mode: RecordingMode,
        batch: Option<usize>,
    ) -> Result<(Trial, Option<Records>), Interrupted> {
        self.attempt(Plan { batch, inspection: Some(mode), ..self.plan.clone() })
    }

    /// Runs `batch` on an emulated GPU that has memory for anything. `None` where the device is not a known GPU.
    /// `changed_module` replaces the module's job.
    pub(super) fn run_on_unlimited_gpu(
        &mut self,
        batch: Option<usize>,
        changed_module: Option<&ModuleJob>,
        cap_bytes: Option<u64>,
    ) -> Result<Option<Trial>, Interrupted> {
        let Some(emulation) = self.placement.emulation.clone() else { return Ok(None) };
        let mut plan = if self.is_emulated() { self.plan.clone() } else { self.plan_beside_real_gpu() };
        plan.emulation = Some(without_limit(emulation));
        (plan.batch, plan.cap_bytes, plan.gpu_room) = (batch, cap_bytes, None);
        plan.module = changed_module.map(|job| json!(job)).or(plan.module);
        self.console.begin("finding what the batch needs".into());
        Ok(Some(self.with_plan(plan.clone()).attempt(plan)?.0))
    }

    /// Fails if a trial had neither the overlay nor the hook, so that it saw the files of `--edit` as they are.
    pub fn check_edits_arrived(&self) -> Result<(), String> {
        if self.facts.missed_edits {
            return Err("--edit needs the overlay or sweep's hook, and the command ran with neither; give the value \
                        in the command instead, as with {batch}"
                .into());
        }
        Ok(())
    }

    pub fn is_emulated(&self) -> bool {
        self.plan.emulation.is_some()
    }

    /// The plan for the emulated trials of a sweep that is measured.
    fn plan_beside_real_gpu(&self) -> Plan {
        Plan {
            emulation: self.placement.emulation.clone(),
            timeout: self.plan.timeout.min(PROPOSAL_TIMEOUT),
            watch: self.plan.watch.min(PROPOSAL_WATCH),
            ..self.plan.clone()
        }
    }

    /// A runner in the same worker, whose trials add nothing to this one's facts.
    fn with_plan(&mut self, plan: Plan) -> ScriptRunner<'_> {
        ScriptRunner {
            supervisor: self.supervisor,
            settings: self.settings,
            plan,
            placement: self.placement,
            console: self.console,
            log_folder: self.log_folder.clone(),
            facts: ScriptFacts::default(),
        }
    }

    fn attempt(&mut self, plan: Plan) -> Result<(Trial, Option<Records>), Interrupted> {
        let batch = plan.batch;
        Ok(match self.supervisor.run_script(plan, self.console)? {
            Ok(run) => (self.record(batch, &run), run.hook_report.records),
            Err((status, message)) => {
                let trial = Trial::new(batch.unwrap_or_default(), status, self.source(None)).failed(status, message);
                (Trial { script: Some(ScriptTrial::default()), ..trial }, None)
            }
        })
    }

    /// A script is measured only if it runs a framework on a GPU.
    fn source(&self, framework: Option<&Framework>) -> Source {
        match framework {
            _ if self.is_emulated() => Source::Estimated,
            Some(_) if self.on_gpu() => Source::Measured,
            _ => Source::Sampled,
        }
    }

    fn note_protection(&mut self, run: &Run) {
        let in_force = run.protection.in_force;
        self.facts.protection = Some(self.facts.protection.map_or(in_force, |earlier| earlier.min(in_force)));
        self.facts.missed_edits |= run.protection.missed_edits;
        for request in &run.hook_report.withheld {
            if self.facts.withheld.insert(request.clone()) {
                self.console.note(&format!("withheld: {request}"));
            }
        }
        for warning in &run.protection.warnings {
            self.console.warn(Warning::Protection(warning.clone()));
        }
    }

    /// A trial that ran out of memory in its first forward pass does not know the loss, so an earlier summary stays.
    fn note_module(&mut self, summary: Option<&ModuleSummary>) {
        let Some(summary) = summary else { return };
        for warning in &summary.warnings {
            self.console.warn(Warning::Config(warning.clone()));
        }
        if summary.loss.is_some() || self.facts.module.is_none() {
            self.facts.module = Some(summary.clone());
        }
    }

    /// An emulated GPU of unknown size has memory for anything, so a fraction of it limits nothing.
    fn note_own_limit(&mut self, limit: Option<OwnLimit>) {
        let Some(limit) = limit else { return };
        self.facts.own_limit = Some(limit);
        if self.placement.device.capacity_bytes.is_none() && limit.bytes > self.plan.limit_bytes {
            self.console.warn(Warning::FractionOfUnknownGpu);
        }
    }

    fn record(&mut self, batch: Option<usize>, run: &Run) -> Trial {
        let (log, batch) = (self.keep_log(batch, &run.log), batch.unwrap_or_default());
        self.note_protection(run);
        let hook_report = &run.hook_report;
        self.note_module(hook_report.module.as_ref());
        if hook_report.largest.is_some() || self.facts.framework.is_none() {
            self.facts.framework.clone_from(&hook_report.framework);
        }
        self.facts.precision = hook_report.precision.or(self.facts.precision);
        self.note_own_limit(hook_report.own_limit);
        for guess in &hook_report.guesses {
            if !self.facts.guesses.contains(guess) {
                self.facts.guesses.push(guess.clone());
            }
        }

        if let (Some(gpu), Some(precision)) = (&self.placement.planned_gpu, hook_report.precision)
            && !gpu.has(precision)
        {
            self.console.warn(Warning::GpuLacksPrecision { gpu: gpu.name.clone(), precision });
        }

        let error = run.error();
        let perhaps_memory = matches!(error, Some((Cause::PerhapsMemory, _)));
        let no_batch = why_no_batch(batch, run, error.as_ref().map(|(cause, _)| *cause));
        let not_emulated = (self.is_emulated() && no_batch.is_none()).then(|| why_not_emulated(run)).flatten();
        let is_not_emulated = not_emulated.is_some();
        let failure = match (no_batch, not_emulated) {
            (Some(why), _) => Some((Status::SizeLimit, why.to_string())),
            (None, Some(why)) => Some((Status::Error, why)),
            (None, None) => self.failure(run, error),
        };
        let script = ScriptTrial {
            log,
            undelivered: no_batch,
            perhaps_memory,
            is_not_emulated,
            is_module: self.plan.module.is_some(),
            refusal: hook_report.refusal.clone(),
            own_limit: hook_report.own_limit,
            reached_bytes: failure.as_ref().and_then(|(_, cause)| allocated_at_failure(cause)),
            ..what_the_hook_saw(run)
        };
        let source = self.source(hook_report.framework.as_ref());
        let trial = Trial { script: Some(script), ..Trial::new(batch, Status::Ok, source) };
        if let Some((status, cause)) = failure {
            let message = if status.is_fault() { with_last_lines(&cause, run) } else { shortened(&cause) };
            return trial.failed(status, message);
        }
        let rank = hook_report.largest.as_ref();
        let peaks = rank.map(|rank| rank.peaks).unwrap_or_default();
        // On a shared GPU, what the others take meanwhile cannot be told from the script's own.
        let is_shared = self.placement.shared || run.others_changed_gpu;
        let is_context_known = !is_shared || self.plan.gpu_room.is_some();
        Trial {
            allocated_bytes: peaks.allocated_bytes,
            reserved_bytes: peaks.reserved_bytes.or(run.sampled_bytes),
            needed_bytes: peaks.reserved_bytes.or(run.sampled_bytes).or(peaks.allocated_bytes),
            context_bytes: peaks.outside_bytes.filter(|_| is_context_known),
            // An emulated run computes nothing, and keeps on the host what a real one would not.
            host_bytes: run.host_bytes.filter(|_| !self.is_emulated()),
            step_seconds: rank.and_then(|rank| median(&rank.seconds)).filter(|_| !self.is_emulated()),
            ..trial
        }
    }

    fn failure(&self, run: &Run, error: Option<(Cause, String)>) -> Option<(Status, String)> {
        match (run.end, error) {
            (End::OverCap, _) => Some(self.over_cap(run.sampled_bytes.unwrap_or_default())),
            (End::HostFull, _) => Some((Status::HostOom, "the processes together took the host's free memory".into())),
            (_, Some((cause, text))) => Some((cause.status(self.on_gpu()), text)),
            (End::TimedOut, None) => Some(death::timed_out(self.plan.timeout)),
            _ if run.hook_report.framework.is_none() => None,
            _ => match &run.hook_report.largest {
                Some(rank) => self.failure_despite_steps(rank),
                None => Some((Status::Error, "the script ended without a training step".into())),
            },
        }
    }

    fn over_cap(&self, bytes: u64) -> (Status, String) {
        let status = if self.placement.is_bound_by_host() { Status::HostOom } else { Status::Oom };
        (status, format!("it reached {}, above the limit of {}", show(bytes), show(self.plan.limit_bytes)))
    }

    /// A script can take its steps without the GPU, with its own cap lifted, with too much outside its allocator, or
    /// with part of its memory spilled to the host by the driver.
    fn failure_despite_steps(&self, rank: &Rank) -> Option<(Status, String)> {
        let peaks = rank.peaks;
        let Some(peak_bytes) = peaks.reserved_bytes.or(peaks.allocated_bytes) else {
            let problem = "the script trained without the GPU; if it should, pass --device cpu";
            return self.on_gpu().then(|| (Status::Error, problem.into()));
        };
        let mut highest_cap_bytes = self.plan.cap_bytes;
        if let (Some(room), Some(outside_bytes)) = (self.plan.gpu_room, peaks.outside_bytes) {
            let allocated_bytes = peaks.allocated_bytes.unwrap_or(peak_bytes);
            if allocated_bytes + outside_bytes > room.bytes {
                let (allocated, outside, room) = (show(allocated_bytes), show(outside_bytes), show(room.bytes));
                let problem =
                    format!("{allocated} allocated and {outside} outside PyTorch's allocator exceed the GPU's {room}");
                return Some((Status::Oom, problem));
            }
            // The hook moved the cap after the first step.
            highest_cap_bytes = highest_cap_bytes.max(Some(room.limit_beside(outside_bytes)));
        }
        if highest_cap_bytes.is_some_and(|cap_bytes| peak_bytes > cap_bytes) {
            return Some(self.over_cap(peak_bytes));
        }
        spilled_to_host(peak_bytes, self.placement).filter(|_| !self.is_emulated())
    }

    /// The logs are numbered on from those that the folder already holds.
    fn keep_log(&self, batch: Option<usize>, log: &str) -> Option<String> {
        let name = batch.map_or("script".into(), |batch| format!("batch-{batch}"));
        let suffix = if self.is_emulated() { "-emulated" } else { "" };
        let write = || {
            let number = fs::read_dir(&self.log_folder)?.count() + 1;
            let path = self.log_folder.join(format!("{number:02}-{name}{suffix}.log"));
            // A script may print its tokens and its data.
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            file.write_all(log.as_bytes()).map(|()| path.display().to_string())
        };
        match write() {
            Ok(path) => Some(path),
            Err(error) => {
                self.console.warn(Warning::LogLost(format!("{}: {error}", self.log_folder.display())));
                None
            }
        }
    }

    fn on_gpu(&self) -> bool {
        self.placement.device.target == Target::Cuda
    }
}

fn what_the_hook_saw(run: &Run) -> ScriptTrial {
    let hook_report = &run.hook_report;
    let Some(rank) = &hook_report.largest else {
        let dataset_samples = hook_report.empty_loader.and_then(|loader| loader.samples);
        return ScriptTrial {
            steps: hook_report.framework.as_ref().map(|_| 0),
            ranks: hook_report.emulated_ranks,
            dataset_samples,
            ..ScriptTrial::default()
        };
    };
    ScriptTrial {
        steps: Some(rank.steps),
        ranks: hook_report.emulated_ranks.or(Some(hook_report.ranks)),
        growth_bytes_per_step: rank.growth_bytes_per_step(),
        dataset_samples: rank.loader.and_then(|loader| loader.samples),
        delivered_batch: rank.loader.map(|loader| loader.delivered),
        loader: rank.loader,
        backward_passes: rank.backward_passes,
        activation_bytes: rank.activation_bytes.clone(),
        peak_bytes_by_step: rank.peak_bytes_by_step.clone(),
        untrained_share: rank.untrained_share,
        idle_optimizers: rank.idle_optimizers,
        ..ScriptTrial::default()
    }
}

/// Why an emulated run says nothing of a real one. `None` if it does, or if it ended in an error of its own.
fn why_not_emulated(run: &Run) -> Option<String> {
    let HookReport { not_emulated, framework, largest, .. } = &run.hook_report;
    if not_emulated.is_some() {
        return not_emulated.clone();
    }
    let has_own_failure = run.error().is_some() || matches!(run.end, End::TimedOut | End::HostFull);
    let reason = match (framework, largest) {
        (Some(framework), _) if framework.name == "jax" => "it uses JAX, and only PyTorch is emulated",
        _ if has_own_failure => return None,
        (None, _) => "sweep's hook saw no PyTorch in it",
        (_, None) => "it took no training step",
        (_, Some(rank)) if rank.peaks.allocated_bytes.is_none() => "it trained without the GPU",
        _ => return None,
    };
    Some(format!("this script cannot be estimated, because {reason}; measure it on a GPU instead"))
}

/// A loader that drops its only batch explains a script that took no step, unless memory is why it ended.
fn why_no_batch(batch: usize, run: &Run, cause: Option<Cause>) -> Option<Undelivered> {
    let has_other_cause =
        cause.is_some_and(|cause| cause != Cause::Other) || matches!(run.end, End::OverCap | End::HostFull);
    let loader = run.hook_report.empty_loader.filter(|_| run.hook_report.largest.is_none() && !has_other_cause)?;
    // If the smallest batch is not delivered either, the script's own error says more.
    let requested = loader.requested.filter(|&requested| requested > 1 && batch > 1)?;
    Some(match loader.samples {
        Some(samples) => Undelivered::TooFewSamples { samples, largest_batch: (batch * samples / requested).max(1) },
        None => Undelivered::LoaderStops { delivered: 0, largest_batch: batch - 1 },
    })
}

fn with_last_lines(cause: &str, run: &Run) -> String {
    let lines = run.lines();
    let last_lines = &lines[lines.len().saturating_sub(LOG_LINES)..];
    let message = [cause].into_iter().chain(last_lines.iter().map(String::as_str));
    message.map(shortened).collect::<Vec<_>>().join("\n")
}

fn shortened(line: &str) -> String {
    line.trim_end().chars().take(LOG_LINE_CHARS).collect()
}
