//! `profile` and `leak` on an emulated GPU, and what is said when nothing fits.

use serde_json::json;

use crate::support::scripts::cuda_python;
use crate::support::{GIB, MIB, assert_has, number};
use crate::{estimate_of, on_gpu};

/// Holds 30 GiB for each sample, of which the host needs none.
const LARGE: &str = "samples = None\nsamples = torch.empty(batch, 30 << 30, dtype=torch.uint8, device='cuda')";

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_profile_has_the_peak_of_the_sweep() {
    let scratch = on_gpu(LARGE);
    let swept = estimate_of(&scratch, "").exits(0).json()["trials"][0].clone();
    assert_eq!(number(&swept["allocated_bytes"]) / MIB, 30 * GIB / MIB);
    assert_eq!(json!([swept["source"], swept["sources"]]), json!(["estimated", {}]));

    let profile = scratch.emulate("profile", "--batch-size 1", "train.py {batch}").exits(0).json();
    assert_eq!(profile["source"], "estimated");
    assert_eq!(profile["allocated_bytes"], swept["allocated_bytes"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_profile_has_the_need_of_the_sweep_which_leaves_out_the_cache() {
    // No block fits in the one before it, so the cache holds 6 GiB, of which 3 are in use at once.
    let scratch = on_gpu("for gib in 1, 2, 3: torch.empty(batch * gib << 30, dtype=torch.uint8, device='cuda')");
    let swept = estimate_of(&scratch, "--steps 3").exits(0).json()["trials"][0].clone();
    let profile = |format| {
        scratch.emulate("profile", &format!("--batch-size 1 --steps 3 --format {format}"), "train.py {batch}").exits(0)
    };

    let report = profile("json").json();
    assert_eq!(report["needed_bytes"], swept["needed_bytes"]);
    assert_eq!(["needed_bytes", "reserved_bytes"].map(|figure| number(&report[figure]) / GIB), [3, 6]);
    let need = number(&report["needed_bytes"]);
    assert_has(&profile("table").stdout, &[&format!("It needs {} MiB, the least limit", need / MIB)]);
    assert_has(&profile("csv").stdout, &[",needed_bytes", &format!(",{need}")]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_profile_has_the_limit_that_its_script_set() {
    let scratch = on_gpu("torch.cuda.set_per_process_memory_fraction(0.25)");
    let swept = estimate_of(&scratch, "").exits(0).json();
    let profile = scratch.emulate("profile", "--batch-size 1", "train.py {batch}").exits(0).json();
    assert_eq!(profile["cap_bytes"], swept["cap_bytes"]);
    assert!(number(&profile["cap_bytes"]) < 20 * GIB, "{}", profile["cap_bytes"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_leak_is_found_at_its_line() {
    let scratch = on_gpu("kept.append(torch.empty(64 << 20, dtype=torch.uint8, device='cuda'))");
    let run = scratch.emulate("leak", "--batch-size 1 --format table", "train.py {batch}").exits(1);
    assert_has(&run.stdout, &["estimated", "train.py:6 makes 64 MiB a step"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn where_nothing_fits_the_shortfall_and_a_gpu_that_would_do_are_given() {
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    let report = on_gpu(LARGE).exec("--find-max --gpu t4", &words).exits(1).json();
    let shortfall = &report["shortfall"];
    assert_eq!(number(&shortfall["needed_bytes"]) / GIB, 30);
    assert_eq!(number(&shortfall["missing_bytes"]), number(&shortfall["needed_bytes"]) - number(&report["cap_bytes"]));
    assert_eq!(shortfall["card"], "a100-40gb");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn many_small_tensors_are_rising_memory() {
    let scratch = on_gpu("kept.extend(torch.zeros(1, device='cuda') for _ in range(100))");
    let run = scratch.emulate("exec", "--batch-sizes 1 --rehearse 200", "train.py {batch}").exits(0);
    assert_has(&run.stderr, &["memory was still rising"]);
}
