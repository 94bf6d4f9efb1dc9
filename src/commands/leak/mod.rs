//! `sweep leak`: whether memory grows from step to step, and in which part of training.

mod clues;
mod conclusion;
mod data;
mod document;
mod flags;
mod growth;
mod metric;
mod report;
mod stage;
mod verdict;

use std::time::Duration;

pub(crate) use flags::Flags;
use report::LeakReport;
use stage::StageResult;
use sweep_engine::inspection::leak::Readings;
use verdict::MIN_STEPS;

use crate::commands::shared::subject::place;
use crate::config::Catalog;
use crate::config::job::Job;
use crate::host::interrupt;
use crate::report::RunInfo;
use crate::runner::{Observed, Subject, SubjectRunner};
use crate::script::ScriptSettings;
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::{Source, Status};
use crate::worker::InspectionResult;

pub(crate) fn run(flags: &Flags, catalog: &Catalog) -> Result<Exit, Stop> {
    flags.check()?;
    interrupt::catch();
    let (subject, batch, warnings) = flags.subject.resolve(flags.steps, false, &flags.model, &flags.data, catalog)?;
    let console = Console::new(false, subject.job().map(|_| flags.stages().len()));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    let mut report = match &subject {
        Subject::Engine { job, timeout } => {
            run_stages(job, batch.expect("a built-in model is given a batch"), *timeout, flags, &console)?
        }
        Subject::Script(settings) => run_script(&subject, settings, batch, flags, &console)?,
    };
    report.warnings = console.warnings();
    // This clears the progress bar.
    drop(console);
    document::build(&report).deliver(&flags.output, &data::json(&report), &data::csv(&report))?;
    Ok(report.exit())
}

/// Runs each stage in turn. After an interrupt, the report holds the stages that finished.
fn run_stages(
    job: &Job,
    batch: usize,
    timeout: Duration,
    flags: &Flags,
    console: &Console,
) -> Result<LeakReport, Stop> {
    let stages = flags.stages();
    let user_ruled_out_amp = flags.model.no_amp || flags.model.precision.is_some();
    let may_add_amp = job.defaults.has_half_precision && !user_ruled_out_amp;
    let stage_jobs: Vec<_> = stages.iter().map(|stage| stage.job(job, may_add_amp)).collect();
    let subjects: Vec<_> =
        stage_jobs.iter().map(|job| Subject::Engine { job: Box::new(job.clone()), timeout }).collect();

    let (placement, mut method) = place(&subjects, &flags.device, console)?;
    if method.source() == Source::Estimated {
        let problem =
            "--gpu: a built-in model's leak shows only in a real run, and this GPU can only be estimated here";
        return Err(format!("{problem}; run where there is one, or set a cap with --memory").into());
    }

    let mut run_info = RunInfo::job(job);
    run_info.description.retain(|(label, _)| *label != "Trial");
    run_info.description.push(("Trial", format!("batch {batch}, {} steps in each stage", flags.steps)));
    let mut report = LeakReport::new(placement.clone(), method.source(), run_info, Some(batch));

    let mut runner = SubjectRunner::open(&subjects[0], None, &placement, &mut method, console)?;
    for (stage, job) in stages.iter().zip(&stage_jobs) {
        console.begin(stage.name().into());
        match runner.inspect_engine(stage.inspection(), job, batch, timeout) {
            Ok(InspectionResult { findings: readings, failure, .. }) => {
                let precision = Some(job.plan.precision);
                let result = StageResult { name: stage.name(), precision, readings, clues: Vec::new(), failure };
                let log_line = report.add_stage(result);
                console.count(&log_line);
            }
            Err(interrupted) => {
                report.interrupted = Some(interrupted);
                break;
            }
        }
    }
    Ok(report)
}

/// Runs the script once. Its training loop cannot be taken apart, so the report has a single stage.
fn run_script(
    subject: &Subject,
    settings: &ScriptSettings,
    batch: Option<usize>,
    flags: &Flags,
    console: &Console,
) -> Result<LeakReport, Stop> {
    let (placement, mut method) = place(std::slice::from_ref(subject), &flags.device, console)?;
    let mut runner = SubjectRunner::open(subject, None, &placement, &mut method, console)?;
    let Observed { findings: steps, mut failure, shortfall, description, .. } = runner.read_steps(settings, batch)?;
    let mut run_info = RunInfo::of(subject, &runner, None);
    run_info.description.extend(batch.map(|batch| ("Batch", batch.to_string())).into_iter().chain(description));
    if failure.is_none() && steps.len() < MIN_STEPS {
        let problem = format!("the script ended after {} of the {MIN_STEPS} steps that it takes", steps.len());
        let message = format!("{problem} to tell a leak from a warm-up; let it train for longer");
        failure = Some((Status::Error, message));
    }

    let (steps, clues) = steps.into_iter().map(|step| (step.reading, step.clues)).unzip();
    let readings = Readings { steps, ..Readings::default() };
    let result = StageResult { name: "script", precision: run_info.precision, readings, clues, failure };
    let mut report = LeakReport::new(runner.placement.clone(), runner.source(), run_info, batch);
    report.add_stage(result);
    report.shortfall = shortfall;
    Ok(report)
}
