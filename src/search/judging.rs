//! Judges each trial in the light of the others, and shows it on the console.

use super::Driver;
use crate::host::interrupt::Interrupted;
use crate::script::delivery;
use crate::trial::{Runner, Status, Trial};

pub(super) struct JudgingRunner<'a> {
    runner: &'a mut dyn Runner,
    driver: &'a Driver<'a>,
    /// The trials of the present length, in order, as `runner` returned them.
    unjudged: Vec<Trial>,
    smallest_pass: Option<usize>,
    /// The trials of `--confirm` lie at or below a size that is known to be delivered.
    is_confirming: bool,
}

impl Runner for JudgingRunner<'_> {
    fn run(&mut self, batch: usize) -> Result<Trial, Interrupted> {
        let name = self.driver.variant.qualify(format!("batch {batch}"));
        self.driver.console.begin(name.clone());
        let trial = self.runner.run(batch)?;
        if trial.passed() && self.smallest_pass.is_none_or(|smallest| batch < smallest) {
            self.smallest_pass = Some(batch);
        }
        self.unjudged.push(trial.clone());
        let judged = self.judge(&trial);
        self.driver.console.finished(&name, &judged);
        Ok(judged)
    }

    fn add_trial(&mut self, batch: usize, trials: &mut Vec<Trial>) -> Result<(), Interrupted> {
        self.run(batch)?;
        *trials = self.unjudged.iter().map(|trial| self.judge(trial)).collect();
        Ok(())
    }

    fn set_steps(&mut self, steps: usize) -> bool {
        self.unjudged.clear();
        self.is_confirming = true;
        self.runner.set_steps(steps)
    }
}

impl<'a> JudgingRunner<'a> {
    pub fn new(runner: &'a mut dyn Runner, driver: &'a Driver<'a>) -> Self {
        Self { runner, driver, unjudged: Vec::new(), smallest_pass: None, is_confirming: false }
    }

    fn judge(&self, trial: &Trial) -> Trial {
        let mut judged = trial.clone();
        let Some(script) = &mut judged.script else { return judged };

        // An error that a lack of memory can cause is taken for that once a smaller batch has passed.
        if script.perhaps_memory && self.smallest_pass.is_some_and(|smallest| smallest < trial.batch) {
            judged.status = Status::Oom;
        }
        if !self.is_confirming {
            script.undelivered = delivery::undelivered(trial, &self.unjudged);
        }
        // In a search, a size that cannot be delivered is a limit. In a list it is only warned of.
        let limit = script.undelivered.filter(|why| why.ceiling().is_some());
        match limit {
            Some(why) if trial.passed() && self.driver.batches.is_search() => {
                let without_figures = Trial::new(trial.batch, Status::SizeLimit, trial.source);
                Trial { message: Some(why.to_string()), script: judged.script, ..without_figures }
            }
            _ => judged,
        }
    }
}
