//! `sweep compare`: which variant is faster and smaller, at which size.
//!
//! A cell is one variant at one size. Variants that should compute the same result are checked first.

mod agreement;
mod candidate;
mod cell;
mod conclusion;
mod data;
mod document;
mod numbers;
mod report;
mod variant_grid;

use std::time::Duration;

use cell::Cell;
use report::ComparisonReport;
use sweep_engine::Defaults;
use sweep_engine::inspection::passes::Passes;
use variant_grid::VariantGrid;

use crate::cli::{DataFlags, DeviceFlags, ModelFlags, OutputFlags, trial_timeout, values};
use crate::commands::shared::subject::place;
use crate::config::Catalog;
use crate::host::interrupt;
use crate::report::RunInfo;
use crate::runner::{Method, Subject, SubjectRunner};
use crate::trial::console::Console;
use crate::trial::exit::{Exit, Stop};

const EXAMPLES: &str = "\
Examples:
  sweep compare --set model.name=distortion                    The model's own variants and sizes.
  sweep compare --vary train.checkpointing=false,true          What does checkpointing cost and save?
  sweep compare --vary train.precision=f32,bf16 --estimate     Peaks alone, without running.
  sweep compare --model lib.nets:UNet --vary model.depth=4,5   The same for my own PyTorch module.

Exit status:
  0 a cell ran, 1 none fits, 2 bad flags, config or files, 3 variants disagree, or a cell ended in an error,
  a time-out or a NaN.";

const DEFAULT_BUDGET: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("vary", |arg| arg.help("The variants to compare; repeat it for more variants or for sizes")))]
pub(crate) struct Flags {
    /// The sizes to compare at [default: the model's own]
    #[arg(long, alias = "batch-size", value_name = "N", num_args = 1.., value_delimiter = ',')]
    #[arg(value_parser = values::batch)]
    batch_sizes: Vec<usize>,
    /// How often each cell is timed [default: the model's own: 10, or 100 for distortion]
    #[arg(long, value_name = "N", value_parser = values::steps)]
    repeats: Option<usize>,
    /// Stop repeating a cell after this long, once it has 3 repeats [default: 10, or no limit with --repeats]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    budget: Option<Duration>,
    /// End a cell that takes longer [default: 600 for each repeat]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    pub output: OutputFlags,
}

impl Flags {
    fn repeats(&self, defaults: &Defaults) -> usize {
        self.repeats.unwrap_or(defaults.repeats).max(1)
    }

    /// The time limit allows for two passes besides the timed repeats.
    fn cell_timeout(&self, defaults: &Defaults) -> Duration {
        trial_timeout(self.timeout, self.repeats(defaults) + 2)
    }
}

pub(crate) fn run(flags: &Flags, catalog: &Catalog) -> Result<Exit, Stop> {
    flags.output.check(&flags.model, &flags.data)?;
    let report = run_comparison(flags, catalog)?;
    let run_infos = &report.run_infos;
    let json = data::json(&report, &run_infos[0]);
    let csv = data::csv(&report, &run_infos[0]);
    document::build(&report, run_infos).deliver(&flags.output, &json, &csv)?;
    Ok(report.exit())
}

/// Runs the checks and the cells. The worker and the progress bar are gone when it returns, before anything is printed.
fn run_comparison(flags: &Flags, catalog: &Catalog) -> Result<ComparisonReport, Stop> {
    let (grid, warnings) = VariantGrid::resolve(flags, catalog)?;
    let defaults = grid.candidates[0].defaults();
    let batches = if flags.batch_sizes.is_empty() { defaults.batch_sizes.clone() } else { flags.batch_sizes.clone() };
    if batches.is_empty() {
        return Err(Stop::Refused("this model has no batch sizes of its own; name them with --batch-sizes".into()));
    }
    let repeats = flags.repeats(&defaults);
    let default_budget = flags.repeats.is_none().then_some(DEFAULT_BUDGET);
    let budget = flags.budget.or(default_budget);

    interrupt::catch();
    let cell_count = grid.candidates.len() * batches.len();
    let console = Console::new(false, Some(cell_count));
    warnings.into_iter().for_each(|warning| console.warn(warning));
    let (placement, mut method) = place(&grid.candidates, &flags.device, &console)?;
    let mut run_infos = Vec::new();
    for candidate in &grid.candidates {
        let runner = SubjectRunner::open(candidate, None, &placement, &mut method, &console)?;
        run_infos.push(RunInfo::of(candidate, &runner, None));
    }
    let mut report = ComparisonReport {
        placement,
        source: method.source(),
        grid,
        run_infos: Vec::new(),
        repeats,
        budget,
        checks: Vec::new(),
        cells_by_size: Vec::new(),
        warnings: Vec::new(),
        interrupted: None,
    };
    run_infos.into_iter().for_each(|run_info| report.describe(run_info));
    if report.is_measured() {
        console.note(&format!("{cell_count} cells, each with {}", report.describe_repeats()));
    }

    let mut comparison = Comparison { method, batches, console: &console };
    let outcome = comparison.check_agreement(&mut report).and_then(|()| comparison.run_cells(&mut report));
    match outcome {
        Ok(()) => {}
        Err(Stop::Interrupted(interrupted)) => report.interrupted = Some(interrupted),
        Err(refusal) => return Err(refusal),
    }
    report.warnings = console.warnings();
    Ok(report)
}

/// A comparison in progress. Its methods add to the report as they go, so an interrupt keeps what has finished.
struct Comparison<'a> {
    method: Method,
    batches: Vec<usize>,
    console: &'a Console,
}

impl Comparison<'_> {
    fn check_agreement(&mut self, report: &mut ComparisonReport) -> Result<(), Stop> {
        // An estimate computes no values, so it has nothing to check.
        if !report.is_measured() {
            return Ok(());
        }
        let largest_batch = self.batches.iter().copied().max().unwrap_or(1);
        for candidates in report.grid.equivalent_variants() {
            let checks = agreement::check(&candidates, largest_batch, |candidate, batch| {
                self.console.begin(candidate.variant().qualify("checking its result"));
                SubjectRunner::open(candidate, None, &report.placement, &mut self.method, self.console)?
                    .passes(Passes::Result, batch)
            })?;
            report.checks.extend(checks);
        }
        Ok(())
    }

    fn run_cells(&mut self, report: &mut ComparisonReport) -> Result<(), Stop> {
        let inspection = Passes::Cost { repeats: report.repeats, budget: report.budget };
        let groups = report.grid.variants_at_one_size();
        let groups: Vec<Vec<_>> = groups.into_iter().map(|group| group.into_iter().cloned().collect()).collect();
        for batch in self.batches.clone() {
            for candidates in &groups {
                let mut cells = Vec::new();
                let outcome = candidates.iter().try_for_each(|candidate| {
                    self.run_cell(inspection, candidate, batch, report).map(|cell| cells.push(cell))
                });
                // The cells that finished before an interrupt are still ranked and kept.
                cell::set_ratios(&mut cells);
                report.cells_by_size.push(cells);
                outcome?;
            }
        }
        Ok(())
    }

    fn run_cell(
        &mut self,
        inspection: Passes,
        candidate: &Subject,
        batch: usize,
        report: &mut ComparisonReport,
    ) -> Result<Cell, Stop> {
        let name = candidate.variant().qualify(format!("batch {batch}"));
        self.console.begin(name.clone());
        let mut runner = SubjectRunner::open(candidate, None, &report.placement, &mut self.method, self.console)?;
        let result = runner.passes(inspection, batch)?;
        // A module that could be built has a fuller description than it had before it ran.
        if runner.facts.module.as_ref().is_some_and(|summary| summary.loss.is_some()) {
            report.describe(RunInfo::of(candidate, &runner, None));
        }
        let mut cell = Cell::new(candidate.variant(), batch, result);
        if report.is_measured() {
            self.console.count(&format!("{name}: {}", cell.summary()));
        } else if candidate.job().is_some() {
            cell.fail_if_estimate_is_over_limit(&report.placement);
        }
        Ok(cell)
    }
}
