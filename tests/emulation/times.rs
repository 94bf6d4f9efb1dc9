//! The estimated time of a step and of a run, and the estimated memory of the host.

use std::fs;

use serde_json::{Value, json};

use crate::support::scripts::Scratch;
use crate::support::{GIB, Run, assert_has, number};
use crate::{estimate_of, on_gpu};

const PRODUCT: &str = "a = torch.ones(8192, 8192, device='cuda', dtype=torch.bfloat16); a @ a";

fn estimate(flags: &str, words: &str) -> Value {
    let cases = std::path::absolute("tests/cases").unwrap();
    Scratch::new().emulate("exec", flags, &format!("'{}'/{words}", cases.display())).exits(0).json()
}

fn seconds(trial: &Value) -> f64 {
    trial["step_seconds"].as_f64().unwrap()
}

/// Its train.py takes the batch, and trains under DDP for three epochs of 6000 samples.
pub fn with_epochs() -> Scratch {
    let script = "import os, sys, torch\n\
        from torch.utils.data import DataLoader, DistributedSampler\n\
        net, data, sampler = torch.nn.Linear(4096, 4096).cuda(), torch.zeros(6000, 1), None\n\
        if 'RANK' in os.environ:\n    \
            torch.distributed.init_process_group('nccl')\n    \
            net, sampler = torch.nn.parallel.DistributedDataParallel(net), DistributedSampler(data)\n\
        optimizer = torch.optim.SGD(net.parameters(), 0.1)\n\
        for _ in range(3):\n    \
            for x in DataLoader(data, int(sys.argv[1]), sampler=sampler, num_workers=2):\n        \
                net(x.cuda()[..., None].repeat(1, 256, 4096)).sum().backward()\n        \
                optimizer.step()\n";
    Scratch::new().with("train.py", script)
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn the_times_of_an_h100_lie_in_their_ranges() {
    let rows: Vec<Value> = serde_json::from_str(&fs::read_to_string("tests/cases/zoo/times.json").unwrap()).unwrap();
    for (model, batches) in [("resnet50", "16 256"), ("llama", "1 8")] {
        let words = format!("zoo/zoo.py {model} --batch-size {{batch}}");
        let report = estimate(&format!("--steps 3 --batch-sizes {batches}"), &words);
        for (trial, bound) in report["trials"].as_array().unwrap().iter().zip(["host", "gpu"]) {
            let is_its = |row: &&Value| [&row["model"], &row["batch"]] == [&json!(model), &trial["batch"]];
            let row = rows.iter().filter(is_its).find(|row| row["gpu"] == "h100-80gb").unwrap();
            let [low, high] = [0, 1].map(|end| trial["step_seconds_range"][end].as_f64().unwrap());
            assert!((low..high).contains(&seconds(row)) && trial["step_bound"] == bound, "{row}: {trial:#}");
        }
    }
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn tokens_that_a_generation_skips_count() {
    let of = |tokens: u32| {
        let words = format!("scripts/generating.py {{batch}} {tokens} 1000 2");
        seconds(&estimate("--batch-sizes 2 --steps 2", &words)["trials"][0])
    };
    assert!((7.0..11.0).contains(&(of(1000) / of(100))));
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn full_queues_count_on_the_host_and_slow_workers_decide_the_time() {
    let report = estimate("--batch-sizes 8 --steps 3", "scripts/prefetching_workers.py --batch-size {batch}");
    assert!((2 * GIB + GIB / 2..5 * GIB).contains(&number(&report["job"]["host_bytes"])), "{report:#}");

    let body = "class Slow(torch.utils.data.Dataset):\n    \
                    __len__, __getitem__ = lambda _: 99, lambda *_: __import__('time').sleep(0.2) or 0\n\
                kept = kept or [iter(torch.utils.data.DataLoader(Slow(), 1, num_workers=2))]\n\
                next(kept[0])";
    let trial = &estimate_of(&on_gpu(body), "--steps 3").exits(0).json()["trials"][0];
    assert!(trial["step_bound"] == "loader" && seconds(trial) > 0.09, "{trial:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_runs_length_follows_the_batch_the_gpus_and_the_flags() {
    let scratch = with_epochs();
    let report = |flags: &str| scratch.emulate("exec", flags, "train.py {batch}").exits(0).json();
    let searched = report("--find-max --max-batch 100");
    assert_eq!(searched["job"]["total_steps"], 3 * 6000_u64.div_ceil(number(&searched["recommended_batch"])));
    assert_eq!(report("--batch-sizes 100 --steps 3 --epochs 7")["job"]["total_steps"], 420);

    let answers = &report("--batch-sizes 100 --gpus 1,4")["answers"];
    let jobs = [0, 1].map(|row| [&answers[row]["gpus"], &answers[row]["job"]["total_steps"]].map(number));
    assert_eq!(jobs, [[1, 180], [4, 45]]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn an_extensions_kernel_is_priced_by_its_results_and_widens_the_range() {
    let body = "import ctypes\n\
                result = torch.empty(1 << 30, device='cuda')\n\
                ctypes.CDLL(None).cudaLaunchKernel(ctypes.CDLL('libm.so.6').j0, 1, 1)";
    let trial = &estimate_of(&on_gpu(body), "--steps 3").exits(0).json()["trials"][0];
    let [low, high] = [0, 1].map(|end| trial["step_seconds_range"][end].as_f64().unwrap());
    assert!(low > 0.002 && high > 5.0 * low, "{trial:#}");
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn validations_checkpoints_and_thawed_layers_count_in_the_runs_time() {
    let script = "import sys, torch\n\
        from torch.utils.data import DataLoader\n\
        net = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()\n\
        optimizer, batch = torch.optim.SGD(net.parameters(), 0.1), int(sys.argv[1])\n\
        net[:-1].requires_grad_(sys.argv[2] == 'whole')\n\
        loss = lambda x: net(torch.empty(len(x), 1024, 4096, device='cuda')).sum()\n\
        for epoch in range(40):\n    \
            if epoch == 2:\n        \
                net.requires_grad_()\n    \
            net.train()\n    \
            for x in DataLoader(range(400), batch):\n        \
                loss(x).backward()\n        \
                optimizer.step()\n    \
            net.eval()\n    \
            with torch.no_grad():\n        \
                scores = [loss(x).item() for x in DataLoader(range(1200), batch)]\n    \
            torch.save(net.state_dict(), 'last.pt')\n";
    let scratch = Scratch::new().with("train.py", script);
    let report = |flags, how| scratch.emulate("exec", flags, &format!("train.py {{batch}} {how}")).exits(0).json();
    let (whole, thawed) = (report("--find-max --max-batch 8", "whole"), report("--batch-sizes 8", "thawed"));
    let (job, at_8) = (&whole["job"], whole["trials"].as_array().unwrap().iter().find(|it| it["batch"] == 8).unwrap());
    let training = 2000.0 * seconds(at_8);
    let [validation, checkpoint] = [0, 1].map(|index| &job["between_steps"][index]);
    assert_eq!([&job["total_steps"], &validation["count"], &checkpoint["count"]], [2000, 40, 40], "{job:#}");
    // A validation has three times the samples of an epoch, and a third of the work for each.
    let of = |part: &Value| part["seconds"].as_f64().unwrap();
    assert!((0.85..1.15).contains(&(of(validation) / training)), "{job:#} {training}");
    assert!((of(checkpoint) / (40.0 * 8.0 * 4096.0 * 4097.0 * 4.0 / 500e6) - 1.0).abs() < 0.05, "{job:#}");
    assert!((of(job) / (training + of(validation) + of(checkpoint)) - 1.0).abs() < 1e-6);
    assert!((0.95..1.0).contains(&(of(&thawed["job"]) / of(job))), "{:#} {job:#}", thawed["job"]);
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_users_calibration_replaces_ours_with_its_memory() {
    let scratch = on_gpu(PRODUCT);
    let folder = scratch.path("data/sweep/calibrations");
    fs::create_dir_all(&folder).unwrap();
    fs::copy("src/host/gpus/calibrations/h100-80gb.jsonl.gz", folder.join("l4.jsonl.gz")).unwrap();
    fs::write(folder.join("t4.jsonl.gz"), "not a calibration").unwrap();
    let with_data_in = |data: &str| {
        let mut command = scratch.emulation("exec", "--batch-sizes 1 --steps 3 --gpu l4", "train.py {batch}");
        Run::of(command.env("XDG_DATA_HOME", scratch.path(data))).exits(0)
    };
    let (ours, run) = (with_data_in("nothing").json(), with_data_in("data"));
    assert_has(&run.stderr, &["cannot read the calibration", "t4.jsonl.gz"]);
    let own = run.json();
    assert_eq!(number(&own["limit_bytes"]), 85_017_493_504 - 908_918_784);
    assert_eq!([&ours, &own].map(|it| it["trials"][0]["times_scaled_from"].as_str()), [Some("h100-80gb"), None]);
    assert!(seconds(&ours["trials"][0]) > 5.0 * seconds(&own["trials"][0]));
}
