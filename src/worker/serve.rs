//! The worker's side: opens the device and runs the trials that arrive on stdin.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use sweep_engine::{AnyWorkload, HAS_CUDA, Hardware, Target, TrialPlan};

use super::cuda::{CUDA_WORKER, become_cuda_worker};
use super::protocol::{Outcome, REPLY_PREFIX, Reply, Request, VERSION};
use super::{Device, Role};
use crate::config::Catalog;
use crate::host::device::DeviceInfo;
use crate::host::{interrupt, machine, output, process_memory, threads};
use crate::script::{self, ScriptExecutor};
use crate::trial::console::say;
use crate::trial::exit::Exit;

/// How often sweep hears of a script's trial that is running.
const UPDATE_INTERVAL: Duration = Duration::from_millis(200);

/// What a worker has opened.
enum Opened {
    Engine(Hardware),
    Script(Box<ScriptExecutor>),
}

/// `sweep worker DEVICE [ROLE]`.
pub(crate) fn serve(device: Device, role: Role, catalog: &Catalog) -> ExitCode {
    let ordinal = match device {
        Device::Cuda(ordinal) => Some(ordinal),
        Device::Auto => machine::has_gpu().then_some(0),
        Device::Cpu => None,
    };
    match (role, ordinal) {
        (Role::Engine, None) => serve_requests(role, catalog, || engine(Hardware::cpu(), Target::Cpu)),
        (Role::Engine, Some(ordinal)) if HAS_CUDA => serve_gpu(ordinal, catalog),
        (Role::Engine, Some(_)) if !catalog.is_built_in() => serve_requests(role, catalog, || {
            Err("this program was built without CUDA; build it with the `cuda` feature of the sweep crate".into())
        }),
        (Role::Engine, Some(ordinal)) => {
            let problem = become_cuda_worker(ordinal);
            serve_requests(role, catalog, || Err(problem))
        }
        (Role::Script, _) => {
            // A signal must not end this worker at once, since it has to end the script's processes first.
            interrupt::catch();
            serve_requests(role, catalog, || {
                ScriptExecutor::open(ordinal)
                    .map(|executor| (executor.device.clone(), Opened::Script(Box::new(executor))))
            })
        }
    }
}

fn serve_gpu(ordinal: usize, catalog: &Catalog) -> ExitCode {
    serve_requests(Role::Engine, catalog, || {
        engine(Hardware::cuda(ordinal).map_err(|error| error.to_string())?, Target::Cuda)
    })
}

fn engine(hardware: Hardware, target: Target) -> Result<(DeviceInfo, Opened), String> {
    sweep_engine::start_threads();
    Ok((DeviceInfo::of(&hardware, target)?, Opened::Engine(hardware)))
}

/// `sweep-cuda ORDINAL`.
pub(crate) fn serve_cuda() -> ExitCode {
    let argument = env::args_os().nth(1).unwrap_or_default();
    if let Some(ordinal) = argument.to_str().and_then(|text| text.parse().ok()) {
        return serve_gpu(ordinal, &Catalog::built_in());
    }
    if argument == "--version" && output::print(&format!("{CUDA_WORKER} {VERSION}\n")).is_ok() {
        return Exit::Success.into();
    }
    say(&format!("{CUDA_WORKER} runs trials for sweep, which starts it; keep the two side by side and run `sweep`"));
    Exit::Refused.into()
}

fn serve_requests(
    role: Role,
    catalog: &Catalog,
    open: impl FnOnce() -> Result<(DeviceInfo, Opened), String>,
) -> ExitCode {
    let watch = end_with_parent(role).map_err(|error| format!("the worker cannot start: {error}"));
    match answer_requests(catalog, || watch.and_then(|()| open())) {
        Ok(()) => Exit::Success.into(),
        Err(error) => {
            say(&format!("the worker cannot talk to sweep: {error}"));
            Exit::Refused.into()
        }
    }
}

fn answer_requests(catalog: &Catalog, open: impl FnOnce() -> Result<(DeviceInfo, Opened), String>) -> io::Result<()> {
    send(&Reply::Hello { version: VERSION.into() })?;
    let mut opened = match open() {
        Ok((info, opened)) => send(&Reply::Ready(info)).map(|()| opened)?,
        Err(problem) => return send(&Reply::Refused(problem)),
    };
    let accept_or_refuse = |result: Result<(), String>| result.map_or_else(Reply::Refused, |()| Reply::Accepted);
    for line in io::stdin().lines() {
        send(&match (serde_json::from_str(&line?)?, &mut opened) {
            (Request::CheckPrecision(precision), Opened::Engine(hardware)) => {
                accept_or_refuse(hardware.check_precision(precision).map_err(|error| error.to_string()))
            }
            (Request::Trial { spec, plan }, Opened::Engine(hardware)) => match catalog.make(&spec) {
                Ok(workload) => Reply::Finished(run_trial(&workload, hardware, &plan)),
                Err(error) => Reply::Refused(error.to_string()),
            },
            (Request::Inspection { inspection, spec, plan }, Opened::Engine(hardware)) => {
                match catalog.make(&spec).and_then(AnyWorkload::into_tape_workload) {
                    Ok(workload) => Reply::Inspected(inspection.run(hardware, &*workload, &plan)),
                    Err(error) => Reply::Refused(error.to_string()),
                }
            }
            (Request::CheckProgram { program, folder }, Opened::Script(_)) => {
                accept_or_refuse(script::find(&program, folder.as_deref()))
            }
            (Request::CheckProtection(plan), Opened::Script(executor)) => {
                accept_or_refuse(executor.check_protection(&plan).map_err(|error| error.to_string()))
            }
            (Request::Script(plan), Opened::Script(executor)) => match run_script(executor, &plan) {
                Ok(attempt) => Reply::Attempted(attempt),
                Err(error) => {
                    Reply::Refused(format!("cannot run {}: {}", plan.command[0], threads::name_the_limit(error)))
                }
            },
            _ => Reply::Refused("the worker was started for other work".into()),
        })?;
        if interrupt::check().is_err() {
            break;
        }
    }
    Ok(())
}

fn run_trial(workload: &AnyWorkload, hardware: &Hardware, plan: &TrialPlan) -> Outcome {
    // Without the reset, the peak could be that of an earlier trial.
    let is_peak_reset = process_memory::reset_own_peak();
    let outcome = Outcome::from(workload.run_trial(hardware, plan));
    let host_bytes = process_memory::peak_resident_bytes(std::process::id());
    let host_bytes = host_bytes.filter(|_| is_peak_reset && outcome.failure.is_none());
    Outcome { host_bytes, ..outcome }
}

/// The updates have a thread of their own, so that a slow launcher cannot delay the watch over the trial's limits.
fn run_script(executor: &mut ScriptExecutor, plan: &script::Plan) -> io::Result<script::Attempt> {
    let log = script::Log::default();
    let send_update = || send(&Reply::Running(log.take_update()));
    let attempt = thread::scope(|scope| {
        let (_dropped_at_the_end, end) = mpsc::channel::<()>();
        thread::Builder::new().spawn_scoped(scope, move || {
            while end.recv_timeout(UPDATE_INTERVAL) == Err(RecvTimeoutError::Timeout) && send_update().is_ok() {}
        })?;
        executor.run(plan, &log)
    });
    send_update().and(attempt)
}

fn send(reply: &Reply) -> io::Result<()> {
    let line = format!("{REPLY_PREFIX}{}\n", serde_json::to_string(reply)?);
    let mut stdout = io::stdout().lock();
    stdout.write_all(line.as_bytes())?;
    stdout.flush()
}

/// Ends this process, even in mid-trial, once stdin is closed. That is the one sign of the parent's death that also
/// arrives through a launcher.
fn end_with_parent(role: Role) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    const CLOSED: libc::c_short = libc::POLLRDHUP;
    #[cfg(not(target_os = "linux"))]
    const CLOSED: libc::c_short = libc::POLLHUP;

    // A thread allocates as it starts. That must be over before a trial takes its baseline.
    let (started, has_started) = mpsc::sync_channel(1);
    threads::spawn(move || {
        let mut stdin = libc::pollfd { fd: libc::STDIN_FILENO, events: CLOSED, revents: 0 };
        let _ = started.send(());
        // SAFETY: `poll` is given one valid entry, `_exit` runs no code of this process, and SIGTERM is caught.
        unsafe {
            while libc::poll(&mut stdin, 1, -1) <= 0 {}
            match role {
                Role::Engine => libc::_exit(0),
                Role::Script => _ = libc::raise(libc::SIGTERM),
            }
        }
    })?;
    let _ = has_started.recv();
    Ok(())
}
