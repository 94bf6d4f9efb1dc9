//! The report on several GPUs, which has one row for each GPU and variant.

mod data;
mod document;

use super::{Publication, Report, Sweep, sbatch};
use crate::cli::{Format, OutputFlags};
use crate::config::vary::Variant;
use crate::host::gpus::GpuModel;
use crate::host::interrupt::Interrupted;
use crate::trial::exit::Exit;
use crate::trial::warning::Warning;
use crate::trial::{Status, Trial, lowest_failure};

pub(crate) struct GpuReport {
    /// At least one row has a report.
    rows: Vec<GpuRow>,
    warnings: Vec<Warning>,
    interrupted: Option<Interrupted>,
}

pub(crate) struct GpuRow {
    pub gpu: GpuModel,
    variant: Variant,
    /// The sweep of this variant alone, or why this GPU cannot run it at any size.
    pub report: Result<Report, String>,
}

impl GpuReport {
    /// Fails if no GPU can run any variant.
    pub fn new(rows: Vec<GpuRow>, warnings: Vec<Warning>, interrupted: Option<Interrupted>) -> Result<Self, String> {
        if let Some(GpuRow { gpu, report: Err(obstacle), .. }) = rows.last()
            && rows.iter().all(|row| row.report.is_err())
        {
            return Err(format!("--gpu: none of these GPUs can run this; the {} {obstacle}", gpu.name));
        }
        Ok(Self { rows, warnings, interrupted })
    }

    pub fn publication(&self, flags: &OutputFlags) -> Publication {
        let sbatch = (flags.format() == Format::Sbatch).then(|| sbatch::header(self.reports())).flatten();
        Publication { document: document::of(self), json: data::json(self), csv: data::csv(self), sbatch }
    }

    /// With `check`, every batch must fit every GPU. Otherwise one GPU that runs the model is enough.
    pub fn exit(&self, check: bool) -> Exit {
        let exit_of = |row: &GpuRow| row.report.as_ref().map_or(Exit::DoesNotFit, |report| report.exit(check));
        let exits: Vec<_> = self.rows.iter().map(exit_of).collect();
        match self.interrupted {
            Some(interrupted) => Exit::Interrupted(interrupted),
            None if check && exits.iter().all(|&exit| exit == Exit::Success) => Exit::Success,
            None if !check && exits.contains(&Exit::Success) => Exit::Success,
            None if exits.contains(&Exit::TrialFailed) => Exit::TrialFailed,
            None => Exit::DoesNotFit,
        }
    }

    fn has_several_counts(&self) -> bool {
        self.reports().any(|report| report.cluster.gpus != self.any_report().cluster.gpus)
    }

    fn reports(&self) -> impl Iterator<Item = &Report> {
        self.rows.iter().filter_map(|row| row.report.as_ref().ok())
    }

    /// The sweeps of all rows as one report, from which only what they have in common may be read.
    fn of_all_sweeps(&self) -> Report {
        let mut sweeps: Vec<_> = self.reports().flat_map(|report| report.sweeps.clone()).collect();
        // A script that failed at once has not shown its precision or its size.
        let has_pass = |sweep: &Sweep| sweep.trials.iter().any(Trial::passed);
        if sweeps.iter().any(has_pass) {
            sweeps.retain(has_pass);
        }
        Report { sweeps, warnings: self.warnings.clone(), interrupted: self.interrupted, ..self.any_report().clone() }
    }

    /// One row's report. Read from it only what all rows have in common, such as the flags.
    fn any_report(&self) -> &Report {
        self.reports().next().expect("one row has a report")
    }
}

impl GpuRow {
    /// `report` has one sweep. Its precision is checked here, because a script's is known only after its trials.
    pub fn new(gpu: &GpuModel, report: Report) -> Self {
        let variant = report.run_info().variant.clone();
        match report.run_info().precision.and_then(|precision| gpu.lack_of(precision)) {
            Some(obstacle) => Self::unable(gpu, variant, obstacle),
            None => Self { gpu: gpu.clone(), variant, report: Ok(report) },
        }
    }

    /// `obstacle` continues a sentence that starts with the GPU's name.
    pub fn unable(gpu: &GpuModel, variant: Variant, obstacle: String) -> Self {
        Self { gpu: gpu.clone(), variant, report: Err(obstacle) }
    }

    /// How many of the GPU the run has.
    fn count(&self) -> Option<usize> {
        self.report.as_ref().ok().map(|report| report.cluster.gpus)
    }

    fn sweep(&self) -> Option<&Sweep> {
        self.report.as_ref().ok()?.sweeps.first()
    }

    /// Why the row has no answer, or what other than the GPU's memory ended its sweep.
    fn note(&self) -> Option<String> {
        let sweep = match &self.report {
            Ok(report) => &report.sweeps[0],
            Err(obstacle) => return Some(obstacle.clone()),
        };
        let Some(answer) = &sweep.answer else { return Some("interrupted".into()) };
        if let Some(words) = sweep.host_bound_in_words() {
            return Some(words);
        }
        let failure = lowest_failure(&sweep.trials).or(sweep.trials.iter().rfind(|trial| !trial.passed()));
        let failure = failure.filter(|trial| answer.largest.is_none() || trial.status != Status::Oom)?;
        // PyTorch's message on a lack of memory is a paragraph, of which the first sentence is enough here.
        let cause = failure.cause().and_then(|cause| cause.split(". ").next()).unwrap_or_default();
        Some(format!("{} gives {}: {cause}", sweep.name_of(failure), failure.status.label()))
    }
}
