//! Sweeps any subject, and publishes the report.

use super::maximize;
use super::publish::{deliver, publish};
use super::several_gpus::sweep_gpus;
use crate::cli::{ReportFlags, SweepRequest};
use crate::host::interrupt::{self, Interrupted};
use crate::report::{Baseline, Report, RunInfo, Sweep};
use crate::runner::placement::Placement;
use crate::runner::{AnyRunner, EstimatedRunner, Method, ScriptEstimates, Shortfall, Subject};
use crate::search::{Batches, Driver, Estimator, Policy, SweepOutcome};
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;
use crate::trial::{Source, Trial, own_limit, refusal};

/// `subjects` has one entry for each variant. `warnings` are those about the flags and the config.
pub(crate) fn run_sweep(
    subjects: &[Subject],
    request: &SweepRequest,
    warnings: Vec<Warning>,
    flags: &ReportFlags,
) -> Result<Exit, Stop> {
    if let Some(maximize) = &request.maximize {
        subjects.iter().try_for_each(|subject| maximize::check(maximize, request.sizes, subject))?;
    }
    let baseline = read_baseline(subjects, request, flags)?;
    interrupt::catch();
    let trial_count: Option<usize> = subjects.iter().map(|subject| request.batches_of(subject).count()).sum();
    let is_count_known = request.confirm_steps.is_none() && request.several_gpus.is_none();
    let console = Console::new(flags.quiet, trial_count.filter(|_| is_count_known));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    console.begin("starting".into());
    if let Some(choice) = &request.several_gpus {
        let report = sweep_gpus(choice, subjects, request, &console)?;
        drop(console);
        return deliver(report.publication(), report.exit(flags.check), baseline.as_ref(), flags);
    }
    let (placement, mut method) = request.place(&console)?;
    let report = run_trials(subjects, request, placement, &mut method, &console)?;
    // This ends the worker, and clears the progress bar.
    drop((method, console));
    publish(&report, baseline.as_ref(), flags)
}

fn read_baseline(
    subjects: &[Subject],
    request: &SweepRequest,
    flags: &ReportFlags,
) -> Result<Option<Baseline>, String> {
    let Some(path) = &flags.baseline else { return Ok(None) };
    let baseline = Baseline::read(path, flags.tolerance, request.batches.is_search())?;
    let listed_sizes =
        |subject| if let Batches::Listed(sizes) = request.batches_of(subject) { Some(sizes) } else { None };
    if let Some(lists) = subjects.iter().map(listed_sizes).collect::<Option<Vec<_>>>() {
        baseline.check_has_any(&lists.concat())?;
    }
    Ok(Some(baseline))
}

/// Sweeps each subject on one device.
pub(super) fn run_trials(
    subjects: &[Subject],
    request: &SweepRequest,
    placement: Placement,
    method: &mut Method,
    console: &Console,
) -> Result<Report, Stop> {
    match &request.maximize {
        Some(maximize) => maximize::run_values(maximize, subjects, request, &placement, method, console),
        None => run_batches(subjects, request, placement, method, console),
    }
}

/// Lists or searches the batch sizes of each subject.
pub(super) fn run_batches(
    subjects: &[Subject],
    request: &SweepRequest,
    mut placement: Placement,
    method: &mut Method,
    console: &Console,
) -> Result<Report, Stop> {
    subjects.iter().try_for_each(|subject| subject.check(method))?;
    let mut source = method.source();
    let policy = request.policy(&placement, method);

    let mut sweeps = Vec::new();
    let mut interrupted = None;
    for subject in subjects {
        let mut runner = AnyRunner::open(subject, method, &placement, console)?;
        let estimator = subject.estimator(&placement);
        let driver = Driver {
            batches: &request.batches_of(subject),
            policy: policy.clone(),
            source,
            estimator: estimator.as_ref().map(|estimator| estimator as &dyn Estimator),
            steps: subject.steps(),
            confirm_steps: request.confirm_steps,
            variant: &subject.variant(),
            console,
        };
        // A variant after an interrupt has no trials, but the report's header still describes it.
        let outcome = if interrupted.is_none() { driver.run(runner.as_runner()) } else { SweepOutcome::default() };
        interrupted = interrupted.or(outcome.interrupted);
        if let Some(reason) = refusal(&outcome.trials) {
            return Err(subject.variant().qualify(reason).into());
        }
        if let (AnyRunner::Script(runner), None) = (&runner, interrupted) {
            runner.check_edits_arrived()?;
        }

        // With several GPUs, their table is the advice.
        let shortfalls = match policy.as_ref().filter(|_| outcome.answer.is_some() && request.several_gpus.is_none()) {
            Some(policy) => advise(subject, request, &outcome.trials, policy, estimator, &mut runner),
            None => Ok(Vec::new()),
        };
        let shortfalls = shortfalls.unwrap_or_else(|interrupt| {
            interrupted = Some(interrupt);
            Vec::new()
        });
        let run_info = match &runner {
            AnyRunner::Measured(runner) => RunInfo::job(runner.job),
            AnyRunner::Estimated(runner) => RunInfo::job(runner.job),
            AnyRunner::Script(runner) => RunInfo::script(runner, request.confirm_steps),
        };
        // A script is measured only if it runs a framework on a GPU.
        let is_sampled = outcome.trials.iter().all(|trial| trial.source == Source::Sampled);
        if matches!(subject, Subject::Script(_) | Subject::Module(_)) && source == Source::Measured && is_sampled {
            source = Source::Sampled;
        }
        let own_batch = request.own_batch_of(subject);
        sweeps.push(Sweep {
            run_info,
            own_batch,
            maximized_key: None,
            trials: outcome.trials,
            answer: outcome.answer,
            shortfalls,
        });
    }
    placement.count_context_of(sweeps.iter().flat_map(|sweep| &sweep.trials));
    // The variants share one header, which shows the highest of their limits.
    let own_limits: Option<Vec<_>> = sweeps.iter().map(|sweep| Some(own_limit(&sweep.trials)?.bytes)).collect();
    if let Some(bytes) = own_limits.and_then(|limits| limits.into_iter().max()) {
        placement.keep_to_own_limit(bytes);
    }
    let (batches, cluster) = (request.batches.clone(), request.cluster);
    let report = Report { placement, source, batches, cluster, sweeps, warnings: console.warnings(), interrupted };
    Ok(report.with_emulated_gpus())
}

fn advise(
    subject: &Subject,
    request: &SweepRequest,
    trials: &[Trial],
    policy: &Policy,
    estimator: Option<EstimatedRunner>,
    runner: &mut AnyRunner,
) -> Result<Vec<Shortfall>, Interrupted> {
    let asked = request.asked_batches_of(subject);
    match (estimator, runner) {
        (Some(mut estimator), _) => Shortfall::of_sweep(&asked, trials, policy, &mut estimator),
        (None, AnyRunner::Script(runner)) => {
            let module = if let Subject::Module(module) = subject { Some(&**module) } else { None };
            let limit_bytes = policy.under_limit_of(trials).limit_bytes;
            let mut estimates = ScriptEstimates { runner, module, limit_bytes, gpus: request.cluster.gpus };
            Shortfall::of_sweep(&asked, trials, policy, &mut estimates)
        }
        (None, _) => Ok(Vec::new()),
    }
}
