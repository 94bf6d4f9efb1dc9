//! `sweep exec`: a sweep of the user's own command.

use super::shared::run_sweep::run_sweep;
use crate::cli::{ExecFlags, SweepRequest};
use crate::config::vary::Variant;
use crate::trial::exit::{Exit, Stop};
use crate::trial::warning::Warning;

pub(crate) fn run(flags: &ExecFlags) -> Result<Exit, Stop> {
    let request = SweepRequest::of_script(flags)?;
    let variants = Variant::grid(&flags.vary)?;
    let subjects = variants.iter().map(|variant| flags.subject(variant)).collect::<Result<Vec<_>, _>>()?;
    let warnings = if flags.steps == Some(1) { vec![Warning::OneStep] } else { Vec::new() };
    run_sweep(&subjects, &request, warnings, &flags.report)
}
