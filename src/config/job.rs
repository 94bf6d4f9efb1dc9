//! What is trained in the trials of one variant.

use sweep_engine::description::ReportDescription;
use sweep_engine::{AnyWorkload, Defaults, TrialPlan, Workload, WorkloadSpec};

use crate::config::vary::Variant;
use crate::config::{Catalog, Config, Request, Setting, resolve};

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub variant: Variant,
    /// What the config was resolved from.
    pub request: Request,
    pub spec: WorkloadSpec,
    /// What makes a workload from `spec`.
    pub catalog: Catalog,
    /// Every resolved key under its own name, whichever alias was typed.
    pub settings: Vec<Setting>,
    pub defaults: Defaults,
    /// Everything about a trial but its batch and its cap.
    pub plan: TrialPlan,
    pub parameters: u64,
    /// Whether the model is in stock candle, and not on the tape.
    pub is_stock: bool,
}

impl Job {
    pub fn any_workload(&self) -> sweep_engine::Result<AnyWorkload> {
        self.catalog.make(&self.spec)
    }

    /// Fails for a model in stock candle.
    pub fn workload(&self) -> sweep_engine::Result<Box<dyn Workload>> {
        self.any_workload()?.into_tape_workload()
    }

    /// `None` for a workload that does not describe itself.
    pub fn report_description(&self) -> Option<ReportDescription> {
        self.catalog.description(&self.spec).map(|description| description.report)
    }

    /// The same job with another value for a key, whatever the config and the flags say of it.
    pub fn with_key(&self, key: &str, value: &str) -> Result<Self, String> {
        let request = Request { maximized: Some(format!("{key}={value}")), ..self.request.clone() };
        let resolved = resolve(&request, &self.catalog).map_err(|error| error.to_string())?;
        let Config { spec, precision, optimizer, checkpointing, ema } = resolved.config;
        let mut job = Self { request, spec, settings: resolved.settings, ..self.clone() };
        (job.plan.precision, job.plan.optimizer) = (precision, optimizer);
        (job.plan.checkpointing, job.plan.ema) = (checkpointing, ema);
        job.variant = self.variant.with(key, value);
        job.parameters = job.any_workload().and_then(|it| it.parameter_count()).map_err(|error| error.to_string())?;
        Ok(job)
    }

    pub fn plan_for(&self, batch: usize, cap_bytes: Option<u64>) -> TrialPlan {
        let mut plan = self.plan.clone();
        plan.batch = batch;
        plan.cap_bytes = cap_bytes;
        plan
    }
}
