//! The formats in which every command writes, one module each, and what a sweep found.

pub(crate) mod activities;
mod advice;
mod baseline;
mod csv;
mod document;
mod gpus;
mod grid;
mod guesses;
mod header;
pub(crate) mod html;
mod job;
mod json;
mod markdown;
mod module_info;
mod own_batch;
mod run_info;
mod sbatch;
mod sentences;
mod sweep;
mod table;

pub(crate) use advice::describe_shortfall;
pub(crate) use baseline::Baseline;
pub(crate) use document::{Document, Part, Publication};
pub(crate) use gpus::{GpuReport, GpuRow};
pub(crate) use grid::{Grid, or_absent, plain};
pub(crate) use guesses::guesses_in_words;
pub(crate) use header::{header, header_of_variants};
pub(crate) use html::line_chart;
pub(crate) use json::{SCHEMA, head as json_head, merged};
pub(crate) use run_info::RunInfo;
pub(crate) use sentences::conclusion;

use crate::cli::{Format, OutputFlags};
use crate::config::OwnBatch;
use crate::config::vary::Variant;
use crate::host::interrupt::Interrupted;
use crate::host::overhead::Communication;
use crate::host::size::mib;
use crate::runner::Shortfall;
use crate::runner::placement::Placement;
use crate::search::{Answer, Batches, Cluster, EmulatedJob, HostBound, Recommendation};
use crate::trial::exit::Exit;
use crate::trial::warning::Warning;
use crate::trial::{Job, Source, Trial};

#[derive(Clone)]
pub(crate) struct Report {
    pub placement: Placement,
    pub source: Source,
    pub batches: Batches,
    pub cluster: Cluster,
    /// One for each variant, and so at least one.
    pub sweeps: Vec<Sweep>,
    pub warnings: Vec<Warning>,
    pub interrupted: Option<Interrupted>,
}

/// The trials of one variant, and what follows from them.
#[derive(Clone)]
pub(crate) struct Sweep {
    pub run_info: RunInfo,
    /// The config's batch size, unless the user named other sizes.
    pub own_batch: Option<OwnBatch>,
    /// The key of `--maximize`. The answer's sizes are then its values.
    pub maximized_key: Option<String>,
    pub trials: Vec<Trial>,
    /// `None` if the sweep was cut short.
    pub answer: Option<Answer>,
    /// The advice for batches that do not fit, smallest first.
    pub shortfalls: Vec<Shortfall>,
    /// The whole run at the recommended size.
    pub job: Option<Job>,
}

impl Report {
    pub fn publication(&self, flags: &OutputFlags) -> Publication {
        let document = sweep::document(self, flags.format(), document::is_terminal(flags));
        let sbatch = (flags.format() == Format::Sbatch).then(|| sbatch::header([self].into_iter())).flatten();
        Publication { document, json: json::of_sweep(self), csv: csv::of_sweep(self), sbatch }
    }

    /// Without `--gpus`, a script's own launcher decides the number of GPUs, and only its trials show that.
    pub fn with_emulated_gpus(mut self) -> Self {
        if let Some(job) = self.emulated_job() {
            self.cluster.gpus = job.gpus;
            let allowance = Communication::of(self.placement.architecture());
            self.placement.communication_bytes = self.placement.gpu_room.map(|_| allowance.communicator_bytes);
        }
        self
    }

    fn emulated_job(&self) -> Option<EmulatedJob> {
        EmulatedJob::of(self.rows().map(|(_, trial)| trial))
    }

    /// With `check`, every batch must fit; otherwise one is enough.
    pub fn exit(&self, check: bool) -> Exit {
        let mut trials = self.rows().map(|(_, trial)| trial);
        // A batch that passed a short trial does not fit if it then failed a long one.
        let fits = |sweep: &Sweep| {
            sweep.answer.as_ref().map_or(sweep.trials.iter().any(Trial::passed), |answer| answer.has_pass)
        };
        match self.interrupted {
            Some(interrupted) => Exit::Interrupted(interrupted),
            None if self.rows().any(|(_, trial)| trial.status.is_fault()) => Exit::TrialFailed,
            None if self.sweeps.iter().any(|sweep| sweep.host_bound().is_some()) => Exit::TrialFailed,
            None if check && trials.all(Trial::passed) => Exit::Success,
            None if !check && self.sweeps.iter().any(fits) => Exit::Success,
            None => Exit::DoesNotFit,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Sweep, &Trial)> {
        self.sweeps.iter().flat_map(|sweep| sweep.trials.iter().map(move |trial| (sweep, trial)))
    }

    /// The description of the first variant. Read from it only what all variants share.
    fn run_info(&self) -> &RunInfo {
        &self.sweeps[0].run_info
    }

    fn emulated_architecture(&self) -> Option<u32> {
        let emulation = self.placement.emulation.as_ref().filter(|_| self.source == Source::Estimated)?;
        Some(emulation.architecture)
    }

    fn varied_keys(&self) -> Vec<String> {
        self.run_info().variant.keys().collect()
    }

    fn is_maximized(&self) -> bool {
        self.sweeps[0].maximized_key.is_some()
    }

    /// The name of what changes from trial to trial: the key of `--maximize`, or else "batch".
    fn size_name(&self) -> &str {
        self.sweeps[0].maximized_key.as_deref().unwrap_or("batch")
    }

    /// Only a workload that describes the size of its images is known to take images.
    fn rate_unit(&self) -> &'static str {
        if self.sweeps.iter().all(|sweep| sweep.run_info.image_size.is_some()) { "images/s" } else { "samples/s" }
    }

    /// Whether the user gave one batch size, and no other was tried. The question is then only whether it fits.
    fn is_of_one_batch(&self) -> bool {
        matches!(&self.batches, Batches::Listed(sizes) if self.rows().all(|(_, trial)| *sizes == [trial.batch]))
    }

    /// People are told of no recommendation for the one size that they gave, unless an effective batch has to be split.
    fn shows_recommendation(&self) -> bool {
        !self.is_of_one_batch() || self.cluster.effective_batch.is_some()
    }

    fn limit_bytes(&self) -> Option<u64> {
        self.placement.limit_bytes
    }

    /// Whether any trial needs other memory than it reserved, so that both figures are worth showing.
    fn needs_differ_from_reserved(&self) -> bool {
        self.rows()
            .any(|(_, trial)| trial.needed_bytes.is_some_and(|it| Some(mib(it)) != trial.reserved_bytes.map(mib)))
    }

    fn is_varied(&self) -> bool {
        !self.varied_keys().is_empty()
    }

    /// What `of` gives for every variant, if they all agree.
    fn common<T: PartialEq>(&self, of: impl Fn(&RunInfo) -> T) -> Option<T> {
        let first = of(self.run_info());
        self.sweeps.iter().all(|sweep| of(&sweep.run_info) == first).then_some(first)
    }
}

impl Sweep {
    /// The largest batch, or the largest value of `--maximize`.
    pub fn largest_size(&self) -> Option<usize> {
        self.answer.as_ref()?.largest
    }

    fn host_bound(&self) -> Option<HostBound> {
        self.answer.as_ref()?.host_bound
    }

    /// Says at which size the host's memory ran out, if that has left the sweep with no answer.
    fn host_bound_in_words(&self) -> Option<String> {
        let HostBound { failed, passed } = self.host_bound()?;
        let known = passed.map_or(String::new(), |size| format!("; {} fits, and more may", self.name_of_size(size)));
        Some(format!("the host ran out of memory at {}{known}", self.name_of_size(failed)))
    }

    pub fn max_batch(&self) -> Option<usize> {
        self.largest_size().filter(|_| self.maximized_key.is_none())
    }

    pub fn name_of(&self, trial: &Trial) -> String {
        self.name_of_size(trial.size())
    }

    /// Such as `batch 8` or `crop=256`.
    fn name_of_size(&self, size: usize) -> String {
        self.maximized_key.as_ref().map_or(format!("batch {size}"), |key| format!("{key}={size}"))
    }

    /// The sweep's variant, and the trial's value of `--maximize`.
    fn variant_of(&self, trial: &Trial) -> Variant {
        match self.maximized_key.as_ref().zip(trial.value) {
            Some((key, value)) => self.run_info.variant.with(key, &value.to_string()),
            None => self.run_info.variant.clone(),
        }
    }

    pub fn recommendation(&self) -> Option<&Recommendation> {
        self.answer.as_ref()?.recommendation.as_ref()
    }

    pub fn recommended_batch(&self) -> Option<usize> {
        self.recommended_size().filter(|_| self.maximized_key.is_none())
    }

    pub fn recommended_size(&self) -> Option<usize> {
        self.recommendation().map(|recommendation| recommendation.size)
    }

    /// The smallest size above the largest that fits, of those that failed.
    fn next_failure(&self) -> Option<&Trial> {
        let failures = self.trials.iter().filter(|trial| Some(trial.size()) > self.largest_size() && !trial.passed());
        failures.rev().min_by_key(|trial| trial.size())
    }

    fn needed_bytes_at(&self, size: usize) -> Option<u64> {
        self.trials.iter().filter(|trial| trial.size() == size).filter_map(|trial| trial.needed_bytes).max()
    }

    fn keeps_headroom_at(&self, size: usize) -> bool {
        self.answer.as_ref().and_then(|answer| answer.largest_with_headroom) >= Some(size)
    }

    fn is_interpolated(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.is_interpolated && answer.host_bound.is_none())
    }

    /// The advice for the smallest batch, if none fits.
    fn shortfall(&self) -> Option<&Shortfall> {
        self.shortfalls.first().filter(|_| !self.trials.iter().any(Trial::passed))
    }

    fn accumulation_steps(&self) -> Option<usize> {
        self.recommendation()?.accumulation_steps
    }
}
