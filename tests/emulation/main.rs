//! Users' scripts on the emulated GPU. They need `CUDA_PYTHON`, a Python with PyTorch for CUDA, but no GPU.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod accumulation;
mod architectures;
mod checkpoints;
mod forks;
mod host_limits;
mod host_weights;
mod inspections;
mod libraries;
mod own_limit;
mod proposals;
mod ranks;
mod recipes;
mod refusals;
mod rehearsal;
mod remedies;
mod replay;
mod several_gpus;
mod slurm;
mod stand_in;
#[path = "../support/mod.rs"]
mod support;
mod times;
mod values;
mod zoo;

use support::Run;
use support::scripts::Scratch;

const LINES_BEFORE_BODY: u64 = 5;

/// A folder whose train.py runs `body` before each of its steps. It has the `batch`, and a `weight` on the GPU.
fn on_gpu(body: &str) -> Scratch {
    let head = "import sys, torch\n\
                batch, kept = int(sys.argv[1]), []\n\
                weight = torch.ones(4, device='cuda', requires_grad=True)\n\
                optimizer = torch.optim.SGD([weight], lr=0.1)\n\
                while True:";
    let step = "weight.sum().backward()\noptimizer.step()";
    let lines: Vec<_> = body.lines().chain(step.lines()).map(|line| format!("    {line}\n")).collect();
    Scratch::new().with("train.py", &format!("{head}\n{}", lines.concat()))
}

/// Runs the folder's train.py at batch 1 on an emulated H100.
fn estimate_of(scratch: &Scratch, flags: &str) -> Run {
    scratch.emulate("exec", &format!("--batch-sizes 1 {flags}"), "train.py {batch}")
}
