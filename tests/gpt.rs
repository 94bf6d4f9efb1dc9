//! The `gpt` workload from outside. `bench/gpt.py` trained its fixture for three steps in f64.

mod support;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Device, Tensor};
use serde_json::Value;
use support::{Run, assert_has, assert_reserves_little_more, command, number, trial};

const FIXTURE: &str = "tests/gpt_fixture";

/// For each of the three losses, and in relative L2 for the output and each gradient. In half precision they are two
/// and ten roundings.
const LIMITS: [(&str, f64, f64); 3] =
    [("f32", 1e-5, 1e-5), ("f16", 2.0 / 2048.0, 10.0 / 2048.0), ("bf16", 2.0 / 256.0, 10.0 / 256.0)];

/// One test takes half of the GPU.
static GPU: Mutex<()> = Mutex::new(());

fn report(arguments: &str) -> Value {
    Run::of(&mut command(&format!("--format json {arguments}"))).exits(0).json()
}

fn gpt(arguments: &str) -> Value {
    report(&format!("--set model.name=gpt {arguments}"))
}

fn tensors(path: &Path) -> BTreeMap<String, Tensor> {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap().into_iter().collect()
}

fn norm(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt()
}

#[track_caller]
fn assert_losses(found: &Value, expected: &Value, limit: f64, case: &str) {
    let [found, expected] =
        [found, expected].map(|of| serde_json::from_value::<[f64; 3]>(of["losses"].clone()).unwrap());
    assert!((0..3).all(|step| (found[step] - expected[step]).abs() <= limit), "{case}: {found:?}, not {expected:?}");
}

fn check_parity(device: &str) {
    let fixture = Path::new(FIXTURE);
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture.join("expected.json")).unwrap()).unwrap();
    let (first_step, batch) = (tensors(&fixture.join("first_step.safetensors")), number(&expected["batch"]));
    for (precision, loss_limit, limit) in LIMITS {
        for checkpointing in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let dump = folder.path().join("dump.safetensors");
            let case = format!("--device {device} --precision {precision} --set train.checkpointing={checkpointing}");
            let report = report(&format!(
                "{case} --config {FIXTURE}/config.yaml --weights {FIXTURE}/weights.safetensors \
                 --inputs {FIXTURE}/inputs.safetensors --batch-sizes {batch} --dump '{}'",
                dump.display()
            ));
            assert_eq!(report["parameters"], expected["parameters"]);
            assert_losses(trial(&report, batch), &expected, loss_limit, &case);
            let dump = tensors(&dump);
            assert_eq!(Vec::from_iter(dump.keys()), Vec::from_iter(first_step.keys()), "{case}");
            for (name, expected) in &first_step {
                let error = norm(&(&dump[name] - expected).unwrap()) / norm(expected);
                assert!(error <= limit, "{case}: {name} is off by {error:.2e}, more than {limit:.2e}");
            }
        }
    }
}

#[test]
fn matches_pytorch() {
    check_parity("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_matches_pytorch() {
    let _turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    check_parity("cuda");
}

fn check_estimates(device: &str) {
    for (precision, [width, heads, length, depth], checkpointing) in [
        ("f32", [1, 1, 1, 1], false),
        ("f32", [35, 5, 67, 3], true),
        ("f16", [72, 1, 130, 2], false),
        ("bf16", [64, 4, 200, 2], true),
    ] {
        let case = format!(
            "--device {device} --precision {precision} --batch-sizes 3 --set model.width={width} \
             --set model.heads={heads} --set model.length={length} --set model.depth={depth} \
             --set train.checkpointing={checkpointing}"
        );
        let (estimated, measured) = (gpt(&format!("{case} --estimate")), gpt(&case));
        for figure in ["allocated_bytes", "reserved_bytes"] {
            assert_eq!(number(&trial(&estimated, 3)[figure]), number(&trial(&measured, 3)[figure]), "{figure}: {case}");
        }
        assert_reserves_little_more(trial(&measured, 3));
    }
}

#[test]
fn estimates_equal_measurements() {
    check_estimates("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_estimates_equal_measurements() {
    let _turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    check_estimates("cuda");
}

#[test]
fn memory_grows_with_the_length_and_not_with_its_square() {
    let allocated = |batch: u64, length: u64| {
        let report = gpt(&format!("--estimate --device cuda --batch-sizes {batch} --set model.length={length}"));
        number(&trial(&report, batch)["allocated_bytes"])
    };
    assert_eq!(allocated(1, 65_536), allocated(64, 1024));
}

#[test]
fn heads_that_do_not_divide_the_width_are_a_config_error() {
    let run = Run::of(&mut command("--estimate --set model.name=gpt --set model.heads=7")).exits(2);
    assert_has(&run.stderr, &["model.heads", "does not divide the width of 768"]);
}

/// A synthetic batch repeats eight samples, so any multiple of eight has the same losses. Here the queries, keys and
/// values are more than 2³¹ numbers.
#[test]
#[ignore = "needs a GPU"]
fn cuda_indexes_sequences_of_more_than_two_billion_values() {
    let _turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    let report = gpt("--device cuda --precision bf16 --batch-sizes 8 1024 --check");
    assert_losses(trial(&report, 1024), trial(&report, 8), 1e-3, "batch 1024");
}
