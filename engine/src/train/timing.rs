//! What the kernel benchmark needs of the engine.

use super::planned::PlannedTrainer;
use super::trial::{TrialPlan, under_meter};
use crate::Precision;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::Hardware;
use crate::launch::KernelTime;
use crate::ledger::Kind;
use crate::workload::Workload;

/// Every launch of one steady step on a GPU, in order.
pub fn time_kernels(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Vec<KernelTime>> {
    let steady_step = || {
        let planned = PlannedTrainer::for_trial(hardware, workload, plan)?;
        (0..plan.steps).try_for_each(|_| planned.launch_step().map(drop))?;
        planned.trainer.device.synchronize()?;
        timed(&planned.trainer.device, || planned.launch_step().map(drop))
    };
    under_meter(hardware, plan.cap_bytes, steady_step).0
}

/// The bytes read and written in a second by the fastest of a few large copies on a GPU.
pub fn copy_bandwidth(hardware: &Hardware) -> Result<f64> {
    let device = Device::new(hardware, Precision::F32);
    let array = || device.zeros([1 << 28], Precision::F32, Kind::Scratch);
    let (from, to) = (array()?, array()?);
    let copies = timed(&device, || (0..5).try_for_each(|_| device.copy(&from, &to)))?;
    Ok(copies.iter().map(|copy| copy.bytes as f64 / copy.seconds).fold(0.0, f64::max))
}

fn timed(device: &Device, run: impl FnOnce() -> Result<()>) -> Result<Vec<KernelTime>> {
    let mut times = Vec::new();
    device.on_gpu(|gpu| {
        gpu.start_timing()?;
        let result = run();
        times = gpu.finish_timing()?;
        result
    })?;
    Ok(times)
}
