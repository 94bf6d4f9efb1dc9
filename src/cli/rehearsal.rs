//! `--rehearse`, which `sweep exec` and `sweep profile` share.

use clap::Args;

use super::values;
use crate::script::{ProtectionChoice, ProtectionRequest};

const DEFAULT_STEPS: usize = 2000;

#[derive(Debug, Args)]
pub(crate) struct RehearsalFlag {
    /// How many steps of a script's run are gone through on an emulated GPU, skipping those that repeat [default: 2000]
    #[arg(long, value_name = "STEPS", value_parser = values::steps, conflicts_with = "steps")]
    pub rehearse: Option<usize>,
}

impl RehearsalFlag {
    /// How far the run is rehearsed, or else why it is not. `steps` is the value of `--steps`.
    pub fn steps(&self, steps: Option<usize>, protection: &ProtectionRequest) -> Result<usize, &'static str> {
        match (self.rehearse, steps) {
            (Some(steps), _) => Ok(steps),
            (None, Some(_)) => Err("--steps rehearses nothing"),
            // The real run might resume from a hollow checkpoint that the rehearsal has left.
            _ if protection.choice == ProtectionChoice::None => Err("--protection none rehearses only with --rehearse"),
            _ => Ok(DEFAULT_STEPS),
        }
    }
}
