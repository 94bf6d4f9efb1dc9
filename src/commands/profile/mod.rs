//! `sweep profile`: records the allocations of a few train steps once, and derives every view from them.

mod analysis;
mod data;
mod document;
mod flags;
mod html;
mod tables;
mod tensors;
#[cfg(test)]
mod tests;
mod trace;

use analysis::Analysis;
pub(crate) use flags::Flags;
use trace::TracedLine;

use crate::commands::shared::subject::place;
use crate::config::Catalog;
use crate::host::interrupt;
use crate::host::size::show;
use crate::report::RunInfo;
use crate::runner::placement::Placement;
use crate::runner::{Observed, Shortfall, Subject, SubjectRunner};
use crate::script::FIRST_STEPS;
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;
use crate::trial::{Coverage, Source, Status, Trial};

/// One recorded run and its analysis. Every output format is made from this.
struct ProfileReport {
    placement: Placement,
    run_info: RunInfo,
    source: Source,
    analysis: Analysis,
    failure: Option<(Status, String)>,
    shortfall: Option<Shortfall>,
    /// The estimate of a script's whole run.
    rehearsed: Option<Trial>,
    /// `None` for a script that sets its own batch size.
    batch: Option<usize>,
    /// The peak of the whole run. As in a sweep's row, it is `None` unless every step ran.
    allocated_bytes: Option<u64>,
    reserved_bytes: Option<u64>,
    /// The least limit under which the steps run. For a built-in model it is the reserved peak.
    needed_bytes: Option<u64>,
    /// `None` unless a flag asks for the trace and every block was recorded.
    trace: Option<Vec<TracedLine>>,
    warnings: Vec<Warning>,
}

pub(crate) fn run(flags: &Flags, catalog: &Catalog) -> Result<Exit, Stop> {
    flags.check()?;
    let report = record(flags, catalog)?;
    let json = data::json(&report, &flags.views);
    document::build(&report, flags).deliver(&flags.output, &json, &data::csv(&json))?;
    Ok(match report.status() {
        Status::Ok => Exit::Success,
        status if status.is_fault() => Exit::TrialFailed,
        _ => Exit::DoesNotFit,
    })
}

/// Runs the subject once. The worker and the progress bar are gone when it returns, before anything is printed.
fn record(flags: &Flags, catalog: &Catalog) -> Result<ProfileReport, Stop> {
    let steps = flags.steps.unwrap_or(FIRST_STEPS);
    let (mut subject, batch, warnings) =
        flags.subject.resolve(steps, flags.validate, &flags.model, &flags.data, catalog)?;
    if let Subject::Script(settings) = &mut subject
        && settings.module.is_none()
    {
        settings.rehearsal_steps = flags.rehearsal.steps(flags.steps, &flags.subject.protection.request());
    }
    interrupt::catch();
    let console = Console::new(false, Some(1));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    let (placement, mut method) = place(std::slice::from_ref(&subject), &flags.device, &console)?;
    let mut runner = SubjectRunner::open(&subject, None, &placement, &mut method, &console)?;
    console.begin("recording".into());
    let Observed { findings, mut failure, needed_bytes, shortfall, description, rehearsed } = runner.profile(batch)?;
    let mut run_info = RunInfo::of(&subject, &runner, None);
    run_info.description.extend(description);
    let (source, placement) = (runner.source(), runner.placement);

    let out_of_memory = matches!(failure, Some((Status::Oom | Status::HostOom, _)));
    let analysis = Analysis::from_history(findings, out_of_memory);
    let allocated_bytes = if failure.is_none() { analysis.peak_bytes() } else { None };
    let reserved_bytes = match (allocated_bytes, source) {
        (None, _) => None,
        (Some(allocated_bytes), Source::Estimated) if subject.job().is_some() => {
            let limit_bytes = placement.limit_bytes.unwrap_or(u64::MAX);
            let estimate = placement.estimate_of(0, Some(allocated_bytes)).under(limit_bytes);
            // A profile's message also names the limit: "12 MiB over the limit of 1024 MiB".
            failure = estimate.message.map(|excess| (estimate.status, format!("{excess} of {}", show(limit_bytes))));
            estimate.reserved_bytes
        }
        (Some(_), _) => analysis.reserved_bytes(),
    };

    let threshold = flags.views.trace_threshold().filter(|_| analysis.has_whole_timeline());
    let trace = threshold.map(|threshold| trace::trace_lines(&analysis, threshold));
    Ok(ProfileReport {
        placement,
        run_info,
        source,
        analysis,
        failure,
        shortfall,
        rehearsed,
        batch,
        allocated_bytes,
        reserved_bytes,
        needed_bytes: needed_bytes.or(reserved_bytes),
        trace,
        warnings: console.warnings(),
    })
}

impl ProfileReport {
    fn status(&self) -> Status {
        self.failure.as_ref().map_or(Status::Ok, |(status, _)| *status)
    }

    fn coverage(&self) -> Option<&Coverage> {
        self.rehearsed.as_ref()?.script.as_ref()?.coverage.as_deref()
    }

    /// A failure's message has the cause on its first line, and the last output of the run after that.
    fn failure_message(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, message)| message.as_str())
    }
}
