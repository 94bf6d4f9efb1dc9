//! What a script's run does, and how much of it a sweep has seen, for the formats that people read.

use super::{Grid, Part, Sweep};
use crate::host::size::mib;
use crate::trial::{Activity, Coverage, Source, Trial, lowest_failure};

impl Sweep {
    /// The trial that the answer is about: that of the recommended size, or else of the size that decided against one.
    fn telling_trial(&self) -> Option<&Trial> {
        let rehearsed = || self.trials.iter().filter(|trial| !trial.script().activities.is_empty());
        rehearsed().min_by_key(|trial| (trial.script().activities.len() == 1, self.distance_from_answer(trial)))
    }

    pub(super) fn distance_from_answer(&self, trial: &Trial) -> usize {
        let size = self.recommended_size().or(self.largest_size()).or(lowest_failure(&self.trials).map(Trial::size));
        trial.size().abs_diff(size.unwrap_or(usize::MAX))
    }

    pub(crate) fn coverage(&self) -> Option<&Coverage> {
        let mut trials = self.telling_trial().into_iter().chain(self.trials.iter().rev());
        trials.find_map(|trial| trial.script.as_ref()?.coverage.as_deref())
    }
}

/// A table of the activities, unless there is only the training, and then what was covered.
pub(super) fn parts(sweep: &Sweep) -> Vec<Part> {
    let variant = &sweep.run_info.variant;
    let mut parts = Vec::new();
    if let Some(trial) = sweep.telling_trial().filter(|trial| trial.script().activities.len() > 1) {
        let heading = variant.qualify(format!("activity at {}", sweep.name_of(trial)));
        parts.push(Part::Grid(table(&heading, &trial.script().activities)));
    }
    parts.extend(
        sweep.coverage().map(|it| Part::Lines(sentences(it).iter().map(|line| variant.qualify(line)).collect())),
    );
    parts
}

pub(crate) fn table(heading: &str, activities: &[Activity]) -> Grid {
    let is_mixed = activities.iter().any(|activity| activity.source != Source::Estimated);
    Grid::of_labelled_cells(activities.iter().map(|activity| {
        let cells = [
            (heading, Some(activity.name.to_string())),
            ("step", activity.step.map(|step| step.to_string())),
            ("needs MiB", Some(mib(activity.needed_bytes))),
            ("figure", is_mixed.then(|| activity.source.label().into())),
            ("line", activity.place()),
            ("input", activity.detail.clone()),
        ];
        cells.map(|(heading, cell)| (heading.to_owned(), cell)).into()
    }))
}

pub(crate) fn sentences(coverage: &Coverage) -> Vec<String> {
    let not_reached =
        (!coverage.not_reached.is_empty()).then(|| format!("Not reached: {}.", coverage.not_reached.join("; ")));
    [format!("Covered: {}.", coverage.covered)].into_iter().chain(not_reached).collect()
}
