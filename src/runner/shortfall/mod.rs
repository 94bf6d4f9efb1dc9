//! For a batch that does not fit: by how much, and what would help.

mod accumulation;
mod built_in;
mod script;

use serde::Serialize;

pub(crate) use script::ScriptEstimates;

use crate::host::gpus::{self, GpuModel};
use crate::host::interrupt::Interrupted;
use crate::host::overhead;
use crate::search::Policy;
use crate::trial::{Source, Status, Trial, lowest_failure};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Shortfall {
    /// `None` for a script that sets its own.
    pub batch: Option<usize>,
    /// An estimate. `None` if there is none, or if it does not explain the failure.
    pub needed_bytes: Option<u64>,
    pub missing_bytes: Option<u64>,
    /// Those that save memory. The ones that change the training least come first.
    pub remedies: Vec<Remedy>,
    /// The smallest known GPU that holds the batch as it is.
    #[serde(rename = "card")]
    pub smallest_gpu: Option<String>,
    /// That GPU, and then the smallest that keeps the headroom if that is another.
    #[serde(rename = "cards")]
    pub larger_gpus: Vec<LargerGpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Remedy {
    /// The flags that make the change.
    pub flags: String,
    /// For a smaller batch, how many of them make up the one that was asked for.
    pub accumulation_steps: Option<usize>,
    pub source: Source,
    pub needed_bytes: u64,
    pub fits: bool,
    /// The share of the limit that stays free, if it fits.
    pub headroom_percent: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct LargerGpu {
    pub name: String,
    /// What its allocator can have.
    pub limit_bytes: u64,
    pub headroom_percent: u64,
}

/// Estimates of a subject. One that is over the limit has the status `Oom`, and the figures that it would need.
pub(crate) trait Estimates {
    /// A batch that is known not to fit. `None` if the subject cannot be estimated.
    fn need(&mut self, batch: Option<usize>) -> Result<Option<Trial>, Interrupted>;

    fn at_smaller_batch(&mut self, batch: usize) -> Result<Option<Trial>, Interrupted>;

    /// The batch under each change that the subject offers, with the flags that make it. A change may save nothing.
    fn under_changes(&mut self, batch: usize) -> Result<Vec<(String, Trial)>, Interrupted>;

    /// What the subject's allocator could have of that GPU.
    fn limit_on(&self, gpu: &GpuModel, need: &Trial) -> u64;

    /// Whether that GPU could run the subject, if it had the memory.
    fn runs_on(&self, gpu: &GpuModel) -> bool;
}

impl Shortfall {
    /// One for each of `asked` that ran out of memory, and for the smallest batch if none fits. Smallest batch first.
    pub fn of_sweep(
        asked: &[usize],
        trials: &[Trial],
        policy: &Policy,
        estimates: &mut dyn Estimates,
    ) -> Result<Vec<Self>, Interrupted> {
        let policy = policy.under_limit_of(trials);
        let mut batches: Vec<_> = asked.iter().copied().filter(|&batch| is_too_large(batch, trials)).collect();
        batches.extend(smallest_that_ran_out(trials, &policy));
        batches.sort_unstable();
        batches.dedup();

        let mut shortfalls = Vec::new();
        for batch in batches {
            let mut shortfall = Self::without_remedies(Some(batch), policy.limit_bytes, Some(&policy), estimates)?;
            shortfall.remedies = remedies(batch, shortfall.needed_bytes, trials, &policy, estimates)?;
            if shortfall.needed_bytes.is_some() || !shortfall.remedies.is_empty() {
                shortfalls.push(shortfall);
            }
        }
        Ok(shortfalls)
    }

    /// `policy` says how much headroom is wanted.
    fn without_remedies(
        batch: Option<usize>,
        limit_bytes: u64,
        policy: Option<&Policy>,
        estimates: &mut dyn Estimates,
    ) -> Result<Self, Interrupted> {
        let need = estimates.need(batch)?.filter(|need| need.reserved_bytes > Some(limit_bytes));
        let needed_bytes = need.as_ref().and_then(|need| need.reserved_bytes);
        let larger_gpus = need.map(|need| larger_gpus(&need, policy, estimates)).unwrap_or_default();
        Ok(Self {
            batch,
            needed_bytes,
            missing_bytes: needed_bytes.map(|bytes| bytes - limit_bytes),
            remedies: Vec::new(),
            smallest_gpu: larger_gpus.first().map(|gpu| gpu.name.clone()),
            larger_gpus,
        })
    }
}

/// A search has seldom tried the very size that was asked for.
fn is_too_large(batch: usize, trials: &[Trial]) -> bool {
    let below = lowest_failure(trials).filter(|failure| failure.batch < batch);
    trials.iter().find(|trial| trial.batch == batch).or(below).is_some_and(|trial| trial.status == Status::Oom)
}

/// `None` if a batch fits, or if the memory that is asked about is not the reason.
fn smallest_that_ran_out(trials: &[Trial], policy: &Policy) -> Option<usize> {
    let failure = lowest_failure(trials).filter(|_| !trials.iter().any(Trial::passed))?;
    let is_about_device = failure.status == Status::Oom || (failure.status == Status::HostOom && policy.is_about_host);
    is_about_device.then_some(failure.batch)
}

/// Without `needed_bytes` no estimate is to be trusted, and only the sweep's own trials are used.
fn remedies(
    batch: usize,
    needed_bytes: Option<u64>,
    trials: &[Trial],
    policy: &Policy,
    estimates: &mut dyn Estimates,
) -> Result<Vec<Remedy>, Interrupted> {
    let budget_bytes = policy.budget_bytes();
    let smaller = match needed_bytes {
        Some(needed_bytes) => accumulation::search(batch, needed_bytes, trials, budget_bytes, estimates)?,
        None => accumulation::among_passes(batch, trials, budget_bytes).cloned(),
    };
    let mut remedies = Vec::from_iter(smaller.and_then(|smaller| {
        let remedy = Remedy::new(format!("--batch-sizes {}", smaller.batch), &smaller, policy)?;
        Some(Remedy { accumulation_steps: Some(batch.div_ceil(smaller.batch)), ..remedy })
    }));
    if let Some(needed_bytes) = needed_bytes {
        let changes = estimates.under_changes(batch)?.into_iter();
        remedies.extend(changes.filter_map(|(flags, estimate)| Remedy::new(flags, &estimate, policy)));
        remedies.retain(|remedy| remedy.needed_bytes < needed_bytes);
    }
    Ok(remedies)
}

impl Remedy {
    /// `None` if the trial has no figure.
    fn new(flags: String, trial: &Trial, policy: &Policy) -> Option<Self> {
        let (needed_bytes, fits) = (trial.footprint_bytes()?, trial.passed());
        let headroom_percent = fits.then(|| headroom_percent(needed_bytes, policy.limit_bytes));
        Some(Self { flags, accumulation_steps: None, source: trial.source, needed_bytes, fits, headroom_percent })
    }
}

/// Rounded down, so that it never promises too much.
fn headroom_percent(needed_bytes: u64, limit_bytes: u64) -> u64 {
    (100.0 * limit_bytes.saturating_sub(needed_bytes) as f64 / limit_bytes.max(1) as f64) as u64
}

/// What a GPU leaves to the allocator beside a usual context and `outside_bytes` more.
fn limit_beside(gpu: &GpuModel, outside_bytes: u64) -> u64 {
    overhead::pool_cap(gpu.total_bytes.saturating_sub(overhead::CONTEXT_BYTES + outside_bytes))
}

fn larger_gpus(need: &Trial, policy: Option<&Policy>, estimates: &dyn Estimates) -> Vec<LargerGpu> {
    let needed_bytes = need.reserved_bytes.unwrap_or_default();
    let mut gpus = gpus::all();
    gpus.sort_by_key(|gpu| gpu.total_bytes);
    let if_suitable = |gpu: &GpuModel| {
        let limit_bytes = estimates.limit_on(gpu, need);
        let headroom_percent = headroom_percent(needed_bytes, limit_bytes);
        let is_suitable = needed_bytes <= limit_bytes && estimates.runs_on(gpu);
        is_suitable.then(|| LargerGpu { name: gpu.name.clone(), limit_bytes, headroom_percent })
    };
    let keeps_headroom = |gpu: &LargerGpu| {
        policy.is_none_or(|policy| {
            needed_bytes <= Policy { limit_bytes: gpu.limit_bytes, ..policy.clone() }.budget_bytes()
        })
    };
    let mut suitable = gpus.iter().filter_map(if_suitable).peekable();
    let smallest = suitable.peek().cloned();
    let smallest_with_headroom = suitable.find(keeps_headroom);
    let mut chosen: Vec<_> = smallest.into_iter().chain(smallest_with_headroom).collect();
    chosen.dedup();
    chosen
}
