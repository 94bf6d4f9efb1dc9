//! Judges each trial in the light of the others.

use crate::script::delivery;
use crate::trial::{Status, Trial};

/// `all` are the trials as their runner returned them. In a search, a size that cannot be delivered is a limit. In a
/// list it is only warned of.
pub(super) fn judged(all: &[Trial], is_search: bool) -> Vec<Trial> {
    let judge = |trial: &Trial| {
        let mut judged = with_memory_blamed(trial, all);
        // The values of `--maximize` are all tried at one batch, so they show nothing about each other's.
        if let Some(script) = judged.script.as_mut().filter(|_| trial.value.is_none()) {
            script.undelivered = delivery::undelivered(trial, all);
        }
        let limit = judged.script().undelivered.filter(|why| why.ceiling().is_some() && trial.passed() && is_search);
        match limit {
            Some(why) => judged.without_figures().failed(Status::SizeLimit, why.to_string()),
            None => judged,
        }
    };
    all.iter().map(judge).collect()
}

/// An error that a lack of memory can cause is taken for that once a smaller size has passed.
pub(super) fn with_memory_blamed(trial: &Trial, others: &[Trial]) -> Trial {
    let is_memory = trial.script().perhaps_memory && others.iter().any(|it| it.passed() && it.size() < trial.size());
    Trial { status: if is_memory { Status::Oom } else { trial.status }, ..trial.clone() }
}
