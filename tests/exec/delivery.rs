//! Sizes that a script does not really train at, or cannot finish an epoch with.

use serde_json::{Value, json};

use crate::shell;
use crate::support::scripts::{Scratch, case, tiny_script};
use crate::support::{assert_has, column, number, trial};

const LOADERS: &str = "from torch.utils.data import DataLoader, IterableDataset\nbatch = int(sys.argv[1])\n\
                       class Stream(IterableDataset):\n    def __iter__(self): return iter(torch.ones(20, 3))\n";

/// Sweeps a script that trains on `loader` for ever.
fn with_loader(flags: &str, loader: &str) -> Value {
    let scratch = tiny_script(&format!("{LOADERS}while True:\n    for _ in {loader}: step()"));
    scratch.python(flags, "train.py {batch}").exits(0).json()
}

#[track_caller]
fn assert_bounded_at_20(report: &Value) {
    assert_eq!((&report["max_batch"], &report["recommended_batch"]), (&json!(20), &json!(20)), "{report:#}");
    let above = report["trials"].as_array().unwrap().iter().filter(|trial| number(&trial["batch"]) > 20);
    let statuses: Vec<_> = above.map(|trial| (&trial["status"], &trial["images_per_second"])).collect();
    assert!(
        !statuses.is_empty() && statuses.iter().all(|row| *row == (&json!("size_limit"), &Value::Null)),
        "{report:#}"
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn a_batch_sampler_that_cannot_fill_the_batch_bounds_the_search() {
    let report = Scratch::new().python("--find-max --min-batch 16 --max-batch 32", &case("short_batch_sampler"));
    assert_bounded_at_20(&report.exits(0).json());
}

#[test]
#[ignore = "needs transformers"]
fn extras_a_trainer_on_a_small_data_set_is_bounded_by_it() {
    assert_bounded_at_20(
        &Scratch::new().python("--find-max --min-batch 19 --max-batch 32", &case("short_trainer")).json(),
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn a_stream_that_ends_and_a_dropped_last_batch_bound_the_search_too() {
    for loader in ["DataLoader(Stream(), batch)", "DataLoader(range(20), batch, drop_last=True)"] {
        assert_bounded_at_20(&with_loader("--find-max --min-batch 19 --max-batch 32", loader));
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_size_that_does_not_reach_the_loader_is_not_recommended() {
    let report = with_loader("--find-max", "DataLoader(range(999), 8)");
    assert_eq!((&report["recommended_batch"], &report["max_batch"]), (&Value::Null, &Value::Null));
    assert_eq!(column(&report, "images_per_second"), json!([null, null]));
    assert_eq!(column(&report, "delivered_batch"), json!([8, 8]));
}

#[test]
#[ignore = "needs PyTorch"]
fn neither_a_validation_loader_nor_a_divided_size_counts_against_a_script() {
    let scratch = tiny_script(&format!(
        "{LOADERS}for _ in DataLoader(range(999), batch // 2):\n    step()\n    \
         with torch.no_grad(): list(DataLoader(range(5), batch))"
    ));
    let report = scratch.python("--batch-sizes 8 32", "train.py {batch}").exits(0).json();
    assert_eq!((&report["recommended_batch"], &report["warnings"]), (&json!(32), &json!([])));
    assert_eq!(column(&report, "delivered_batch"), json!([4, 16]));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_size_that_leaves_batch_norm_one_sample_is_never_the_answer() {
    let scratch = Scratch::new();
    let listed = scratch.python("--batch-sizes 5 6 12", &case("one_left_over")).exits(0).json();
    assert_eq!(column(&listed, "status"), json!(["ok", "ok", "too_small"]));
    assert_eq!((&listed["max_batch"], &listed["recommended_batch"]), (&json!(5), &json!(5)));
    assert_has(&listed["warnings"].to_string(), &["one of the 25 samples", "drop_last"]);

    // The first search begins at the size that fails.
    for (ceiling, answer) in [(12, 11), (24, 23)] {
        let searched =
            scratch.python(&format!("--find-max --max-batch {ceiling}"), &case("one_left_over")).exits(0).json();
        assert!(ceiling > 12 || trial(&searched, 12)["status"] == "too_small");
        assert_eq!((&searched["max_batch"], &searched["recommended_batch"]), (&json!(answer), &json!(answer)));
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_script_with_a_floor_is_told_of_min_batch_and_is_searched_from_there() {
    let scratch = Scratch::new();
    assert_has(&scratch.python("--find-max", &case("token_budget")).exits(3).stderr, &["--min-batch"]);
    let report = scratch.python("--find-max --min-batch 512 --max-batch 1536", &case("token_budget")).exits(0).json();
    assert_eq!((&column(&report, "batch")[0], &report["max_batch"]), (&json!(512), &json!(1536)));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_script_that_shares_the_batch_among_ranks_is_told_of_multiple_of_and_is_searched_in_strides() {
    let scratch = Scratch::new();
    assert_has(&scratch.python("--find-max --max-batch 9", &case("global_batch")).exits(3).stderr, &["--multiple-of"]);
    let report = scratch.python("--find-max --max-batch 11 --multiple-of 2", &case("global_batch")).exits(0).json();
    assert_eq!((&report["max_batch"], &report["recommended_batch"]), (&json!(10), &json!(10)));
}

#[test]
fn a_stride_ends_the_search_at_the_largest_multiple_that_fits() {
    let script = "[ $(($1 % 6)) = 0 ] || exit 1; [ $1 -le 100 ] || { echo 'Error: out of memory'; exit 1; }";
    let run = shell("--find-max --multiple-of 6 --format table", script).exits(0);
    assert_has(
        &run.stdout,
        &["Train with batch 96 on the CPU (sampled). The largest that fits is 96.", "102, gives OOM"],
    );
    assert_has(&shell("--batch-sizes 4 --multiple-of 2", "true").exits(2).stderr, &["--multiple-of", "--find-max"]);
    assert_has(&shell("--find-max --min-batch 9 --max-batch 8", "true").exits(2).stderr, &["--min-batch 9 is above"]);
}

#[test]
fn a_prime_effective_batch_also_gets_the_nearest_that_uses_the_device_well() {
    let run = shell("--effective-batch 1009 --quiet", "[ $1 -le 100 ] || { echo 'Error: out of memory'; exit 1; }");
    assert_eq!(run.stdout, "1\n");
    assert_has(&run.exits(0).stderr, &["--effective-batch 1008, with batch 84 and 12 accumulation steps"]);
}
