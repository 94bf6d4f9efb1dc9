//! Runs trials. A [`Subject`], a batch and a limit give a [`Trial`], by the [`Method`] that was chosen for the sweep.

mod confirmation;
mod engine;
mod guesses;
mod inspection;
pub(crate) mod placement;
mod rehearsal;
mod script;
mod shortfall;
mod subject;
mod timing;

use std::path::PathBuf;

use confirmation::Confirmation;
use guesses::Guesses;
pub(crate) use inspection::Observed;
pub(crate) use placement::Method;
use placement::Placement;
pub(crate) use rehearsal::Rehearsals;
pub(crate) use shortfall::{Cause, Remedy, Shortfall};
pub(crate) use subject::Subject;

use crate::host::interrupt::Interrupted;
use crate::script::ScriptFacts;
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::{Runner, Source, Status, Trial};

/// What `--maximize` searches in place of the batch.
#[derive(Clone, Debug)]
pub(crate) struct ValueAxis {
    pub key: String,
    /// The batch size at which the values are tried.
    pub batch: usize,
    /// The value with which the subject is checked before any trial.
    pub lowest: usize,
}

/// Runs the trials of one subject on one device.
pub(crate) struct SubjectRunner<'a> {
    pub subject: &'a Subject,
    pub values: Option<ValueAxis>,
    method: &'a mut Method,
    /// Its limit follows what a script's trials show.
    pub placement: Placement,
    console: &'a Console,
    /// It is set once the trials of `--confirm` have begun.
    confirmation: Option<Confirmation>,
    /// The most samples that a script had got through when it ran out of memory.
    samples_until_failure: usize,
    /// How many samples a script is to accumulate for each update.
    accumulated_samples: Option<usize>,
    pub rehearsals: Rehearsals,
    guesses: Guesses,
    /// Whether to keep the sweep's estimates with no limit in `needs`, so that advice does not run them again.
    pub keeps_needs: bool,
    needs: Vec<(script::NeedKey, Trial)>,
    /// These two are empty for a built-in model.
    pub facts: ScriptFacts,
    pub log_folder: PathBuf,
}

impl<'a> SubjectRunner<'a> {
    /// Refuses a subject that cannot be run in this way, or on the worker's machine.
    pub fn open(
        subject: &'a Subject,
        values: Option<ValueAxis>,
        placement: &Placement,
        method: &'a mut Method,
        console: &'a Console,
    ) -> Result<Self, Stop> {
        let first = values.as_ref().map_or(Ok(subject.clone()), |axis| subject.with_value(&axis.key, axis.lowest))?;
        let (placement, facts, log_folder) = (placement.clone(), ScriptFacts::default(), PathBuf::new());
        let mut runner = Self {
            subject,
            values,
            method,
            placement,
            console,
            confirmation: None,
            samples_until_failure: 0,
            accumulated_samples: None,
            rehearsals: Rehearsals::default(),
            guesses: Guesses::default(),
            keeps_needs: false,
            needs: Vec::new(),
            facts,
            log_folder,
        };
        match &first {
            Subject::Engine { job, .. } => engine::check(job, runner.method)?,
            Subject::Script(settings) => runner.prepare_script(settings)?,
        }
        runner.read_prices_meanwhile();
        Ok(runner)
    }

    pub fn source(&self) -> Source {
        self.method.source()
    }

    pub fn is_emulated(&self) -> bool {
        matches!(self.method, Method::Emulated(_))
    }

    /// One trial under the limit.
    fn trial(&mut self, subject: &Subject, batch: usize) -> Result<Trial, Interrupted> {
        match (subject, &mut *self.method) {
            (Subject::Engine { job, timeout }, Method::Measured(supervisor)) => {
                engine::measure(job, batch, *timeout, &self.placement, supervisor, self.console)
            }
            (Subject::Engine { job, .. }, _) => {
                Ok(engine::estimate(job, batch, &self.placement)?.under(self.placement.limit_bytes.unwrap_or(u64::MAX)))
            }
            (Subject::Script(settings), _) => {
                let trial = self.at_both_ends(settings, Some(batch), |it| it.run_whole(settings, batch).map(Some))?;
                let trial = trial.expect("every trial gives a record");
                self.samples_until_failure =
                    self.samples_until_failure.max(confirmation::samples_until_failure(&trial));
                Ok(trial)
            }
        }
    }

    /// One estimate with no limit, or `None` if the subject cannot be estimated. With no `batch`, a script keeps its own.
    /// `is_swept` is false for the estimates of advice, which add nothing to the facts or the limit.
    fn unlimited(
        &mut self,
        subject: &Subject,
        batch: Option<usize>,
        is_swept: bool,
    ) -> Result<Option<Trial>, Interrupted> {
        match subject {
            Subject::Engine { job, .. } => {
                batch.filter(|_| !job.is_stock).map(|batch| engine::estimate(job, batch, &self.placement)).transpose()
            }
            Subject::Script(settings) => {
                self.at_both_ends(settings, batch, |it| it.emulate_unlimited(settings, batch, is_swept))
            }
        }
    }

    /// Calls `run` with the subject and the batch that a size of the search stands for.
    fn at_size(
        &mut self,
        size: usize,
        run: impl FnOnce(&mut Self, &Subject, usize) -> Result<Option<Trial>, Interrupted>,
    ) -> Result<Option<Trial>, Interrupted> {
        let Some(ValueAxis { key, batch, .. }) = self.values.clone() else { return run(self, self.subject, size) };
        let trial = match self.subject.with_value(&key, size) {
            Ok(subject) => run(self, &subject, batch)?,
            // A model may refuse some values, such as a width that its heads do not divide. That is a row like any error.
            Err(problem) => Some(Trial::new(batch, Status::Error, self.method.source()).failed(Status::Error, problem)),
        };
        Ok(trial.map(|trial| Trial { value: Some(size), ..trial }))
    }
}

impl Runner for SubjectRunner<'_> {
    fn run(&mut self, size: usize) -> Result<Trial, Interrupted> {
        let trial = self.at_size(size, |runner, subject, batch| runner.trial(subject, batch).map(Some))?;
        Ok(trial.expect("every trial gives a record"))
    }

    fn estimate(&mut self, size: usize) -> Result<Option<Trial>, Interrupted> {
        // An emulated trial that must import its packages takes about as long as a real one.
        let imports =
            self.subject.script().is_some_and(|it| it.fresh || (self.values.is_some() && it.module.is_none()));
        if imports && !self.is_emulated() {
            return Ok(None);
        }
        self.at_size(size, |runner, subject, batch| runner.unlimited(subject, Some(batch), true))
    }

    fn limit_bytes(&self) -> Option<u64> {
        self.placement.limit_bytes
    }

    fn set_steps(&mut self, steps: usize) -> bool {
        self.confirmation = self.facts.framework.as_ref().map(|_| Confirmation { steps });
        self.confirmation.is_some()
    }

    fn accumulate_to(&mut self, samples: Option<usize>) {
        self.accumulated_samples = samples;
    }

    fn name_of(&self, size: usize) -> String {
        let variant = self.subject.variant();
        match &self.values {
            Some(ValueAxis { key, batch, .. }) => {
                variant.with(key, &size.to_string()).qualify(format!("batch {batch}"))
            }
            None => variant.qualify(format!("batch {size}")),
        }
    }
}
