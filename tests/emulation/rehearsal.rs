//! A trial rehearses the rest of the run: what comes after the first steps counts, and the report names it.

use std::fs;
use std::path::absolute;

use serde_json::{Value, json};

use crate::support::scripts::{Scratch, case_path, cuda_python, log_of};
use crate::support::{MIB, assert_has, number, trial};

fn script(name: &str) -> String {
    format!("'{}'", absolute(format!("tests/cases/{name}.py")).unwrap().display())
}

#[track_caller]
fn estimate(flags: &str, words: &str) -> Value {
    Scratch::new().emulate("exec", flags, words).exits(0).json()
}

/// The report on a loop of loops.py at batch 16.
#[track_caller]
fn of_loop(name: &str) -> Value {
    estimate("--batch-sizes 16", &format!("{} {name} {{batch}}", script("runs/loops")))
}

fn activity<'a>(report: &'a Value, name: &str) -> Option<&'a Value> {
    report["trials"][0]["activities"].as_array().unwrap().iter().find(|activity| activity["name"] == name)
}

#[track_caller]
fn peak_mib(report: &Value) -> u64 {
    number(&report["trials"][0]["allocated_bytes"]) / MIB
}

/// Each run's peak must lie in the activity that is given with its name.
#[track_caller]
fn assert_runs_have_their_measured_peaks(runs: &[(&str, &str)]) {
    let rows: Vec<Value> =
        serde_json::from_str(&fs::read_to_string("tests/cases/runs/measured.json").unwrap()).unwrap();
    for (name, highest) in runs {
        let row = rows.iter().find(|row| row["name"] == *name).unwrap();
        let file = script(&format!("runs/{}", row["script"].as_str().unwrap_or("runs")));
        let report =
            estimate(&format!("--batch-sizes {}", row["batch"]), &format!("{file} {name} --batch-size {{batch}}"));
        let (estimated, measured) = (number(&report["trials"][0]["allocated_bytes"]), number(&row["allocated_bytes"]));
        assert!((98 * measured..=110 * measured).contains(&(100 * estimated)), "{name}: {estimated} for {measured}");
        assert_eq!(activity(&report, highest).map(|it| number(&it["allocated_bytes"])), Some(estimated), "{report:#}");
        assert_eq!(report["not_reached"], json!([]), "{name}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn loops_written_by_hand_have_the_peaks_that_an_h100_measured() {
    assert_runs_have_their_measured_peaks(&[
        ("validation", "validation"),
        ("samples", "sampling"),
        ("multi_scale", "other shapes"),
        ("long_tail", "longest batch"),
        ("thaw", "thawed layers"),
        ("kept_scores", "growth"),
        ("progressive_resizing", "other shapes"),
        ("late_discriminator", "new optimizer"),
    ]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn frameworks_runs_have_the_peaks_that_an_h100_measured() {
    assert_runs_have_their_measured_peaks(&[
        ("trainer_evaluation", "validation"),
        ("lightning_finetuning", "thawed layers"),
        ("accelerate_retrieval", "validation"),
    ]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_validation_far_beyond_the_budget_is_found_at_its_step() {
    for (name, step) in [
        ("after_long_epoch", 1_000_000),
        ("after_counted_epoch", 70_000),
        ("by_global_step", 25_000),
        ("in_a_helper", 30_000),
        ("in_while_loop", 20_000),
        ("in_late_epoch", 140_000),
        ("on_endless_stream", 5000),
        ("with_lasting_workers", 40_000),
    ] {
        let report = estimate("--batch-sizes 16 --rehearse 300", &format!("{} {name} {{batch}}", script("runs/loops")));
        let validation = activity(&report, "validation").unwrap_or_else(|| panic!("{name}: {report:#}"));
        assert!(number(&validation["step"]).abs_diff(step) <= 2 && validation["line"] == 37, "{name}: {validation}");
        assert!(peak_mib(&report) > 1024 && report["not_reached"] == json!([]), "{name}: {report:#}");
    }
    for name in ["beyond_the_end", "beyond_a_prefetched_epoch"] {
        assert_eq!(activity(&of_loop(name), "validation"), None, "{name}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn later_trials_hurry_to_what_the_first_has_found_in_every_supported_pytorch() {
    let pythons = std::env::var("PYTORCH_VERSIONS").unwrap_or_default();
    for python in pythons.split_terminator(':').map(String::from).chain([cuda_python()]) {
        let (scratch, words) =
            (Scratch::new(), format!("'{python}' {} by_global_step {{batch}}", script("runs/loops")));
        let report =
            scratch.exec("--estimate --gpu h100-80gb --batch-sizes 8 4 32 --rehearse 300", &words).exits(0).json();
        let has_validation = |batch| number(&trial(&report, batch)["allocated_bytes"]) > batch * 64 * MIB;
        assert!([8, 4, 32].into_iter().all(has_validation) && report["not_reached"] == json!([]), "{report:#}");
        assert_eq!(fs::read_dir(scratch.path("logs")).unwrap().count(), 4, "only the job's time takes another");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_later_trial_gets_to_the_epoch_in_which_the_first_found_other_shapes() {
    let words = format!("{} progressive_resizing --batch-size {{batch}}", script("runs/habits"));
    let report = estimate("--batch-sizes 13 78", &words);
    let [small, large] = [13, 78].map(|batch| number(&trial(&report, batch)["allocated_bytes"]));
    assert!(large > 5 * small, "{report:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn growth_is_projected_for_as_long_as_the_script_keeps_it() {
    let step_mib = peak_mib(&estimate(
        "--batch-sizes 16 --steps 3",
        &format!("{} beyond_the_end {{batch}}", script("runs/loops")),
    ));
    for (name, expected_mib) in [
        ("kept_for_an_epoch", step_mib + 10_000),
        ("kept_for_the_run", step_mib + 20_000),
        ("kept_by_the_model", step_mib + 10_000),
        ("kept_in_a_queue", step_mib + 100),
        // Joining the outputs holds them twice.
        ("gathered_in_validation", 2 * 2000),
    ] {
        let peak_mib = peak_mib(&of_loop(name));
        assert!(peak_mib.abs_diff(expected_mib) <= expected_mib / 50, "{name}: {peak_mib} MiB for {expected_mib}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn an_error_that_a_shortcut_causes_is_avoided_by_taking_fewer() {
    for name in ["counting_its_predictions", "using_a_hooks_features"] {
        let report = of_loop(name);
        assert!(peak_mib(&report) > 1024 && report["not_reached"] == json!([]), "{name}: {report:#}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn what_was_not_reached_is_named() {
    let failed = of_loop("failing_later");
    assert_eq!(trial(&failed, 16)["status"], "ok");
    assert_has(&failed["not_reached"].to_string(), &["after 50", "KeyError: 'no such metric'"]);

    let words = format!("{} never_reading_a_loader {{batch}}", script("runs/loops"));
    let endless = estimate("--batch-sizes 16 --rehearse 100", &words);
    assert_has(
        &endless["not_reached"].to_string(),
        &["--rehearse 100 was used up", "loops.py:20, which was never read"],
    );
    let short = estimate("--batch-sizes 16 --steps 3", &words);
    assert_eq!((&short["covered"], &trial(&short, 16)["activities"]), (&json!("the first 3 steps"), &json!([])));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_largest_batch_of_joined_graphs_is_one_that_a_shuffled_run_can_draw() {
    let words = format!("{} --batch-size {{batch}}", case_path("graph_sizes"));
    let [report, again] = [(); 2].map(|()| estimate("--batch-sizes 64 --rehearse 50", &words));
    assert_has(report["covered"].as_str().unwrap(), &["the sizes of all 4000 samples"]);
    // It runs out of an L4's memory within 130 steps. The 64 largest graphs together would take over 80 GiB.
    assert!((22_000..32_000).contains(&peak_mib(&report)), "{report:#}");
    assert_eq!(activity(&report, "largest batch"), activity(&again, "largest batch"));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_validation_that_fits_at_no_batch_leaves_no_recommendation() {
    let words = format!("{} {{batch}}", case_path("validation_never_fits"));
    for flags in ["", "--steps 3 --confirm 12"] {
        let run = Scratch::new().emulate(
            "exec",
            &format!("--find-max --max-batch 32 --gpu t4 --format table {flags}"),
            &words,
        );
        let advice = if flags.is_empty() { "A smaller batch would not help" } else { "after step 40" };
        assert_has(&run.exits(1).stdout, &["No batch fits", "validation_never_fits.py:", advice]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_search_recommends_a_batch_whose_real_steps_last() {
    let words = format!("{} --batch-size {{batch}}", case_path("late_unfreeze"));
    let report = estimate("--find-max --memory 2001MiB", &words);
    let largest = number(&report["max_batch"]);
    assert_has(trial(&report, largest + 1)["message"].as_str().unwrap(), &["thawed layers at", "late_unfreeze.py:28"]);
    let real = estimate(&format!("--batch-sizes {largest} {} --memory 2001MiB --steps 14", largest + 1), &words);
    assert_eq!(real["max_batch"], largest);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn sharded_and_compiled_runs_report_their_validation_and_checkpoint() {
    for wrapper in ["ddp", "fsdp", "fsdp2"] {
        let report =
            estimate("--batch-sizes 16 --gpus 4", &format!("{} {wrapper} {{batch}}", script("ranks/validating")));
        // The input and two layers' outputs take 256 MiB each.
        assert!(
            activity(&report, "validation").is_some_and(|it| number(&it["allocated_bytes"]) > 768 * MIB),
            "{report:#}"
        );
        assert!(activity(&report, "checkpoint").is_some() && report["not_reached"] == json!([]), "{report:#}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_baseline_without_activities_is_compared_with_the_training() {
    let (scratch, words) = (Scratch::new(), format!("{} --batch-size {{batch}}", case_path("late_unfreeze")));
    scratch.emulate("exec", "--batch-sizes 8 --steps 3 --output first.json", &words).exits(0);
    let report = scratch.emulate("exec", "--batch-sizes 8 --baseline first.json", &words).exits(0).json();
    let row = &report["baseline"]["rows"][0];
    assert!(row["bytes"] == row["baseline_bytes"] && peak_mib(&report) * MIB > number(&row["bytes"]), "{report:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_profile_shows_the_activity_that_holds_the_peak() {
    let words = format!("{} by_global_step {{batch}}", script("runs/loops"));
    let profile = Scratch::new().emulate("profile", "--batch-size 16 --rehearse 100", &words).exits(0).json();
    assert!(profile["alive"]["line"].as_str().unwrap().ends_with("loops.py:37"), "{}", profile["alive"]["line"]);
    assert_eq!(profile["activities"][1]["allocated_bytes"], profile["allocated_bytes"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_need_counts_the_fragmentation_of_several_validations_with_steps_between() {
    for model in ["unet3d --side 96 --validation-batch 4", "wide --side 4096 --validation-batch 8"] {
        let words = format!("{} {model} --batch-size {{batch}}", script("remedies/plain"));
        let need = |flags| number(&estimate(&format!("--batch-sizes 1 {flags}"), &words)["trials"][0]["needed_bytes"]);
        let (rehearsed, unskipped) = (need("--rehearse 100"), need("--steps 32"));
        assert!(rehearsed.abs_diff(unskipped) <= unskipped / 200, "{model}: {rehearsed} for {unskipped}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_long_evaluation_before_the_first_step_is_skipped_in_every_trial_and_keeps_its_figures() {
    let (scratch, words) = (Scratch::new(), format!("{} evaluating_first {{batch}}", script("runs/loops")));
    let sweep = |flags| scratch.emulate("exec", &format!("--batch-sizes 12 16 {flags}"), &words).exits(0).json();
    let (skipped, whole) = (sweep("--rehearse 100"), sweep("--steps 3"));
    for batch in [12, 16] {
        let (skipped, whole) = (trial(&skipped, batch), trial(&whole, batch));
        assert_has(&log_of(skipped), &["runs: 8\nruns: 108\n"]);
        assert_has(&log_of(whole), &["runs: 100\nruns: 200\n"]);
        assert!(["allocated_bytes", "needed_bytes"].iter().all(|it| skipped[it] == whole[it]), "{skipped:#} {whole:#}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_pass_that_evaluates_on_the_training_data_is_one_validation() {
    let job = &of_loop("evaluating_on_its_training_data")["job"];
    assert_eq!([&job["total_steps"], &job["between_steps"][0]["count"]], [20_000, 4], "{job:#}");
}
