//! What several commands have in common.

pub(crate) mod inspect_model;
pub(crate) mod inspect_script;
mod publish;
pub(crate) mod run_sweep;
mod several_gpus;
pub(crate) mod subject;
