use super::*;
use crate::host::size::{GIB, MIB};
use crate::search::driver::sweep_for_tests;
use crate::search::{Batches, Sizes};
use crate::trial::fake::FakeRunner;
use crate::trial::{Runner, ScriptTrial, Source};

/// The trials in the order in which they ran. `estimated` is the largest size by the estimates, if there are any.
fn run(policy: Policy, estimated: Option<usize>, mut runner: impl Runner) -> Vec<Trial> {
    let estimate = |(size, needed_bytes)| Trial { needed_bytes, ..Trial::new(size, Status::Ok, Source::Estimated) };
    let line = |largest| [(largest, Some(policy.limit_bytes)), (2 * largest, Some(2 * policy.limit_bytes))];
    let policy = Policy { estimates: estimated.into_iter().flat_map(line).map(estimate).collect(), ..policy.clone() };
    let mut trials = Vec::new();
    while let Some(size) = next_size(&policy, &trials) {
        trials.push(runner.run(size).unwrap());
    }
    trials
}

fn under(limit_bytes: u64) -> Policy {
    Policy::for_tests(limit_bytes)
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
    |_| Some(24 * GIB),
    |batch| Some((1 + batch as u64 * 7919 % 23) * GIB),
    |_| None,
];

#[test]
fn an_exact_estimate_takes_two_trials_and_one_that_is_off_by_one_takes_three() {
    for estimate in [2, 7, 130, 401, 1350] {
        for (largest, most_trials) in [(estimate, 2), (estimate + 1, 3), (estimate - 1, 3)] {
            let trials = run(under(FakeRunner::bytes(estimate)), Some(estimate), FakeRunner::new(largest));
            assert_exact(&trials, largest, most_trials);
        }
    }
}

#[test]
fn a_wrong_estimate_costs_trials_and_not_the_answer() {
    for largest in [0, 1, 2, 100, 393, 408, 409, 1000, 50_000] {
        for reading in READINGS {
            let trials = run(under(24 * GIB), Some(401), FakeRunner { reading, ..FakeRunner::new(largest) });
            assert_exact(&trials, largest, 40);
        }
    }
}

#[test]
fn without_an_estimate_a_line_finds_exactly_100() {
    assert_exact(&run(under(FakeRunner::bytes(100)), None, FakeRunner::new(100)), 100, 4);
}

#[test]
fn flat_or_noisy_readings_only_propose() {
    for largest in 0..300 {
        for reading in READINGS {
            assert_exact(&run(under(24 * GIB), None, FakeRunner { reading, ..FakeRunner::new(largest) }), largest, 24);
        }
    }
}

#[test]
fn too_small_sends_the_search_upward() {
    let runner = |largest| FakeRunner { exceptions: vec![(1, Status::TooSmall)], ..FakeRunner::new(largest) };
    assert_exact(&run(under(FakeRunner::bytes(9)), None, runner(9)), 9, 6);
    assert_eq!(batches(&run(under(MIB), None, runner(0))), [13, 1, 2]);
}

#[test]
fn a_size_limit_bounds_the_search() {
    let runner = FakeRunner { beyond: Status::SizeLimit, ..FakeRunner::new(511) };
    assert_exact(&run(under(80 * GIB), None, runner), 511, 14);
}

#[test]
fn no_trial_is_above_the_ceiling() {
    for estimated in [None, Some(400)] {
        let trials = run(Policy { sizes: Sizes::ANY.up_to(50), ..under(24 * GIB) }, estimated, FakeRunner::new(400));
        assert_eq!(batches(&trials).into_iter().max(), Some(50));
        assert!(trials.iter().all(Trial::passed));
    }
}

#[test]
fn an_error_at_every_size_ends_the_search_after_the_smallest_and_for_a_script_at_once() {
    let broken = || FakeRunner { beyond: Status::Error, ..FakeRunner::new(0) };
    assert_eq!(batches(&run(under(24 * GIB), Some(401), broken())), [401, 1]);
    assert_eq!(batches(&run(under(24 * GIB), None, FakeRunner::new(0))), [13, 1]);
    let script = |batch| Trial { script: Some(ScriptTrial::default()), ..broken().run(batch).unwrap() };
    assert_eq!(batches(&run(under(24 * GIB), None, script)), [13]);
}

#[test]
fn a_search_with_a_floor_and_a_stride_ends_at_the_largest_multiple_and_tries_no_other_size() {
    let sizes = Sizes::new(Some(10), None, Some(8)).unwrap();
    for largest in 0..200 {
        for estimated in [None, Some(100)] {
            let trials = run(Policy { sizes, ..under(FakeRunner::bytes(100)) }, estimated, FakeRunner::new(largest));
            let expected = Some(largest - largest % 8).filter(|&batch| batch >= 16);
            assert_eq!(trusted_passes(&trials).last().map(|trial| trial.batch), expected);
            assert_eq!(lowest_failure(&trials).unwrap().batch, expected.map_or(16, |batch| batch + 8));
            assert!(trials.iter().all(|trial| sizes.allows(trial.batch)));
        }
    }
}

#[test]
fn the_largest_value_passes_and_its_next_step_fails_however_memory_grows() {
    for (power, multiple_of, ceiling) in [(1, 1, 100_000), (2, 1, 8192), (2, 32, 8192), (3, 8, 512), (3, 1, 4096)] {
        for limit_bytes in (1..80).map(|gib| gib * GIB) {
            let bytes_per_unit = [MIB, 4096, 1024][power as usize - 1];
            let bytes = |value: usize| 300 * MIB + bytes_per_unit * (value as u64).pow(power);
            let mut runner = |value| {
                let status = if bytes(value) <= limit_bytes { Status::Ok } else { Status::Oom };
                let needed_bytes = (status == Status::Ok).then(|| bytes(value));
                Trial { value: Some(value), needed_bytes, ..Trial::new(2, status, Source::Measured) }
            };
            let sizes = Sizes { floor: 32, ceiling, multiple_of, epoch: None };
            let policy = Policy { sizes, round: false, is_about_values: true, ..under(limit_bytes) };
            let (outcome, _) = sweep_for_tests(Batches::Searched, policy, &mut runner);

            let (trials, answer) = (outcome.trials, outcome.answer.unwrap());
            let largest = answer.largest.unwrap();
            assert!(bytes(largest) <= limit_bytes && largest.is_multiple_of(multiple_of));
            assert!(trials.iter().any(|trial| trial.value == Some(largest + multiple_of) && !trial.passed()));
            assert!(bytes(answer.recommended_size().unwrap()) <= limit_bytes - limit_bytes / 10);
            let most_trials = (ceiling / multiple_of).ilog2() as usize + 5;
            assert!(trials.len() <= most_trials, "{:?}", Vec::from_iter(trials.iter().map(Trial::size)));
        }
    }
}
