//! Runs a command once on the worker's machine, and watches it to its end.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use sweep_engine::{Hardware, Target};
use tempfile::TempDir;

use super::emulation::Emulator;
use super::ending::{Progress, end_of_trial};
use super::events::{self, Events};
use super::failure::Cause;
use super::hook::{Forking, Gpus};
use super::host_limit::{HostLimit, current_line};
use super::log::Log;
use super::meter::Meter;
use super::nvml::VisibleGpus;
use super::process_tree::{self, ProcessTree};
use super::protection::Protector;
use super::templates::{self, Templates};
use super::{Attempt, End, Plan, RecordingMode, Run, hook, module, program};
use crate::host::device::DeviceInfo;
use crate::host::{interrupt, machine, output};

/// How often a running trial is looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// PyTorch compiles some kernels at their first use, for seconds. It keeps them only if their folder exists.
const KERNEL_CACHE_VARIABLE: &str = "PYTORCH_KERNEL_CACHE_PATH";
const KERNEL_CACHE_FOLDER: &str = "kernels";

pub(crate) struct ScriptExecutor {
    /// They come first, so that they are ended before the folders that they use are removed.
    templates: Option<Templates>,
    /// Holds the hook, and a folder for the trial that is running.
    folder: TempDir,
    gpus: Option<VisibleGpus>,
    pub device: DeviceInfo,
    /// It is chosen for the first plan, and serves the later ones too.
    protector: Option<Protector>,
    /// It is installed for the first plan that is emulated.
    emulator: Option<Emulator>,
    /// That of the latest attempt.
    log: Log,
}

impl ScriptExecutor {
    /// Prepares to run commands on the GPU with this ordinal, or on the CPU if there is none.
    pub fn open(ordinal: Option<usize>) -> Result<Self, String> {
        if !Path::new("/proc/self/stat").exists() {
            return Err("sweep follows a command's processes through /proc, which is not mounted".into());
        }
        let (gpus, device) = match ordinal {
            Some(ordinal) => VisibleGpus::open(ordinal).map(|(gpus, device)| (Some(gpus), device))?,
            None => (None, DeviceInfo::of(&Hardware::cpu(), Target::Cpu)?),
        };
        let folder =
            make_folder().map_err(|error| format!("cannot write to a temporary folder: {error}; set TMPDIR"))?;
        Ok(Self { templates: None, folder, gpus, device, protector: None, emulator: None, log: Log::default() })
    }

    /// Chooses the protection for the plan's trials. The error says why the one that was asked for is not possible.
    pub fn check_protection(&mut self, plan: &Plan) -> io::Result<()> {
        self.protector = Some(self.take_protector(plan)?);
        Ok(())
    }

    /// Runs one trial. When it returns, none of the command's processes or writes is left.
    pub fn run(&mut self, plan: &Plan, log: &Log) -> io::Result<Attempt> {
        self.log = log.clone();
        let mut protector = self.take_protector(plan)?;
        if plan.emulation.is_some() && self.emulator.is_none() {
            let emulator = self.emulator.insert(Emulator::install(self.folder.path())?);
            protector.let_through(emulator.folder());
        }
        protector.prepare_edits(plan, self.folder.path())?;
        let mut templates = self.take_templates(plan, &protector);
        let attempt = self.run_protected(plan, &mut protector, templates.as_mut());
        self.templates = templates;
        self.protector = Some(protector);
        attempt
    }

    fn take_protector(&mut self, plan: &Plan) -> io::Result<Protector> {
        program::enter(plan.folder.as_deref());
        match self.protector.take() {
            Some(protector) => Ok(protector),
            None => Protector::choose(plan, self.folder.path()),
        }
    }

    /// The templates for the plan's command, or `None` if its trial must be a fresh process.
    fn take_templates(&mut self, plan: &Plan, protector: &Protector) -> Option<Templates> {
        let earlier = self.templates.take().filter(|templates| templates.are_for(plan));
        // On the CPU resident memory is the figure under test, and a fork's is not exactly that of a fresh process.
        let is_on_gpu = plan.emulation.is_some() || self.gpus.is_some();
        if plan.fresh || !is_on_gpu || !templates::starts_python(&plan.command) || !protector.allows_templates() {
            return None;
        }
        let mut templates = earlier.or_else(|| Templates::new(plan, self.folder.path()).ok())?;
        // Real trials follow the emulated ones, so their template does its imports meanwhile.
        let real_plan = plan.is_proposal.then(|| Plan { emulation: None, ..plan.clone() });
        for plan in [plan].into_iter().chain(&real_plan) {
            templates
                .prepare(plan, protector, |plan, folder, forking| self.command(plan, folder, protector, Some(forking)))
                .ok()?;
        }
        Some(templates)
    }

    fn run_protected(
        &self,
        plan: &Plan,
        protector: &mut Protector,
        mut templates: Option<&mut Templates>,
    ) -> io::Result<Attempt> {
        let trial_folder = TempDir::with_prefix_in("trial-", &self.folder)?;
        module::write_job(plan, trial_folder.path())?;
        if !protector.begin(plan)? {
            return Ok(Attempt::FolderInUse);
        }
        let forking = templates.as_deref().and_then(|templates| templates.offer(plan));
        let command = self.command(plan, trial_folder.path(), protector, forking);
        let run = self.run_command(plan, command, trial_folder.path(), protector, templates.as_deref_mut());
        let is_overlay_extended = protector.end();
        let mut run = run?;

        if is_overlay_extended {
            return Ok(Attempt::OverlayExtended);
        }
        if templates.is_some_and(|templates| templates.must_repeat(plan, &run)) {
            return Ok(Attempt::ForkInDoubt);
        }
        protector.report_on(&mut run);
        if !run.hook_report.has_loaded {
            run.protection.warnings.extend(hook::warning_when_not_loaded(plan, self.folder.path()));
        }
        Ok(Attempt::Ran(Box::new(run)))
    }

    fn run_command(
        &self,
        plan: &Plan,
        mut command: Command,
        trial_folder: &Path,
        protector: &Protector,
        templates: Option<&mut Templates>,
    ) -> io::Result<Run> {
        let mut events = Events::create(trial_folder, plan)?;
        let host_limit = host_limit_of(plan)?;
        let mut meter = match host_limit {
            Some(limit) => Meter::for_emulation(limit.bytes()),
            None => Meter::new(self.gpus.as_ref()),
        };
        let kills_before = machine::oom_kills();

        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        protector.apply_to(&mut command);
        let template_sessions = templates.as_deref().map(Templates::sessions).unwrap_or_default();
        let mut tree = ProcessTree::spawn(command, template_sessions).map_err(|error| protector.explain(error))?;
        let reader_ended = self.log.capture(reader)?;

        let mut end = self.watch(plan, &mut tree, &mut events, &mut meter, protector, templates);
        let mut host_failure = None;
        if let (Ok(End::HostFull), Some(limit)) = (&end, host_limit) {
            let line = meter.largest_process().and_then(|pid| current_line(pid, trial_folder, self.folder.path()));
            (end, host_failure) = (Ok(End::Failed), Some((Cause::HostMemory, limit.explain(line.as_deref()))));
        }
        drop(tree);
        if matches!(end, Ok(End::Exited(0))) {
            events.check_last_line();
        }
        let has_taken_steps = events.has_taken_steps();
        let mut run = Run {
            end: end?,
            sampled_bytes: peak_bytes(&meter, &events),
            host_bytes: meter.host_bytes(),
            others_changed_gpu: meter.others_changed_gpu(),
            hook_report: events.into_report(),
            kernel_killed: machine::oom_kills() > kills_before,
            log: self.log.text_after(&reader_ended),
            protection: Default::default(),
        };
        run.hook_report.failure = host_failure.or(run.hook_report.failure);
        Ok(if has_taken_steps { run.with_later_error_set_aside(plan.timeout) } else { run })
    }

    /// The user's command with the batch size filled in, and with the environment that loads the hook.
    fn command(&self, plan: &Plan, trial_folder: &Path, protector: &Protector, forking: Option<Forking>) -> Command {
        let mut words = plan.command.iter().map(|word| plan.fill(word));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);

        let gpus = if let (Some(emulation), Some(emulator)) = (&plan.emulation, &self.emulator) {
            emulator.attach(&mut command, emulation, &events::path_in(trial_folder));
            Some(Gpus { total_bytes: emulation.total_bytes, free_bytes: BTreeMap::new() })
        } else if let Some(gpus) = &self.gpus {
            gpus.set_visible_devices(&mut command);
            if env::var_os(KERNEL_CACHE_VARIABLE).is_none() {
                command.env(KERNEL_CACHE_VARIABLE, self.folder.path().join(KERNEL_CACHE_FOLDER));
            }
            Some(Gpus { total_bytes: self.device.capacity_bytes, free_bytes: gpus.free_bytes_by_name() })
        } else {
            None
        };
        hook::attach(&mut command, plan, self.folder.path(), trial_folder, protector.hook_settings(), forking, gpus);
        command
    }

    /// Samples the command's memory and reads the hook's events until the trial is over.
    fn watch(
        &self,
        plan: &Plan,
        tree: &mut ProcessTree,
        events: &mut Events,
        meter: &mut Meter,
        protector: &Protector,
        mut templates: Option<&mut Templates>,
    ) -> io::Result<End> {
        let mut start = Instant::now();
        let mut waiting_for_template = Stopwatch::default();
        let mut over_cap = Stopwatch::default();
        let mut none_stepping = Stopwatch::default();
        loop {
            interrupt::check().map_err(|_| io::Error::other("the worker was told to stop"))?;
            // The status is read first, so that the events and the memory of a command that has ended are complete.
            tree.reap();
            events.update();
            self.log.set_phase(events.phase());
            let wait_status = tree.wait_status(events.fork.map(|fork| fork.fork_pid));
            if let Some(templates) = &mut templates
                && let Some(waited) = waiting_for_template.time_while(events.is_waiting_for_template)
            {
                if waited > plan.timeout {
                    templates.stop();
                } else {
                    templates.start();
                    tree.template_sessions = templates.sessions();
                    // The script has not begun. If the template fails it, it must still have all of its time.
                    start = Instant::now();
                }
            }
            if let Err(reason) = protector.check()
                && !events.all_stepped()
                && wait_status != Some(0)
            {
                events.fail(reason);
                return Ok(End::Failed);
            }
            let uses_framework = events.has_framework() || events.is_importing();
            let is_recording = !events.has_stopped_recording();
            if is_recording {
                meter.sample(tree, uses_framework, events.fork);
            }

            let peak = peak_bytes(meter, events).unwrap_or_default();
            let progress = Progress {
                wait_status,
                is_past_timeout: start.elapsed() > plan.timeout,
                has_outlived_watch: !uses_framework && start.elapsed() > plan.watch,
                over_cap_for: over_cap.time_while(plan.cap_bytes.is_some_and(|cap| peak > cap)),
                fits_device: peak < self.device.free_bytes,
                is_host_full: meter.has_filled_host(self.device.free_bytes),
                is_profiling: plan.inspection == Some(RecordingMode::Profile) && events.has_framework() && is_recording,
                is_writing_profile: events.is_writing(),
                all_stepped: events.all_stepped(),
                none_stepping_for: none_stepping.time_while(events.none_is_stepping(process_tree::is_running)),
                has_failed: events.has_failed(),
            };
            if let Some(end) = end_of_trial(&progress) {
                return Ok(end);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Only an emulated trial has one.
fn host_limit_of(plan: &Plan) -> io::Result<Option<HostLimit>> {
    if plan.emulation.is_none() {
        return Ok(None);
    }
    let host = DeviceInfo::of(&Hardware::cpu(), Target::Cpu).map_err(io::Error::other)?;
    Ok(Some(HostLimit::choose(plan.protection.host_memory_bytes, host.free_bytes)))
}

fn make_folder() -> io::Result<TempDir> {
    let folder = output::private_folder("sweep-", &env::temp_dir())?;
    hook::install(folder.path())?;
    fs::create_dir(folder.path().join(KERNEL_CACHE_FOLDER))?;
    Ok(folder)
}

/// The higher of what was sampled from outside and what the hook read when it stopped at the cap.
fn peak_bytes(meter: &Meter, events: &Events) -> Option<u64> {
    meter.peak_bytes(events.has_framework()).max(events.over_cap_bytes)
}

#[derive(Default)]
struct Stopwatch {
    started: Option<Instant>,
}

impl Stopwatch {
    /// How long `condition` has held without a break, or `None` if it does not hold.
    fn time_while(&mut self, condition: bool) -> Option<Duration> {
        self.started = condition.then(|| self.started.unwrap_or_else(Instant::now));
        self.started.map(|started| started.elapsed())
    }
}
