//! A measured `--find-max` on the CPU.

use serde_json::json;

use crate::support::{Run, TINY, column, exact_answer, number, trial, trials_to_find_the_largest};
use crate::{assert_has, command, report, tiny};

#[test]
fn the_answer_is_the_estimate_and_takes_two_trials() {
    let arguments = "--find-max --memory 64MiB --image-size 128 128";
    let (estimated, report) = (report(&format!("{arguments} --estimate"), 0), report(arguments, 0));
    let largest = exact_answer(&report);
    assert_eq!(exact_answer(&estimated), largest);
    assert_eq!(trials_to_find_the_largest(&report), 2, "{report:#}");
    assert_eq!(trial(&report, largest)["source"], "measured");
    assert_eq!(trial(&report, largest)["losses"].as_array().unwrap().len(), 3);
    assert!(report["trials"].as_array().unwrap().len() <= 4, "{report:#}");
    assert!(number(&report["recommended_batch"]) < largest);
}

/// A sample takes so little here that a few KiB of noise would change the answer.
#[test]
fn ten_runs_of_one_search_give_one_answer() {
    let search = |threads: usize| {
        let mut command = command(&format!("{TINY} --find-max --memory 2MiB --image-size 8 8 --format json"));
        let report = Run::of(command.env("RAYON_NUM_THREADS", threads.to_string())).exits(0).json();
        let recommended = number(&report["recommended_batch"]);
        assert_eq!(trial(&report, recommended)["status"], "ok");
        (exact_answer(&report), recommended, column(&report, "reserved_bytes"))
    };
    let answers: Vec<_> = (1..=10).map(search).collect();
    assert!(answers[0].0 > 50 && answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
}

#[test]
fn the_recommended_batch_runs_200_steps_under_the_same_cap() {
    let batch = tiny("--find-max --memory 12MiB --image-size 64 64 --quiet").exits(0).stdout;
    let report = report(&format!("--batch-sizes {batch} --memory 12MiB --image-size 64 64 --steps 200"), 0);
    assert_eq!(report["trials"][0]["losses"].as_array().unwrap().len(), 200);
}

#[test]
fn the_ceiling_is_tried_and_not_passed() {
    let report = report("--find-max --device cpu --max-batch 5", 0);
    assert_eq!(column(&report, "batch"), json!([5]));
    assert_eq!((&report["max_batch"], &report["recommended_batch"]), (&json!(5), &json!(5)));
}

#[test]
fn when_batch_1_does_not_fit_no_default_is_returned() {
    let arguments = "--find-max --memory 64MiB --image-size 1024 1024";
    let run = tiny(arguments).exits(1);
    assert_has(
        &run.stdout,
        &[
            "OOM",
            "No batch fits on the CPU within 64 MiB (measured). Batch 1 needs an estimated",
            "With --image-size 608 608",
        ],
    );
    let quiet = tiny(&format!("{arguments} --quiet")).exits(1);
    assert_eq!(quiet.stdout, "");
    assert_has(&quiet.stderr, &["No batch fits"]);
}

#[test]
fn a_batch_too_small_for_batch_norm_does_not_end_the_search() {
    assert_eq!(column(&report("--image-size 2 2 --batch-sizes 1 2", 0), "status"), json!(["too_small", "ok"]));
    for how in ["--estimate", ""] {
        assert_eq!(report(&format!("--image-size 2 2 --find-max --max-batch 9 --device cpu {how}"), 0)["max_batch"], 9);
    }
}
