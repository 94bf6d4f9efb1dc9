//! Lets the emulator's library stand in for NVIDIA's driver, so that sweep believes that it has a real GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::scripts::{Scratch, cuda_python};
use crate::support::{GIB, MIB, Run, trial};

/// `sweep exec` on such a GPU. A trial is "real" unless its `LD_PRELOAD` also names sweep's own copy of the library.
pub fn exec_on_gpu(scratch: &Scratch, flags: &str, words: &str) -> Command {
    let folder = scratch.path("driver");
    if fs::create_dir(&folder).is_ok() {
        symlink(concat!(env!("OUT_DIR"), "/emulator.so"), folder.join("libcuda.so.1")).unwrap();
        for name in ["libnvidia-ml.so", "libnvidia-ml.so.1"] {
            symlink("libcuda.so.1", folder.join(name)).unwrap();
        }
    }
    let mut command = scratch.command(&format!("--device cuda {flags}"), words);
    command
        .env("SWEEP_EMULATED_GPU", format!("{},0,false,90,132,233472,52428800,NVIDIA H100 80GB HBM3", 79 * GIB))
        .env("LD_PRELOAD", folder.join("libcuda.so.1"))
        .env("LD_LIBRARY_PATH", folder)
        .env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[test]
#[ignore = "needs PyTorch for CUDA"]
fn a_real_trial_knows_what_was_free_before_it_and_so_what_it_holds_outside_the_allocator() {
    let script = "import ctypes, torch\nw = torch.ones(4, device='cuda', requires_grad=True)\n\
                  ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(256 << 20))\n\
                  optimizer = torch.optim.SGD([w], lr=0.1)\n\
                  while True:\n    w.sum().backward()\n    optimizer.step()";
    let scratch = Scratch::new().with("train.py", script);
    for flags in ["--batch-sizes 2", "--batch-sizes 2 --fresh"] {
        let report =
            Run::of(&mut exec_on_gpu(&scratch, flags, &format!("'{}' train.py", cuda_python()))).exits(0).json();
        assert_eq!(trial(&report, 2)["context_bytes"], 256 * MIB, "{flags}");
    }
}
