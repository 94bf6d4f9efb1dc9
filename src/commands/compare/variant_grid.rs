//! The candidates of a comparison: which of them are ranked against each other, and which must compute the same result.
//!
//! Each `--vary` key is an axis of the grid. An axis that cannot change the result, such as `train.checkpointing`, is
//! compared: its values are ranked against each other. Any other axis, such as the image size, is a size, and each of
//! its values is ranked separately. If every axis changes the result, the first one with several values is compared.

use std::hash::Hash;

use indexmap::IndexMap;

use super::Flags;
use super::candidate::{self, CHECKPOINTING_KEY, are_the_same, in_f32, settings_that_decide_the_result};
use crate::cli::ModelFlags;
use crate::config::Catalog;
use crate::config::vary::Axis;
use crate::runner::Subject;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;

const PRECISION_KEYS: [&str; 2] = ["train.amp", "train.precision"];

pub(super) struct VariantGrid {
    /// There is a candidate for each combination of the axes' values, and so at least one.
    pub candidates: Vec<Subject>,
    /// For each axis, true if it is compared and false if it is a size.
    is_compared_axis: Vec<bool>,
}

impl VariantGrid {
    /// Makes the grid from the user's axes, followed by the model's default ones.
    pub fn resolve(flags: &Flags, catalog: &Catalog) -> Result<(Self, Vec<Warning>), Stop> {
        // The config is read once to learn which model it names, and again with that model's axes added.
        let (users_candidates, _) = candidate::all(&flags.model, flags, catalog)?;
        let axes = [flags.model.vary.clone(), default_axes(&users_candidates)?].concat();
        if axes.is_empty() {
            return Err(nothing_to_compare(&users_candidates[0]).into());
        }
        let model = ModelFlags { vary: axes, ..flags.model.clone() };
        let (candidates, warnings) = candidate::all(&model, flags, catalog)?;

        let mut is_compared_axis: Vec<_> =
            (0..model.vary.len()).map(|axis| keeps_the_result(&candidates, axis)).collect();
        if !is_compared_axis.contains(&true) {
            let first_varying = model.vary.iter().position(Axis::varies).unwrap_or(0);
            is_compared_axis[first_varying] = true;
        }
        Ok((Self { candidates, is_compared_axis }, warnings))
    }

    /// The key of each axis.
    pub fn keys(&self) -> Vec<String> {
        self.candidates[0].variant().keys().collect()
    }

    /// Takes one item for each axis, such as its key or its value, and keeps those of the compared axes.
    pub fn on_compared_axes(&self, items: impl IntoIterator<Item = String>) -> Vec<String> {
        let paired = items.into_iter().zip(&self.is_compared_axis);
        paired.filter_map(|(item, &is_compared)| is_compared.then_some(item)).collect()
    }

    /// Takes one item for each axis, and keeps those of the axes that are sizes.
    pub fn on_size_axes(&self, items: impl IntoIterator<Item = String>) -> Vec<String> {
        let paired = items.into_iter().zip(&self.is_compared_axis);
        paired.filter_map(|(item, &is_compared)| (!is_compared).then_some(item)).collect()
    }

    /// Groups the candidates by size. The candidates of one group are ranked against each other.
    pub fn variants_at_one_size(&self) -> Vec<Vec<&Subject>> {
        group_candidates(&self.candidates, |candidate| self.on_size_axes(candidate.variant().values()))
    }

    /// Each set of two or more different candidates that must compute the same result. They are switched to f32, because
    /// half precision rounds too coarsely to show a wrong result.
    pub fn equivalent_variants(&self) -> Vec<Vec<Subject>> {
        let groups = group_candidates(&self.candidates, |candidate| {
            let mut settings = settings_that_decide_the_result(candidate);
            settings.retain(|(key, _)| !PRECISION_KEYS.contains(key));
            settings
        });
        groups.iter().map(|group| distinct_in_f32(group)).filter(|candidates| candidates.len() > 1).collect()
    }
}

/// The axes that the model compares by default, without those whose key the user has set or varied. There are none if
/// the candidates name different models.
fn default_axes(candidates: &[Subject]) -> Result<Vec<Axis>, String> {
    let Some(first) = candidates[0].job() else { return Ok(Vec::new()) };
    if candidates.iter().filter_map(Subject::job).any(|other| other.spec.name != first.spec.name) {
        return Ok(Vec::new());
    }
    let is_set_by_user =
        |key: &str| first.settings.iter().any(|setting| setting.key == key && setting.is_set_by_user());
    let mut axes = Vec::new();
    for text in first.defaults.compared.iter() {
        let axis: Axis = text.parse().map_err(|problem| format!("the model compares {text}: {problem}"))?;
        if !is_set_by_user(axis.key()) {
            axes.push(axis);
        }
    }
    Ok(axes)
}

fn nothing_to_compare(candidate: &Subject) -> String {
    let model_axes: String = candidate.defaults().same_result.iter().map(|key| format!(", --vary {key}=A,B")).collect();
    let suggestions = format!("--vary train.precision=f32,bf16{model_axes} or --vary {CHECKPOINTING_KEY}=false,true");
    format!("there is nothing to compare; pass {suggestions}")
}

/// Whether an axis has several values, and candidates that differ on this axis alone always compute the same result.
fn keeps_the_result(candidates: &[Subject], axis: usize) -> bool {
    let groups = group_candidates(candidates, |candidate| {
        candidate.variant().values().enumerate().filter(|(index, _)| *index != axis).collect::<Vec<_>>()
    });
    groups.iter().all(|group| {
        let expected = settings_that_decide_the_result(group[0]);
        group.len() > 1 && group.iter().all(|candidate| settings_that_decide_the_result(candidate) == expected)
    })
}

/// Switches each candidate to f32, and drops those that then repeat an earlier one.
fn distinct_in_f32(candidates: &[&Subject]) -> Vec<Subject> {
    let mut distinct: Vec<Subject> = Vec::new();
    for candidate in candidates.iter().map(|candidate| in_f32(candidate)) {
        if !distinct.iter().any(|other| are_the_same(other, &candidate)) {
            distinct.push(candidate);
        }
    }
    distinct
}

/// Groups the candidates that have equal keys. The groups, and the candidates in each, keep their order.
fn group_candidates<'a, Key: Eq + Hash>(
    candidates: &'a [Subject],
    key_of: impl Fn(&'a Subject) -> Key,
) -> Vec<Vec<&'a Subject>> {
    let mut groups = IndexMap::<Key, Vec<_>>::new();
    for candidate in candidates {
        groups.entry(key_of(candidate)).or_default().push(candidate);
    }
    groups.into_values().collect()
}
