//! What is asked, whatever is trained: which batches, on which device, and with how much to spare.

use std::collections::BTreeSet;
use std::time::Duration;

use sweep_engine::{Defaults, Target};

use super::flags::{DeviceFlags, ExecFlags, ReportFlags, SearchFlags};
use super::{Format, GpuChoice};
use crate::config::OwnBatch;
use crate::host::available;
use crate::host::gpus::GpuModel;
use crate::host::output;
use crate::host::size::show;
use crate::runner::placement::{DeviceRequest, Method, Placement};
use crate::runner::{Subject, ValueAxis};
use crate::search::{Batches, Cluster, Margin, Policy, Sizes};
use crate::trial::RunLength;
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::worker::Role;

const DEFAULT_TIMEOUT_PER_STEP: Duration = Duration::from_secs(600);

/// The key of `--maximize`, and the batch size of `--batch-sizes`.
#[derive(Clone)]
struct Maximize {
    key: String,
    batch: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct SweepRequest {
    /// With this, `batches` and `sizes` are about the key's values.
    maximize: Option<Maximize>,
    pub batches: Batches,
    /// Whether `--batch-sizes` gave the sizes.
    pub are_batches_named: bool,
    /// Whether anything but a number is printed.
    has_report: bool,
    /// The sizes that may be searched and recommended.
    pub sizes: Sizes,
    pub device: DeviceRequest,
    /// `--gpu`, if it names more than one. `device` then plans for none.
    pub several_gpus: Option<GpuChoice>,
    pub margin: Margin,
    pub cluster: Cluster,
    /// One for each number of `--gpus`. The first is `cluster`.
    clusters: Vec<Cluster>,
    /// `--total-steps` or `--epochs`.
    pub run_length: Option<RunLength>,
    /// Whether the answer goes into a job script's header.
    pub is_for_sbatch: bool,
    /// `--confirm`.
    pub confirm_steps: Option<usize>,
}

impl SweepRequest {
    pub(super) fn new(
        role: Role,
        usual_batches: &[usize],
        confirm_steps: Option<usize>,
        search: &SearchFlags,
        device: &DeviceFlags,
        report: &ReportFlags,
    ) -> Result<Self, String> {
        let batches = search.batches(usual_batches)?;
        let searches = batches.is_search();
        if report.check && searches {
            return Err("--check needs the batches to check; name them with --batch-sizes".into());
        }
        // `--confirm` searches too, if the batch fails its longer run.
        let search_flags = [("--min-batch", search.min_batch), ("--multiple-of", search.multiple_of)];
        if let Some((flag, _)) = search_flags.iter().find(|(_, value)| value.is_some())
            && !searches
            && confirm_steps.is_none()
        {
            return Err(format!("{flag} says which sizes a search tries; use --find-max, without --batch-sizes"));
        }
        let sizes = match &search.maximize {
            Some(range) => Sizes::new(Some(range.low), Some(range.high), search.multiple_of)?,
            None => Sizes::new(search.min_batch, search.max_batch, search.multiple_of)?,
        };
        let maximize = search.maximize()?;
        let search_flag = if maximize.is_some() { "--maximize" } else { "--find-max" };
        let counts: BTreeSet<_> = search.gpus.iter().copied().collect();
        let clusters = counts.iter().map(|&gpus| Cluster::new(gpus, search.effective_batch));
        let clusters = clusters.collect::<Result<Vec<_>, _>>()?;
        let cluster = clusters[0];
        if clusters.len() > 1 && (device.gpu.is_none() || report.baseline.is_some() || report.quiet) {
            return Err("--gpus with several numbers needs --gpu, and takes neither --baseline nor --quiet".into());
        }
        let several_gpus = device.gpu.clone().filter(|choice| choice.only().is_none() || clusters.len() > 1);
        if let Some(choice) = &several_gpus {
            check_flags_for_several_gpus(choice, confirm_steps, device, report)?;
        }
        available::of_variable()?;
        let is_for_sbatch = report.output.format() == Format::Sbatch;
        let device_request = DeviceRequest {
            // A measurement has only as many ranks as the command starts.
            estimate: device.estimate || several_gpus == Some(GpuChoice::All) || clusters.len() > 1,
            gpus: cluster.gpus,
            check: report.check,
            answer_asked_by: searches
                .then_some(search_flag)
                .or(report.quiet.then_some("--quiet"))
                .or(is_for_sbatch.then_some("--format sbatch")),
            ..device.request_for(role)
        };
        let margin = Margin { headroom_percent: search.headroom, reserve_bytes: search.reserve.unwrap_or(0) };
        let are_batches_named = !search.batch_sizes.is_empty() || maximize.is_some();
        Ok(Self {
            maximize,
            batches,
            are_batches_named,
            has_report: !report.quiet || report.output.output.is_some(),
            device: device_request,
            several_gpus,
            margin,
            cluster,
            clusters,
            sizes,
            run_length: search.total_steps.map(RunLength::Steps).or(search.epochs.map(RunLength::Epochs)),
            is_for_sbatch,
            confirm_steps,
        })
    }

    pub fn of_script(flags: &ExecFlags) -> Result<Self, String> {
        flags.report.output.output.iter().try_for_each(|path| output::check_writable("--output", path))?;
        flags.report.check_baseline_is_kept(&[("--output", &flags.report.output.output)])?;
        let usual_batches = Defaults::default().batch_sizes;
        Self::new(Role::Script, &usual_batches, flags.confirm, &flags.search, &flags.device, &flags.report)
    }

    /// The batch size of the subject's config, unless `--batch-sizes` leaves it out.
    pub fn own_batch_of(&self, subject: &Subject) -> Option<OwnBatch> {
        subject.own_batch().filter(|_| !self.are_batches_named)
    }

    /// The subject's own batch size is tried beside the default ones.
    pub fn batches_of(&self, subject: &Subject) -> Batches {
        match (&self.batches, self.own_batch_of(subject)) {
            (Batches::Listed(usual), Some(own_batch)) => {
                let sizes: BTreeSet<_> = usual.iter().copied().chain([own_batch.size]).collect();
                Batches::Listed(sizes.into_iter().collect())
            }
            (batches, _) => batches.clone(),
        }
    }

    /// The batch sizes that the user or the config asked for, and that get advice if they do not fit.
    pub fn asked_batches_of(&self, subject: &Subject) -> Vec<usize> {
        match &self.batches {
            _ if !self.has_report || self.maximize.is_some() => Vec::new(),
            Batches::Listed(sizes) if self.are_batches_named => sizes.clone(),
            _ => self.own_batch_of(subject).iter().map(|own_batch| own_batch.size).collect(),
        }
    }

    /// With `--maximize`, what is searched in place of the batch. Refuses a key or a range that no trial could have.
    pub fn values_of(&self, subject: &Subject) -> Result<Option<ValueAxis>, String> {
        let Some(Maximize { key, batch }) = self.maximize.clone() else { return Ok(None) };
        let batch = batch.or(subject.own_batch().map(|own_batch| own_batch.size));
        let batch = batch.ok_or("--maximize needs the batch size to search at; name it, as in --batch-sizes 2")?;
        let mut values = self.sizes.within(1..=self.sizes.ceiling);
        let lowest = values.next().unwrap_or(self.sizes.floor);
        [lowest]
            .into_iter()
            .chain(values.next_back())
            .try_for_each(|value| subject.with_value(&key, value).map(drop))?;
        Ok(Some(ValueAxis { key, batch, lowest }))
    }

    /// The same request for each number of `--gpus`.
    pub fn for_each_count(&self) -> Vec<Self> {
        let with = |&cluster: &Cluster| {
            let device = DeviceRequest { gpus: cluster.gpus, ..self.device.clone() };
            Self { cluster, clusters: vec![cluster], device, ..self.clone() }
        };
        self.clusters.iter().map(with).collect()
    }

    /// The same request for one of several GPUs.
    pub fn for_gpu(&self, gpu: &GpuModel) -> Self {
        Self { device: DeviceRequest { planned_gpu: Some(gpu.clone()), ..self.device.clone() }, ..self.clone() }
    }

    /// Why the GPU cannot run the subject at any size, in words that follow its name.
    pub fn obstacle(&self, gpu: &GpuModel, subject: &Subject) -> Option<String> {
        if let Some(lack) = subject.precision().and_then(|precision| gpu.lack_of(precision)) {
            return Some(lack);
        }
        if let (Subject::Engine { .. }, Some(too_old)) = (subject, gpu.too_old_for_engine()) {
            return Some(too_old);
        }
        let limit_bytes = Placement::planned(gpu, &self.device).ok().and_then(|placement| placement.limit_bytes);
        match limit_bytes {
            None => Some("has no room beside what CUDA takes".into()),
            Some(bytes) => (self.margin.reserve_bytes >= bytes).then(|| "has no room beside --reserve".into()),
        }
    }

    /// Chooses where the trials run, and whether they are measured or estimated.
    pub fn place(&self, console: &Console) -> Result<(Placement, Method), Stop> {
        let (placement, method) = Placement::choose(&self.device, console)?;
        if let Some(limit_bytes) = placement.limit_bytes
            && self.margin.reserve_bytes >= limit_bytes.max(1)
        {
            let limit = show(limit_bytes);
            return Err(format!("--reserve leaves nothing of the {limit} that there are; reserve less").into());
        }
        Ok((placement, method))
    }

    /// The rules for the recommendation. `None` if no memory limit is known.
    pub fn policy(&self, placement: &Placement, is_emulated: bool) -> Option<Policy> {
        Some(Policy {
            limit_bytes: placement.limit_bytes?,
            is_about_host: placement.is_about_host(),
            margin: self.margin,
            sizes: self.sizes,
            cluster: self.cluster,
            round: placement.device.target == Target::Cuda && self.maximize.is_none(),
            after_search: self.batches.is_search(),
            is_about_values: self.maximize.is_some(),
            estimates: Vec::new(),
            is_emulated,
            at_most: usize::MAX,
        })
    }
}

fn check_flags_for_several_gpus(
    choice: &GpuChoice,
    confirm_steps: Option<usize>,
    device: &DeviceFlags,
    report: &ReportFlags,
) -> Result<(), String> {
    let problem = match choice {
        _ if report.quiet => "--quiet prints one number, so it takes one GPU; name it, as in --gpu t4",
        GpuChoice::All if device.launcher.is_some() => {
            "--gpu all is always estimated; leave --launcher out, or name the GPUs, as in --gpu t4,l4"
        }
        GpuChoice::All if confirm_steps.is_some() => {
            "--confirm would make a long run for each of the GPUs; name a few, as in --gpu t4,l4"
        }
        _ => return Ok(()),
    };
    Err(problem.into())
}

/// `--timeout`, or its default for a trial of this many steps.
pub(crate) fn trial_timeout(given: Option<Duration>, steps: usize) -> Duration {
    given.unwrap_or(DEFAULT_TIMEOUT_PER_STEP * steps as u32)
}

impl DeviceFlags {
    /// What these flags alone ask for: one device, and no answer that a job script will use.
    pub fn device_request(&self, role: Role) -> Result<DeviceRequest, String> {
        if self.gpu.as_ref().is_some_and(|choice| choice.only().is_none()) {
            return Err("--gpu: this command takes one GPU; only `sweep` and `sweep exec` take several".into());
        }
        Ok(self.request_for(role))
    }

    fn request_for(&self, role: Role) -> DeviceRequest {
        DeviceRequest {
            role,
            device: self.device,
            memory_bytes: self.memory,
            planned_gpu: self.gpu.as_ref().and_then(GpuChoice::only).cloned(),
            estimate: self.estimate,
            launcher: self.launcher.clone(),
            gpus: 1,
            precisions: Vec::new(),
            check: false,
            answer_asked_by: None,
        }
    }
}

impl SearchFlags {
    fn maximize(&self) -> Result<Option<Maximize>, String> {
        let Some(range) = &self.maximize else { return Ok(None) };
        if let [first, _, ..] = self.batch_sizes[..] {
            return Err(format!("--maximize searches at one batch size; name it, as in --batch-sizes {first}"));
        }
        if matches!(range.key.rsplit('.').next(), Some("batch" | "batch_size")) {
            return Err(format!("--maximize: {} is the batch size; search for that with --find-max", range.key));
        }
        Ok(Some(Maximize { key: range.key.clone(), batch: self.batch_sizes.first().copied() }))
    }

    fn batches(&self, usual: &[usize]) -> Result<Batches, String> {
        if self.maximize.is_some() {
            Ok(Batches::Searched)
        } else if !self.batch_sizes.is_empty() {
            Ok(Batches::Listed(self.batch_sizes.clone()))
        } else if self.find_max || self.effective_batch.is_some() {
            Ok(Batches::Searched)
        } else if self.max_batch.is_some() {
            Err("--max-batch is the ceiling of a search; add --find-max".into())
        } else {
            Ok(Batches::Listed(usual.into()))
        }
    }
}
