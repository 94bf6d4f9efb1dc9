//! One emulated process stands for all ranks of a job.

use std::path::absolute;

use serde_json::Value;

use crate::refusals::assert_refused;
use crate::support::scripts::{Scratch, log_of};
use crate::support::{MIB, assert_has, number};
use crate::{estimate_of, on_gpu};

const TORCHRUN: &str = "-m torch.distributed.run";

fn script(name: &str) -> String {
    format!("'{}'", absolute(format!("tests/cases/ranks/{name}.py")).unwrap().display())
}

/// The report at batch 64, and the log of its trial.
#[track_caller]
fn estimate(flags: &str, words: &str) -> (Value, String) {
    let scratch = Scratch::new();
    let report = scratch.emulate("exec", &format!("--batch-sizes 64 {flags}"), words).exits(0).json();
    let log = log_of(&report["trials"][0]);
    (report, log)
}

fn peak_bytes(wrapper: &str, ranks: usize) -> u64 {
    let words = format!("{TORCHRUN} --nproc-per-node {ranks} {} {wrapper} --batch-size {{batch}}", script("layers"));
    let (report, _) = estimate("", &words);
    assert_eq!(report["trials"][0]["ranks"], ranks);
    number(&report["trials"][0]["allocated_bytes"])
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn one_rank_has_the_peak_that_an_h100_measured() {
    for (wrapper, measured_bytes) in [("ddp", 872_416_256), ("fsdp", 738_198_528), ("fsdp2", 738_198_528)] {
        assert_eq!(peak_bytes(wrapper, 1), measured_bytes, "{wrapper}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn eight_ranks_have_the_peaks_that_arithmetic_gives() {
    const LAYER_MIB: u64 = 2048 * 2048 * 4 / MIB;
    const WEIGHTS_MIB: u64 = 8 * LAYER_MIB;
    // The forward and the backward pass each have one.
    const CUBLAS_WORKSPACES_MIB: u64 = 2 * 32;

    // DDP peaks in AdamW's update, with the weights, gradients, buckets, two moments and one temporary copy.
    assert_eq!(peak_bytes("ddp", 8) / MIB, 6 * WEIGHTS_MIB + CUBLAS_WORKSPACES_MIB);

    // FSDP peaks in the backward pass. It has its shards of the weights and the two moments, and four whole layers: the
    // current one, the next, a gradient, and that gradient's copy for the reduction. By then it may have up to one
    // shard of gradients too.
    let shard_mib = WEIGHTS_MIB / 8;
    let least_mib = 3 * shard_mib + 4 * LAYER_MIB + CUBLAS_WORKSPACES_MIB;
    for wrapper in ["fsdp", "fsdp2"] {
        let peak_mib = peak_bytes(wrapper, 8) / MIB;
        assert!((least_mib..=least_mib + shard_mib).contains(&peak_mib), "{wrapper}: {peak_mib} MiB");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn collectives_give_their_true_values_in_a_job_of_sixteen() {
    let (report, _) = estimate("--gpus 16", &script("collectives"));
    assert_eq!(report["trials"][0]["ranks"], 16);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_job_of_64_gpus_on_eight_nodes_is_one_process_that_waits_for_no_other() {
    let launcher = format!("{TORCHRUN} --nnodes 8 --nproc-per-node 8");
    let (report, log) = estimate("--steps 3", &format!("{launcher} {} ddp --batch-size {{batch}}", script("layers")));
    assert_eq!(report["gpus"], 64);
    assert_eq!(log.matches("loss").count(), 2, "each process prints after its first two steps:\n{log}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn accelerate_lightning_and_spawn_start_the_first_rank_alone() {
    let accelerate = format!("-m accelerate.commands.launch --num_processes 4 {} {{batch}}", script("with_accelerate"));
    let cases = [
        (accelerate, 4, "4 losses"),
        (format!("{} --batch-size {{batch}}", script("with_lightning")), 8, "rank 0 of 8"),
        (format!("{} {{batch}}", script("spawning")), 4, "rank 0 sees 4 GPUs"),
    ];
    for (words, ranks, printed) in cases {
        let (report, log) = estimate("", &words);
        assert_eq!(report["gpus"], ranks, "{words}");
        assert_has(&log, &[printed]);
        assert!(!log.contains("rank 1 "), "{log}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_pipeline_is_refused() {
    let scratch = on_gpu("torch.distributed.init_process_group('nccl')\ntorch.distributed.send(weight, 1)");
    assert_refused(estimate_of(&scratch, "--gpus 2"), &["torch.distributed.send", "pipeline"]);
}
