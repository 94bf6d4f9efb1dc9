//! Tells a misspelt key from one that belongs to the user's trainer.

use std::collections::BTreeSet;

use super::aliases::{Aliases, Meaning, Section};
use super::names::normalize;

/// The Jaro-Winkler similarity above which a known key is worth suggesting.
const MIN_SIMILARITY: f64 = 0.85;

/// The known key of `section` that `name` is a typo of.
pub(super) fn intended_key(aliases: &Aliases, section: Section, name: &str) -> Option<&'static str> {
    if is_known_key_with_short_affix(aliases, section, name) {
        return None;
    }
    let usual = aliases.usual_in(section).filter(|alias| alias.meaning != Meaning::Wrapper);
    intended(usual.map(|alias| alias.name), name)
}

/// The one of `known_names` that `name` is a typo of.
pub(super) fn intended(known_names: impl Iterator<Item = &'static str>, name: &str) -> Option<&'static str> {
    let name = normalize(name);
    let typos = known_names.filter_map(|known| Some((typo_distance(&name, &normalize(known))?, known)));
    typos.min().map(|(_, known)| known)
}

/// The known key of `section` that is most like `name`. This test is loose, so use it only for a key that is refused
/// in any case.
pub(super) fn most_similar_key(aliases: &Aliases, section: Section, name: &str) -> Option<&'static str> {
    let name = normalize(name);
    aliases
        .usual_in(section)
        .map(|alias| (strsim::jaro_winkler(&name, &normalize(alias.name)), alias.name))
        .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
        // Of two that are equally similar, the first in the alphabet wins.
        .max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))
        .map(|(_, name)| name)
}

/// A name such as `learning_rate_g` or `d_model` is a different key, and not a typo.
fn is_known_key_with_short_affix(aliases: &Aliases, section: Section, name: &str) -> bool {
    let is_match = |affix: &str, stem: &str| affix.len() <= 2 && aliases.look_up(section, stem).is_some();
    name.split_once('_').is_some_and(|(prefix, stem)| is_match(prefix, stem))
        || name.rsplit_once('_').is_some_and(|(stem, suffix)| is_match(suffix, stem))
}

/// The number of edits between two normalized names, if `name` is close enough to be a typo of `known`.
///
/// A false alarm refuses a good config, so the test is strict, and stricter for short names.
fn typo_distance(name: &str, known: &str) -> Option<usize> {
    if name.len().abs_diff(known.len()) > 2 || is_variation(name, known) {
        return None;
    }
    let distance = strsim::osa_distance(name, known);
    let letters = |text: &str| text.chars().collect::<BTreeSet<_>>();
    let same_letters = || letters(name) == letters(known);
    let same_first_letter = name.chars().next() == known.chars().next();
    // Many keys start with `use`, so it does not count towards the length.
    let is_typo = match known.trim_start_matches("use").len() {
        ..5 => distance == 1 && same_letters(),
        5..10 => distance == 1 && (same_first_letter || same_letters()),
        _ => distance == 1 || (distance == 2 && same_first_letter),
    };
    is_typo.then_some(distance)
}

/// Whether `name` differs from `known` on purpose, as `model2` does from `model` and `min_channels` from `in_channels`.
fn is_variation(name: &str, known: &str) -> bool {
    let is_digit = |letter: char| letter.is_ascii_digit();
    let differs_only_in_number = name.trim_end_matches(is_digit) == known.trim_end_matches(is_digit);
    let is_minimum = name.starts_with("min") && !known.starts_with("mi");
    differs_only_in_number || is_minimum
}
