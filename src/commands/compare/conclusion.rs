//! The sentences that end a comparison.

use indexmap::IndexMap;

use super::agreement::AgreementCheck;
use super::cell::Cell;
use super::report::ComparisonReport;
use crate::config::vary::Variant;
use crate::trial::{Source, Status};

pub(super) fn sentences(report: &ComparisonReport) -> Vec<String> {
    let mut sentences: Vec<_> = report.checks.iter().filter_map(describe_failed_check).collect();
    if report.agrees() == Some(true) {
        sentences.push(describe_agreement(&report.checks));
    } else if report.source == Source::Estimated && !report.grid.equivalent_variants().is_empty() {
        sentences.push("Nothing was run, so the variants' results were not checked.".into());
    }
    // If the variants disagree, the fastest may be the wrong one, so no winner is named.
    if report.agrees() != Some(false) {
        sentences.extend(describe_winners(report, "Fastest", |cell| cell.time_ratio));
        sentences.extend(describe_winners(report, "Smallest", |cell| cell.peak_ratio));
    }
    for cell in report.cells().filter(|cell| cell.status != Status::Ok) {
        let cause = first_line(cell.message.as_deref());
        sentences.push(cell.variant.qualify(format!("batch {}: {}: {cause}", cell.batch, cell.status.label())));
    }
    if report.interrupted.is_some() {
        sentences.push("Interrupted: these are the cells that finished.".into());
    }
    sentences
}

/// Gives the largest errors that any check found.
fn describe_agreement(checks: &[AgreementCheck]) -> String {
    let loss_error = checks.iter().filter_map(|check| check.loss_error).reduce(f64::max);
    let gradient_error = checks.iter().filter_map(|check| check.gradient_error).reduce(f64::max);
    let mut phrases = Vec::new();
    for (quantity, error) in [("loss", loss_error), ("gradients", gradient_error)] {
        match error {
            None => {}
            Some(0.0) => phrases.push(format!("exactly in {quantity}")),
            Some(error) => phrases.push(format!("to {error:.1e} in {quantity}")),
        }
    }
    format!("The variants that should compute the same agree in f32: {}.", phrases.join(" and "))
}

/// `None` if the check passed.
fn describe_failed_check(check: &AgreementCheck) -> Option<String> {
    let name = variant_name(&check.variant);
    let cause = first_line(check.message.as_deref());
    let when = format!("in f32 at batch {}", check.batch);
    match (check.agrees, &check.reference) {
        (Some(true), _) => None,
        (Some(false), Some(reference)) => {
            Some(format!("{name} DISAGREES with {} {when}: {cause}.", variant_name(reference)))
        }
        _ => Some(format!("{name} could not be checked {when}: {}: {cause}.", check.status.label())),
    }
}

/// Names each variant that has the best ratio, which is 1, and counts the sizes at which it does. A size counts only
/// if it has several variants and at least one of them has a ratio. `None` if no size counts.
fn describe_winners(report: &ComparisonReport, title: &str, ratio: fn(&Cell) -> Option<f64>) -> Option<String> {
    let is_ranked = |cells: &&Vec<Cell>| cells.len() > 1 && cells.iter().any(|cell| ratio(cell).is_some());
    let ranked_sizes: Vec<_> = report.cells_by_size.iter().filter(is_ranked).collect();
    if ranked_sizes.is_empty() {
        return None;
    }
    let mut winners = IndexMap::<String, usize>::new();
    for cell in ranked_sizes.iter().copied().flatten().filter(|cell| ratio(cell) == Some(1.0)) {
        let name = report.grid.on_compared_axes(cell.variant.assignments()).join(" ");
        *winners.entry(name).or_default() += 1;
    }
    let phrases = winners.into_iter().map(|(name, wins)| match ranked_sizes.len() {
        1 => name,
        sizes => format!("{name} at {wins} of {sizes} sizes"),
    });
    Some(format!("{title}: {}.", phrases.collect::<Vec<_>>().join("; ")))
}

fn variant_name(variant: &Variant) -> String {
    variant.assignments().join(" ")
}

fn first_line(message: Option<&str>) -> &str {
    message.and_then(|message| message.lines().next()).unwrap_or_default()
}
