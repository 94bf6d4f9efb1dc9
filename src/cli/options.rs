//! Checks the flags against each other and against the files that they name, before anything runs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sweep_engine::{check_inputs, check_weights};

use super::flags::{DataFlags, ModelFlags, OutputFlags, ReportFlags, SweepFlags};
use super::request::{SweepRequest, trial_timeout};
use crate::config::job::Job;
use crate::config::vary::Variant;
use crate::config::{self, Catalog, Config, OwnBatch, Request, Setting};
use crate::host::output;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::worker::Role;

/// A sweep that is ready to run.
pub(crate) struct Options {
    /// One for each variant.
    pub jobs: Vec<Job>,
    pub request: SweepRequest,
    pub timeout: Duration,
    pub warnings: Vec<Warning>,
}

impl Options {
    pub fn resolve(flags: &SweepFlags, catalog: &Catalog) -> Result<Self, Stop> {
        let SweepFlags { model, search, device, trial, report, .. } = flags;
        flags.check_written_files()?;
        let (mut jobs, mut warnings) = model.jobs(&trial.data, catalog)?;
        let mut request = SweepRequest::new(Role::Engine, &jobs[0].defaults.batch_sizes, None, search, device, report)?;
        let adds_own_batch = !request.are_batches_named && OwnBatch::among(&jobs[0].settings).is_some();
        if trial.dump.is_some() && (request.batches.count() != Some(1) || adds_own_batch) {
            return Err(Stop::Refused("--dump holds one batch size; name it, as in --batch-sizes 2".into()));
        }
        if trial.dump.is_some() && request.several_gpus.is_some() {
            return Err(Stop::Refused("--dump holds one run; give --gpu one GPU".into()));
        }
        for Job { spec, plan, .. } in &mut jobs {
            plan.steps = trial.steps;
            plan.warmup = trial.warmup;
            plan.validate = trial.validate;
            plan.gradient_buckets = request.cluster.is_distributed();
            plan.dump = path_for_worker("--dump", trial.dump.as_deref())?;
            catalog.make(spec)?.check_plan(plan)?;
        }
        let steps = trial.steps + usize::from(trial.warmup);
        if steps == 1 {
            warnings.push(Warning::OneStep);
        }
        request.device.precisions = jobs.iter().map(|job| job.plan.precision).collect();
        Ok(Self { jobs, request, timeout: trial_timeout(trial.timeout, steps), warnings })
    }
}

impl SweepFlags {
    pub fn check_written_files(&self) -> Result<(), String> {
        let written = [("--output", &self.report.output.output), ("--dump", &self.trial.dump)];
        self.report.check_baseline_is_kept(&written)?;
        check_written(&written, &self.model, &self.trial.data)?;
        match &self.trial.dump {
            Some(path) if output::is_stream(path) => Err(format!("--dump: {} is not a plain file", path.display())),
            _ => Ok(()),
        }
    }
}

impl ReportFlags {
    /// A report that replaced its own baseline would let the same growth pass the next time.
    pub(super) fn check_baseline_is_kept(&self, written: &[(&str, &Option<PathBuf>)]) -> Result<(), String> {
        let Some(baseline) = &self.baseline else { return Ok(()) };
        let is_baseline = |path: &Path| output::destination(path) == output::destination(baseline);
        match written.iter().find(|(_, path)| path.as_deref().is_some_and(is_baseline)) {
            Some((flag, _)) => {
                Err(format!("{flag} would overwrite {}, the file of --baseline; name another", baseline.display()))
            }
            None => Ok(()),
        }
    }
}

impl OutputFlags {
    /// Refuses an output that cannot be written, or that is one of the files to be read.
    pub fn check(&self, model: &ModelFlags, data: &DataFlags) -> Result<(), String> {
        check_written(&[("--output", &self.output)], model, data)
    }
}

/// Refuses a file that cannot be written, or whose writing would destroy another that the command names.
fn check_written(written: &[(&str, &Option<PathBuf>)], model: &ModelFlags, data: &DataFlags) -> Result<(), String> {
    let read = [("--config", &model.config), ("--weights", &data.weights), ("--inputs", &data.inputs)];
    for &(flag, path) in written {
        let Some(path) = path else { continue };
        output::check_writable(flag, path)?;
        let is_same = |other: &Path| output::destination(other) == output::destination(path);
        let mut others = written.iter().chain(&read).filter(|(other, _)| *other != flag);
        if let Some((other, _)) = others.find(|(_, other)| other.as_deref().is_some_and(is_same)) {
            return Err(format!("{flag} would overwrite {}, the file of {other}; name another", path.display()));
        }
    }
    Ok(())
}

impl ModelFlags {
    /// One job for each variant, and so at least one. Each plan has three steps, and only what the config asks for.
    pub fn jobs(&self, data: &DataFlags, catalog: &Catalog) -> Result<(Vec<Job>, Vec<Warning>), Stop> {
        let (mut jobs, mut warnings) = (Vec::new(), Vec::new());
        for variant in Variant::grid(&self.vary)? {
            let request = Request { vary: variant.assignments(), ..self.request() };
            let resolved = config::resolve(&request, catalog)?;
            warnings.extend(resolved.warnings.into_iter().map(Warning::Config));
            jobs.push(data.job(variant, request, resolved.config, resolved.settings, catalog)?);
        }
        Ok((jobs, warnings))
    }

    pub fn request(&self) -> Request {
        Request {
            file: self.config.clone(),
            set: self.set.clone(),
            vary: Vec::new(),
            maximized: None,
            image_size: self.image_size.as_deref().and_then(|dimensions| dimensions.try_into().ok()),
            amp: (self.amp || self.no_amp).then_some(self.amp),
            precision: self.precision,
        }
    }
}

impl DataFlags {
    fn job(
        &self,
        variant: Variant,
        request: Request,
        config: Config,
        settings: Vec<Setting>,
        catalog: &Catalog,
    ) -> Result<Job, Stop> {
        let any_workload = catalog.make(&config.spec)?;
        let parameters = any_workload.parameter_count()?;
        let mut plan = config.plan();
        plan.seed = self.seed;
        plan.weights = path_for_worker("--weights", self.weights.as_deref())?;
        plan.inputs = path_for_worker("--inputs", self.inputs.as_deref())?;
        let workload = any_workload.into_tape_workload().ok();
        if let (Some(workload), Some(path)) = (&workload, &self.weights) {
            check_weights(&**workload, path).map_err(|error| variant.qualify(format!("--weights: {error}")))?;
        }
        if let (Some(workload), Some(path)) = (&workload, &self.inputs) {
            check_inputs(&**workload, path).map_err(|error| variant.qualify(format!("--inputs: {error}")))?;
        }
        let defaults = workload.as_ref().map(|workload| workload.defaults()).unwrap_or_default();
        Ok(Job {
            variant,
            request,
            spec: config.spec,
            catalog: catalog.clone(),
            settings,
            defaults,
            plan,
            parameters,
            is_stock: workload.is_none(),
        })
    }
}

/// A path as the worker gets it: absolute, since a launcher may start it in another folder.
pub(super) fn path_for_worker(flag: &str, path: Option<&Path>) -> Result<Option<PathBuf>, String> {
    match path.map(output::destination) {
        Some(path) if path.to_str().is_none() => Err(format!("the path of {flag} must be UTF-8")),
        path => Ok(path),
    }
}
