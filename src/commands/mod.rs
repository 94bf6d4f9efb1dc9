//! One module for each thing that the command does.

pub(crate) mod completions;
pub(crate) mod exec;
pub(crate) mod gpus;
pub(crate) mod init;
pub(crate) mod print_config;
mod publish;
pub(crate) mod sweep;
