//! The estimates behind the advice for a script or a module. Each is a trial on an emulated GPU.

use sweep_engine::Precision;

use super::{Estimates, Shortfall, limit_beside};
use crate::config::module::ModuleJob;
use crate::host::gpus::{AMPERE, GpuModel};
use crate::host::interrupt::Interrupted;
use crate::host::overhead;
use crate::runner::{ModuleSubject, ScriptRunner};
use crate::trial::{Status, Trial};

pub(crate) struct ScriptEstimates<'r, 'a> {
    pub runner: &'r mut ScriptRunner<'a>,
    /// Only a module can be changed. sweep does not know a script's own flags.
    pub module: Option<&'r ModuleSubject>,
    pub limit_bytes: u64,
    /// The value of `--gpus`.
    pub gpus: usize,
}

impl Shortfall {
    /// For a script that ran out of GPU memory at this batch, or with `None` at its own.
    pub fn of_script_at(batch: Option<usize>, runner: &mut ScriptRunner) -> Result<Option<Self>, Interrupted> {
        let Some(limit_bytes) = runner.placement.limit_bytes else { return Ok(None) };
        let limit_bytes = runner.facts.own_limit.map_or(limit_bytes, |own| own.bytes.min(limit_bytes));
        let gpus = runner.placement.emulation.as_ref().map_or(1, |emulation| emulation.ranks);
        let mut estimates = ScriptEstimates { runner, module: None, limit_bytes, gpus };
        let shortfall = Self::without_remedies(batch, limit_bytes, None, &mut estimates)?;
        Ok(shortfall.needed_bytes.is_some().then_some(shortfall))
    }
}

impl Estimates for ScriptEstimates<'_, '_> {
    fn need(&mut self, batch: Option<usize>) -> Result<Option<Trial>, Interrupted> {
        if self.runner.facts.framework.as_ref().is_none_or(|framework| framework.name != "pytorch") {
            return Ok(None);
        }
        self.runner.run_on_unlimited_gpu(batch, None, None)
    }

    fn at_smaller_batch(&mut self, batch: usize) -> Result<Option<Trial>, Interrupted> {
        self.estimate(batch, None)
    }

    fn under_changes(&mut self, batch: usize) -> Result<Vec<(String, Trial)>, Interrupted> {
        let Some((module, summary)) = self.module.zip(self.runner.facts.module.as_ref()) else { return Ok(Vec::new()) };
        let half_precision = if self.architecture() >= AMPERE { Precision::Bf16 } else { Precision::F16 };
        let mut estimates = Vec::new();
        for (flags, job) in module.leaner_jobs(summary, half_precision) {
            estimates.extend(self.estimate(batch, Some(&job))?.map(|estimate| (flags, estimate)));
        }
        Ok(estimates)
    }

    fn limit_on(&self, gpu: &GpuModel, need: &Trial) -> u64 {
        // Where a command's own launcher decides the ranks, the emulated trial has taken the allowance itself.
        let beyond_context_bytes = need.context_bytes.unwrap_or(0).saturating_sub(overhead::CONTEXT_BYTES);
        let communication_bytes = if self.gpus > 1 { overhead::COMMUNICATION_BYTES } else { 0 };
        let fraction = self.runner.facts.own_limit.map_or(1.0, |limit| limit.fraction);
        limit_beside(gpu, beyond_context_bytes.max(communication_bytes)).min((fraction * gpu.total_bytes as f64) as u64)
    }

    fn runs_on(&self, gpu: &GpuModel) -> bool {
        // Before Ampere, PyTorch has neither bf16 nor FlashAttention, and may need more than it did here.
        let is_new_enough = gpu.chip.architecture >= self.architecture().min(AMPERE);
        let of_module = self.runner.settings.module.as_ref().map(|job| job.precision);
        let precision = of_module.or(self.runner.facts.precision).unwrap_or(Precision::F32);
        is_new_enough && gpu.has(precision)
    }
}

impl ScriptEstimates<'_, '_> {
    /// `None` if the trial fails even with no limit, as when a network refuses a smaller input.
    fn estimate(&mut self, batch: usize, job: Option<&ModuleJob>) -> Result<Option<Trial>, Interrupted> {
        let unlimited = self.runner.run_on_unlimited_gpu(Some(batch), job, None)?;
        let Some(unlimited) = unlimited.filter(Trial::passed) else { return Ok(None) };
        if unlimited.reserved_bytes <= Some(self.limit_bytes) {
            return Ok(Some(unlimited));
        }
        // PyTorch gives its cache back when it meets a limit, so the batch may fit all the same.
        if unlimited.allocated_bytes <= Some(self.limit_bytes) {
            let capped = self.runner.run_on_unlimited_gpu(Some(batch), job, Some(self.limit_bytes))?;
            if let Some(pass) = capped.filter(Trial::passed) {
                return Ok(Some(pass));
            }
        }
        Ok(Some(Trial { status: Status::Oom, ..unlimited }))
    }

    fn architecture(&self) -> u32 {
        let placement = self.runner.placement;
        let planned = placement.planned_gpu.as_ref().map(|gpu| gpu.chip.architecture);
        planned.or(placement.device.architecture).unwrap_or(AMPERE)
    }
}
