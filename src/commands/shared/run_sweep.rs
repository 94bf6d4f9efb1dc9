//! Sweeps any subject, and publishes the report.

use super::publish::{deliver, publish};
use super::several_gpus::sweep_gpus;
use crate::cli::{ReportFlags, SweepRequest};
use crate::host::gpus::calibration;
use crate::host::interrupt;
use crate::report::{Baseline, Report, RunInfo, Sweep};
use crate::runner::placement::Placement;
use crate::runner::{Method, Shortfall, Subject, SubjectRunner, ValueAxis};
use crate::search::{Answer, Batches, Driver, Sizes, SweepOutcome, saturation};
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;
use crate::trial::{JobPlan, Source, Status, refusal, trusted_passes};

/// `subjects` has one entry for each variant. `warnings` are those about the flags and the config.
pub(crate) fn run_sweep(
    subjects: &[Subject],
    request: &SweepRequest,
    warnings: Vec<Warning>,
    flags: &ReportFlags,
) -> Result<Exit, Stop> {
    subjects.iter().try_for_each(|subject| request.values_of(subject).map(drop))?;
    if request.is_for_sbatch && subjects.len() > 1 {
        return Err("--format sbatch gives the header of one job, so it takes no --vary".to_owned().into());
    }
    let baseline = read_baseline(subjects, request, flags)?;
    interrupt::catch();
    let trial_count: Option<usize> = subjects.iter().map(|subject| request.batches_of(subject).count()).sum();
    let is_count_known = request.confirm_steps.is_none() && request.several_gpus.is_none();
    let console = Console::new(flags.quiet, trial_count.filter(|_| is_count_known));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    calibration::problems().for_each(|problem| console.warn(Warning::Config(problem.clone())));
    console.begin("starting".into());
    if let Some(choice) = &request.several_gpus {
        let report = sweep_gpus(choice, subjects, request, &console)?;
        drop(console);
        return deliver(report.publication(&flags.output), report.exit(flags.check), baseline.as_ref(), flags);
    }
    let (placement, mut method) = request.place(&console)?;
    let report = sweep_subjects(subjects, request, &placement, &mut method, &console)?;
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
pub(super) fn sweep_subjects(
    subjects: &[Subject],
    request: &SweepRequest,
    placement: &Placement,
    method: &mut Method,
    console: &Console,
) -> Result<Report, Stop> {
    let mut whole: Option<Report> = None;
    for subject in subjects {
        let mut runner = SubjectRunner::open(subject, request.values_of(subject)?, placement, method, console)?;
        // A variant after an interrupt has no trials, but the report's header still describes it.
        let report = match whole.as_ref().and_then(|whole| whole.interrupted) {
            None => sweep_subject(&mut runner, request, console)?,
            interrupted => {
                report_of(&mut runner, SweepOutcome { interrupted, ..Default::default() }, request, console)?
            }
        };
        whole = Some(match whole {
            None => report,
            // The variants share one header, which shows the highest of their limits.
            Some(earlier) => Report {
                placement: std::cmp::max_by_key(report.placement, earlier.placement, |it| it.limit_bytes),
                source: if earlier.source == Source::Sampled { earlier.source } else { report.source },
                sweeps: [earlier.sweeps, report.sweeps].concat(),
                ..report
            },
        });
    }
    Ok(whole.expect("there is a subject").with_emulated_gpus())
}

fn sweep_subject(runner: &mut SubjectRunner, request: &SweepRequest, console: &Console) -> Result<Report, Stop> {
    let policy = request.policy(&runner.placement, runner.is_emulated());
    runner.rehearsals.is_for_search = request.batches.is_search();
    // Reading a trial's makeup takes a tenth of a second, and a search seldom ends in advice.
    runner.keeps_needs = !request.batches.is_search() && request.several_gpus.is_none();
    let mut outcome = driver(runner, request, console).run(policy);
    let recommended = outcome.answer.as_ref().and_then(Answer::recommended_size);
    if let Some(trial) = outcome.trials.iter_mut().find(|trial| Some(trial.size()) == recommended) {
        outcome.interrupted = runner.complete(trial).err();
    }
    let mut report = report_of(runner, outcome, request, console)?;

    // With several GPUs, their table is the advice.
    let sweep = &mut report.sweeps[0];
    let is_advised = sweep.answer.is_some() && request.several_gpus.is_none() && runner.values.is_none();
    if let Some(policy) = request.policy(&runner.placement, runner.is_emulated()).filter(|_| is_advised) {
        match Shortfall::of_sweep(&request.asked_batches_of(runner.subject), &sweep.trials, &policy, runner) {
            Ok(shortfalls) => sweep.shortfalls = shortfalls,
            Err(interrupted) => report.interrupted = Some(interrupted),
        }
    }
    for trial in sweep.trials.iter_mut().filter(|trial| trial.status == Status::Oom && trial.needed_bytes.is_none()) {
        let shortfall = sweep.shortfalls.iter().find(|shortfall| shortfall.batch == Some(trial.batch));
        if let Some(bytes) = shortfall.and_then(|shortfall| shortfall.needed_bytes) {
            trial.needed_bytes = Some(bytes);
            trial.set_source("needed_bytes", Source::Estimated);
        }
    }
    Ok(Report { warnings: console.warnings(), ..report })
}

pub(super) fn driver<'a>(runner: &'a mut SubjectRunner, request: &SweepRequest, console: &'a Console) -> Driver<'a> {
    let subject = runner.subject;
    Driver {
        batches: request.batches_of(subject),
        source: runner.source(),
        is_script: subject.script().is_some(),
        steps: subject.steps(),
        confirm_steps: request.confirm_steps,
        variant: subject.variant(),
        console,
        runner,
    }
}

/// The report on one subject, without advice. Fails if its trials have shown that the input is bad.
pub(super) fn report_of(
    runner: &mut SubjectRunner,
    outcome: SweepOutcome,
    request: &SweepRequest,
    console: &Console,
) -> Result<Report, Stop> {
    let (subject, SweepOutcome { mut trials, mut answer, mut interrupted }) = (runner.subject, outcome);
    // A module may refuse some values of `--maximize`. That is a row like any error.
    let is_refused = runner.values.is_none() || trials.iter().all(|trial| trial.script().refusal.is_some());
    if let Some(reason) = refusal(&trials).filter(|_| is_refused) {
        return Err(subject.variant().qualify(reason).into());
    }
    if interrupted.is_none() {
        runner.facts.check_edits_arrived()?;
    }

    runner.add_times(&mut trials)?;
    if let Some(answer) = answer.as_mut().filter(|_| runner.is_emulated()) {
        answer.saturation_batch = saturation(&trials);
    }
    let accumulation_steps = answer.as_ref().and_then(|it| it.recommendation.as_ref()?.accumulation_steps).unwrap_or(1);
    let job = answer.as_ref().and_then(|answer| answer.recommended_trial(&trials)).and_then(|trial| {
        let gpus = request.cluster.gpus.max(trial.script().ranks.unwrap_or(1));
        let job =
            runner.job(trial, JobPlan { gpus, accumulation_steps, length: request.run_length }, request.is_for_sbatch);
        job.map_err(|signal| interrupted = Some(signal)).ok()
    });

    let mut run_info = RunInfo::of(subject, runner, request.confirm_steps);
    if let Some(ValueAxis { key, batch, lowest }) = &runner.values {
        let passes = trusted_passes(&trials);
        if let [smallest, .., largest] = passes[..]
            && smallest.allocated_bytes.is_some()
            && smallest.allocated_bytes == largest.allocated_bytes
        {
            console.warn(Warning::ValueIgnored { key: key.clone() });
        }
        // The header describes the subject at the largest value that passed.
        let largest = subject.with_value(key, passes.last().map_or(*lowest, |trial| trial.size()))?;
        run_info = RunInfo { variant: subject.variant(), ..RunInfo::of(&largest, runner, None) };
        let Sizes { floor, ceiling, multiple_of, .. } = request.sizes;
        let search = format!("{key} from {floor} to {ceiling} in steps of {multiple_of}, at batch {batch}");
        run_info.description.push(("Maximized", search));
    }

    // A script is measured only if it runs a framework on a GPU.
    let is_sampled = subject.script().is_some() && trials.iter().all(|trial| trial.source == Source::Sampled);
    let source = if is_sampled && !runner.is_emulated() { Source::Sampled } else { runner.source() };
    let (own_batch, maximized_key) = (request.own_batch_of(subject), runner.values.clone().map(|axis| axis.key));
    Ok(Report {
        placement: runner.placement.clone(),
        source,
        batches: request.batches.clone(),
        cluster: request.cluster,
        sweeps: vec![Sweep { run_info, own_batch, maximized_key, trials, answer, shortfalls: Vec::new(), job }],
        warnings: console.warnings(),
        interrupted,
    })
}
