//! Where `profile`, `leak` and `compare` run their inspections: in the worker, or here on shapes alone.

use std::time::Duration;

use sweep_engine::Hardware;
use sweep_engine::inspection::Inspection;

use crate::cli::DeviceFlags;
use crate::config::job::Job;
use crate::host::interrupt::{self, Interrupted};
use crate::runner::placement::{DeviceRequest, Method, Placement};
use crate::trial::Source;
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::worker::{AnyInspection, InspectionResult, Role};

pub(crate) struct ModelInspector {
    pub placement: Placement,
    method: Method,
}

impl ModelInspector {
    pub fn open(device: &DeviceFlags, jobs: &[Job], console: &Console) -> Result<Self, Stop> {
        jobs.iter().try_for_each(|job| job.workload().map(drop))?;
        let precisions = jobs.iter().map(|job| job.plan.precision).collect();
        let device_request = DeviceRequest { precisions, ..device.device_request(Role::Engine)? };
        let (placement, method) = Placement::choose(&device_request, console)?;
        Ok(Self { placement, method })
    }

    pub fn source(&self) -> Source {
        self.method.source()
    }

    /// A measured inspection runs under the cap. An estimated one ignores the cap, and so reaches its whole peak.
    pub fn run<S: Inspection + Into<AnyInspection>>(
        &mut self,
        inspection: S,
        job: &Job,
        batch: usize,
        timeout: Duration,
        console: &Console,
    ) -> Result<InspectionResult<S::Findings>, Interrupted> {
        interrupt::check()?;
        let plan = job.plan_for(batch, self.placement.enforced_bytes());
        let Method::Measured(supervisor) = &mut self.method else {
            let shapes = Hardware::shapes_only_on(self.placement.device.target, self.placement.limiting_architecture());
            return Ok(match job.workload() {
                Ok(workload) => inspection.run(&shapes, &*workload, &plan).into(),
                Err(error) => InspectionResult::lost((&error).into(), error.to_string()),
            });
        };
        let mut found = supervisor.inspect(inspection.into(), &job.spec, plan, timeout, console)?;
        found.failure = found.failure.map(|failure| self.placement.reclassify_host_oom(failure));
        Ok(found)
    }
}
