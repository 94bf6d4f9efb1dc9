//! Whole sweeps of made-up scripts, each of which does something else with the size that it is given.

use super::sweep_for_tests;
use crate::host::size::{GIB, MIB};
use crate::search::{Answer, Batches, Policy, Sizes};
use crate::trial::{Loader, ScriptTrial, Source, Status, Trial};

/// Under 24 GiB, so many samples fit.
const FITS: usize = 200;

/// A trial that trained on `samples` at once.
fn trained_on(samples: usize, batch: usize, loader: Option<Loader>) -> Trial {
    let delivered_batch = loader.map(|loader| loader.delivered);
    let script = ScriptTrial { loader, delivered_batch, backward_passes: 1, ranks: Some(1), ..Default::default() };
    let trial = Trial { script: Some(script), ..Trial::new(batch, Status::Ok, Source::Measured) };
    if samples > FITS {
        return trial.failed(Status::Oom, "out of memory".into());
    }
    let bytes = Some(500 * MIB + samples as u64 * 120 * MIB);
    Trial { allocated_bytes: bytes, reserved_bytes: bytes, needed_bytes: bytes, step_seconds: Some(0.1), ..trial }
}

/// A plain loader over `samples` that was asked for batches of `requested`.
fn loaded(batch: usize, requested: usize, samples: usize) -> Trial {
    let delivered = requested.min(samples);
    let loader = Loader { requested: Some(requested), samples: Some(samples), delivered, ..Loader::default() };
    trained_on(delivered, batch, Some(loader))
}

struct Swept {
    answer: Answer,
    trials: Vec<Trial>,
    warnings: String,
}

impl Swept {
    /// The largest and the recommended batch.
    fn batches(&self) -> (Option<usize>, Option<usize>) {
        (self.answer.largest, self.answer.recommended_size())
    }
}

fn sweep(batches: Batches, sizes: Sizes, mut script: impl Fn(usize) -> Trial) -> Swept {
    let policy = Policy { sizes, after_search: batches.is_search(), ..Policy::without_margin(24 * GIB) };
    let (outcome, warnings) = sweep_for_tests(batches, policy, &mut script);
    assert!(outcome.trials.len() <= 20, "{:?}", Vec::from_iter(outcome.trials.iter().map(|trial| trial.batch)));
    let warnings = warnings.iter().map(ToString::to_string).collect();
    Swept { answer: outcome.answer.unwrap(), trials: outcome.trials, warnings }
}

fn search(script: impl Fn(usize) -> Trial) -> Swept {
    sweep(Batches::Searched, Sizes::ANY, script)
}

fn list(batches: &[usize], script: impl Fn(usize) -> Trial) -> Swept {
    sweep(Batches::Listed(batches.into()), Sizes::ANY, script)
}

#[test]
fn the_data_set_bounds_the_search_also_if_the_script_cuts_or_divides_the_size() {
    for samples in [1, 5, 8, 20, 150] {
        let expected = (Some(samples), Some(samples));
        assert_eq!(search(|batch| loaded(batch, batch, samples)).batches(), expected);
        assert_eq!(search(|batch| loaded(batch, batch.min(samples), samples)).batches(), expected);
    }
    let halved = search(|batch| loaded(batch, (batch / 2).max(1), 20));
    assert!(matches!(halved.batches(), (Some(39..=41), Some(39..=41))), "{:?}", halved.batches());
}

#[test]
fn a_script_that_holds_its_batch_below_the_data_set_is_found_out() {
    let swept = search(|batch| loaded(batch, batch.min(50), 10_000));
    assert_eq!(swept.batches(), (Some(50), Some(50)));
    assert!(swept.warnings.contains("no more than 50 samples"), "{}", swept.warnings);
}

#[test]
fn with_no_loader_the_search_ends_where_memory_stops_growing() {
    let swept = search(|batch| trained_on(batch.min(20), batch, None));
    assert_eq!(swept.batches(), (Some(19), Some(19)));
    assert_eq!(search(|batch| trained_on(batch, batch, None)).answer.largest, Some(FITS));
}

#[test]
fn a_size_that_never_reaches_the_script_is_not_recommended_and_has_no_rate() {
    let scripts: [fn(usize) -> Trial; 4] = [
        |batch| trained_on(16, batch, None),
        |batch| loaded(batch, 8, 1000),
        |batch| loaded(batch, 64, 1000),
        |batch| loaded(batch, 32, 20),
    ];
    for script in scripts {
        for swept in [search(script), list(&[4, 6, 8], script)] {
            assert_eq!(swept.answer.recommended_size(), None);
            assert!(swept.trials.iter().all(|trial| trial.images_per_second().is_none()));
            assert!(swept.warnings.contains("memory does not move with the batch"), "{}", swept.warnings);
        }
    }
    assert_eq!(list(&[32], |batch| loaded(batch, 8, 1000)).batches(), (None, None));
}

#[test]
fn a_script_may_divide_the_size_among_ranks_or_accumulate() {
    let with = |ranks: usize, backward_passes: usize, mut trial: Trial| {
        let script = trial.script.as_mut().unwrap();
        (script.ranks, script.backward_passes) = (Some(ranks), backward_passes);
        trial
    };
    let among_ranks = |batch: usize| with(4, 1, loaded(batch, (batch / 4).max(1), 10_000));
    assert_eq!(search(among_ranks).answer.largest, Some(4 * FITS + 3));
    let listed = list(&[32], among_ranks);
    assert_eq!((listed.batches(), listed.trials[0].images_per_second()), ((Some(32), Some(32)), Some(320.0)));

    let in_parts_of_8 = |batch: usize| with(1, batch / 8, loaded(batch, 8, 10_000));
    assert_eq!(list(&[8, 64], in_parts_of_8).batches(), (Some(64), Some(64)));
    assert_eq!(list(&[64], in_parts_of_8).batches(), (Some(64), Some(64)));
}

#[test]
fn a_loader_of_fixed_size_is_no_evidence_against_a_script_whose_memory_grows() {
    let loader = Loader { requested: Some(1), samples: Some(100), delivered: 1, ..Loader::default() };
    assert_eq!(search(|batch| trained_on(batch, batch, Some(loader))).answer.largest, Some(FITS));
}

#[test]
fn a_size_that_leaves_batch_norm_one_sample_is_never_the_answer() {
    for fits in 5..=30 {
        for is_seen_in_graph in [true, false] {
            let swept = search(|batch| {
                let mut trial = loaded(batch, batch, 25);
                let loader = trial.script.as_mut().unwrap().loader.as_mut().unwrap();
                (loader.leaves_one_sample, loader.needs_two_samples) = (25 % batch == 1, is_seen_in_graph);
                match batch {
                    _ if batch.min(25) > fits => trained_on(FITS + 1, batch, None),
                    1 | 12 | 24 => trial.failed(Status::TooSmall, "one value for each channel".into()),
                    _ => trial,
                }
            });
            let has_failed = swept.trials.iter().any(|trial| trial.status == Status::TooSmall && trial.batch > 1);
            let expected = (1..=fits.min(25)).rev().find(|batch| 25 % batch != 1 || !(is_seen_in_graph || has_failed));
            assert_eq!(swept.batches(), (expected, expected), "{fits} {is_seen_in_graph}");
        }
    }
}

#[test]
fn a_floor_and_a_stride_keep_the_search_from_sizes_that_the_script_refuses() {
    let script = |batch: usize| match batch {
        _ if batch < 24 || !batch.is_multiple_of(6) => {
            trained_on(1, batch, None).failed(Status::Error, format!("ValueError: cannot share {batch} samples"))
        }
        _ => trained_on(batch, batch, None),
    };
    let refused = search(script);
    assert!(refused.warnings.contains("--multiple-of N or --min-batch N"), "{}", refused.warnings);

    let swept = sweep(Batches::Searched, Sizes::new(Some(20), None, Some(6)).unwrap(), script);
    assert_eq!((swept.batches(), &*swept.warnings), ((Some(198), Some(198)), ""));
    assert!(swept.trials.iter().all(|trial| trial.status != Status::Error));

    let even_only =
        search(|batch| if batch.is_multiple_of(2) { trained_on(batch, batch, None) } else { script(batch) });
    assert_eq!(even_only.batches(), (Some(FITS), Some(FITS)));
    assert!(even_only.warnings.contains("refused batch 13"), "{}", even_only.warnings);
}
