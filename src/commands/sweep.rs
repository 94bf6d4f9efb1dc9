//! The main job: a sweep of a built-in model, or of the user's PyTorch module.

use super::shared::run_sweep::run_sweep;
use crate::cli::{ModuleOptions, Options, SweepFlags};
use crate::config::Catalog;
use crate::runner::Subject;
use crate::trial::exit::{Exit, Stop};

pub(crate) fn run(flags: &SweepFlags, catalog: &Catalog) -> Result<Exit, Stop> {
    if flags.model.module.is_given() {
        let ModuleOptions { subjects, request, warnings } = ModuleOptions::resolve(flags)?;
        return run_sweep(&subjects, &request, warnings, &flags.report);
    }
    let Options { jobs, request, timeout, warnings } = Options::resolve(flags, catalog)?;
    let subjects: Vec<_> = jobs.into_iter().map(|job| Subject::Engine { job: Box::new(job), timeout }).collect();
    run_sweep(&subjects, &request, warnings, &flags.report)
}
