//! Gives an emulated trial the time of its step, and finds the length of the run.

use super::SubjectRunner;
use crate::host::gpus::{self, GpuModel};
use crate::host::interrupt::Interrupted;
use crate::timing::Prices;
use crate::trial::{Job, JobPlan, Trial};

impl SubjectRunner<'_> {
    /// The GPU that is planned for, or else the one here. `None` if the trials are measured, and so have their times.
    fn timed_gpu(&self) -> Option<GpuModel> {
        let here = Some(&self.placement.device).filter(|device| !device.is_architecture_assumed);
        self.placement.planned_gpu.clone().or_else(|| gpus::find(&here?.name).ok()).filter(|_| self.is_emulated())
    }

    /// Reading a calibration takes a moment, which the first trial's imports can hide.
    pub(super) fn read_prices_meanwhile(&self) {
        if let Some(gpu) = self.timed_gpu() {
            // If no thread can be had, they are read when they are needed.
            _ = std::thread::Builder::new().spawn(move || Prices::of(&gpu).is_ok());
        }
    }

    /// Fails if the user's calibration cannot be read.
    pub fn add_times(&self, trials: &mut [Trial]) -> Result<(), String> {
        let Some(gpu) = self.timed_gpu() else { return Ok(()) };
        let Some(prices) = Prices::of(&gpu)? else { return Ok(()) };
        for trial in trials.iter_mut().filter(|trial| trial.passed()) {
            let Some(script) = &mut trial.script else { continue };
            match script.step_record.as_ref().map(|record| record.time(&prices, script.feed)) {
                Some(Ok(time)) => {
                    (trial.step_seconds, trial.step_seconds_range) = (Some(time.seconds), Some(time.range));
                    (script.step_bound, script.workers_needed) = (Some(time.bound), time.workers_needed);
                    script.times_scaled_from = prices.scaled_from().map(Into::into);
                }
                Some(Err(reason)) => script.untimed = Some(reason),
                None => {}
            }
        }
        Ok(())
    }

    /// With `is_exact`, a length that was found at another batch is not trusted, and the run is rehearsed at this one.
    pub fn job(&mut self, trial: &Trial, plan: JobPlan, is_exact: bool) -> Result<Job, Interrupted> {
        let is_in_doubt = self.rehearsals.length_for(trial.batch).is_some_and(|it| it.batch != trial.batch);
        if is_exact && is_in_doubt && plan.length.is_none() && self.values.is_none() {
            self.rehearsals.forget_scouts();
            self.unlimited(self.subject, Some(trial.batch), false)?;
        }
        let mut job = Job::of(trial, plan, self.rehearsals.length_for(trial.batch));
        job.not_timed = self.rehearsals.work_between_steps();
        Ok(job)
    }
}
