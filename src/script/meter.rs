//! Samples a command's memory from outside: its resident memory on the host, and on a GPU what NVML shows.

use std::time::{Duration, Instant};

use super::events::Fork;
use super::nvml::VisibleGpus;
use super::process_tree::ProcessTree;
use crate::host::process_memory;

/// A survey lists the processes, which means reading all of /proc, and adds them up, which means walking their pages.
const SHORTEST_SURVEY_INTERVAL: Duration = Duration::from_millis(100);
/// Walking a process's pages can hold it up, so in a GPU run surveys take at most one part in so many of the time.
const WAIT_PER_SURVEY_TIME: u32 = 30;
/// A change in a GPU's used memory that is too small to be another process's context.
const GPU_NOISE_BYTES: u64 = 64 << 20;

pub(super) struct Meter<'a> {
    /// The GPUs, and what was in use on each before the command started.
    gpus: Option<(&'a VisibleGpus, Vec<u64>)>,
    pids: Vec<u32>,
    next_listing: Instant,
    next_survey: Instant,
    /// The peak on the GPU where it is highest.
    gpu_bytes: u64,
    /// The peak of resident memory in the largest process.
    largest_process_bytes: u64,
    /// The peak of all processes together on the host, with shared pages counted once.
    all_processes_bytes: u64,
    /// In an emulated trial nothing that can be sampled is under test. This is the most that it may take of the host.
    emulation_limit_bytes: Option<u64>,
    /// By how much the processes' resident memory exceeded their total at the last survey, since they share pages.
    counted_twice_bytes: u64,
}

impl<'a> Meter<'a> {
    pub fn new(gpus: Option<&'a VisibleGpus>) -> Self {
        Self {
            gpus: gpus.map(|gpus| (gpus, gpus.used_bytes())),
            pids: Vec::new(),
            next_listing: Instant::now(),
            next_survey: Instant::now(),
            gpu_bytes: 0,
            largest_process_bytes: 0,
            all_processes_bytes: 0,
            emulation_limit_bytes: None,
            counted_twice_bytes: 0,
        }
    }

    pub fn for_emulation(limit_bytes: u64) -> Self {
        Self { emulation_limit_bytes: Some(limit_bytes), ..Self::new(None) }
    }

    /// `uses_framework` holds from the start of the framework's import on.
    pub fn sample(&mut self, tree: &ProcessTree, uses_framework: bool, fork: Option<Fork>) {
        if Instant::now() >= self.next_survey || self.may_have_passed_emulation_limit(tree) {
            self.survey(tree, fork);
        }
        let running = self.pids.iter().filter_map(|&pid| process_memory::peak_resident_bytes(pid));
        let largest_bytes = running.fold(tree.ended_peak_bytes, u64::max) + fork.map_or(0, |fork| fork.untouched_bytes);
        self.largest_process_bytes = self.largest_process_bytes.max(largest_bytes);

        // A framework's allocator is capped and read instead. In a container only the whole GPU can be read, and what
        // other processes take during a long import must not end the trial.
        if let Some((gpus, used_before)) = self.gpus.as_ref().filter(|_| !uses_framework) {
            self.gpu_bytes = self.gpu_bytes.max(gpus.held_by(&self.pids, used_before));
        }
    }

    /// Surveys can be seconds apart, in which several processes together could fill the host. Reading how much each has
    /// resident is cheap, and tells when the next survey must not wait.
    fn may_have_passed_emulation_limit(&mut self, tree: &ProcessTree) -> bool {
        let Some(limit_bytes) = self.emulation_limit_bytes else { return false };
        if Instant::now() >= self.next_listing {
            let start = Instant::now();
            self.pids = tree.processes();
            self.next_listing = Instant::now() + (start.elapsed() * WAIT_PER_SURVEY_TIME).max(SHORTEST_SURVEY_INTERVAL);
        }
        self.pids.len() > 1 && self.resident_bytes() > limit_bytes + self.counted_twice_bytes
    }

    fn resident_bytes(&self) -> u64 {
        self.pids.iter().copied().filter_map(process_memory::resident_bytes).sum()
    }

    /// The process that has the most resident now.
    pub fn largest_process(&self) -> Option<u32> {
        self.pids.iter().copied().max_by_key(|&pid| process_memory::resident_bytes(pid))
    }

    fn survey(&mut self, tree: &ProcessTree, fork: Option<Fork>) {
        self.pids = tree.processes();
        let start = Instant::now();
        if self.pids.len() > 1 {
            // A template has a share of the pages that a fresh process would have to itself.
            let sharers = self.pids.iter().copied().chain(fork.map(|fork| fork.template_pid));
            let resident_bytes = self.resident_bytes();
            let total_bytes: u64 = sharers.filter_map(process_memory::proportional_bytes).sum();
            // An estimate adds full queues by itself.
            let is_real = self.emulation_limit_bytes.is_none();
            let queued_bytes = if is_real { process_memory::unmapped_shared_bytes(&self.pids) } else { 0 };
            self.all_processes_bytes = self.all_processes_bytes.max(total_bytes + queued_bytes);
            self.counted_twice_bytes = resident_bytes.saturating_sub(total_bytes);
        }
        // On the CPU the host's memory is under test, and is watched closely whatever that costs.
        let pause = if self.gpus.is_some() || self.emulation_limit_bytes.is_some() {
            start.elapsed() * WAIT_PER_SURVEY_TIME
        } else {
            Duration::ZERO
        };
        self.next_survey = Instant::now() + pause.max(SHORTEST_SURVEY_INTERVAL);
    }

    /// The peak of the memory under test. A framework's batch is per rank, so its peak is that of one process. Any
    /// other command is taken whole.
    pub fn peak_bytes(&self, has_framework: bool) -> Option<u64> {
        let peak = match (&self.gpus, has_framework) {
            _ if self.emulation_limit_bytes.is_some() => return None,
            (Some(_), true) => return None,
            (Some(_), false) => self.gpu_bytes,
            (None, true) => self.largest_process_bytes,
            (None, false) => return self.host_bytes(),
        };
        (peak > 0).then_some(peak)
    }

    /// The peak on the host, of all processes together.
    pub fn host_bytes(&self) -> Option<u64> {
        Some(self.largest_process_bytes.max(self.all_processes_bytes)).filter(|&bytes| bytes > 0)
    }

    /// Whether other processes took or freed GPU memory while the command ran. Ask once the command has ended.
    pub fn others_changed_gpu(&self) -> bool {
        let Some((gpus, used_before)) = &self.gpus else { return false };
        let mut before_and_now = used_before.iter().zip(gpus.used_bytes());
        before_and_now.any(|(before, now)| before.abs_diff(now) > GPU_NOISE_BYTES)
    }

    /// Whether the processes of a run on the CPU have together taken more than `free_bytes`.
    /// An emulated run is held to its own limit.
    pub fn has_filled_host(&self, free_bytes: u64) -> bool {
        match self.emulation_limit_bytes {
            Some(limit_bytes) => self.host_bytes() > Some(limit_bytes),
            None => self.gpus.is_none() && self.all_processes_bytes > free_bytes,
        }
    }
}
