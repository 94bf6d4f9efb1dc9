//! The program on a real GPU, with `sweep-cuda` beside it. `make gpu-test` runs these, on a GPU of 80 GB.

mod support;

use std::sync::{PoisonError, RwLock};

use serde_json::{Value, json};
use support::random_trials::assert_estimates_equal_measurements;
use support::{
    GIB, Run, assert_reserves_little_more, column, command, exact_answer, number, trial, trials_to_find_the_largest,
};

/// Tests share the GPU, except those that fill it.
static GPU: RwLock<()> = RwLock::new(());

fn on_cuda(arguments: &str) -> Value {
    Run::of(&mut command(&format!("--device cuda --format json {arguments}"))).exits(0).json()
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_recovers_from_a_real_out_of_memory() {
    let _alone = GPU.write().unwrap_or_else(PoisonError::into_inner);
    let report = on_cuda("--precision f32 --batch-sizes 8 1500 8");
    assert_eq!(column(&report, "status"), json!(["ok", "oom", "ok"]));
    assert_eq!(report["cap_bytes"], Value::Null);
    let allocated = column(&report, "allocated_bytes");
    assert_eq!(number(&allocated[0]), number(&allocated[2]));
}

/// A synthetic batch repeats eight samples, so any multiple of eight has the same statistics, losses and gradients.
#[test]
#[ignore = "needs a GPU"]
fn cuda_indexes_tensors_of_more_than_two_billion_values() {
    let _alone = GPU.write().unwrap_or_else(PoisonError::into_inner);
    let report = on_cuda("--precision bf16 --batch-sizes 8 2104 --check --set train.checkpointing=true");
    let losses = |batch| trial(&report, batch)["losses"].as_array().unwrap().iter().map(|loss| loss.as_f64().unwrap());
    assert_eq!(losses(2104).len(), 3);
    assert!(losses(8).zip(losses(2104)).all(|(small, large)| (small - large).abs() < 2e-3), "{report:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_keeps_a_cap_and_the_search_under_it_is_exact() {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    for settings in ["", "--set train.checkpointing=true", "--set model.name=gpt --validate"] {
        let report = on_cuda(&format!("--memory 4GiB --find-max {settings}"));
        assert_eq!(report["cap_bytes"], 4 * GIB);
        let largest = exact_answer(&report);
        let reserved = number(&trial(&report, largest)["reserved_bytes"]);
        assert!((4 * GIB / 10 * 9..=4 * GIB).contains(&reserved), "{report:#}");
        assert_reserves_little_more(trial(&report, largest));
        assert!(trials_to_find_the_largest(&report) <= 3, "{report:#}");
        assert!(report["trials"].as_array().unwrap().len() <= 4, "{report:#}");
        let estimated = exact_answer(&on_cuda(&format!("--memory 4GiB --find-max --estimate {settings}")));
        assert!((largest - 1..=largest).contains(&estimated), "{estimated} was estimated: {report:#}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_passes_every_size_up_to_the_largest_and_profiles_that_one() {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    let settings = "--memory 2GiB --set train.checkpointing=true";
    let largest = exact_answer(&on_cuda(&format!("{settings} --find-max --estimate")));
    let sizes: Vec<_> = (largest - 7..=largest).map(|batch| batch.to_string()).collect();
    let report = on_cuda(&format!("{settings} --check --warmup --batch-sizes {}", sizes.join(" ")));
    let profile = format!("profile --device cuda --format json {settings} --batch-size {largest}");
    let profile = Run::of(&mut command(&profile)).exits(0).json();
    for figure in ["allocated_bytes", "reserved_bytes"] {
        assert_eq!(number(&profile[figure]), number(&trial(&report, largest)[figure]), "{figure}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_runs_the_recommended_batch_for_200_steps() {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    let batch = number(&on_cuda("--memory 2GiB --find-max")["recommended_batch"]);
    let report = on_cuda(&format!("--memory 2GiB --batch-sizes {batch} --steps 200"));
    assert_eq!(trial(&report, batch)["losses"].as_array().unwrap().len(), 200);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_estimates_equal_measurements() {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    assert_estimates_equal_measurements("cuda", 24, 64, 128);
}
