use super::*;
use crate::host::interrupt::Interrupted;
use crate::host::size::MIB;
use crate::trial::fake::FakeRunner;
use crate::trial::{Runner, Status};

fn search(limit_bytes: u64, window: Option<(usize, usize)>) -> Bisection {
    Bisection { limit_bytes, sizes: Sizes::ANY, window: window.map(|(low, high)| Window { low, high }) }
}

fn run(search: Bisection, mut runner: FakeRunner) -> Vec<Trial> {
    let mut trials = Vec::new();
    search.run(&mut runner, &mut trials).unwrap();
    trials
}

fn batches(trials: &[Trial]) -> Vec<usize> {
    trials.iter().map(|trial| trial.batch).collect()
}

#[track_caller]
fn assert_exact(trials: &[Trial], largest: usize, most_trials: usize) {
    let tried = batches(trials);
    assert_eq!(trusted_passes(trials).last().map_or(0, |trial| trial.batch), largest, "{tried:?}");
    assert_eq!(lowest_failure(trials).unwrap().batch, largest + 1, "{tried:?}");
    assert!(tried.len() <= most_trials, "{largest} took {tried:?}");
}

/// True readings, readings that say nothing, ones that always look full, noise, and none.
const READINGS: [fn(usize) -> Option<u64>; 5] = [
    |batch| Some(FakeRunner::bytes(batch)),
    |_| Some(512 * MIB),
    |_| Some(80 * GIB),
    |batch| Some((1 + batch as u64 * 7919 % 23) * GIB),
    |_| None,
];

#[test]
fn a_limit_within_the_window_takes_four_trials_under_24_gib_and_eight_above() {
    for (limit, window, most_trials) in
        [(24 * GIB, (394, 407), 4), (8 * GIB, (130, 134), 4), (80 * GIB, (1322, 1363), 8)]
    {
        for largest in window.0..=window.1 {
            for reading in READINGS {
                let trials = run(search(limit, Some(window)), FakeRunner { reading, ..FakeRunner::new(largest) });
                assert_exact(&trials, largest, most_trials);
            }
        }
    }
}

#[test]
fn a_passing_trial_aims_the_next() {
    let trials = run(search(FakeRunner::bytes(1350), Some((1322, 1363))), FakeRunner::new(1350));
    assert_exact(&trials, 1350, 4);
}

#[test]
fn a_wrong_estimate_costs_trials_and_not_the_answer() {
    for largest in [0, 1, 2, 100, 393, 408, 409, 1000, 50_000] {
        for reading in READINGS {
            let trials = run(search(24 * GIB, Some((394, 407))), FakeRunner { reading, ..FakeRunner::new(largest) });
            assert_exact(&trials, largest, 40);
        }
    }
}

#[test]
fn without_an_estimate_a_line_finds_exactly_100() {
    assert_exact(&run(search(FakeRunner::bytes(100), None), FakeRunner::new(100)), 100, 4);
}

#[test]
fn flat_or_noisy_readings_only_propose() {
    for largest in 0..300 {
        for reading in READINGS {
            assert_exact(&run(search(24 * GIB, None), FakeRunner { reading, ..FakeRunner::new(largest) }), largest, 24);
        }
    }
}

#[test]
fn too_small_sends_the_search_upward() {
    let runner = |largest| FakeRunner { exceptions: vec![(1, Status::TooSmall)], ..FakeRunner::new(largest) };
    assert_exact(&run(search(FakeRunner::bytes(9), None), runner(9)), 9, 6);
    let none = run(search(MIB, None), runner(0));
    assert_eq!(batches(&none), [1, 2]);
    assert!(trusted_passes(&none).is_empty());
}

#[test]
fn a_size_limit_bounds_the_search() {
    let trials =
        run(search(80 * GIB, Some((511, 511))), FakeRunner { beyond: Status::SizeLimit, ..FakeRunner::new(511) });
    assert_exact(&trials, 511, 2);
}

#[test]
fn no_trial_is_above_the_ceiling() {
    for window in [None, Some((50, 50))] {
        let trials = run(Bisection { sizes: Sizes::ANY.up_to(50), ..search(24 * GIB, window) }, FakeRunner::new(400));
        assert_eq!(batches(&trials).into_iter().max(), Some(50));
        assert!(trials.iter().all(Trial::passed));
    }
}

#[test]
fn an_error_at_every_size_ends_the_search_at_once() {
    let broken = || FakeRunner { beyond: Status::Error, ..FakeRunner::new(0) };
    assert_eq!(batches(&run(search(24 * GIB, None), broken())), [1]);
    assert_eq!(batches(&run(search(24 * GIB, Some((394, 407))), broken())), [401, 1]);
}

#[test]
fn an_interrupted_search_keeps_its_trials() {
    let (mut fake, mut trials) = (FakeRunner::new(100), Vec::new());
    let mut runner = |batch| if batch == 1 { fake.run(batch) } else { Err(Interrupted { signal: 2 }) };
    assert!(search(24 * GIB, None).run(&mut runner, &mut trials).is_err());
    assert_eq!(batches(&trials), [1]);
}

#[test]
fn an_exact_estimate_takes_two_trials_and_one_that_is_off_by_one_takes_three() {
    for estimate in [2, 7, 130, 401, 1350] {
        for (largest, most_trials) in [(estimate, 2), (estimate + 1, 3), (estimate - 1, 3)] {
            let search =
                Bisection { window: Some(Window::only(estimate)), ..search(FakeRunner::bytes(estimate), None) };
            assert_exact(&run(search, FakeRunner::new(largest)), largest, most_trials);
        }
    }
}

#[test]
fn a_search_with_a_floor_and_a_stride_ends_at_the_largest_multiple_and_tries_no_other_size() {
    let sizes = Sizes::new(Some(10), None, Some(8)).unwrap();
    for largest in 0..200 {
        for window in [None, Some((95, 105))] {
            let trials = run(Bisection { sizes, ..search(FakeRunner::bytes(100), window) }, FakeRunner::new(largest));
            let expected = Some(largest - largest % 8).filter(|&batch| batch >= 16);
            assert_eq!(trusted_passes(&trials).last().map(|trial| trial.batch), expected);
            assert_eq!(lowest_failure(&trials).unwrap().batch, expected.map_or(16, |batch| batch + 8));
            assert!(trials.iter().all(|trial| sizes.allows(trial.batch)));
        }
    }
}
