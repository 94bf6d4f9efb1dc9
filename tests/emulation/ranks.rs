//! One emulated process stands for all ranks of a job.

use std::fs;
use std::path::absolute;

use serde_json::Value;

use crate::refusals::assert_refused;
use crate::support::scripts::{Scratch, cuda_python, log_of};
use crate::support::{MIB, assert_has, number};
use crate::{estimate_of, on_gpu};

const TORCHRUN: &str = "-m torch.distributed.run";
const H100_MIB: u64 = 81_079;
const CONTEXT_MIB: u64 = 672;
const COMMUNICATOR_MIB: u64 = 1280;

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

/// The lines at which a warning says that every rank uses one GPU.
fn stray_lines(report: &Value) -> Vec<usize> {
    let warnings = report["warnings"].as_array().unwrap().iter().filter_map(Value::as_str);
    let places = warnings.filter_map(|warning| warning.split_once(": every rank "));
    let mut lines: Vec<_> = places.map(|(place, _)| place.rsplit(':').next().unwrap().parse().unwrap()).collect();
    lines.sort_unstable();
    lines
}

/// What the limit leaves of the GPU beside one context and one communicator.
fn more_outside_mib(report: &Value) -> u64 {
    H100_MIB - CONTEXT_MIB - COMMUNICATOR_MIB - number(&report["limit_bytes"]) / MIB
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
        assert_eq!(stray_lines(&report), Vec::<usize>::new(), "{words}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_pipeline_is_refused() {
    let scratch = on_gpu("torch.distributed.init_process_group('nccl')\ntorch.distributed.send(weight, 1)");
    assert_refused(estimate_of(&scratch, "--gpus 2"), &["torch.distributed.send", "pipeline"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_other_ranks_of_the_node_are_counted_where_they_all_use_one_gpu_and_nowhere_else() {
    let source = fs::read_to_string("tests/cases/ranks/strays.py").unwrap();
    let marked: Vec<_> = (1..).zip(source.lines()).filter(|(_, it)| it.ends_with("# stray")).map(|it| it.0).collect();
    let (report, _) = estimate("", &format!("{TORCHRUN} --nnodes 2 --nproc-per-node 4 {}", script("strays")));
    assert_eq!(stray_lines(&report), marked);
    assert_eq!(more_outside_mib(&report), 3 * (CONTEXT_MIB + 7 * 8));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn ranks_that_each_see_one_gpu_put_nothing_on_anothers() {
    let resume = "torch.distributed.init_process_group('nccl'); torch.save(weight, 'w.pt'); torch.load('w.pt')";
    let hide =
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']; torch.cuda.set_device(batch - 1)";
    for choice in ["pass", "torch.cuda.set_device(0)", hide] {
        let scratch = on_gpu(&format!("if not kept: kept.append(1); {choice}; {resume}"));
        let report = estimate_of(&scratch, "--gpus 8 --steps 2").exits(0).json();
        assert_eq!((stray_lines(&report), more_outside_mib(&report)), (vec![], 0), "{choice}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_batch_that_would_fit_without_the_other_ranks_is_told_what_it_lacks() {
    let scratch = on_gpu(
        "if not kept: torch.distributed.init_process_group('nccl'); torch.cuda.set_device(torch.distributed.get_rank())\n\
         kept = kept or [torch.empty(77000 << 20, dtype=torch.uint8, device='cuda')]",
    );
    for flags in ["", "--steps 2"] {
        let report = estimate_of(&scratch, &format!("--gpus 8 {flags}")).exits(1).json();
        // Each has made `weight` before choosing its GPU, and that takes a page.
        assert_eq!(more_outside_mib(&report), 7 * CONTEXT_MIB + 2, "{flags}");
        assert!(number(&report["advice"][0]["needed_bytes"]) >= 77_000 * MIB, "{flags}");
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn each_process_group_that_nccl_serves_has_an_allowance() {
    let scratch = on_gpu(
        "from torch import distributed as dist\n\
         if not kept:\n \
          dist.init_process_group('nccl')\n \
          half, destroyed, unused, alone = map(dist.new_group, ([0, 1, 8, 9], None, None, [0]))\n \
          kept = [None, half, destroyed, alone, dist.new_group(backend='gloo')]\n \
          for group in kept * 2: dist.all_reduce(weight.detach(), group=group)\n \
          dist.destroy_process_group(destroyed)\n \
          dist.all_to_all_single(torch.empty(4).cuda(), weight.detach(), group=half)",
    );
    let report = estimate_of(&scratch, "--gpus 16 --steps 2").exits(0).json();
    assert_eq!(number(&report["communication_allowance_bytes"]), COMMUNICATOR_MIB * MIB);
    // The all-to-all has one peer on the node, with 32 channels of 12 MiB.
    assert_eq!(more_outside_mib(&report), COMMUNICATOR_MIB + 32 * 12);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_group_that_is_first_used_in_the_rehearsal_counts_if_training_goes_on() {
    let script = "
import torch, torch.distributed as dist
dist.init_process_group('nccl')
weight = torch.ones(4, device='cuda', requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(20):
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
    if step == 10:
        dist.all_reduce(weight.grad, group=dist.new_group())
dist.all_reduce(weight.grad, group=dist.new_group())
";
    let report = estimate_of(&Scratch::new().with("train.py", script), "--gpus 2").exits(0).json();
    assert_eq!(more_outside_mib(&report), COMMUNICATOR_MIB);
}

/// DeepSpeed itself would be imported by every test of Accelerate or Trainer, so a miniature stands for it.
fn with_miniature_deepspeed() -> Scratch {
    let read = |name| fs::read_to_string(format!("tests/cases/ranks/miniature_deepspeed/{name}.py")).unwrap();
    Scratch::new()
        .with("deepspeed/__init__.py", "")
        .with("deepspeed/launcher/runner.py", &read("runner"))
        .with("deepspeed/runtime/engine.py", &read("engine"))
        .with("launch.py", "from deepspeed.launcher.runner import main\nmain()")
        .with("hosts", "a slots=4\nb slots=4\nc slots=4\n")
        .with("train.py", &read("train"))
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_deepspeed_launcher_starts_the_first_rank_alone() {
    let scratch = with_miniature_deepspeed();
    for (flags, launcher, ranks, on_node) in [
        ("", "launch.py --num_gpus 2", 2, 2),
        ("", "-m deepspeed.launcher.runner --hostfile hosts --num_nodes 2", 8, 4),
        ("--gpus 16", "launch.py", 16, 8),
    ] {
        let words = format!("'{}' {launcher} train.py {{batch}}", cuda_python());
        let report = scratch.exec(&format!("--gpu l4 --batch-sizes 8 --steps 2 {flags}"), &words).exits(0).json();
        assert_eq!(report["gpus"], ranks, "{launcher}");
        assert_has(&log_of(&report["trials"][0]), &[&format!("--local_rank=0 of {on_node}")]);
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_rehearsal_skips_the_steps_of_deepspeeds_engine_without_an_error() {
    let scratch = with_miniature_deepspeed();
    let report = scratch.emulate("exec", "--batch-sizes 8", "launch.py --num_gpus 2 train.py {batch}").exits(0).json();
    let log = log_of(&report["trials"][0]);
    let real_updates = log.matches("real update").count();
    assert!(real_updates < 20 && log.contains("300 steps"), "{log}");
    assert_eq!(scratch.path("logs").read_dir().unwrap().count(), 1, "the rehearsal was repeated with fewer shortcuts");
}
