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
use sweep_engine::inspection::profile;
use trace::TracedLine;

use crate::commands::shared::inspect_model::ModelInspector;
use crate::commands::shared::inspect_script::{self, Observed, ScriptRequest};
use crate::commands::shared::subject::{InspectionSubject, ModelRequest};
use crate::config::Catalog;
use crate::host::interrupt;
use crate::host::size::show;
use crate::report::RunInfo;
use crate::runner::Shortfall;
use crate::runner::placement::Placement;
use crate::script::Allocations;
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;
use crate::trial::{Source, Status};
use crate::worker::InspectionResult;

/// One recorded run and its analysis. Every output format is made from this.
struct ProfileReport {
    placement: Placement,
    run_info: RunInfo,
    source: Source,
    analysis: Analysis,
    failure: Option<(Status, String)>,
    shortfall: Option<Shortfall>,
    /// `None` for a script that sets its own batch size.
    batch: Option<usize>,
    /// The peak of the whole run. As in a sweep's row, it is `None` unless every step ran.
    allocated_bytes: Option<u64>,
    reserved_bytes: Option<u64>,
    /// `None` unless a flag asks for the trace and every block was recorded.
    trace: Option<Vec<TracedLine>>,
    warnings: Vec<Warning>,
}

pub(crate) fn run(flags: &Flags, catalog: &Catalog) -> Result<Exit, Stop> {
    flags.check()?;
    // The worker and the progress bar are gone after this statement, before anything is printed.
    let report =
        match flags.subject.resolve(flags.steps, flags.validate, &flags.model, &flags.data, &flags.device, catalog)? {
            InspectionSubject::Model(request) => inspect_model(*request, flags)?,
            InspectionSubject::Script(request) => inspect_script(&request, flags)?,
        };
    let json = data::json(&report, &flags.views);
    document::build(&report, flags).deliver(&flags.output, &json, &data::csv(&json))?;
    Ok(match report.status() {
        Status::Ok => Exit::Success,
        status if status.is_fault() => Exit::TrialFailed,
        _ => Exit::DoesNotFit,
    })
}

fn inspect_model(request: ModelRequest, flags: &Flags) -> Result<ProfileReport, Stop> {
    let ModelRequest { job, batch, timeout, warnings } = request;
    let console = start_recording(warnings);
    let mut inspector = ModelInspector::open(&flags.device, std::slice::from_ref(&job), &console)?;
    let InspectionResult { findings, failure, .. } = inspector.run(profile::Profile, &job, batch, timeout, &console)?;
    let source = inspector.source();
    let (placement, run_info) = (inspector.placement, RunInfo::job(&job));
    let observed = Observed { placement, run_info, source, findings, failure, shortfall: None };
    Ok(ProfileReport::new(observed, Some(batch), flags, &console))
}

fn inspect_script(request: &ScriptRequest, flags: &Flags) -> Result<ProfileReport, Stop> {
    let console = start_recording(Vec::new());
    let observed = inspect_script::profile(request, &console)?;
    Ok(ProfileReport::new(observed, request.batch, flags, &console))
}

/// Starts to catch Ctrl-C, prints the config's warnings and shows the progress bar.
fn start_recording(warnings: Vec<Warning>) -> Console {
    interrupt::catch();
    let console = Console::new(false, Some(1));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    console.begin("recording".into());
    console
}

impl ProfileReport {
    fn new(observed: Observed<impl Into<Allocations>>, batch: Option<usize>, flags: &Flags, console: &Console) -> Self {
        let Observed { placement, run_info, source, findings: history, mut failure, shortfall } = observed;
        let out_of_memory = matches!(failure, Some((Status::Oom | Status::HostOom, _)));
        let analysis = Analysis::from_history(history, out_of_memory);

        let allocated_bytes = if failure.is_none() { analysis.peak_bytes() } else { None };
        let reserved_bytes = match (allocated_bytes, source) {
            (None, _) => None,
            (Some(allocated_bytes), Source::Estimated) if run_info.command.is_none() => {
                let limit_bytes = placement.limit_bytes.unwrap_or(u64::MAX);
                let estimate = placement.estimate_of(0, Some(allocated_bytes)).under(limit_bytes);
                // A profile's message also names the limit: "12 MiB over the limit of 1024 MiB".
                failure =
                    estimate.message.map(|excess| (estimate.status, format!("{excess} of {}", show(limit_bytes))));
                estimate.reserved_bytes
            }
            (Some(_), _) => analysis.reserved_bytes(),
        };

        let threshold = flags.views.trace_threshold().filter(|_| analysis.has_whole_timeline());
        let trace = threshold.map(|threshold| trace::trace_lines(&analysis, threshold));
        let warnings = console.warnings();
        Self {
            placement,
            run_info,
            source,
            analysis,
            failure,
            shortfall,
            batch,
            allocated_bytes,
            reserved_bytes,
            trace,
            warnings,
        }
    }

    fn status(&self) -> Status {
        self.failure.as_ref().map_or(Status::Ok, |(status, _)| *status)
    }

    /// A failure's message has the cause on its first line, and the last output of the run after that.
    fn failure_message(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, message)| message.as_str())
    }
}
