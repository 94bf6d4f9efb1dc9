//! Tells a misspelt key from one that belongs to the user's trainer.

use std::collections::BTreeSet;

use super::aliases::{self, Meaning, Section};

/// The known key of `section` that `name` is a slip of the hand for.
///
/// A false alarm refuses a good config, so the test is strict, and stricter for short names.
pub(super) fn intended(section: Section, name: &str) -> Option<&'static str> {
    // A known key with a short tag, such as `learning_rate_g` or `d_model`, is another key.
    let tagged = [name.split_once('_'), name.rsplit_once('_').map(|(stem, tag)| (tag, stem))];
    if tagged.into_iter().flatten().any(|(tag, stem)| tag.len() <= 2 && aliases::look_up(section, stem).is_some()) {
        return None;
    }
    let name = aliases::normal(name);
    aliases::all_in(section)
        .filter(|(_, alias)| !alias.fallback && !matches!(alias.meaning, Meaning::NotModelled | Meaning::Wrapper))
        .filter_map(|(known, alias)| Some((slips(&name, known)?, alias.name)))
        .min()
        .map(|(_, name)| name)
}

/// The same among the fields of a workload.
pub(super) fn intended_among(fields: impl Iterator<Item = &'static str>, name: &str) -> Option<&'static str> {
    let slips_from = |field| Some((slips(&aliases::normal(name), &aliases::normal(field))?, field));
    fields.filter_map(slips_from).min().map(|(_, field)| field)
}

fn slips(name: &str, known: &str) -> Option<usize> {
    if name.len().abs_diff(known.len()) > 2 || is_sibling(name, known) {
        return None;
    }
    let distance = strsim::osa_distance(name, known);
    let letters = |text: &str| text.chars().collect::<BTreeSet<_>>();
    let same_letters = || letters(name) == letters(known);
    let same_start = name.chars().next() == known.chars().next();
    let close = match known.trim_start_matches("use").len() {
        ..5 => distance == 1 && same_letters(),
        5..10 => distance == 1 && (same_start || same_letters()),
        _ => distance == 1 || distance == 2 && same_start,
    };
    close.then_some(distance)
}

/// Whether `name` is `known` with a number or a qualifier, such as `model2` or `min_channels`.
fn is_sibling(name: &str, known: &str) -> bool {
    let unnumbered = |text: &str| text.trim_end_matches(|letter: char| letter.is_ascii_digit()).to_owned();
    unnumbered(name) == unnumbered(known) || name.starts_with("min") && !known.starts_with("mi")
}

/// The known key of `section` most like `name`, for a key that is refused in any case.
pub(super) fn nearest(section: Section, name: &str) -> Option<&'static str> {
    let name = aliases::normal(name);
    aliases::all_in(section)
        .filter(|(_, alias)| !alias.fallback && alias.meaning != Meaning::NotModelled)
        .map(|(known, alias)| (strsim::jaro_winkler(&name, known), alias.name))
        .filter(|(likeness, _)| *likeness > 0.85)
        .max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))
        .map(|(_, name)| name)
}
