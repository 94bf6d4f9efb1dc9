use super::*;
use crate::host::size::GIB;
use crate::search::driver::sweep_for_tests;
use crate::search::{Batches, Cluster, Sizes};
use crate::trial::fake::FakeRunner;
use crate::trial::{Source, Status};

/// For a GPU that [`FakeRunner`] fills exactly at `largest`.
fn policy(largest: usize) -> Policy {
    let estimates = FakeRunner::new(1).trials(&[1]);
    Policy { estimates, round: false, ..Policy::for_tests(FakeRunner::bytes(largest)) }
}

fn recommended(policy: &Policy, trials: &[Trial]) -> Option<usize> {
    policy.answer(trials).recommendation.map(|recommendation| recommendation.size)
}

#[test]
fn headroom_is_a_share_of_the_limit_and_the_reserve_comes_on_top() {
    let trials = FakeRunner::new(100).trials(&[100, 101]);
    // 6100 MiB less a tenth is 5490: 89 images and the 100 MiB that any batch takes.
    assert_eq!(recommended(&policy(100), &trials), Some(89));
    assert_eq!(recommended(&Policy { round: true, ..policy(100) }, &trials), Some(88));
    let with =
        |headroom_percent, reserve_bytes| Policy { margin: Margin { headroom_percent, reserve_bytes }, ..policy(100) };
    assert_eq!(recommended(&with(0.0, 0), &trials), Some(100));
    assert_eq!(recommended(&with(10.0, GIB), &trials), Some(72));
}

#[test]
fn rounding_and_headroom_together_cost_no_more_than_a_quarter() {
    let with = |headroom_percent, is_emulated| {
        let margin = Margin { headroom_percent, reserve_bytes: 0 };
        let policy = Policy { margin, round: true, is_emulated, ..policy(69) };
        recommended(&policy, &FakeRunner::new(69).trials(&[69, 70]))
    };
    // The headroom alone leaves 61, 54 and 47.
    assert_eq!([10.0, 20.0, 30.0].map(|percent| with(percent, false)), [56, 52, 40].map(Some));
    assert_eq!(with(20.0, true), Some(53), "an estimate leaves 53, and a real GPU may hold 71");
}

#[test]
fn a_size_that_was_not_run_says_so() {
    let recommendation = policy(100).answer(&FakeRunner::new(100).trials(&[100, 101])).recommendation.unwrap();
    assert!(!recommendation.tried);
    let reason = "it should keep 10% headroom of 6100 MiB; it was not run itself, but lies below 100, which passed";
    assert_eq!(recommendation.reason, reason);
}

#[test]
fn of_a_list_only_a_listed_size_is_recommended() {
    let policy = Policy { after_search: false, round: true, ..policy(100) };
    assert_eq!(recommended(&policy, &FakeRunner::new(100).trials(&[99, 37, 8, 128])), Some(37));
    let tight = policy.answer(&FakeRunner::new(100).trials(&[100, 99]));
    assert_eq!(tight.recommendation.unwrap().size, 99);
    assert_eq!(tight.warnings, [Warning::LittleHeadroom { batch: 99 }]);
}

#[test]
fn a_hole_is_reported_and_nothing_above_it_is_recommended() {
    let mut runner = FakeRunner { exceptions: vec![(60, Status::Oom)], ..FakeRunner::new(100) };
    let policy = Policy { after_search: false, ..policy(100) };
    let answer = policy.answer(&runner.trials(&[56, 60, 64]));
    assert_eq!((answer.largest, answer.recommendation.unwrap().size), (Some(64), 56));
    assert_eq!(answer.warnings, [Warning::Hole { failed: 60, passed: 64 }]);
    assert_eq!(recommended(&policy, &runner.trials(&[60, 64])), None);
}

#[test]
fn nothing_is_recommended_when_nothing_passed() {
    assert_eq!(policy(100).answer(&FakeRunner::new(0).trials(&[1])), Answer::default());
}

#[test]
fn accumulation_keeps_the_effective_batch_exactly() {
    let trials = FakeRunner::new(100).trials(&[100, 101]);
    for (gpus, effective, batch, steps) in [(4, 1024, 64, 4), (8, 720, 45, 2), (2, 64, 32, 1), (1, 97, 1, 97)] {
        let policy = Policy { cluster: Cluster::new(gpus, Some(effective)).unwrap(), round: true, ..policy(100) };
        let recommendation = policy.answer(&trials).recommendation.unwrap();
        assert_eq!((recommendation.size, recommendation.accumulation_steps), (batch, Some(steps)));
    }
    assert!(Cluster::new(3, Some(256)).unwrap_err().ends_with("use 255 or 258"));
}

#[test]
fn a_batch_that_is_too_small_is_no_way_to_an_effective_batch() {
    let trials = FakeRunner { exceptions: vec![(1, Status::TooSmall)], ..FakeRunner::new(100) }.trials(&[1, 2, 100]);
    assert_eq!(recommended(&Policy { cluster: Cluster::new(1, Some(97)).unwrap(), ..policy(100) }, &trials), None);
}

#[test]
fn saturation_needs_a_timed_batch_twice_as_large() {
    let timed = |rates: &[(usize, f64)]| {
        let trial = |&(batch, rate): &(usize, f64)| Trial {
            step_seconds: Some(batch as f64 / rate),
            ..Trial::new(batch, Status::Ok, Source::Measured)
        };
        saturation(&rates.iter().map(trial).collect::<Vec<_>>())
    };
    assert_eq!(timed(&[(8, 400.0), (32, 980.0), (64, 1000.0), (128, 1010.0)]), Some(32));
    assert_eq!(timed(&[(8, 400.0), (32, 700.0), (128, 1000.0)]), None);
    assert_eq!(timed(&[(398, 1000.0), (400, 1000.0)]), None);
    assert_eq!(saturation(&FakeRunner::new(100).trials(&[8, 32, 64])), None);
}

#[test]
fn a_recommended_batch_that_fails_gives_way_to_one_that_passed() {
    let mut runner = FakeRunner { exceptions: vec![(89, Status::Oom), (88, Status::Oom)], ..FakeRunner::new(100) };
    let (outcome, warnings) =
        sweep_for_tests(Batches::Searched, Policy::for_tests(FakeRunner::bytes(100)), &mut runner);
    let answer = outcome.answer.unwrap();
    let recommendation = answer.recommendation.unwrap();
    assert_eq!((answer.largest, recommendation.size, recommendation.tried), (Some(100), 80, true));
    let hole = warnings[0].to_string();
    assert!(hole.starts_with("batch 88 failed although batch"), "{hole}");
}

#[test]
fn one_prediction_for_each_limit_is_exact_where_memory_is_a_line() {
    let estimates = FakeRunner::new(usize::MAX).trials(&[13, 1300]);
    for largest in [5, 66, 169, 1363] {
        let policy = policy(largest);
        let trials: Vec<_> = estimates.iter().map(|estimate| estimate.under(policy.limit_bytes)).collect();
        assert_eq!(policy.prediction(&trials).largest, Some(largest));
    }
    let with_error = FakeRunner { beyond: Status::Error, ..FakeRunner::new(300) }.trials(&[13, 200, 301]);
    assert_eq!(policy(1000).prediction(&with_error).largest, Some(300));
}

#[test]
fn a_prime_effective_batch_is_kept_and_the_nearest_good_one_is_named() {
    let answer_for = |gpus, effective| {
        let policy = Policy { cluster: Cluster::new(gpus, Some(effective)).unwrap(), ..policy(100) };
        policy.answer(&FakeRunner::new(100).trials(&[100, 101]))
    };
    let answer = answer_for(2, 2 * 1009);
    assert_eq!(answer.recommended_size(), Some(1));
    assert_eq!(answer.warnings, [Warning::PoorEffectiveBatch { asked: 2018, nearest: 2016, batch: 84, steps: 12 }]);
    assert_eq!(answer_for(1, 1024).warnings, []);
    assert_eq!(answer_for(1, 7).warnings, []);
}

#[test]
fn a_recommendation_keeps_to_the_floor_and_the_stride_and_is_round_where_that_costs_little() {
    let with = |floor, multiple_of| {
        let sizes = Sizes::new(Some(floor), None, Some(multiple_of)).unwrap();
        recommended(&Policy { sizes, round: true, ..policy(100) }, &FakeRunner::new(100).trials(&[95, 101]))
    };
    // 89 leaves the headroom.
    assert_eq!([with(1, 3), with(1, 7), with(89, 1), with(95, 5)], [72, 84, 89, 95].map(Some));
}

#[test]
fn an_emulated_recommendation_stays_below_a_largest_batch_that_is_two_percent_lower() {
    let no_margin = Margin { headroom_percent: 0.0, reserve_bytes: 0 };
    for largest in 1..400 {
        let trials = FakeRunner::new(largest).trials(&[1, largest, largest + 1]);
        // The second limit is one of which fragmentation left a tenth unused.
        for limit_bytes in [FakeRunner::bytes(largest), FakeRunner::bytes(largest) / 9 * 10] {
            let policy = Policy { limit_bytes, margin: no_margin, is_emulated: true, ..policy(largest) };
            let batch = recommended(&policy, &trials).unwrap();
            assert!((largest * 9 / 10..=largest - largest / 50).contains(&batch), "{batch} for {largest}");
        }
    }
}
