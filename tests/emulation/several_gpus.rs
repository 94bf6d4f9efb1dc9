//! `--gpu A,B,...` and `--gpu all` for a script.

use serde_json::Value;

use crate::on_gpu;
use crate::support::scripts::{Scratch, case, cuda_python};
use crate::support::{assert_has, number};

/// A sample takes 256 MiB. With an argument after the batch, it needs Ampere.
const SCRIPT: &str = "
import sys, torch
assert len(sys.argv) == 2 or torch.cuda.get_device_capability() >= (8, 0), 'this kernel needs Ampere'
weight = torch.ones(1, device='cuda', requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(9):
    (torch.ones(int(sys.argv[1]), 1 << 24, device='cuda') * weight).exp().sum().backward()
    optimizer.step()
";

/// The report, and how many trials it took.
fn sweep(flags: &str, arguments: &str) -> (Value, usize) {
    let scratch = Scratch::new().with("train.py", SCRIPT);
    let report = scratch.emulate("exec", flags, &format!("train.py {{batch}} {arguments}")).exits(0).json();
    (report, scratch.path("logs").read_dir().unwrap().count())
}

pub fn row<'a>(report: &'a Value, gpu: &str) -> &'a Value {
    report["answers"].as_array().unwrap().iter().find(|answer| answer["card"]["name"] == gpu).unwrap()
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn all_gpus_share_their_trials_and_get_answers_just_below_the_exact_answers() {
    let (all, trial_count) = sweep("--find-max --gpu all", "");
    assert!(trial_count <= 8, "{trial_count} trials");
    let (named, _) = sweep("--find-max --gpu t4,l4", "");
    for gpu in ["t4", "l4"] {
        let (shared, exact) = (number(&row(&all, gpu)["max_batch"]), number(&row(&named, gpu)["max_batch"]));
        assert!((exact * 9 / 10..=exact).contains(&shared), "{gpu}: {shared} for {exact}");
        assert!(row(&all, gpu)["is_interpolated"] == true && row(&named, gpu)["is_interpolated"] == false);
    }
    assert_eq!(row(&all, "l4")["emulated_architecture"], "sm_80");
    assert_eq!(row(&named, "l4")["emulated_architecture"], "sm_89");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_listed_size_fits_the_larger_gpus_and_an_error_on_some_fails_nothing() {
    let (all, trial_count) = sweep("--batch-sizes 120 --gpu all", "needs-ampere");
    assert!(trial_count <= 9, "{trial_count} trials");
    assert_has(row(&all, "t4")["note"].as_str().unwrap(), &["this kernel needs Ampere"]);
    assert_has(row(&all, "l4")["note"].as_str().unwrap(), &["batch 120 gives OOM"]);
    assert_eq!(row(&all, "a100-40gb")["max_batch"], 120);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_gpu_that_is_advised_for_several_ranks_holds_the_batch_beside_the_communication_allowance() {
    let scratch = on_gpu("kept = kept or [torch.empty(batch << 20, dtype=torch.uint8, device='cuda')]");
    let words = format!("'{}' train.py {{batch}}", cuda_python());
    let report =
        |flags: &str| scratch.exec(&format!("--device auto --estimate --batch-sizes 23000 --gpus 4 {flags}"), &words);
    let advised = report("--memory 8GiB").exits(1).json()["advice"][0]["cards"][0].clone();
    let on_advised = report(&format!("--gpu {}", advised["name"])).exits(0).json();
    // The advice rounds its limit down to a multiple of 32 MiB.
    assert_eq!(number(&on_advised["limit_bytes"]) >> 25 << 25, advised["limit_bytes"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn an_error_that_has_nothing_to_do_with_the_gpu_ends_the_sweep_of_all() {
    let scratch = on_gpu("open('no-such-data')");
    let run = scratch.emulate("exec", "--find-max --gpu all", "train.py {batch}").exits(3);
    assert_has(&run.stderr, &["does not seem to depend on the GPU"]);
    assert_has(row(&run.json(), "h100-80gb")["note"].as_str().unwrap(), &["no-such-data"]);
    assert_eq!(scratch.path("logs").read_dir().unwrap().count(), 2, "one trial, and the same without a rehearsal");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn batches_of_changing_shape_are_sent_to_a_gpu_by_their_need_and_not_by_their_cache() {
    let report = |gpu: &str| {
        Scratch::new().emulate("exec", &format!("--batch-sizes 64 --steps 130 --gpu {gpu}"), &case("graph_sizes"))
    };
    let on_t4 = report("t4").exits(1).json();
    let (advice, on_l4) = (&on_t4["advice"][0], report("l4").exits(0).json());
    assert!(number(&advice["needed_bytes"]) < number(&on_l4["limit_bytes"]), "{advice:#}");
    assert_eq!(on_t4["trials"][0]["needed_bytes"], advice["needed_bytes"]);
    report(advice["card"].as_str().unwrap()).exits(0);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn each_gpu_of_all_has_its_own_allowance_for_a_launchers_ranks() {
    let scratch = on_gpu("kept = kept or [torch.distributed.init_process_group('nccl')]");
    let words = "-m torch.distributed.run --nproc-per-node 2 train.py {batch}";
    let all = scratch.emulate("exec", "--batch-sizes 1 --steps 2 --gpu all", words).exits(0).json();
    for (gpu, allowance_mib) in [("l4", 512), ("a100-40gb", 1024), ("rtx-pro-6000", 512), ("b300", 1536)] {
        let row = row(&all, gpu);
        let outside_bytes = number(&row["card"]["capacity_bytes"]) - number(&row["limit_bytes"]);
        assert_eq!(outside_bytes >> 20, 672 + allowance_mib, "{gpu}");
    }
}
