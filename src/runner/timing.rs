//! Gives an estimated trial the time of its step, and finds the time of the run.

use sweep_engine::Target;

use super::{Subject, SubjectRunner, engine};
use crate::host::gpus::{self, GpuModel};
use crate::host::interrupt::Interrupted;
use crate::timing::Prices;
use crate::trial::{Job, JobPlan, Source, Trial};

impl SubjectRunner<'_> {
    /// The GPU that is planned for, or else the one here.
    fn timed_gpu(&self) -> Option<GpuModel> {
        let here = Some(&self.placement.device).filter(|it| it.target == Target::Cuda && !it.is_architecture_assumed);
        self.placement.planned_gpu.clone().or_else(|| gpus::find(&here?.name).ok())
    }

    /// `None` for a GPU of which too little is known. Fails if the user's calibration cannot be read.
    fn prices(&self) -> Result<Option<Prices>, String> {
        self.timed_gpu().map_or(Ok(None), |gpu| prices_for(self.subject.script().is_some(), &gpu))
    }

    /// Reading the samples takes a moment, which the first trials can hide.
    pub(super) fn read_prices_meanwhile(&self) {
        let is_script = self.subject.script().is_some();
        if let Some(gpu) = self.timed_gpu().filter(|_| self.source() == Source::Estimated) {
            // If no thread can be had, they are read when they are needed.
            _ = std::thread::Builder::new().spawn(move || prices_for(is_script, &gpu).is_ok());
        }
    }

    /// For the sweep's own trials. Fails if the user's calibration cannot be read.
    pub fn add_times(&self, trials: &mut [Trial]) -> Result<(), String> {
        for trial in trials.iter_mut().filter(|trial| trial.passed() && self.source() == Source::Estimated) {
            match self.values.as_ref().zip(trial.value) {
                Some((axis, value)) => self.add_time(&self.subject.with_value(&axis.key, value)?, trial)?,
                None => self.add_time(self.subject, trial)?,
            }
        }
        Ok(())
    }

    pub(super) fn add_time(&self, subject: &Subject, trial: &mut Trial) -> Result<(), String> {
        let Some(prices) = self.prices()? else { return Ok(()) };
        let time = match (subject.job(), &trial.script) {
            (Some(job), _) => engine::launches(job, trial.batch).map(|launches| prices.time_of_launches(&launches)),
            (_, script) => script.as_ref().and_then(|it| Some(it.step_record.as_ref()?.time(&prices, it.feed))),
        };
        if let Some(time) = time {
            (trial.step_seconds, trial.step_seconds_range) = (Some(time.seconds), Some(time.range));
            (trial.step_bound, trial.times_scaled_from) = (Some(time.bound), prices.scaled_from().map(Into::into));
            trial.script.iter_mut().for_each(|script| script.workers_needed = time.workers_needed);
        }
        Ok(())
    }

    /// The run is rehearsed at the trial's batch if it does more than train, or with `is_exact` if it has a length.
    pub fn job(&mut self, trial: &Trial, plan: JobPlan, is_exact: bool) -> Result<Job, Interrupted> {
        if let Some(run) = self.rehearsals.run_near(trial.batch).filter(|run| run.trial.batch != trial.batch) {
            let has_time = trial.step_seconds.is_some() && (plan.length.is_some() || run.length.is_some());
            let is_in_doubt = is_exact && plan.length.is_none() && run.length.is_some();
            if self.values.is_none() && (is_in_doubt || (has_time && !run.later_work.is_empty())) {
                self.scout_at(trial.batch)?;
            }
        }
        let run = self.rehearsals.run_near(trial.batch);
        let mut job = Job::of(trial, plan, run.as_ref().and_then(|run| run.length));
        if let Some(run) = run.filter(|run| !run.later_work.is_empty()) {
            let is_like_trial = run.trial.batch == trial.batch && self.values.is_none();
            let prices = self.prices().ok().flatten().filter(|_| is_like_trial);
            job.add_later_work(&run.later_work, &run.trial, run.length.map(|length| length.steps), prices.as_ref());
        }
        Ok(job)
    }
}

fn prices_for(is_script: bool, gpu: &GpuModel) -> Result<Option<Prices>, String> {
    if is_script { Prices::of(gpu) } else { Ok(Prices::of_launches(gpu)) }
}
