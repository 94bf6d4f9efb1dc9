//! What several commands have in common.

mod publish;
pub(crate) mod run_sweep;
mod several_gpus;
pub(crate) mod subject;
