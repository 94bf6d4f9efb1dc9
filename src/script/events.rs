//! What the hook reports from each of a command's Python processes, as lines of JSON in one file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sweep_engine::Precision;
use sweep_engine::history;

use super::Plan;
use super::failure::{self, Cause};
use super::host_needs::LoaderWorkers;
use super::module::ModuleSummary;
use super::protection_request::Withheld;
use super::rank::{Peaks, Rank, Step};
use super::records::{Allocator, HistoryEvent, LeakStep, Omitted, Records};
use super::rehearsal::{Passage, Progress, RehearsalReport};
use crate::timing::OpRecord;
use crate::trace::History;
use crate::trial::warning::StrayMemory;
use crate::trial::{Guess, Kind, Loader, Occurrence};

/// How much of an event that cannot be read is shown to the user.
const QUOTED_BYTES: usize = 60;

#[derive(Deserialize)]
struct Line {
    pid: u32,
    #[serde(flatten)]
    event: Event,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    /// A Python process has loaded the hook.
    Loaded,
    /// Without the overlay, the hook has opened this edited copy in place of its original.
    OpenedCopy {
        path: String,
    },
    /// The command has asked a template for a fork, or has had the answer.
    WaitingForTemplate {
        busy: bool,
    },
    /// A fork of a template has taken the command's place.
    Forked(Fork),
    /// The fork's template has imported a package under other conditions than this trial's script makes for it.
    ImportedTooEarly {
        package: String,
    },
    Importing {
        busy: bool,
    },
    Imported {
        framework: String,
        version: String,
    },
    Precision {
        precision: Option<Precision>,
    },
    /// A loader has too few samples for one batch, and drops what it has.
    EmptyLoader(Loader),
    /// The script has limited its allocator to this share of the GPU, or has lifted that limit.
    OwnLimit {
        fraction: Option<f64>,
    },
    /// What the allocator has done on a GPU since the last such event. `None` if that cannot be replayed.
    Allocations {
        gpu: usize,
        history: Option<History>,
    },
    /// The emulator's library sends this for each size of workspace that a convolution may ask for.
    Workspace {
        bytes: u64,
    },
    /// The emulator's library sends this whenever a process has more managed memory than ever before.
    Managed {
        bytes: u64,
    },
    /// An emulated script is about to read a value that a real run would not have given it.
    MadeUpValue,
    Step(Box<Step>),
    /// A loader of an emulated script is about to start its workers.
    WorkersStarted {
        data: String,
        workers: usize,
        queued_batches: usize,
        pins: bool,
    },
    /// A loader has built a batch.
    Fetched {
        data: String,
        seconds: f64,
        bytes: u64,
    },
    /// Weights that took no pages of the host here have been copied to the emulated GPU.
    LeftHost {
        bytes: u64,
    },
    /// The script has raised an out-of-memory error.
    Raised {
        text: String,
        /// The user's own, as `file:number`.
        line: Option<String>,
    },
    /// A passage of a rehearsal has ended.
    Passage(Passage),
    LaterWork {
        occurrence: Occurrence,
        /// `None` if it has been sent before.
        record: Option<OpRecord>,
        /// How many it reads, by the name of their data.
        batches: BTreeMap<String, usize>,
    },
    Rehearsed(Progress),
    RehearsalOver,
    NeverFinite {
        skipped: usize,
    },
    EndedEarly(Peaks),
    /// The process has stopped recording, and is putting its history together.
    Writing {
        /// Its resident memory, if it stopped because that exceeded the cap.
        over_cap_bytes: Option<u64>,
    },
    /// A history is sent in parts, so that the hook never holds all of it as text.
    HistoryPart {
        events: Vec<HistoryEvent>,
    },
    /// All parts of the history have been sent.
    History {
        rank: Option<usize>,
        allocator: Allocator,
        readings: Vec<history::Reading>,
        omitted: Omitted,
    },
    Reading {
        rank: Option<usize>,
        allocator: Allocator,
        reading: LeakStep,
    },
    GaveUp {
        reason: String,
    },
    /// An emulated process has joined a job of this many ranks, and stands for all of them.
    StandsFor {
        ranks: usize,
    },
    Guess(Guess),
    Withheld(Withheld),
    StrayMemory(StrayMemory),
    /// In a rehearsal, an emulated job has come to hold this much outside its allocator.
    Outside {
        bytes: u64,
    },
    Changed {
        change: String,
        outcome: Result<String, String>,
    },
    IdleCheckpointing,
    Module(Box<ModuleSummary>),
    /// A user's module cannot be trained at any size.
    Refused {
        reason: String,
    },
    /// The script did something that the emulator cannot answer truly. The emulator's library sends this too.
    NotEmulated {
        /// It completes "because".
        reason: String,
    },
}

impl Event {
    fn is_of_profile(&self) -> bool {
        matches!(self, Self::Writing { .. } | Self::HistoryPart { .. } | Self::History { .. })
    }
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Fork {
    pub fork_pid: u32,
    pub template_pid: u32,
    /// What the template has resident and the fork has not. A fresh process would have it too.
    pub untouched_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Framework {
    pub name: String,
    pub version: String,
}

/// All that the hook saw in one trial.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HookReport {
    pub has_loaded: bool,
    pub opened_copies: BTreeSet<String>,
    /// The one that stepped, or else the first that was imported.
    pub framework: Option<Framework>,
    pub precision: Option<Precision>,
    /// Of the loaders that deliver no batch, the one with the most samples.
    pub empty_loader: Option<Loader>,
    /// The share of the GPU to which the script limits its allocator.
    pub own_fraction: Option<f64>,
    /// That of the busiest GPU of any rank.
    pub history: Option<History>,
    pub workspaces: BTreeSet<u64>,
    /// The most managed memory of any process, which only an emulated trial knows.
    pub managed_bytes: u64,
    /// By the hook's name for their data.
    pub loaders: BTreeMap<String, LoaderWorkers>,
    /// The weights that a real run would have had on the host.
    pub absent_weight_bytes: u64,
    pub has_made_up_value: bool,
    pub failure: Option<(Cause, String)>,
    /// The user's line at which memory ran out.
    pub failed_line: Option<String>,
    pub rehearsal: Option<RehearsalReport>,
    /// How many processes stepped.
    pub ranks: usize,
    /// The size of the job for which one emulated process stood.
    pub emulated_ranks: Option<usize>,
    pub stray_memory: Vec<StrayMemory>,
    /// The rank with the highest peak.
    pub largest: Option<Rank>,
    /// In an inspection, the records of the process that the report shows.
    pub records: Option<Records>,
    pub guesses: Vec<Guess>,
    pub withheld: BTreeSet<Withheld>,
    /// Why an emulated trial has no figures. It is the `failure` too.
    pub not_emulated: Option<String>,
    pub module: Option<ModuleSummary>,
    /// Why a user's module cannot be trained at any size. Its first line is the `failure`.
    pub refusal: Option<String>,
    /// `ScriptTrial` explains these three.
    pub changes: BTreeMap<String, Result<String, String>>,
    pub has_idle_checkpointing: bool,
    pub validation_data: BTreeSet<String>,
    pub was_forked: bool,
    /// The trial says nothing, and must be run again with a template that lacks this package.
    pub imported_too_early: Option<String>,
}

pub(super) struct Events {
    file: BufReader<File>,
    /// The start of a line that is still being written.
    line: Vec<u8>,
    /// The steps that each rank must take.
    steps: usize,
    imports_under_way: isize,
    imported: Vec<Framework>,
    /// By process id, as are `records` and `writers`.
    ranks: BTreeMap<u32, Rank>,
    expected_ranks: usize,
    records: BTreeMap<u32, Records>,
    /// By process id and GPU.
    histories: BTreeMap<(u32, usize), Option<History>>,
    /// The processes that have stopped recording, and whether each is still writing its history.
    writers: BTreeMap<u32, bool>,
    /// The resident memory of a process that stopped itself at the cap.
    pub over_cap_bytes: Option<u64>,
    pub is_waiting_for_template: bool,
    pub fork: Option<Fork>,
    hook_report: HookReport,
}

pub(super) fn path_in(trial_folder: &Path) -> PathBuf {
    trial_folder.join("events")
}

impl Events {
    pub fn create(trial_folder: &Path, plan: &Plan) -> io::Result<Self> {
        let file = File::create_new(path_in(trial_folder))?;
        // A process that waits to be killed exits once this lock is free, so that it does not outlive a worker that
        // has died. On a file system without locks, the hook waits for a fixed time instead.
        _ = file.try_lock();
        Ok(Self {
            file: BufReader::new(file),
            line: Vec::new(),
            steps: plan.steps,
            imports_under_way: 0,
            imported: Vec::new(),
            ranks: BTreeMap::new(),
            expected_ranks: 1,
            records: BTreeMap::new(),
            histories: BTreeMap::new(),
            writers: BTreeMap::new(),
            over_cap_bytes: None,
            is_waiting_for_template: false,
            fork: None,
            hook_report: HookReport {
                rehearsal: plan.rehearsal.as_ref().map(|_| RehearsalReport::new()),
                ..HookReport::default()
            },
        })
    }

    /// Reads the lines that have been finished since the last call.
    pub fn update(&mut self) {
        while self.file.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            match serde_json::from_slice(&self.line) {
                Ok(line) => self.apply(line),
                Err(error) => self.fail_on_line(&error.to_string()),
            }
            self.line.clear();
        }
    }

    /// Call this once the command has succeeded. After any other end, a kill explains a line that was cut short.
    pub fn check_last_line(&mut self) {
        if !self.line.is_empty() {
            self.fail_on_line("it was cut short");
        }
    }

    /// The line may have been a step or an error, so the trial's figures cannot be trusted without it.
    fn fail_on_line(&mut self, problem: &str) {
        if !self.all_stepped() {
            let start = String::from_utf8_lossy(&self.line[..self.line.len().min(QUOTED_BYTES)]);
            let text = format!(
                "sweep cannot read its hook's event `{}`: {problem}; check that TMPDIR has room and that the script \
                 does not write to sweep's files there",
                start.trim_end()
            );
            self.hook_report.failure.get_or_insert((Cause::Other, text));
        }
    }

    pub fn has_framework(&self) -> bool {
        self.hook_report.framework.is_some()
    }

    pub fn is_importing(&self) -> bool {
        self.imports_under_way > 0
    }

    /// What the slowest rank is doing, in words for the user. The first step shows itself only by its backward pass.
    pub fn phase(&self) -> String {
        let steps_taken = self.ranks.values().map(|rank| rank.steps).min();
        match steps_taken.or(self.hook_report.precision.map(|_| 0)) {
            _ if self.is_writing() => "writing the profile".into(),
            Some(_) if let Some(rehearsal) = self.rehearsal_under_way().filter(|_| self.has_taken_steps()) => {
                format!("rehearsing from step {}", rehearsal.progress.last_step)
            }
            Some(taken) => format!("step {} of {}", self.steps.min(taken + 1), self.steps),
            None if self.is_waiting_for_template || self.is_importing() => "importing".into(),
            None if self.has_framework() => "setting up".into(),
            None => "running".into(),
        }
    }

    /// Whether a process has begun to write its history. The memory that this takes is not the script's.
    pub fn has_stopped_recording(&self) -> bool {
        !self.writers.is_empty()
    }

    pub fn is_writing(&self) -> bool {
        self.writers.values().any(|&busy| busy)
    }

    /// Records a failure that the worker found, in place of any that followed from it.
    pub fn fail(&mut self, reason: String) {
        self.hook_report.failure = Some((Cause::Other, reason));
    }

    pub fn has_failed(&self) -> bool {
        self.hook_report.failure.is_some()
    }

    fn rehearsal_under_way(&self) -> Option<&RehearsalReport> {
        self.hook_report.rehearsal.as_ref().filter(|rehearsal| !rehearsal.is_over)
    }

    pub fn all_stepped(&self) -> bool {
        self.has_taken_steps() && self.rehearsal_under_way().is_none()
    }

    /// Whether every rank has taken the steps of the plan, which a rehearsal may follow.
    pub fn has_taken_steps(&self) -> bool {
        self.ranks.len() >= self.expected_ranks && self.ranks.values().all(|rank| rank.steps >= self.steps)
    }

    /// Whether a process has taken its last step, and every other one that has stepped has done so too or is gone.
    pub fn none_is_stepping(&self, is_running: impl Fn(u32) -> bool) -> bool {
        let has_finished = |rank: &Rank| rank.steps >= self.steps;
        self.ranks.values().any(has_finished)
            && self.rehearsal_under_way().is_none()
            && self.ranks.iter().all(|(&pid, rank)| has_finished(rank) || !is_running(pid))
    }

    pub fn into_report(self) -> HookReport {
        let ranks = self.ranks.len();
        let largest =
            self.ranks.into_values().max_by_key(|rank| (rank.peaks.reserved_bytes, rank.peaks.allocated_bytes));
        let records = self.records.into_values().max_by_key(Records::interest);
        let histories: Option<Vec<_>> = self.histories.into_values().collect();
        let history = histories.and_then(|histories| histories.into_iter().max_by_key(History::requested_bytes));
        HookReport { ranks, largest, records, history, was_forked: self.fork.is_some(), ..self.hook_report }
    }

    fn apply(&mut self, Line { pid, event }: Line) {
        // What a script's other threads do after its last step is not part of the trial.
        let is_within_trial = self.ranks.get(&pid).is_none_or(|rank| rank.steps < self.steps);
        let is_rehearsing = self.rehearsal_under_way().is_some();
        let hook_report = &mut self.hook_report;
        match event {
            Event::Loaded => hook_report.has_loaded = true,
            Event::OpenedCopy { path } => _ = hook_report.opened_copies.insert(path),
            Event::WaitingForTemplate { busy } => self.is_waiting_for_template = busy,
            Event::Forked(fork) => self.fork = Some(fork),
            Event::ImportedTooEarly { package } => hook_report.imported_too_early = Some(package),
            Event::Importing { busy } => self.imports_under_way += if busy { 1 } else { -1 },
            Event::StrayMemory(stray) => hook_report.stray_memory.push(stray),
            Event::Outside { bytes } => {
                self.ranks.entry(pid).and_modify(|it| it.peaks.outside_bytes = it.peaks.outside_bytes.max(Some(bytes)));
            }
            Event::Managed { bytes } => hook_report.managed_bytes = hook_report.managed_bytes.max(bytes),
            Event::WorkersStarted { data, workers, queued_batches, pins } => {
                let loader = hook_report.loaders.entry(data).or_default();
                (loader.workers, loader.queued_batches, loader.pins) = (workers, queued_batches, pins);
            }
            Event::Fetched { data, seconds, bytes } => {
                let loader = hook_report.loaders.entry(data).or_default();
                loader.seconds.push(seconds);
                loader.batch_bytes = loader.batch_bytes.max(bytes);
            }
            Event::LeftHost { bytes } if is_within_trial => hook_report.absent_weight_bytes += bytes,
            Event::LeftHost { .. } => {}
            Event::Withheld(request) => _ = hook_report.withheld.insert(request),
            Event::Workspace { bytes } if is_within_trial || is_rehearsing => _ = hook_report.workspaces.insert(bytes),
            Event::Guess(guess) if is_within_trial || is_rehearsing => {
                let is_new = !hook_report.guesses.iter().any(|other| other.is_same_as(&guess));
                hook_report.guesses.extend(is_new.then_some(Guess { is_late: !is_within_trial, ..guess }));
            }
            Event::Passage(passage) => {
                hook_report.rehearsal.iter_mut().for_each(|it| it.passages.push(passage.clone()))
            }
            Event::LaterWork { mut occurrence, record, batches } => {
                occurrence.feed = hook_report.feed_of(&batches);
                hook_report.validation_data.extend(batches.into_keys().filter(|_| occurrence.name == Kind::Validation));
                if let Some(rehearsal) = &mut hook_report.rehearsal {
                    rehearsal.later_work.records.extend(record);
                    rehearsal.later_work.occurrences.push(occurrence);
                }
            }
            // Each of a script's models has an outcome of its own.
            Event::Changed { change, outcome } => match (hook_report.changes.get_mut(&change), outcome) {
                (Some(Ok(earlier)), Ok(detail)) => *earlier += &format!(" {detail}"),
                (Some(Ok(_)), Err(_)) => {}
                (_, outcome) => _ = hook_report.changes.insert(change, outcome),
            },
            Event::IdleCheckpointing => hook_report.has_idle_checkpointing = true,
            Event::Rehearsed(progress) => {
                hook_report.rehearsal.iter_mut().for_each(|it| it.progress = progress.clone())
            }
            Event::RehearsalOver => hook_report.rehearsal.iter_mut().for_each(|it| it.is_over = true),
            event if !(is_within_trial || (is_rehearsing && event.is_of_profile())) => {
                if let Some(rehearsal) = &mut hook_report.rehearsal {
                    apply_after_first_steps(rehearsal, event);
                }
            }
            Event::Workspace { .. } | Event::Guess(_) => {}
            Event::Imported { framework: name, version } => {
                let framework = Framework { name, version };
                hook_report.framework.get_or_insert_with(|| framework.clone());
                if !self.imported.contains(&framework) {
                    self.imported.push(framework);
                }
            }
            Event::Precision { precision } => hook_report.precision = precision,
            Event::OwnLimit { fraction } => hook_report.own_fraction = fraction,
            Event::Allocations { gpu, history } => {
                append(self.histories.entry((pid, gpu)).or_insert(Some(History::default())), history);
            }
            Event::MadeUpValue => hook_report.has_made_up_value = true,
            Event::EmptyLoader(loader) => {
                let has_more_samples = hook_report.empty_loader.is_none_or(|other| loader.samples > other.samples);
                if has_more_samples {
                    hook_report.empty_loader = Some(loader);
                }
            }
            Event::Step(step) => {
                hook_report.framework = self.imported.iter().find(|imported| imported.name == step.framework).cloned();
                self.expected_ranks = self.expected_ranks.max(step.ranks);
                self.ranks.entry(pid).or_default().add(*step);
            }
            Event::Raised { text, line } => {
                hook_report.failed_line = hook_report.failed_line.take().or(line);
                let first_line = text.lines().next().unwrap_or_default();
                hook_report.failure.get_or_insert((failure::cause_of(&text), first_line.into()));
            }
            Event::NeverFinite { skipped } => {
                let text = format!("GradScaler skipped {skipped} steps in a row: the gradients are never finite");
                hook_report.failure.get_or_insert((Cause::NonFinite, text));
            }
            Event::EndedEarly(peaks) => _ = self.ranks.entry(pid).and_modify(|rank| rank.peaks = peaks),
            Event::Writing { over_cap_bytes } => {
                self.writers.insert(pid, true);
                self.over_cap_bytes = self.over_cap_bytes.max(over_cap_bytes);
            }
            Event::HistoryPart { events } => self.records.entry(pid).or_default().unfinished_history.extend(events),
            Event::History { rank, allocator, readings, omitted } => {
                self.writers.insert(pid, false);
                let records = self.records.entry(pid).or_default();
                (records.rank, records.allocator) = (rank, allocator);
                records.finish_history(readings, omitted);
            }
            Event::Reading { rank, allocator, reading } => {
                let records = self.records.entry(pid).or_default();
                (records.rank, records.allocator) = (rank, allocator);
                records.steps.push(reading);
            }
            Event::GaveUp { reason } => {
                self.writers.entry(pid).and_modify(|busy| *busy = false);
                hook_report.failure.get_or_insert((Cause::Other, reason));
            }
            Event::Module(summary) => hook_report.module = Some(*summary),
            Event::StandsFor { ranks } => hook_report.emulated_ranks = Some(ranks),
            // After a failure, whatever the script calls before it is killed does not change the result.
            Event::NotEmulated { .. } | Event::Refused { .. } if hook_report.failure.is_some() => {}
            Event::Refused { reason } => {
                hook_report.failure = Some((Cause::Other, reason.lines().next().unwrap_or_default().into()));
                hook_report.refusal = Some(reason);
            }
            Event::NotEmulated { reason } => {
                let text = format!("this script cannot be estimated, because {reason}; measure it on a GPU instead");
                hook_report.not_emulated = Some(text.clone());
                hook_report.failure = Some((Cause::Other, text));
            }
        }
    }
}

fn apply_after_first_steps(rehearsal: &mut RehearsalReport, event: Event) {
    match event {
        _ if rehearsal.is_over => {}
        Event::Allocations { history, .. } => append(&mut rehearsal.later_history, history),
        Event::Raised { text: reason, .. } | Event::GaveUp { reason } | Event::NotEmulated { reason } => {
            (rehearsal.error, rehearsal.is_over) = (reason.lines().next().map(Into::into), true);
        }
        _ => {}
    }
}

/// A history of which a part cannot be replayed is `None` as a whole.
fn append(whole: &mut Option<History>, part: Option<History>) {
    match (whole.as_mut(), part) {
        (Some(earlier), Some(later)) => earlier.append(later),
        _ => *whole = None,
    }
}
