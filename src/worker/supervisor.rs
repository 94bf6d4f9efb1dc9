//! Keeps one worker for as long as it can be reused, and starts another when it cannot.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use sweep_engine::{Precision, TrialPlan, WorkloadSpec};

use super::process::{NoReply, WorkerProcess};
use super::protocol::{Outcome, Reply, Request, VERSION};
use super::{AnyInspection, Device, InspectionResult, Launcher, Role};
use crate::host::device::DeviceInfo;
use crate::host::interrupt::Interrupted;
use crate::host::machine;
use crate::script;
use crate::trial::Status;
use crate::trial::console::Console;
use crate::trial::death;
use crate::trial::exit::Stop;

/// How long a worker may take to open its device. The wait for a launcher to start it has no limit.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// The worker enforces a script's time-out itself, and then has this long to end its processes.
const SCRIPT_END_TIMEOUT: Duration = Duration::from_secs(120);
const WORKER: &str = "the worker";
const OUT_OF_TURN: &str = "the worker answered out of turn; a launcher must start exactly one (srun --ntasks=1)";
const CUDA_NEEDS: &str = "\nsweep-cuda needs NVIDIA's driver, cuBLAS, cuRAND and cuDNN 9: install what is missing.";

/// What a worker sent back, or the status and message of the trial in which it was lost.
pub(crate) type OrLost<T> = Result<T, (Status, String)>;

pub(crate) struct Supervisor {
    program: PathBuf,
    launcher: Option<Launcher>,
    device: Device,
    role: Role,
    process: Option<WorkerProcess>,
}

impl Supervisor {
    /// Starts the first worker, and says which device it found.
    pub fn start(
        role: Role,
        device: Device,
        launcher: Option<Launcher>,
        console: &Console,
    ) -> Result<(Self, DeviceInfo), Stop> {
        let program = env::current_exe().map_err(|error| format!("cannot find sweep's own file: {error}"))?;
        let mut supervisor = Self { program, launcher, device, role, process: None };
        let (process, info) = supervisor.spawn(console)?;
        supervisor.process = Some(process);
        // A later worker may land on another node, and must not fall back to its CPU.
        if device == Device::Auto {
            supervisor.device = if info.target == sweep_engine::Target::Cpu { Device::Cpu } else { Device::Cuda(0) };
        }
        Ok((supervisor, info))
    }

    /// Refuses a precision that the device does not have.
    pub fn check_precision(&mut self, precision: Precision, console: &Console) -> Result<(), Stop> {
        self.require(&Request::CheckPrecision(precision), console)
    }

    /// Refuses a program that the worker's machine does not have.
    pub fn check_program(&mut self, program: &str, console: &Console) -> Result<(), Stop> {
        self.require(&Request::CheckProgram { program: program.into(), folder: script::folder() }, console)
    }

    /// Refuses a `--protection` that the worker's machine does not allow.
    pub fn check_protection(&mut self, plan: &script::Plan, console: &Console) -> Result<(), Stop> {
        self.require(&Request::CheckProtection(plan.clone()), console)
    }

    fn require(&mut self, request: &Request, console: &Console) -> Result<(), Stop> {
        let mut process = self.running_worker(console)?;
        match process.ask(request, START_TIMEOUT, &mut drop) {
            Ok(Reply::Accepted) => self.process = Some(process),
            Ok(Reply::Refused(problem)) => return Err(Stop::Refused(problem)),
            other => return Err(self.failed_start(other, &process)),
        }
        Ok(())
    }

    /// Runs one trial. Whatever happens to the worker becomes the trial's outcome.
    pub fn run_trial(
        &mut self,
        spec: &WorkloadSpec,
        plan: TrialPlan,
        timeout: Duration,
        console: &Console,
    ) -> Result<Outcome, Interrupted> {
        let request = Request::Trial { spec: spec.clone(), plan: Box::new(plan) };
        Ok(match self.exchange(&request, timeout, console, &mut drop)? {
            Ok((Reply::Finished(mut outcome), process)) => {
                self.keep_if_reusable(process, &mut outcome.failure, outcome.reusable);
                outcome
            }
            Ok((reply, _)) => Outcome::lost(Status::Error, unexpected(reply)),
            Err((status, message)) => Outcome::lost(status, message),
        })
    }

    /// Runs one inspection. Whatever happens to the worker becomes its failure.
    pub fn inspect<T: Default + DeserializeOwned>(
        &mut self,
        inspection: AnyInspection,
        spec: &WorkloadSpec,
        plan: TrialPlan,
        timeout: Duration,
        console: &Console,
    ) -> Result<InspectionResult<T>, Interrupted> {
        let request = Request::Inspection { inspection, spec: spec.clone(), plan: Box::new(plan) };
        Ok(match self.exchange(&request, timeout, console, &mut drop)? {
            Ok((Reply::Inspected(InspectionResult { findings, mut failure, reusable }), process)) => {
                self.keep_if_reusable(process, &mut failure, reusable);
                match serde_json::from_value(findings) {
                    Ok(findings) => InspectionResult { findings, failure, reusable },
                    Err(error) => {
                        InspectionResult::lost(Status::Error, format!("the worker's findings cannot be read: {error}"))
                    }
                }
            }
            Ok((reply, _)) => InspectionResult::lost(Status::Error, unexpected(reply)),
            Err((status, message)) => InspectionResult::lost(status, message),
        })
    }

    /// Adds what the worker printed to a failure, and keeps the worker if it can be reused.
    fn keep_if_reusable(&mut self, process: WorkerProcess, failure: &mut Option<(Status, String)>, reusable: bool) {
        if let Some((_, message)) = failure {
            *message = with_log(message, &process);
        }
        self.process = reusable.then_some(process);
    }

    /// Runs the user's command once.
    pub fn run_script(
        &mut self,
        plan: script::Plan,
        console: &Console,
        on_update: &mut dyn FnMut(script::Update),
    ) -> Result<OrLost<script::Run>, Interrupted> {
        // A trial may first wait for its template as long as it may then run.
        let timeout = plan.timeout.saturating_mul(2).saturating_add(SCRIPT_END_TIMEOUT);
        let request = Request::Script(plan);
        let mut has_waited = false;
        loop {
            let attempt = match self.exchange(&request, timeout, console, on_update)? {
                Ok((Reply::Attempted(attempt), process)) => {
                    self.process = Some(process);
                    attempt
                }
                Ok((other, _)) => return Ok(Err((Status::Error, unexpected(other)))),
                Err(lost) => return Ok(Err(lost)),
            };
            match attempt {
                script::Attempt::Ran(run) => return Ok(Ok(*run)),
                script::Attempt::FolderInUse if !has_waited => {
                    console.note("waiting for another sweep's trial in this folder to end");
                    has_waited = true;
                }
                script::Attempt::FolderInUse | script::Attempt::OverlayExtended | script::Attempt::ForkInDoubt => {}
            }
        }
    }

    fn exchange(
        &mut self,
        request: &Request,
        timeout: Duration,
        console: &Console,
        on_update: &mut dyn FnMut(script::Update),
    ) -> Result<OrLost<(Reply, WorkerProcess)>, Interrupted> {
        let mut process = match self.running_worker(console) {
            Ok(process) => process,
            Err(Stop::Refused(problem)) => return Ok(Err((Status::Error, problem))),
            Err(Stop::Interrupted(interrupted)) => return Err(interrupted),
        };
        let kills_before = machine::oom_kills();
        let (status, cause) = match process.ask(request, timeout, on_update) {
            Ok(reply) => return Ok(Ok((reply, process))),
            Err(NoReply::TimedOut) => death::timed_out(timeout),
            Err(NoReply::Ended(exit)) => {
                death::explain(WORKER, exit, &process.log(), machine::oom_kills() > kills_before)
            }
            Err(NoReply::Interrupted(interrupted)) => return Err(interrupted),
        };
        Ok(Err((status, with_log(&cause, &process))))
    }

    /// The worker that was kept, or a new one if there is none or it has ended since.
    fn running_worker(&mut self, console: &Console) -> Result<WorkerProcess, Stop> {
        match self.process.take().and_then(|mut process| process.is_running().then_some(process)) {
            Some(process) => Ok(process),
            None => Ok(self.spawn(console)?.0),
        }
    }

    fn spawn(&self, console: &Console) -> Result<(WorkerProcess, DeviceInfo), Stop> {
        let launched = self.launcher.is_some();
        let command = self.command();
        let name = command.get_program().display().to_string();
        let flag = if launched { "--launcher: " } else { "" };
        let mut process = WorkerProcess::spawn(command, launched || self.role == Role::Script)
            .map_err(|error| format!("{flag}cannot start {name}: {error}"))?;

        // What a launcher prints before the worker starts, such as its place in the queue, is shown to the user.
        let hello = if launched {
            process.receive(None, &|line| console.note(line), &mut drop)
        } else {
            process.receive(Some(START_TIMEOUT), &|_| {}, &mut drop)
        };
        match hello {
            Ok(Reply::Hello { version }) if version == VERSION => {}
            Ok(Reply::Hello { version }) => {
                let problem = format!("the worker is version {version}, but sweep is {VERSION}");
                return Err(
                    self.refusal(format!("{problem}; install sweep and sweep-cuda together, from the same sources"))
                );
            }
            other => return Err(self.failed_start(other, &process)),
        }
        match process.receive(Some(START_TIMEOUT), &|_| {}, &mut drop) {
            Ok(Reply::Ready(info)) => Ok((process, info)),
            Ok(Reply::Refused(problem)) => Err(self.refusal(problem)),
            other => Err(self.failed_start(other, &process)),
        }
    }

    fn command(&self) -> Command {
        let mut command = match &self.launcher {
            Some(launcher) => {
                let mut command = Command::new(&launcher.program);
                command.args(&launcher.arguments).arg(&self.program);
                command
            }
            None => Command::new(&self.program),
        };
        command.arg("worker").arg(self.device.to_string()).args((self.role == Role::Script).then_some("script"));
        if self.role == Role::Engine {
            // A backtrace would push the cause of a crash out of the last lines, which are all that is kept.
            command.env("RUST_BACKTRACE", "0");
        }
        command
    }

    fn failed_start(&self, answer: Result<Reply, NoReply>, process: &WorkerProcess) -> Stop {
        let cause = match answer {
            Ok(_) => return Stop::Refused(OUT_OF_TURN.into()),
            Err(NoReply::Interrupted(interrupted)) => return interrupted.into(),
            Err(NoReply::TimedOut) => format!("the worker did not start in {} s", START_TIMEOUT.as_secs()),
            Err(NoReply::Ended(exit)) => format!("{} before it was ready", death::explain(WORKER, exit, &[], false).1),
        };
        let mut problem = with_log(&cause, process);
        if self.launcher.is_some() {
            let program = self.program.display();
            problem += &format!("\nThe launcher must pass stdin and stdout on, to a machine that has {program}.");
        }
        if self.device != Device::Cpu && self.role == Role::Engine {
            problem += CUDA_NEEDS;
        }
        self.refusal(problem)
    }

    fn refusal(&self, problem: String) -> Stop {
        Stop::Refused(match self.device {
            Device::Cpu => problem,
            _ if self.role == Role::Script => format!("{problem}\nWithout a GPU, pass --device cpu to run on the CPU."),
            _ => {
                format!("{problem}\nWithout a GPU, pass --device cpu to run on the CPU, or --estimate to run nothing.")
            }
        })
    }
}

fn unexpected(reply: Reply) -> String {
    if let Reply::Refused(problem) = reply { problem } else { OUT_OF_TURN.into() }
}

fn with_log(cause: &str, process: &WorkerProcess) -> String {
    [&[cause], &process.log()[..]].concat().join("\n")
}
