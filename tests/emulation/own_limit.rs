//! A script that limits its own share of the GPU.

use serde_json::{Value, json};

use crate::on_gpu;
use crate::several_gpus::row;
use crate::support::scripts::{Scratch, case_path, cuda_python, log_of};
use crate::support::{GIB, Run, assert_has, column, exact_answer, number, trial};

/// A sample takes 256 MiB, which is allocated anew in each step.
const ALLOCATE: &str = "torch.empty(batch << 28, dtype=torch.uint8, device='cuda')";

fn limited_to(fraction: &str) -> Scratch {
    on_gpu(&format!("torch.cuda.set_per_process_memory_fraction({fraction})\n{ALLOCATE}"))
}

fn quarter_of(report: &Value) -> u64 {
    number(&report["card"]["capacity_bytes"]) / 4
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_lower_of_the_scripts_limit_and_the_cap_holds_in_every_step() {
    let words = format!("{} {{batch}}", case_path("own_fraction"));
    for (flags, cap_bytes) in [("", u64::MAX), ("--memory 12GiB", 12 * GIB)] {
        let scratch = Scratch::new();
        let report = scratch.emulate("exec", &format!("--batch-sizes 8 --steps 3 {flags}"), &words).exits(0).json();
        let limit_bytes = quarter_of(&report).min(cap_bytes);
        assert_eq!(report["limit_bytes"], limit_bytes);
        let log = log_of(trial(&report, 8));
        let fractions: Vec<f64> = log.lines().filter_map(|line| line.strip_prefix("fraction ")?.parse().ok()).collect();
        let expected = limit_bytes as f64 / number(&report["card"]["capacity_bytes"]) as f64;
        assert!(fractions.len() >= 2 && fractions.iter().all(|fraction| (fraction - expected).abs() < 1e-6), "{log}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_search_keeps_its_headroom_below_a_limit_from_the_script_or_the_environment() {
    for (scratch, setting) in [(limited_to("0.25"), ""), (on_gpu(ALLOCATE), "per_process_memory_fraction:0.25")] {
        let mut sweep = scratch.emulation("exec", "--find-max", "train.py {batch}");
        let report = Run::of(sweep.env("PYTORCH_CUDA_ALLOC_CONF", setting)).exits(0).json();
        assert!(number(&report["limit_bytes"]).abs_diff(quarter_of(&report)) <= 1, "{report:#}");
        assert_eq!((exact_answer(&report), number(&report["recommended_batch"])), (quarter_of(&report) >> 28, 64));
        assert!(report["trials"].as_array().unwrap().len() <= 6, "{}", column(&report, "batch"));
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_advice_names_a_gpu_whose_share_holds_the_batch() {
    let scratch = limited_to("0.25");
    let report = scratch.emulate("exec", "--gpu a100-40gb --batch-sizes 60", "train.py {batch}").exits(1).json();
    let advised = &report["advice"][0]["cards"][0];
    let flags = format!("--gpu {} --batch-sizes 60", advised["name"]);
    assert_eq!(
        scratch.emulate("exec", &flags, "train.py {batch}").exits(0).json()["limit_bytes"],
        advised["limit_bytes"]
    );
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn each_of_all_gpus_has_the_limit_that_the_script_would_set_on_it() {
    let all = limited_to("0.25").emulate("exec", "--find-max --gpu all", "train.py {batch}").exits(0).json();
    for gpu in ["t4", "l4", "h100-80gb"].map(|gpu| row(&all, gpu)) {
        assert_eq!(gpu["limit_bytes"], quarter_of(gpu));
        let exact = quarter_of(gpu) >> 28;
        assert!((exact - 1..=exact).contains(&number(&gpu["max_batch"])), "{gpu}");
    }
    let scratch = limited_to("2**33 / torch.cuda.get_device_properties(0).total_memory");
    let all = scratch.emulate("exec", "--batch-sizes 31 33 --gpu all", "train.py {batch}").exits(0).json();
    for gpu in ["t4", "h100-80gb"].map(|gpu| row(&all, gpu)) {
        assert_eq!([&gpu["limit_bytes"], &gpu["max_batch"]], [&json!(8 * GIB), &json!(31)]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_fraction_of_a_gpu_of_unknown_size_is_warned_of() {
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    let run = limited_to("0.25").exec("--device auto --estimate --memory 8GiB --batch-sizes 1", &words).exits(0);
    assert_has(&run.stderr, &["limits itself to a fraction of the GPU", "--gpu"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_search_whose_small_batches_barely_move_memory_still_bisects() {
    let words = format!("{} {{batch}}", case_path("own_fraction"));
    let report = Scratch::new().emulate("exec", "--find-max --gpu a100-80gb", &words).exits(0).json();
    exact_answer(&report);
    assert!(report["trials"].as_array().unwrap().len() <= 60, "{}", column(&report, "batch"));
}
