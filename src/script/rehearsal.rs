//! What the hook is told about a rehearsal, what it reports of one, and the activities that follow from that.
//!
//! hook/sweep_hook/rehearsal/ is the other half.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{FIRST_STEPS, HookReport, Plan};
use crate::host::size::show;
use crate::trace::{History, Trace};
use crate::trial::{Activity, Coverage, Kind, LaterWork, Source, Trial, most_demanding};

/// A later training step is listed if it allocates more than the first ones by one part in so many.
const NOTABLE_RISE: u64 = 200;
/// Fragmentation has settled once a validation and the training have taken so many more turns.
const REPEATS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rehearsal {
    /// `--rehearse`.
    pub steps: usize,
    pub shortcuts: Shortcuts,
    pub route: Route,
    /// Otherwise it ends where the route does.
    pub goes_beyond_route: bool,
    /// It hurries on from the end of the route until it has been through these.
    pub sought: Vec<Stop>,
    /// It ends with the first passage that allocates this much.
    pub until_bytes: Option<u64>,
}

/// Work between two steps: its activity, and the file and the line at which it begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stop(Kind, Option<String>, Option<u32>);

impl Stop {
    pub fn kind(&self) -> Kind {
        self.0
    }
}

/// How far an earlier rehearsal went until it found nothing new any more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Route {
    /// At each of the hook's three paces.
    steps: [usize; 3],
    /// Those at the first pace count too, although a rehearsal that follows the route may spend no steps there.
    epochs: usize,
}

/// What a rehearsal may leave out. Each allows those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Shortcuts {
    None,
    /// A call of the model that repeats an earlier one.
    RepeatedCalls,
    /// The training loader repeats a batch, epochs end early, and counters are moved.
    TrainingBatches,
    /// Other loaders, such as a validation's, do so too.
    #[default]
    All,
}

impl Shortcuts {
    pub const FROM_MOST: [Self; 4] = [Self::All, Self::TrainingBatches, Self::RepeatedCalls, Self::None];
}

/// A stretch of the trace that belongs to one activity.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Passage {
    name: Kind,
    step: usize,
    allocated_bytes: u64,
    file: Option<String>,
    line: Option<u32>,
    detail: Option<String>,
}

/// How far a rehearsal has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    /// The step of the real run for which it stands.
    pub last_step: usize,
    pub route: Route,
    /// Whether the hook has begun to follow the script for it.
    pub has_started: bool,
    /// Whether it skipped calls of an evaluation within the first steps.
    pub has_skipped_early: bool,
    /// Whether the budget ended it between two steps, or within one.
    pub is_overdrawn: bool,
    total_steps: Option<usize>,
    /// How many it went through after the first.
    epochs: usize,
    has_exited: bool,
    /// Whether it went on from the run's last step, having left out what came before.
    has_skipped_to_end: bool,
    has_cut_stream: bool,
    growth_bytes_per_step: Option<u64>,
    is_projected: bool,
    samples: Option<Samples>,
    error_in_samples: Option<String>,
    /// The lines that created them.
    unread_loaders: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Samples {
    read: usize,
    total: Option<usize>,
    are_alike: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RehearsalReport {
    pub(super) passages: Vec<Passage>,
    /// What the allocator did after the first steps. `None` if that cannot be replayed.
    pub(super) later_history: Option<History>,
    pub progress: Progress,
    pub later_work: LaterWork,
    pub(super) is_over: bool,
    /// What ended it early. The first steps had passed by then, so it does not fail the trial.
    pub error: Option<String>,
    /// Whether that was the script's own error, which a shortcut may have caused, and no lack of time or memory.
    pub has_raised: bool,
}

impl RehearsalReport {
    pub(super) fn new() -> Self {
        Self { later_history: Some(History::default()), ..Self::default() }
    }

    /// Whether anything after the first steps was new.
    pub fn has_news(&self) -> bool {
        self.progress.route != Route::default() || self.error.is_some()
    }

    /// The ways in which the training steps changed, as by thawed layers.
    pub fn changes_of_training(&self) -> Vec<Kind> {
        let is_change = |kind: &Kind| matches!(kind, Kind::ThawedLayers | Kind::NewOptimizer | Kind::OtherShapes);
        self.passages.iter().map(|passage| passage.name).filter(is_change).collect()
    }

    /// Each once.
    pub fn stops(&self) -> Vec<Stop> {
        let mut stops = Vec::new();
        for passage in self.passages.iter().filter(|it| it.name.is_between_steps()) {
            let stop = Stop(passage.name, passage.file.clone(), passage.line);
            // What comes before the first step comes again later, when the optimizer has its state.
            stops.extend((passage.step >= FIRST_STEPS && !stops.contains(&stop)).then_some(stop));
        }
        stops
    }

    /// The steps of the whole run, if the script has told them or the rehearsal has ended with the script.
    pub fn total_steps(&self) -> Option<usize> {
        let Progress { total_steps, last_step, has_exited, has_cut_stream, .. } = self.progress;
        total_steps.or((has_exited && !has_cut_stream && self.error.is_none()).then_some(last_step))
    }

    pub fn coverage(&self, allowed_steps: usize) -> Coverage {
        let Progress { last_step, total_steps, epochs, samples, .. } = self.progress;
        let is_short = total_steps.is_some_and(|total| last_step < total) && !self.progress.has_skipped_to_end;
        let has_reached_end =
            self.error.is_none() && !is_short && (self.progress.has_exited || self.progress.has_skipped_to_end);
        let mut covered = match (has_reached_end, total_steps) {
            (true, None) if self.progress.has_cut_stream => "the run, rehearsed to its end".into(),
            (true, total) => format!("the run's {} steps, rehearsed", total.unwrap_or(last_step)),
            (false, Some(total)) => format!("{last_step} of the run's {total} steps, rehearsed"),
            (false, None) => format!("{last_step} steps of the run, rehearsed"),
        };
        if let Some(Samples { read, total, are_alike }) = samples {
            covered += &match total {
                Some(total) if total > read => format!("; the sizes of {read} of its {total} samples"),
                Some(_) => format!("; the sizes of all {read} samples"),
                None => format!("; the sizes of {read} samples"),
            };
            covered += if are_alike { ", which are alike" } else { "" };
        }
        if self.progress.is_projected {
            covered += "; memory that grows, projected over the steps that were left out";
        }

        let rest = if epochs > 0 {
            format!("the steps after {last_step} and later epochs")
        } else {
            format!("the steps after {last_step}")
        };
        let growth = self.progress.growth_bytes_per_step.filter(|_| !has_reached_end);
        let not_reached = [
            match &self.error {
                Some(error) => Some(format!(
                    "{rest}, since the rehearsal ended with an error that a real run may not have: {error}"
                )),
                None if is_short && self.progress.has_exited => {
                    Some(format!("{rest}, since the script stopped there, perhaps for a value that was made up"))
                }
                None => (!has_reached_end).then(|| format!("{rest}, since --rehearse {allowed_steps} was used up")),
            },
            growth.map(|bytes| format!("where memory stops rising: it still gains {} a step", show(bytes))),
            self.progress.has_cut_stream.then(|| "the rest of a stream whose length is not known".into()),
            self.progress
                .error_in_samples
                .as_ref()
                .map(|error| format!("the largest samples, since reading them gave {error}")),
        ];
        let unread =
            self.progress.unread_loaders.iter().map(|line| format!("the loader of {line}, which was never read"));
        let not_reached = not_reached.into_iter().flatten().chain(unread).collect();
        Coverage { covered, not_reached, is_rehearsed: true, has_reached_end }
    }

    /// The passages of the largest work between two steps and of the step after it, with the name of that work.
    fn largest_interruption(&self) -> Option<(Kind, Range<usize>)> {
        let steps = self.passages.iter().positions(|it| !it.name.is_between_steps());
        let interruptions = steps.tuple_windows().filter_map(|(before, after)| {
            let highest = self.passages[before + 1..after].iter().max_by_key(|it| it.allocated_bytes)?;
            // What a script does only before it trains never meets the training's memory.
            self.later_work.occurs_after_a_step(highest.name).then_some((highest, before + 1..after + 1))
        });
        let (highest, passages) = interruptions.min_by_key(|(highest, _)| Reverse(highest.allocated_bytes))?;
        Some((highest.name, passages))
    }

    /// One for each kind of passage, in the order in which they first came. `slack_bytes` is what the first steps
    /// needed beyond what they allocated, which stands in where there is no trace.
    fn activities(&self, trace: Option<&Trace>, slack_bytes: u64) -> Vec<Activity> {
        let mut kinds: Vec<Kind> = Vec::new();
        for passage in &self.passages {
            kinds.extend((!kinds.contains(&passage.name)).then_some(passage.name));
        }
        kinds.sort_by_key(|&kind| kind != Kind::Training);
        let highest =
            |kind| self.passages.iter().rev().filter(|it| it.name == kind).max_by_key(|it| it.allocated_bytes);
        let training_bytes = highest(Kind::Training).map_or(0, |passage| passage.allocated_bytes);
        let is_listed = |it: &&Passage| {
            let least_bytes =
                if it.name.is_always_listed() { 0 } else { training_bytes + training_bytes / NOTABLE_RISE };
            it.allocated_bytes > least_bytes
        };
        let activity_of = |passage: &Passage| {
            let Passage { name, step, allocated_bytes, file, line, detail } = passage.clone();
            let is_part = |index: usize| self.passages.get(index).is_some_and(|it| it.name == name);
            let part = trace.map(|trace| trace.of_passages(is_part, allocated_bytes));
            let needed_bytes = part.and_then(|part| part.need()).unwrap_or(allocated_bytes + slack_bytes);
            let step = Some(step).filter(|_| !matches!(name, Kind::LongestBatch | Kind::LargestBatch));
            Activity { name, step, allocated_bytes, needed_bytes, source: Source::Estimated, file, line, detail }
        };
        kinds.into_iter().filter_map(highest).filter(is_listed).map(activity_of).collect()
    }
}

/// `trial` has the figures of the first steps, and gets those of all that was rehearsed.
pub(super) fn with_activities(mut trial: Trial, plan: &Plan, hook_report: &HookReport) -> Trial {
    let (Some(report), Some(allocated_bytes)) = (&hook_report.rehearsal, trial.allocated_bytes) else { return trial };
    let peak_bytes = report.passages.iter().map(|passage| passage.allocated_bytes).fold(allocated_bytes, u64::max);
    let histories = hook_report.history.as_ref().zip(report.later_history.as_ref()).filter(|_| trial.trace.is_some());
    let trace = histories.zip(hook_report.framework.as_ref()).and_then(|((first, later), framework)| {
        first.followed_by(later).unchecked_trace(
            &framework.version,
            plan.limit_bytes,
            peak_bytes,
            &hook_report.workspaces,
        )
    });
    let slack_bytes = trial.needed_bytes.unwrap_or(0).saturating_sub(allocated_bytes);
    let mut activities = report.activities(trace.as_ref(), slack_bytes);

    // A validation needs more once it has taken turns with the training, since the cache fragments.
    let (repeated_kind, passages) = report.largest_interruption().unzip();
    let trace = trace.map(|trace| passages.map(|passages| trace.with_repeats(passages, REPEATS)).unwrap_or(trace));
    let most_bytes = activities.iter().map(|it| it.needed_bytes).chain(trial.needed_bytes).max().unwrap_or(0);
    let notable_bytes = most_bytes + most_bytes / NOTABLE_RISE;
    if let Some(activity) = activities.iter_mut().find(|it| Some(it.name) == repeated_kind) {
        // Finding the need takes a dozen replays. One is enough to show that it has not risen.
        let need = trace.as_ref().filter(|it| it.reserved_under(notable_bytes).is_none()).and_then(Trace::need);
        activity.needed_bytes = need.filter(|&bytes| bytes > notable_bytes).unwrap_or(activity.needed_bytes);
    }

    let highest = most_demanding(&activities).filter(|it| it.name != Kind::Training);
    if let Some(highest) = highest.filter(|it| Some(it.needed_bytes) > trial.needed_bytes) {
        let trace = trace.map(|trace| trace.needing_at_least(highest.needed_bytes));
        let needed_bytes = trace.as_ref().and_then(Trace::need).unwrap_or(highest.needed_bytes);
        let reserved_bytes = trace.as_ref().and_then(|trace| trace.reserved_under(u64::MAX));
        (trial.needed_bytes, trial.reserved_bytes) = (Some(needed_bytes), reserved_bytes.max(Some(needed_bytes)));
        // What grows is kept in as many blocks as there are steps, and that number falls as the batch rises.
        let has_growth = report.progress.is_projected || activities.iter().any(|it| it.name == Kind::Growth);
        trial.trace = trace.map(|trace| Rc::new(if has_growth { trace.for_its_size_alone() } else { trace }));
    }
    trial.allocated_bytes = Some(peak_bytes);
    // A part of the trace can fragment worse than the whole.
    activities.iter_mut().for_each(|it| it.needed_bytes = it.needed_bytes.min(trial.needed_bytes.unwrap_or(u64::MAX)));
    if let Some(script) = &mut trial.script {
        script.activities = activities;
    }
    trial
}
