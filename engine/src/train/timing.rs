//! The launches of a step, and their times on a GPU.

use serde::{Deserialize, Serialize};

use super::planned::PlannedTrainer;
use super::trainer::Trainer;
use super::trial::{TrialPlan, under_meter};
use crate::Precision;
use crate::device::Device;
use crate::error::Result;
use crate::hardware::{Hardware, Target};
use crate::launch::LaunchWork;
use crate::ledger::Kind;
use crate::workload::Workload;

/// The floats of an array that takes the GPU far longer to fill than the host takes to ask for it.
const LARGE_ARRAY: usize = 1 << 28;
/// So many fills come before a timed step, so that its launches queue up and the host's time stays out of theirs.
const HEAD_START_FILLS: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelTime {
    #[serde(flatten)]
    pub work: LaunchWork,
    pub nanoseconds: u64,
}

/// What a step would launch on a GPU, in order. It needs none.
pub fn launches_of_step(workload: &dyn Workload, plan: &TrialPlan) -> Result<Vec<LaunchWork>> {
    let device = Device::new(&Hardware::shapes_only_on(Target::Cuda, None), plan.precision);
    let trainer = Trainer::on(device, workload, plan)?;
    let launches = trainer.device.launches_of(|| trainer.launch_step().map(drop));
    trainer.drop_leftovers();
    launches
}

/// Every launch of one steady step on a GPU, in order.
pub fn time_kernels(hardware: &Hardware, workload: &dyn Workload, plan: &TrialPlan) -> Result<Vec<KernelTime>> {
    let steady_step = || {
        let planned = PlannedTrainer::for_trial(hardware, workload, plan)?;
        (0..plan.steps).try_for_each(|_| planned.launch_step().map(drop))?;
        let device = &planned.trainer.device;
        let large = device.empty([LARGE_ARRAY], Precision::F32, Kind::Scratch)?;
        (0..HEAD_START_FILLS).try_for_each(|_| device.fill_bytes(&large, 0))?;
        timed(device, || planned.launch_step().map(drop))
    };
    under_meter(hardware, plan.cap_bytes, steady_step).0
}

/// The bytes read and written in a second by the fastest of a few large copies on a GPU.
pub fn copy_bandwidth(hardware: &Hardware) -> Result<f64> {
    let device = Device::new(hardware, Precision::F32);
    let array = || device.zeros([LARGE_ARRAY], Precision::F32, Kind::Scratch);
    let (from, to) = (array()?, array()?);
    let copies = timed(&device, || (0..5).try_for_each(|_| device.copy(&from, &to)))?;
    Ok(copies.iter().map(|copy| 1e9 * copy.work.bytes as f64 / copy.nanoseconds as f64).fold(0.0, f64::max))
}

fn timed(device: &Device, run: impl FnOnce() -> Result<()>) -> Result<Vec<KernelTime>> {
    let mut times = Vec::new();
    device.on_gpu(|gpu| {
        gpu.start_timing()?;
        let (launches, seconds) = (device.launches_of(run), gpu.finish_timing()?);
        let timed = |(work, seconds): (_, f64)| KernelTime { work, nanoseconds: (1e9 * seconds).round() as u64 };
        times = launches?.into_iter().zip(seconds).map(timed).collect();
        Ok(())
    })?;
    Ok(times)
}
