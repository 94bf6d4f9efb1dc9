//! The estimates behind the advice for a built-in model.

use sweep_engine::{Optimizer, Precision, Target};

use super::{Estimates, limit_beside};
use crate::config::job::Job;
use crate::host::gpus::GpuModel;
use crate::host::interrupt::Interrupted;
use crate::host::overhead;
use crate::runner::EstimatedRunner;
use crate::trial::{Runner, Trial};

const SEQUENCE_LENGTH_KEY: &str = "model.length";

impl Estimates for EstimatedRunner<'_> {
    fn need(&mut self, batch: Option<usize>) -> Result<Option<Trial>, Interrupted> {
        batch.map(|batch| self.run(batch)).transpose()
    }

    fn at_smaller_batch(&mut self, batch: usize) -> Result<Option<Trial>, Interrupted> {
        self.run(batch).map(Some)
    }

    fn under_changes(&mut self, batch: usize) -> Result<Vec<(String, Trial)>, Interrupted> {
        let estimate = |(flags, job)| Ok((flags, EstimatedRunner { job: &job, ..*self }.run(batch)?));
        leaner_jobs(self.job).into_iter().map(estimate).collect()
    }

    fn limit_on(&self, gpu: &GpuModel, _need: &Trial) -> u64 {
        limit_beside(gpu, if self.job.plan.gradient_buckets { overhead::COMMUNICATION_BYTES } else { 0 })
    }

    fn runs_on(&self, gpu: &GpuModel) -> bool {
        self.target == Target::Cuda && gpu.has(self.job.plan.precision) && gpu.too_old_for_engine().is_none()
    }
}

/// Copies of the job with one change each, and the flags that make the change.
fn leaner_jobs(job: &Job) -> Vec<(String, Job)> {
    let with = |flags: &str, change: &dyn Fn(&mut Job)| {
        let mut job = job.clone();
        change(&mut job);
        (flags.to_owned(), job)
    };
    let mut jobs = Vec::new();
    if job.plan.precision == Precision::F32 {
        jobs.push(with("--precision f16", &|job| job.plan.precision = Precision::F16));
    }
    jobs.push(with("--set train.checkpointing=true", &|job| job.plan.checkpointing = true));
    if let Some(image_size) = job.report_description().and_then(|description| description.image_size) {
        let [height, width] = image_size.map(|dimension| dimension.div_ceil(2));
        let smaller = job.with_image_size([height, width]);
        jobs.extend(smaller.map(|job| (format!("--image-size {height} {width}"), job)));
    }
    if let Some(setting) = job.settings.iter().find(|setting| setting.key == SEQUENCE_LENGTH_KEY)
        && let Some(length) = setting.value.as_u64().map(|length| length.div_ceil(2) as usize)
    {
        let shorter = job.with_value(setting.key, length).ok();
        jobs.extend(shorter.map(|job| (format!("--set {}={length}", setting.key), job)));
    }
    jobs.push(with("--set train.ema=false", &|job| job.plan.ema = false));
    if !matches!(job.plan.optimizer, Optimizer::Sgd { .. }) {
        let sgd = Optimizer::Sgd { lr: 1e-3, momentum: 0.0, nesterov: false, weight_decay: 0.0 };
        jobs.push(with("--set optimizer.name=sgd", &|job| job.plan.optimizer = sgd));
    }
    jobs
}
