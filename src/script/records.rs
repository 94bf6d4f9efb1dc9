//! What the hook recorded in one process for `sweep profile` or `sweep leak`.

use serde::{Deserialize, Serialize};
use sweep_engine::history::{self, Event, History};
use sweep_engine::inspection::leak::Reading;

use super::RecordingMode;
use crate::trial::{Source, Trial};

/// Whose figures they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Allocator {
    #[default]
    Cpu,
    Cuda,
    Xpu,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Records {
    pub(super) rank: Option<usize>,
    pub(super) allocator: Allocator,
    /// The parts of a history that have come so far. They count only once all have come.
    #[serde(skip)]
    pub(super) unfinished_history: Vec<HistoryEvent>,
    pub allocations: Allocations,
    pub steps: Vec<LeakStep>,
}

/// One event of a history, as the hook sends it.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct HistoryEvent {
    event: Event,
    library_line: Option<String>,
}

/// What a profile is made from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Allocations {
    pub history: History,
    /// For each event of the history, the line that was running in a library that the user's line had called, as
    /// `file:number`. It is empty for a built-in model.
    pub library_lines: Vec<Option<String>>,
    pub omitted: Omitted,
}

impl From<History> for Allocations {
    fn from(history: History) -> Self {
        Self { history, ..Self::default() }
    }
}

/// The detail that the hook left out of a history to bound its own memory. The totals and the peak are complete.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Omitted {
    /// Whether a backward pass was recorded without the ops inside its nodes.
    pub backward_ops: bool,
    /// How many blocks have no events. None of them was alive at the peak or at the end.
    pub blocks: u64,
}

/// What the hook read after one step for `sweep leak`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LeakStep {
    #[serde(flatten)]
    pub reading: Reading,
    #[serde(flatten)]
    pub clues: LeakClues,
}

/// What tells a leak in a script from harmless growth.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LeakClues {
    /// How many autograd graphs of earlier steps are alive.
    pub kept_graphs: u64,
    /// The line that made the tensor through which they are kept, once the hook has found it.
    pub kept_graph_line: Option<String>,
    /// How many live tensors hold a single number, and how much of the allocated memory they take.
    pub scalars: u64,
    pub scalar_bytes: u64,
    /// Whether the step's autograd graph had shapes that no earlier one had.
    pub has_new_shapes: bool,
    /// The most host memory that libraries are expected to have cached for those shapes.
    pub plan_bytes: u64,
    /// `None` if the process does not use glibc's malloc.
    pub host_requests: Option<HostRequests>,
}

/// The host memory that a process has asked for, whether or not it is resident. Only the changes mean anything.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostRequests {
    pub heap_bytes: i64,
    /// The most that the objects in Python's own pools can take.
    pub small_object_bytes: i64,
    pub mapped_bytes: i64,
}

impl Records {
    pub(super) fn finish_history(&mut self, readings: Vec<history::Reading>, omitted: Omitted) {
        let received = std::mem::take(&mut self.unfinished_history);
        let (events, library_lines) = received.into_iter().map(|item| (item.event, item.library_line)).unzip();
        self.allocations = Allocations { history: History { events, readings }, library_lines, omitted };
    }

    /// The process for which this is highest is the one that is shown.
    pub(super) fn interest(&self) -> impl Ord + use<> {
        let peak = self.allocations.history.readings.iter().map(|reading| reading.peak_bytes).max();
        let later: Vec<_> = self.steps[self.steps.len() / 2..].iter().map(|step| &step.reading).collect();
        let growth = |of: fn(&Reading) -> Option<u64>| Some(of(later.last()?)?.saturating_sub(of(later.first()?)?));
        let growths = [growth(|it| it.allocated_bytes), growth(|it| it.host_bytes)];
        (self.ran_out(), peak, growths, std::cmp::Reverse(self.rank))
    }

    fn ran_out(&self) -> bool {
        matches!(self.allocations.history.events.last(), Some(Event::OutOfMemory { .. }))
    }

    /// Lines for a report's header.
    pub fn describe(&self, inspection: RecordingMode, trial: &Trial) -> Vec<(&'static str, String)> {
        let allocator = match self.allocator {
            Allocator::Cpu => "PyTorch's, of tensors on the CPU",
            Allocator::Cuda => "PyTorch's, on the GPU that the script uses most",
            Allocator::Xpu => "torch.xpu, which sweep has never been tried with",
        };
        let why = match inspection {
            RecordingMode::Profile if self.ran_out() => "which ran out of memory",
            RecordingMode::Profile => "which has the highest peak",
            RecordingMode::Leak => "whose memory grew most",
        };
        let rank = match (self.rank, trial.script().ranks.filter(|&ranks| ranks > 1)) {
            (_, Some(ranks)) if trial.source == Source::Estimated => Some(format!("0, standing for all {ranks}")),
            (Some(rank), Some(ranks)) => Some(format!("{rank}, {why} of the {ranks} here")),
            (Some(rank), None) => Some(rank.to_string()),
            (None, ranks) => ranks.map(|ranks| format!("the one of {ranks} processes {why}")),
        };
        [("Allocator", allocator.into())].into_iter().chain(rank.map(|rank| ("Rank", rank))).collect()
    }
}
