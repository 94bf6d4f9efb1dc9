//! Measured trials on the CPU.

use serde_json::{Value, json};

use crate::support::{MIB, column, number, trial};
use crate::{assert_has, report, tiny};

#[test]
fn the_default_sweep_measures_4_6_and_8_on_the_cpu() {
    let report = report("", 0);
    for (field, value) in [("schema", json!(1)), ("framework", json!("candle")), ("precision", json!("f16"))] {
        assert_eq!(report[field], value);
    }
    assert_eq!((&report["device"]["kind"], &report["image_size"]), (&json!("cpu"), &json!([32, 32])));
    assert!(number(&report["cap_bytes"]) < number(&report["device"]["capacity_bytes"]));
    assert_eq!(column(&report, "batch"), json!([4, 6, 8]));
    assert_eq!((&report["max_batch"], &report["recommended_batch"]), (&json!(8), &json!(8)));
    for row in report["trials"].as_array().unwrap() {
        assert_eq!((&row["status"], &row["source"]), (&json!("ok"), &json!("measured")));
        assert_eq!((&row["message"], &row["context_bytes"], &row["variant"]), (&Value::Null, &Value::Null, &json!({})));
        assert!(number(&row["allocated_bytes"]) < number(&row["reserved_bytes"]));
        assert!(row["step_seconds"].as_f64() > Some(0.0) && row["first_step_seconds"].as_f64() > Some(0.0));
        assert_eq!(row["losses"].as_array().unwrap().len(), 3);
    }
}

#[test]
fn a_row_after_out_of_memory_equals_the_row_run_alone() {
    let together = report("--precision f32 --memory 64MiB --batch-sizes 8,1500,8", 0);
    assert_eq!(column(&together, "status"), json!(["ok", "oom", "ok"]));
    assert_eq!(together["cap_bytes"], 64 * MIB);
    let alone = report("--precision f32 --memory 64MiB --batch-sizes 8", 0);
    for field in ["allocated_bytes", "losses"] {
        let expected = &trial(&alone, 8)[field];
        assert_eq!(column(&together, field), json!([expected, null, expected]));
    }
    let words = ["under the cap of 64.0 MiB: no room for", "of which a step takes", "of [1500, ", "(models/src/"];
    assert_has(trial(&together, 1500)["message"].as_str().unwrap(), &words);
}

#[test]
fn check_fails_unless_every_batch_fits() {
    tiny("--memory 64MiB --batch-sizes 2 4 --check").exits(0);
    tiny("--memory 64MiB --batch-sizes 2 1500 --check").exits(1);
    tiny("--memory 64MiB --batch-sizes 1500").exits(1);
}

#[test]
fn the_peak_covers_the_optimizers_state() {
    let peak = |optimizer| report(&format!("--batch-sizes 2 --set optimizer.name={optimizer}"), 0);
    let (adamw, sgd) = (peak("adamw"), peak("sgd"));
    let state = number(&trial(&adamw, 2)["allocated_bytes"]) - number(&trial(&sgd, 2)["allocated_bytes"]);
    assert!(state >= 8 * number(&adamw["parameters"]), "{state}");
}

#[test]
fn ema_and_gradient_buckets_each_hold_a_copy_of_the_parameters() {
    let plain = report("--batch-sizes 2", 0);
    for more in ["--set train.ema=true", "--gpus 4"] {
        let with = report(&format!("--batch-sizes 2 {more}"), 0);
        let extra = number(&trial(&with, 2)["allocated_bytes"]) - number(&trial(&plain, 2)["allocated_bytes"]);
        assert!(extra >= 4 * number(&plain["parameters"]), "{more}: {extra}");
    }
}

#[test]
fn one_step_has_no_steady_time_unless_a_warm_up_came_first() {
    let run = tiny("--batch-sizes 2 --steps 1 --format json").exits(0);
    assert_has(&run.stderr, &["warning: a single step"]);
    let cold = &run.json()["trials"][0];
    assert!(
        cold["step_seconds"].is_null() && cold["images_per_second"].is_null() && cold["first_step_seconds"].is_f64()
    );
    let warm = &report("--batch-sizes 2 --steps 1 --warmup", 0)["trials"][0];
    assert!(warm["step_seconds"].is_f64() && warm["first_step_seconds"].is_null());
    assert_eq!(warm["losses"].as_array().unwrap().len(), 1);
}

#[test]
fn the_seed_decides_the_losses() {
    let losses = |seed: u64| column(&report(&format!("--batch-sizes 2 --seed {seed}"), 0), "losses");
    assert_eq!(losses(5), losses(5));
    assert_ne!(losses(5), losses(6));
}

#[test]
fn a_loss_that_is_not_finite_ends_its_row() {
    let report = report("--batch-sizes 2 3 --no-amp --steps 5 --set optimizer.name=sgd optimizer.lr=1e38", 3);
    assert_eq!(column(&report, "status"), json!(["non_finite", "non_finite"]));
    assert!(report["max_batch"].is_null() && report["recommended_batch"].is_null());
}

#[test]
fn the_last_of_amp_and_no_amp_wins_and_precision_beats_both() {
    for (flags, precision) in
        [("--amp --no-amp", "f32"), ("--no-amp --amp", "f16"), ("--precision bf16 --no-amp", "bf16")]
    {
        assert_eq!(report(&format!("--estimate {flags}"), 0)["precision"], precision);
    }
}

#[test]
fn a_cap_above_the_hosts_memory_is_kept_with_a_warning() {
    let run = tiny("--batch-sizes 2 --memory 512TiB --format json").exits(0);
    assert_has(&run.stderr, &["warning: --memory is", "the host can spare only"]);
    let report = run.json();
    assert_eq!(report["cap_bytes"], 512_u64 << 40);
    assert!(number(&report["limit_bytes"]) < number(&report["device"]["capacity_bytes"]));
}

#[test]
fn reserved_memory_is_little_above_allocated_at_any_batch() {
    let overhead = |batch| {
        let row = &report(&format!("--batch-sizes {batch}"), 0)["trials"][0];
        number(&row["reserved_bytes"]) - number(&row["allocated_bytes"])
    };
    for batch in [16, 256] {
        assert!(overhead(batch) < 8 << 10, "batch {batch}");
    }
}
