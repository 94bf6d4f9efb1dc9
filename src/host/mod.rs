//! The machine that sweep runs on: its GPUs, signals and files. These modules depend on no other folder of `src`.

pub(crate) mod available;
pub(crate) mod device;
pub(crate) mod gpus;
pub(crate) mod interrupt;
pub(crate) mod machine;
pub(crate) mod output;
pub(crate) mod overhead;
pub(crate) mod process_memory;
pub(crate) mod size;
pub(crate) mod slurm;
pub(crate) mod threads;
