//! `sweep exec` on a real GPU. `PYTHON` names a Python with PyTorch, Lightning and JAX for CUDA.
#![cfg(target_os = "linux")]

#[path = "exec/growth.rs"]
mod cuda_growth;
#[path = "exec/inspections.rs"]
mod cuda_inspections;
#[path = "exec/recording.rs"]
mod cuda_recording;
mod support;

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::{PoisonError, RwLock};

use cuda_inspections as inspections;
use serde_json::{Value, json};
use support::scripts::{Scratch, case, log_of, python};
use support::{GIB, MIB, Run, assert_has, column, number, trial};

const DEVICE: &str = "cuda";

/// Tests share the GPU, except those that read it as a whole.
static GPU: RwLock<()> = RwLock::new(());

fn claim(alone: bool) -> impl Sized {
    let shared = (!alone).then(|| GPU.read().unwrap_or_else(PoisonError::into_inner));
    (shared, alone.then(|| GPU.write().unwrap_or_else(PoisonError::into_inner)))
}

#[track_caller]
fn on_cuda(scratch: &Scratch, flags: &str, words: &str) -> Value {
    let _shared = claim(false);
    scratch.python(&format!("--device cuda --timeout 120 {flags}"), words).exits(0).json()
}

#[track_caller]
fn assert_measured(report: &Value, batch: u64, framework: &str) {
    let row = trial(report, batch);
    assert_eq!([&report["framework"], &row["status"], &row["source"]], [framework, "ok", "measured"], "{report:#}");
    assert!(number(&row["allocated_bytes"]) > MIB && row["steps"] == 3, "{report:#}");
    assert!(row["step_seconds"].as_f64() > Some(0.0) && row["growth_bytes_per_step"].is_null(), "{report:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_peaks_equal_the_scripts_own_with_a_grad_scaler() {
    // The hook flushes the script's output after the last step, and runs nothing else of the script's.
    let wrapper = "import os, runpy, sys, torch\ndel sys.argv[0]\n\
                   peaks = lambda: (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())\n\
                   sys.stdout.flush = lambda: os.write(1, b'own %d %d\\n' % peaks())\n\
                   runpy.run_path(sys.argv[0], run_name='__main__')";
    let scratch = Scratch::new().with("own.py", wrapper).with("checkpoint.pt", "mine");
    let report = on_cuda(&scratch, "--batch-sizes 512", &format!("own.py {}", case("plain")));
    assert_measured(&report, 512, "pytorch");
    let row = trial(&report, 512);
    assert_has(&log_of(row), &[&format!("own {} {}\n", row["allocated_bytes"], row["reserved_bytes"])]);
    assert_eq!((&report["precision"], scratch.read("checkpoint.pt")), (&json!("f16"), "mine".into()));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_lightning_is_measured() {
    assert_measured(&on_cuda(&Scratch::new(), "--batch-sizes 64", &case("lightning_fit")), 64, "pytorch");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_jax_is_measured() {
    assert_measured(&on_cuda(&Scratch::new(), "--batch-sizes 1024", &case("jax_train")), 1024, "jax");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_caps_jax() {
    let script = "import sys, jax, jax.numpy as jnp\nheld = jnp.ones((int(sys.argv[1]), 1 << 18))\n\
                  for _ in range(9): jax.grad(lambda w: w * held[0, 0])(1.0)";
    let report =
        on_cuda(&Scratch::new().with("train.py", script), "--memory 2GiB --batch-sizes 256 3000", "train.py {batch}");
    assert_eq!(column(&report, "status"), json!(["ok", "oom"]), "{report:#}");
    assert_has(trial(&report, 3000)["message"].as_str().unwrap(), &["RESOURCE_EXHAUSTED"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_caps_pytorch_and_sees_a_caught_error_and_a_peak_that_was_reset() {
    let script = "import sys, torch\nw = torch.ones(4, device='cuda', requires_grad=True)\n\
                  optimizer = torch.optim.SGD([w], lr=0.1)\n\
                  try:\n    torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device='cuda')\n\
                  except RuntimeError:\n    pass\ntorch.cuda.reset_peak_memory_stats()\n\
                  for _ in range(2):\n    w.sum().backward()\n    optimizer.step()";
    let report =
        on_cuda(&Scratch::new().with("train.py", script), "--memory 1GiB --batch-sizes 1000 1030", "train.py {batch}");
    assert_eq!(column(&report, "status"), json!(["ok", "oom"]), "{report:#}");
    assert!((1000 * MIB..=GIB).contains(&number(&trial(&report, 1000)["allocated_bytes"])), "{report:#}");
    assert_has(trial(&report, 1030)["message"].as_str().unwrap(), &["OutOfMemoryError: CUDA out of memory"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_samples_any_other_command_through_nvml() {
    let script = "import ctypes as c, sys, time\ncuda, context, block = c.CDLL('libcuda.so.1'), c.c_void_p(), c.c_uint64()\n\
                  assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0))\n\
                  assert not cuda.cuCtxSetCurrent(context)\n\
                  assert not cuda.cuMemAlloc_v2(c.byref(block), c.c_size_t(int(sys.argv[1]) << 30))\ntime.sleep(0.5)";
    let _alone = claim(true);
    let scratch = Scratch::new().with("train.py", script);
    let report = scratch.python("--device cuda --memory 4GiB --batch-sizes 2 5", "train.py {batch}").exits(0).json();
    assert_eq!(
        [column(&report, "status"), column(&report, "source")],
        [json!(["ok", "oom"]), json!(["sampled", "sampled"])]
    );
    assert!((2 * GIB..3 * GIB).contains(&number(&trial(&report, 2)["reserved_bytes"])), "{report:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_profile_with_amp_has_the_peak_of_an_unprofiled_run_and_knows_the_workspaces() {
    let words = format!("{} --samples 512", case("plain"));
    let plain = on_cuda(&Scratch::new(), "--batch-sizes 37", &words);
    let report = cuda_inspections::inspect(&Scratch::new(), "profile --batch-size 37", &words).exits(0).json();
    assert_eq!(cuda_inspections::explained(&report), number(&trial(&plain, 37)["allocated_bytes"]));
    assert_eq!(report["reserved_bytes"], trial(&plain, 37)["reserved_bytes"]);

    let report = cuda_inspections::inspect(&cuda_inspections::script("pass"), "profile", "train.py").exits(0).json();
    let workspaces = cuda_inspections::tensors(&report, &json!({"kind": "scratch", "shape": null}));
    assert!(workspaces.iter().filter(|it| number(&it["bytes"]) >= 4 * MIB).count() >= 2, "{report:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_profile_refuses_an_allocator_without_a_history() {
    let scratch = cuda_inspections::script("pass");
    let mut command = scratch.sweep("profile", "--device cuda --timeout 120", &format!("'{}' train.py", python()));
    let _shared = claim(false);
    let run = Run::of(command.env("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")).exits(3);
    assert_has(&run.stdout, &["cudaMallocAsync allocator keeps no history"]);
}

/// In a container NVML shows only the whole GPU.
#[test]
#[ignore = "needs a GPU"]
fn cuda_neighbour_that_grows_is_neither_an_oom_nor_a_leak() {
    const GROW: &str = "import time, torch
kept = [torch.empty(2 << 30, dtype=torch.uint8, device='cuda')]
print(flush=True)
for _ in range(1200):
    kept.append(torch.empty(32 << 20, dtype=torch.uint8, device='cuda'))
    time.sleep(0.05)";
    let _alone = claim(true);
    let mut neighbour = Command::new(python()).args(["-c", GROW]).stdout(Stdio::piped()).spawn().unwrap();
    neighbour.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let scratch = cuda_inspections::script("__import__('time').sleep(0.1)");
    let mut leak = support::command("leak --device cuda --memory 256MiB --format json --");
    let run = Run::of(leak.args([&python(), "train.py"]).current_dir(scratch.path("")));
    neighbour.kill().unwrap();
    neighbour.wait().unwrap();
    let report = run.exits(0).json();
    let free = |step: usize| number(&report["stages"][0]["steps"][step]["device_free_bytes"]);
    assert!(free(19) + 100 * MIB < free(5), "the neighbour did not grow: {report:#}");
}

/// Takes as many MiB as its second argument says through the driver, beside 64 MiB for each sample through PyTorch.
const OUTSIDE: &str = "import ctypes as c, sys, torch
w = torch.ones(4, device='cuda', requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
size = c.c_size_t(int(sys.argv[2]) << 20)
assert not c.CDLL('libcuda.so.1').cuMemAlloc_v2(c.byref(c.c_uint64()), size)
while True:
    batch = torch.empty(int(sys.argv[1]) << 26, dtype=torch.uint8, device='cuda')
    w.bfloat16().sum().backward()
    optimizer.step()
    del batch";

#[test]
#[ignore = "needs a GPU"]
fn cuda_memory_outside_the_allocator_counts_against_the_planned_gpu() {
    let _alone = claim(true);
    let scratch = Scratch::new().with("train.py", OUTSIDE);
    let sweep = |outside_mib: u64| {
        let words = format!("train.py {{batch}} {outside_mib}");
        scratch.python("--device cuda --gpu t4 --batch-sizes 128 192", &words).exits(0).json()
    };
    let (lean, heavy) = (sweep(2), sweep(4098));
    assert_eq!([column(&lean, "status"), column(&heavy, "status")], [json!(["ok", "ok"]), json!(["ok", "oom"])]);
    let context = |report: &Value| number(&trial(report, 128)["context_bytes"]);
    assert!((300 * MIB..GIB).contains(&context(&lean)), "{lean:#}");
    assert!(context(&heavy).abs_diff(context(&lean) + 4 * GIB) < 16 * MIB, "{heavy:#}");
    assert_eq!(number(&heavy["limit_bytes"]) + context(&heavy), number(&heavy["card"]["capacity_bytes"]));
    assert!(number(&trial(&heavy, 128)["host_bytes"]) > 200 * MIB, "{heavy:#}");
    assert_has(&lean["warnings"].to_string(), &["trains in bf16, which the t4 does not have"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_neighbour_that_starts_during_a_trial_is_not_taken_for_the_scripts_context() {
    // The script and the neighbour signal through a folder that the trial's writes reach.
    const NEIGHBOUR: &str = "import os, time, torch
while not os.path.exists('signals/started'): time.sleep(0.05)
kept = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')
open('signals/taken', 'w').close()
time.sleep(120)";
    const WAIT: &str = "import os, time
open('signals/started', 'w').close()
while not os.path.exists('signals/taken'): time.sleep(0.05)";
    let _alone = claim(true);
    let scratch = Scratch::new().with("train.py", &format!("{WAIT}\n{OUTSIDE}"));
    std::fs::create_dir(scratch.path("signals")).unwrap();
    let mut neighbour = Command::new(python()).args(["-c", NEIGHBOUR]).current_dir(scratch.path("")).spawn().unwrap();
    let run = scratch.python("--device cuda --timeout 90 --keep signals --batch-sizes 1", "train.py {batch} 2");
    neighbour.kill().unwrap();
    neighbour.wait().unwrap();
    let report = run.exits(0).json();
    assert_eq!([column(&report, "status"), column(&report, "context_bytes")], [json!(["ok"]), json!([null])]);

    let report = scratch.python("--device cuda --batch-sizes 1 2", "train.py {batch} 2").exits(0).json();
    for batch in [1, 2] {
        assert!((300 * MIB..GIB).contains(&number(&trial(&report, batch)["context_bytes"])), "{report:#}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_sees_the_batch_norm_that_would_refuse_the_last_batch_and_peaks_that_differ() {
    let report = on_cuda(&Scratch::new(), "--batch-sizes 5 6", &case("one_left_over"));
    assert_eq!((column(&report, "status"), &report["recommended_batch"]), (json!(["ok", "ok"]), &json!(5)));
    let report = on_cuda(&Scratch::new(), "--batch-sizes 4", &case("longest_comes_late"));
    assert_has(&report["warnings"].to_string(), &["the steps' peaks differ"]);
    assert_eq!(on_cuda(&Scratch::new(), "--batch-sizes 4", &case("update_in_parts"))["warnings"], json!([]));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_keeps_a_scripts_own_fraction_of_the_gpu_that_is_planned_for() {
    let scratch = Scratch::new();
    let words = format!("{} {{batch}}", support::scripts::case_path("own_fraction"));
    for (flags, total_of) in [("", "device"), ("--gpu a100-40gb", "card")] {
        let report = on_cuda(&scratch, &format!("--batch-sizes 8 80000 {flags}"), &words);
        assert_eq!(column(&report, "status"), json!(["ok", "oom"]));
        let share = number(&report["limit_bytes"]) as f64 / number(&report[total_of]["capacity_bytes"]) as f64;
        assert!((share - 0.25).abs() < 0.005, "{report:#}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_a_measured_step_stands_beside_an_estimated_validation() {
    let report = on_cuda(&Scratch::new(), "--batch-sizes 64 4096 --memory 1GiB", &case("late_spike"));
    let row = trial(&report, 64);
    let figures = |name: &str| [0, 1].map(|index| row["activities"][index][name].clone());
    assert_eq!([figures("name"), figures("source")], [["training", "validation"], ["measured", "estimated"]]);
    assert!(row["source"] == "measured" && row["sources"]["needed_bytes"] == "estimated", "{row:#}");
    let real = on_cuda(&Scratch::new(), "--batch-sizes 64 --steps 6", &case("late_spike"));
    let (estimated, measured) = (number(&row["allocated_bytes"]), number(&trial(&real, 64)["allocated_bytes"]));
    assert!(estimated.abs_diff(measured) < measured / 20, "{estimated} for {measured}");
    assert_eq!(trial(&report, 4096)["status"], "oom");
}
