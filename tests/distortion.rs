//! The distortion workload from outside: its four variants against the formula in f64, and against each other.

mod support;

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor, safetensors};
use rand::{Rng, SeedableRng};
use serde_json::Value;
use support::{Run, assert_has, column, command, number};

const VARIANTS: [&str; 4] = ["pairwise", "prefix", "fused", "flat"];

fn run(variant: &str, samples: usize, arguments: &str) -> Run {
    let keys = format!("model.name=distortion model.variant={variant} model.samples={samples}");
    Run::of(&mut command(&format!("--format json {arguments} --set {keys}")))
}

/// The losses of three steps, which on CUDA include a replayed one, and the gradient of the weights.
fn outcome(variant: &str, samples: usize, arguments: &str) -> (Vec<f64>, Vec<f64>) {
    let folder = tempfile::tempdir().unwrap();
    let dump = folder.path().join("dump.safetensors");
    let report = run(variant, samples, &format!("{arguments} --dump {}", dump.display())).exits(0).json();
    let gradient = &safetensors::load(dump, &Device::Cpu).unwrap()["weights"];
    assert_eq!(gradient.dims(), [number(&report["trials"][0]["batch"]) as usize, samples]);
    (losses(&report), gradient.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap())
}

fn losses(report: &Value) -> Vec<f64> {
    serde_json::from_value(report["trials"][0]["losses"].clone()).unwrap()
}

#[track_caller]
fn assert_close(what: &str, found: &[f64], expected: &[f64]) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found / expected - 1.0).abs() < 2e-5, "{what}: [{index}] is {found}, not {expected}");
    }
}

fn save(path: &Path, samples: usize, [weights, midpoints, intervals]: [&[f32]; 3]) {
    let tensor = |values: &[f32]| Tensor::from_slice(values, (values.len() / samples, samples), &Device::Cpu).unwrap();
    let named = [("weights", weights), ("midpoints", midpoints), ("intervals", intervals)];
    safetensors::save(&HashMap::from(named.map(|(name, values)| (name, tensor(values)))), path).unwrap();
}

fn assert_variants_match_the_formula(device: &str) {
    // The file's rays are repeated to the batch, and a single one must not run into its copies when it is flattened.
    for (rays, batch, samples, precision) in [(37, 37, 45, "f32"), (1, 5, 128, "f16"), (3, 7, 1, "bf16")] {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(0);
        let [w, mut m, interval] = [(); 3].map(|()| (0..rays * samples).map(|_| rng.random()).collect::<Vec<f32>>());
        m.chunks_mut(samples).for_each(|ray| ray.sort_by(f32::total_cmp));
        let file = tempfile::NamedTempFile::new().unwrap();
        save(file.path(), samples, [&w, &m, &interval]);

        let [w, m, interval] = [w, m, interval].map(|values| values.into_iter().map(f64::from).collect::<Vec<_>>());
        let (mut loss, mut gradient) = (0.0, Vec::new());
        for ray in (0..batch).map(|ray| ray % rays).map(|ray| ray * samples..(ray + 1) * samples) {
            for i in ray.clone() {
                let term = interval[i] * w[i] / 3.0 + ray.clone().map(|j| w[j] * (m[i] - m[j]).abs()).sum::<f64>();
                loss += w[i] * term / batch as f64;
                gradient.push(2.0 * term / batch as f64);
            }
        }
        let inputs = file.path().display();
        let arguments = format!("--device {device} --precision {precision} --batch-sizes {batch} --inputs {inputs}");
        for variant in VARIANTS {
            let found = outcome(variant, samples, &arguments);
            assert_close(&format!("the losses of {variant} in {precision}"), &found.0, &[loss; 3]);
            assert_close(&format!("the gradient of {variant} in {precision}"), &found.1, &gradient);
        }
    }
}

fn assert_variants_agree_on_synthetic_rays(device: &str) {
    let outcomes = VARIANTS.map(|variant| outcome(variant, 384, &format!("--device {device} --batch-sizes 50")));
    // Weights that sum to at most 1, on a ray of length 1.
    assert!((0.05..0.5).contains(&outcomes[0].0[0]), "{:?}", outcomes[0].0);
    for (variant, (losses, gradient)) in VARIANTS.iter().zip(&outcomes).skip(1) {
        assert_close(&format!("the losses of {variant}"), losses, &outcomes[0].0);
        assert_close(&format!("the gradient of {variant}"), gradient, &outcomes[0].1);
    }
}

fn assert_estimates_equal_measurements(device: &str) {
    for variant in VARIANTS {
        let [estimated, measured] = ["--estimate", ""].map(|how| {
            let report = run(variant, 70, &format!("--device {device} --batch-sizes 1 300 {how}")).exits(0).json();
            column(&report, "allocated_bytes")
        });
        assert!(number(&measured[1]) > 4 * 300 * 70 * 4, "{variant}: {measured}");
        assert_eq!(estimated, measured, "{variant}");
    }
}

#[test]
fn variants_match_the_formula() {
    assert_variants_match_the_formula("cpu");
}

#[test]
fn variants_agree_on_synthetic_rays() {
    assert_variants_agree_on_synthetic_rays("cpu");
}

#[test]
fn estimates_equal_measurements() {
    assert_estimates_equal_measurements("cpu");
}

/// Each variant's peak, in arrays of the size that its cost goes by.
#[test]
fn each_variant_keeps_to_its_budget() {
    for (variant, values, arrays) in [("pairwise", 512, 2), ("prefix", 1, 6), ("fused", 1, 4), ("flat", 1, 5)] {
        // Without `--memory`, the estimate would be held against what this machine has free.
        let report = run(variant, 512, "--device cpu --estimate --memory 32GiB").exits(0).json();
        assert_eq!(report["trials"][0]["batch"], 8192);
        let peak = number(&report["trials"][0]["allocated_bytes"]) as f64 / (8192.0 * 512.0 * 4.0 * f64::from(values));
        assert!((0.0..0.05).contains(&(peak - f64::from(arrays))), "{variant} takes {peak} arrays, not {arrays}");
    }
}

#[test]
fn bad_settings_and_files_are_refused() {
    assert_has(&run("fused", 0, "--device cpu").exits(2).stderr, &["model.samples", "from 1 to 65536"]);
    assert_has(&run("fast", 8, "--device cpu").exits(2).stderr, &["model.variant", "pairwise"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    save(file.path(), 3, [&[0.25; 3], &[0.25, 0.75, 0.5], &[0.25; 3]]);
    let arguments = format!("--device cpu --inputs {}", file.path().display());
    assert_has(&run("prefix", 3, &arguments).exits(2).stderr, &["midpoints holds 0.5 after 0.75", "ascend"]);
    assert_has(&run("prefix", 4, &arguments).exits(2).stderr, &["weights has shape [1, 3]", "needs [N, 4]"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_variants_match_the_formula_and_their_estimates() {
    assert_variants_match_the_formula("cuda");
    assert_variants_agree_on_synthetic_rays("cuda");
    assert_estimates_equal_measurements("cuda");
}

/// A synthetic batch repeats eight rays, so any multiple of eight has the same loss.
#[test]
#[ignore = "needs a GPU"]
fn cuda_indexes_billions_of_values() {
    let [pairwise, fused] =
        ["pairwise", "fused"].map(|variant| outcome(variant, 500, "--device cuda --batch-sizes 17200"));
    assert_close("the losses", &pairwise.0, &fused.0);
    assert_close("the gradient", &pairwise.1, &fused.1);
    for variant in &VARIANTS[1..] {
        let report = run(variant, 500, "--device cuda --batch-sizes 4300000").exits(0).json();
        assert_close(&format!("the losses of {variant}"), &losses(&report), &fused.0);
    }
}
