//! Checks that variants which should compute the same loss and gradients do.

use serde::Serialize;
use sweep_engine::inspection::passes::{Passed, Sketch};

use crate::config::vary::Variant;
use crate::runner::Subject;
use crate::trial::Status;
use crate::trial::exit::Stop;
use crate::worker::InspectionResult;

/// A synthetic batch repeats its first eight samples, so a larger batch would check nothing more.
const MAX_BATCH: usize = 8;
/// The largest relative difference between two losses that agree, in f32.
const LOSS_TOLERANCE: f64 = 1e-4;
/// The largest relative L2 distance between two gradients that agree.
const GRADIENT_TOLERANCE: f64 = 1e-3;
/// A gradient that is zero in theory holds only rounding error, so an error relative to its own norm means nothing.
/// Each error is therefore taken relative to at least this share of the norm of all the gradients together.
const MIN_SHARE_OF_TOTAL_NORM: f64 = 1e-3;

/// One variant, checked against a reference: the first equivalent variant that ran.
#[derive(Debug, Serialize)]
pub(super) struct AgreementCheck {
    pub variant: Variant,
    /// `None` if none of the variants ran.
    pub reference: Option<Variant>,
    pub batch: usize,
    /// `None` if the variant could not be checked.
    pub agrees: Option<bool>,
    pub loss_error: Option<f64>,
    /// The error of the gradient that differs most.
    pub gradient_error: Option<f64>,
    pub status: Status,
    /// Why the variant disagrees, or why it was not checked.
    pub message: Option<String>,
}

/// The loss and the gradients of one forward and backward pass, or the reason why there are none.
type PassResult = InspectionResult<Passed>;

/// Checks each of the equivalent `candidates` against the first of them that runs. `run_candidate` runs one at a batch size.
pub(super) fn check(
    candidates: &[Subject],
    largest_batch: usize,
    run_candidate: impl FnMut(&Subject, usize) -> Result<PassResult, Stop>,
) -> Result<Vec<AgreementCheck>, Stop> {
    let (batch, results) = run_at_a_batch_that_fits(candidates, largest_batch.min(MAX_BATCH), run_candidate)?;
    let reference = results.iter().position(|result| result.failure.is_none());

    let mut checks = Vec::new();
    for (index, (candidate, result)) in candidates.iter().zip(&results).enumerate() {
        if Some(index) == reference {
            continue;
        }
        let mut check = AgreementCheck {
            variant: candidate.variant(),
            reference: reference.map(|reference| candidates[reference].variant()),
            batch,
            agrees: None,
            loss_error: None,
            gradient_error: None,
            status: Status::Ok,
            message: None,
        };
        if let Some((status, message)) = &result.failure {
            // A NaN is a wrong result. Any other failure leaves the variant unchecked.
            check.agrees = (*status == Status::NonFinite).then_some(false);
            check.status = *status;
            check.message = Some(message.clone());
        } else if let Some(reference) = reference {
            check.compare(&result.findings, &results[reference].findings);
        }
        checks.push(check);
    }
    Ok(checks)
}

/// Runs every candidate at one batch size, halving it for as long as some candidate does not fit. Returns the largest batch size
/// that had the fewest failures, with its results.
fn run_at_a_batch_that_fits(
    candidates: &[Subject],
    first_batch: usize,
    mut run_candidate: impl FnMut(&Subject, usize) -> Result<PassResult, Stop>,
) -> Result<(usize, Vec<PassResult>), Stop> {
    let mut run_all =
        |batch| candidates.iter().map(|candidate| run_candidate(candidate, batch)).collect::<Result<Vec<_>, _>>();
    let count_failures = |results: &[PassResult]| results.iter().filter(|result| result.failure.is_some()).count();
    let is_too_large =
        |result: &PassResult| matches!(result.failure, Some((Status::Oom | Status::HostOom | Status::SizeLimit, _)));

    let mut best_batch = first_batch;
    let mut best_results = run_all(first_batch)?;
    let mut batch = first_batch / 2;
    while batch > 0 && best_results.iter().any(is_too_large) {
        let results = run_all(batch)?;
        if count_failures(&results) < count_failures(&best_results) {
            best_batch = batch;
            best_results = results;
        }
        batch /= 2;
    }
    Ok((best_batch, best_results))
}

impl AgreementCheck {
    /// Fills in the errors and the verdict. The check stays undecided if either side has no loss.
    fn compare(&mut self, actual: &Passed, expected: &Passed) {
        let (Some(loss), Some(expected_loss)) = (actual.loss, expected.loss) else { return };
        let mut problems = Vec::new();

        let loss_error = relative_error((loss - expected_loss).abs(), loss.abs().max(expected_loss.abs()));
        self.loss_error = Some(loss_error);
        if loss_error > LOSS_TOLERANCE {
            problems.push(format!("its loss is {loss:.6e}, not {expected_loss:.6e}"));
        }

        match worst_gradient(&actual.gradients, &expected.gradients) {
            Ok(None) => {}
            Ok(Some((name, error))) => {
                self.gradient_error = Some(error);
                if error > GRADIENT_TOLERANCE {
                    problems.push(format!("the gradient of {name} differs by {:.2}% in L2", 100.0 * error));
                }
            }
            Err(mismatch) => problems.push(mismatch),
        }

        self.agrees = Some(problems.is_empty());
        self.message = (!problems.is_empty()).then(|| problems.join(", and "));
    }
}

/// The name and the relative error of the gradient that differs most, or `None` if there are no gradients. It is an
/// error if the two lists do not hold the same parameters with the same sizes.
fn worst_gradient<'a>(actual: &'a [Sketch], expected: &[Sketch]) -> Result<Option<(&'a str, f64)>, String> {
    for reference in expected {
        if !actual.iter().any(|gradient| gradient.name == reference.name) {
            return Err(format!("it has no gradient for {}", reference.name));
        }
    }
    let total_norm = expected.iter().map(|gradient| gradient.norm.powi(2)).sum::<f64>().sqrt();
    let min_scale = MIN_SHARE_OF_TOTAL_NORM * total_norm;

    let mut errors = Vec::new();
    for gradient in actual {
        let name = gradient.name.as_str();
        let Some(reference) = expected.iter().find(|reference| reference.name == name) else {
            return Err(format!("it alone has a gradient for {name}"));
        };
        let Some(distance) = gradient.distance(reference) else {
            return Err(format!("its gradient of {name} has another size"));
        };
        let scale = gradient.norm.max(reference.norm).max(min_scale);
        errors.push((name, relative_error(distance, scale)));
    }
    Ok(errors.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b)))
}

/// Two zeros have an error of 0, not NaN.
fn relative_error(distance: f64, scale: f64) -> f64 {
    if distance == 0.0 { 0.0 } else { distance / scale }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worst(actual: &[(&str, &[f32])], expected: &[(&str, &[f32])]) -> Result<(String, f64), String> {
        let [actual, expected] = [actual, expected]
            .map(|side| side.iter().map(|(name, values)| Sketch::of(name, values).unwrap()).collect::<Vec<_>>());
        worst_gradient(&actual, &expected).map(|worst| worst.map(|(name, error)| (name.into(), error)).unwrap())
    }

    #[test]
    fn a_small_gradient_that_is_wrong_counts_but_rounding_around_zero_does_not() {
        let beside_one =
            |own: f32, other: f32| worst(&[("a", &[1.0]), ("b", &[own])], &[("a", &[1.0]), ("b", &[other])]);
        let (name, error) = beside_one(1e-4, 1.1e-4).unwrap();
        assert!(name == "b" && error > GRADIENT_TOLERANCE, "{name} {error}");
        assert!(beside_one(1e-8, -1e-8).unwrap().1 < GRADIENT_TOLERANCE);
    }

    #[test]
    fn zeros_agree_with_zeros_alone() {
        assert_eq!(worst(&[("a", &[0.0])], &[("a", &[0.0])]).unwrap().1, 0.0);
        assert_eq!(worst(&[("a", &[1e-20])], &[("a", &[0.0])]).unwrap().1, 1.0);
    }

    #[test]
    fn gradients_that_cannot_be_paired_disagree() {
        let (a, b, longer) = (("a", &[1.0][..]), ("b", &[1.0][..]), ("a", &[1.0, 0.0][..]));
        assert_eq!(worst(&[a], &[a, b]).unwrap_err(), "it has no gradient for b");
        assert_eq!(worst(&[a, b], &[a]).unwrap_err(), "it alone has a gradient for b");
        assert_eq!(worst(&[longer], &[a]).unwrap_err(), "its gradient of a has another size");
    }
}
