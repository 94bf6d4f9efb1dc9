//! The emulator's guesses that matter to an answer.

use std::cmp::Reverse;

use super::Report;
use crate::host::size::show;
use crate::trial::Guess;

impl Report {
    /// Those of the trial that each variant's answer is about. Each is there once, and the largest come first.
    pub(crate) fn guesses(&self) -> Vec<Guess> {
        let nearest =
            self.sweeps.iter().filter_map(|it| it.trials.iter().min_by_key(|trial| it.distance_from_answer(trial)));
        let mut all: Vec<Guess> = nearest.flat_map(|trial| trial.script().guesses.clone()).collect();
        all.sort_by_key(|guess| Reverse(guess.bytes));
        let mut guesses: Vec<Guess> = Vec::new();
        for guess in all {
            if !guesses.iter().any(|other| other.is_same_as(&guess)) {
                guesses.push(guess);
            }
        }
        guesses
    }
}

/// A sentence, and then a line for each guess. `None` if there is none.
pub(crate) fn guesses_in_words(guesses: &[Guess]) -> Option<Vec<String>> {
    let opening = match guesses.iter().all(|guess| guess.bytes.is_some()) {
        true => "The figures are at the high end of these guesses, and a real run may need less:",
        false => "The emulator guessed these values, and a real run's may need other memory:",
    };
    let line_of = |guess: &Guess| {
        let size = guess.bytes.map(|bytes| format!("{} hang on ", show(bytes))).unwrap_or_default();
        format!("{size}{}: {}", guess.place(), guess.what)
    };
    (!guesses.is_empty()).then(|| [opening.to_owned()].into_iter().chain(guesses.iter().map(line_of)).collect())
}
