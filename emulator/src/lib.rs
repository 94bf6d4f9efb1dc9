//! Answers the CUDA calls of an ordinary PyTorch, for a GPU that is not there.
//!
//! sweep preloads this library, so its functions take the place of NVIDIA's. An allocation gets an address with nothing
//! behind it, and a launch does nothing. Everything above is real, PyTorch's caching allocator included.
//!
//! Each of `runtime`, `driver`, `cublas`, `cudnn`, `cufft`, `cusolver`, `cusparse`, `nvml` and `nccl` answers for the
//! library of that name. They follow three rules:
//!
//! - Only documented entry points are answered. The driver's private tables are never imitated.
//! - A call may succeed without doing anything only if all its results would lie in the GPU's memory.
//! - Any other call that is not emulated fails, and tells sweep its name.

#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(non_snake_case, reason = "the functions have NVIDIA's names")]

mod blocks;
mod cublas;
mod cudnn;
mod cufft;
mod cusolver;
mod cusparse;
mod driver;
mod events;
mod fatbin;
mod ffi;
mod gpu;
mod hook;
mod libraries;
mod managed;
mod memory;
mod nccl;
mod nvml;
mod properties;
mod queue;
mod runtime;
mod streams;
mod types;
