//! What a run does, such as training or validation, and how much of the run a sweep has seen.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Source;

/// hook/sweep_hook/rehearsal/activities.py has the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// The trial's first steps.
    Training,
    Validation,
    Sampling,
    Checkpoint,
    #[serde(rename = "longest batch")]
    LongestBatch,
    #[serde(rename = "largest batch")]
    LargestBatch,
    #[serde(rename = "thawed layers")]
    ThawedLayers,
    #[serde(rename = "new optimizer")]
    NewOptimizer,
    #[serde(rename = "other shapes")]
    OtherShapes,
    Growth,
    /// Training steps that differ from the first in another way.
    #[serde(rename = "later steps")]
    LaterSteps,
}

impl Kind {
    /// Whether it is worth listing even if it takes no more memory than the first steps.
    pub fn is_always_listed(self) -> bool {
        matches!(self, Self::Training | Self::Validation | Self::Sampling | Self::Checkpoint)
    }

    /// Whether a smaller batch is sure to shrink it, because it is the usual training step on some input.
    pub(crate) fn shrinks_with_batch(self) -> bool {
        matches!(self, Self::Training | Self::LongestBatch | Self::LargestBatch | Self::OtherShapes)
    }

    /// Whether the training stops for it, and goes on with its next step afterwards.
    pub(crate) fn is_between_steps(self) -> bool {
        self != Self::Training && self.is_always_listed()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Activity {
    pub name: Kind,
    /// The step in or after which it peaks. The largest batch can come at any.
    pub step: Option<usize>,
    pub allocated_bytes: u64,
    pub needed_bytes: u64,
    pub source: Source,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The length or the shape of the largest batch.
    pub detail: Option<String>,
}

impl Activity {
    /// Such as `train.py:88`.
    pub fn place(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_ref()?, self.line?))
    }
}

/// Such as `validation at train.py:88`.
impl fmt::Display for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(formatter)?;
        self.place().map_or(Ok(()), |place| write!(formatter, " at {place}"))
    }
}

/// The one that needs the most, and the earliest of several such.
pub(crate) fn most_demanding(activities: &[Activity]) -> Option<&Activity> {
    activities.iter().rev().max_by_key(|activity| activity.needed_bytes)
}

/// How much of the run the trials have seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Coverage {
    /// In words that follow "Covered:".
    pub covered: String,
    /// What the run has, or may have, that no trial covered.
    pub not_reached: Vec<String>,
    pub is_rehearsed: bool,
    pub has_reached_end: bool,
}

impl Coverage {
    /// `reason` says why no more was rehearsed.
    pub fn of_first_steps(steps: usize, reason: &str) -> Self {
        let covered = if steps == 1 { "the first step".into() } else { format!("the first {steps} steps") };
        Self { covered, not_reached: vec![format!("the rest of the run, since {reason}")], ..Self::default() }
    }
}
