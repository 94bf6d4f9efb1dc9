//! Lets the emulator's library stand in for NVIDIA's driver, so that sweep believes that it has a real GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::GIB;
use crate::support::scripts::Scratch;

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
