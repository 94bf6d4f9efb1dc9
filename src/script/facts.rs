//! What a sweep's trials have shown of its script, whatever their size.

use std::collections::BTreeSet;

use sweep_engine::Precision;

use super::{Framework, ModuleSummary, Protection, Run, Withheld};
use crate::trial::Guess;
use crate::trial::console::Console;
use crate::trial::warning::Warning;

#[derive(Default)]
pub(crate) struct ScriptFacts {
    pub framework: Option<Framework>,
    pub precision: Option<Precision>,
    /// The weakest that any trial ran under. A worker that is started anew chooses again.
    pub protection: Option<Protection>,
    missed_edits: bool,
    /// Those that mattered to the last trial.
    pub guesses: Vec<Guess>,
    pub withheld: BTreeSet<Withheld>,
    /// The most of any emulated trial.
    pub managed_bytes: u64,
    pub module: Option<ModuleSummary>,
}

impl ScriptFacts {
    pub fn add(&mut self, run: &Run, console: &Console) {
        let Run { hook_report, protection, .. } = run;
        self.protection = Some(self.protection.map_or(protection.in_force, |earlier| earlier.min(protection.in_force)));
        self.missed_edits |= protection.missed_edits;
        warn_of(run, console);
        for request in hook_report.withheld.iter().filter(|&request| self.withheld.insert(request.clone())) {
            console.note(&format!("withheld: {request}"));
        }
        // A search ends near its answer, so the last summary with a step describes the value that `--maximize` found.
        if let Some(summary) =
            hook_report.module.as_ref().filter(|_| hook_report.largest.is_some() || self.module.is_none())
        {
            self.module = Some(summary.clone());
        }
        if hook_report.largest.is_some() || self.framework.is_none() {
            self.framework.clone_from(&hook_report.framework);
        }
        self.managed_bytes = self.managed_bytes.max(hook_report.managed_bytes);
        self.precision = hook_report.precision.or(self.precision);
    }

    pub fn uses(&self, framework: &str) -> bool {
        self.framework.as_ref().is_some_and(|it| it.name == framework)
    }

    /// Fails if a trial had neither the overlay nor the hook, so that it saw the files of `--edit` as they are.
    pub fn check_edits_arrived(&self) -> Result<(), String> {
        if self.missed_edits {
            return Err("--edit needs the overlay or sweep's hook, and the command ran with neither; give the value \
                        in the command instead, as with {batch}"
                .into());
        }
        Ok(())
    }
}

fn warn_of(run: &Run, console: &Console) {
    let of_protection = run.protection.warnings.iter().cloned().map(Warning::Protection);
    let of_config = run.hook_report.module.iter().flat_map(|summary| summary.warnings.clone()).map(Warning::Config);
    let of_ranks = run.hook_report.stray_memory.iter().cloned().map(Warning::StrayMemory);
    let of_model = run.hook_report.has_idle_checkpointing.then_some(Warning::IdleCheckpointing);
    of_protection.chain(of_config).chain(of_ranks).chain(of_model).for_each(|warning| console.warn(warning));
}
