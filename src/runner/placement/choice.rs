//! Chooses the placement and the method, from the flags and the devices that can be had.

use sweep_engine::{Hardware, POOL_STEP_BYTES, Target};

use super::{Cap, CapOrigin, DeviceRequest, GpuRoom, Method, Placement, TargetDevice, emulated};
use crate::host::device::DeviceInfo;
use crate::host::gpus::{AMPERE, GpuModel};
use crate::host::machine::{self, Gpu};
use crate::host::overhead::{self, BARE_CONTEXT_BYTES, CONTEXT_BYTES};
use crate::host::size::show;
use crate::script::Emulation;
use crate::trial::console::Console;
use crate::trial::exit::Stop;
use crate::trial::warning::Warning;
use crate::worker::{Device, Role, Supervisor};

impl Placement {
    pub fn choose(request: &DeviceRequest, console: &Console) -> Result<(Self, Method), Stop> {
        let has_gpu = machine::has_gpu();
        let wants_cuda = request.wants_cuda(has_gpu);
        let estimates_script = request.estimate && request.role == Role::Script;
        if request.planned_gpu.is_none() && !wants_cuda && !estimates_script {
            request.refuse_accidental_cpu_answer()?;
        }
        let (placement, mut method) = match &request.planned_gpu {
            Some(gpu) => for_planned_gpu(gpu, request, wants_cuda, console)?,
            None if !request.estimate => measure_on_device(request, wants_cuda, console)?,
            None if estimates_script => emulate_unnamed_gpu(request, wants_cuda, console)?,
            None if wants_cuda => (estimate_for_cuda(request, has_gpu, console)?, Method::Estimated),
            None => (estimate_for_cpu(request)?, Method::Estimated),
        };

        let flag_that_needs_limit = request.answer_asked_by.or(request.check.then_some("--check"));
        if let (Some(flag), None) = (flag_that_needs_limit, placement.limit_bytes) {
            return Err(format!("{flag} needs to know how much memory there is; add --gpu GPU or --memory SIZE").into());
        }
        if let Method::Measured(supervisor) = &mut method {
            for &precision in &request.precisions {
                supervisor.check_precision(precision, console)?;
            }
        }
        Ok((placement, method))
    }

    /// A GPU as the table describes it.
    pub fn planned(gpu: &GpuModel, request: &DeviceRequest) -> Result<Self, String> {
        Ok(Self {
            planned_gpu: Some(gpu.clone()),
            communication_bytes: request.communication_bytes(gpu.chip.architecture),
            ..Self::unshared(gpu.into(), Some(cap_of_planned_gpu(gpu, gpu.total_bytes, request)?))
        })
    }

    /// The same for a script, on the emulator.
    pub fn emulated(gpu: &GpuModel, request: &DeviceRequest) -> Result<Self, String> {
        let emulation = Some(emulated::of_model(gpu, request.gpus));
        // The emulator's context is known, so the first trial has the same limit as the later ones.
        let gpu_room = request
            .gpu_room(gpu.total_bytes, gpu.chip.architecture)?
            .map(|room| GpuRoom { context_bytes: Some(gpu.context_bytes), ..room });
        Ok(Self { emulation, gpu_room, ..Self::planned(gpu, request)? }.with_limit_of_room())
    }
}

impl Method {
    pub fn emulated(request: &DeviceRequest, console: &Console) -> Result<Self, Stop> {
        Ok(Self::Emulated(request.start_worker_on_cpu(console)?))
    }
}

fn measure_on_device(
    request: &DeviceRequest,
    wants_cuda: bool,
    console: &Console,
) -> Result<(Placement, Method), Stop> {
    let (supervisor, info) = request.start_worker(console)?;
    if wants_cuda && info.target == Target::Cpu {
        console.warn(Warning::LauncherFoundNoGpu);
    } else if request.device == Device::Auto && !wants_cuda && machine::gpu() == Gpu::OutOfReach {
        console.warn(Warning::GpuOutOfReach);
    }
    Ok((on_device(&info, request, console)?, Method::Measured(supervisor)))
}

/// `--gpu`: measures under that GPU's cap if a device that is large enough can be had, and estimates otherwise.
fn for_planned_gpu(
    gpu: &GpuModel,
    request: &DeviceRequest,
    wants_cuda: bool,
    console: &Console,
) -> Result<(Placement, Method), Stop> {
    if !request.precisions.iter().all(|&precision| gpu.has(precision)) {
        return Err(format!("--gpu: the {} has no bf16; use --precision f16", gpu.name).into());
    }
    if let (Role::Engine, Some(too_old)) = (request.role, gpu.too_old_for_engine()) {
        let advice = "name a newer GPU, or ask about a PyTorch model with --model or `sweep exec`";
        return Err(format!("--gpu: the {} {too_old}; {advice}", gpu.name).into());
    }
    let cap = cap_of_planned_gpu(gpu, gpu.total_bytes, request)?;
    let planned = Placement::planned(gpu, request)?;
    if request.estimate || !wants_cuda {
        return estimate_planned_gpu(planned, gpu, None, request, console);
    }

    let may_fall_back = request.device == Device::Auto && request.launcher.is_none();
    let (reason, worker) = match request.start_worker(console) {
        Ok((supervisor, info)) if info.target == Target::Cpu => {
            ("the worker's machine shows no GPU".into(), Some(supervisor))
        }
        Ok((supervisor, info)) if info.capacity_bytes < gpu.least_reported_bytes() => {
            (format!("the {} is the smaller GPU", info.name), Some(supervisor))
        }
        Ok((supervisor, info)) => {
            let shared = warn_if_shared(&info, console);
            // The device may be the very GPU that is planned for, and have a little less than the table says.
            let least_cap = cap_of_planned_gpu(gpu, gpu.least_reported_bytes(), request).unwrap_or(cap);
            if info.free_bytes >= least_cap.bytes {
                let total_bytes = gpu.total_bytes.min(info.capacity_bytes);
                let mut cap = cap_of_planned_gpu(gpu, total_bytes, request)?;
                if cap.bytes > info.free_bytes {
                    cap = Cap { bytes: overhead::pool_cap(info.free_bytes), origin: CapOrigin::Gpu };
                }
                let placement = Placement {
                    device: TargetDevice::from(&info),
                    cap: Some(cap),
                    limit_bytes: Some(cap.bytes),
                    gpu_room: request.gpu_room(total_bytes, gpu.chip.architecture)?,
                    shared,
                    emulation: emulated::of_real_gpu(&info, request),
                    ..planned
                };
                if let Some((here, planned)) = placement.differing_architectures()
                    && request.role == Role::Script
                {
                    console.warn(Warning::OtherArchitecture { gpu: gpu.name.clone(), here, planned });
                }
                return Ok((placement, Method::Measured(supervisor)));
            }
            (format!("only {} of the {} are free", show(info.free_bytes), info.name), Some(supervisor))
        }
        Err(Stop::Refused(problem)) if may_fall_back => (problem, None),
        Err(stop) => return Err(stop),
    };
    console.warn(Warning::EstimatedInstead { reason });
    estimate_planned_gpu(planned, gpu, worker, request, console)
}

/// A script is emulated, in `worker` if one has been started already.
fn estimate_planned_gpu(
    planned: Placement,
    gpu: &GpuModel,
    worker: Option<Supervisor>,
    request: &DeviceRequest,
    console: &Console,
) -> Result<(Placement, Method), Stop> {
    if request.role == Role::Engine {
        return Ok((planned, Method::Estimated));
    }
    let supervisor = worker.map_or_else(|| request.start_worker_on_cpu(console), Ok)?;
    Ok((Placement::emulated(gpu, request)?, Method::Emulated(supervisor)))
}

/// `--estimate` of a script without `--gpu`: emulates the GPU that is here, or else one of an assumed architecture.
fn emulate_unnamed_gpu(
    request: &DeviceRequest,
    wants_cuda: bool,
    console: &Console,
) -> Result<(Placement, Method), Stop> {
    if request.device == Device::Cpu {
        let problem =
            "--estimate: a script's estimate is for a GPU; name one with --gpu GPU, or leave --device cpu out";
        return Err(Stop::Refused(problem.into()));
    }
    let started = match wants_cuda.then(|| request.start_worker(console)) {
        Some(Ok(started)) => Some(started),
        None | Some(Err(Stop::Refused(_))) => None,
        Some(Err(stop)) => return Err(stop),
    };
    let (worker, info) = started.unzip();
    let supervisor = worker.map_or_else(|| request.start_worker_on_cpu(console), Ok)?;
    let like_real = info.as_ref().and_then(|info| emulated::of_real_gpu(info, request));

    let placement = match (info, like_real) {
        (Some(info), Some(like_real)) if request.memory_bytes.is_none() => {
            let emulation = Some(Emulation { ranks: request.gpus, ..like_real });
            Placement { emulation, ..on_device(&info, request, console)? }
        }
        // With `--memory` the estimate holds whatever the GPU has.
        (_, like_real) => {
            let is_architecture_assumed = like_real.is_none();
            let like = like_real.unwrap_or_else(|| emulated::of_model(&GpuModel::of_size(0), 1));
            let device = TargetDevice { architecture: Some(like.architecture), is_architecture_assumed, ..any_gpu() };
            let emulation =
                Some(emulated::of_unknown_size(Emulation { name: "Emulated GPU".into(), ranks: request.gpus, ..like }));
            Placement { emulation, ..Placement::unshared(device, request.cuda_cap()?) }
        }
    };
    Ok((placement, Method::Emulated(supervisor)))
}

/// What `total_bytes` of the GPU leave to the allocator, or `--memory` if that is less.
fn cap_of_planned_gpu(gpu: &GpuModel, total_bytes: u64, request: &DeviceRequest) -> Result<Cap, String> {
    let taken_bytes = gpu.context_bytes + request.communication_bytes(gpu.chip.architecture).unwrap_or(0);
    let bytes = overhead::pool_cap(total_bytes.saturating_sub(taken_bytes));
    if bytes == 0 {
        return Err(format!("--gpu: {} has no room beside the {} that CUDA takes", gpu.name, show(taken_bytes)));
    }
    let lower_cap = request.cuda_cap()?.filter(|cap| cap.bytes < bytes);
    Ok(lower_cap.unwrap_or(Cap { bytes, origin: CapOrigin::Gpu }))
}

/// With `--memory` the estimate holds for any host, however little this one has.
fn estimate_for_cpu(request: &DeviceRequest) -> Result<Placement, Stop> {
    let info = DeviceInfo::of(&Hardware::cpu(), Target::Cpu)?;
    let cap = request.cpu_cap().unwrap_or_else(|| cap_of_host(&info));
    Ok(Placement::unshared(TargetDevice::from(&info), Some(cap)))
}

/// With `--memory` the estimate holds for any GPU. Without, it is for the one here, or else has no limit.
fn estimate_for_cuda(request: &DeviceRequest, has_gpu: bool, console: &Console) -> Result<Placement, Stop> {
    if has_gpu && request.memory_bytes.is_none() {
        match request.start_worker(console) {
            Ok((_, info)) => return on_device(&info, request, console),
            Err(Stop::Refused(_)) => {}
            Err(stop) => return Err(stop),
        }
    }
    Ok(Placement::unshared(any_gpu(), request.cuda_cap()?))
}

fn any_gpu() -> TargetDevice {
    TargetDevice {
        target: Target::Cuda,
        name: "CUDA".into(),
        capacity_bytes: None,
        architecture: None,
        is_architecture_assumed: false,
    }
}

/// The whole of a real device, or what `--memory` allows of it.
fn on_device(info: &DeviceInfo, request: &DeviceRequest, console: &Console) -> Result<Placement, Stop> {
    let is_gpu = info.target == Target::Cuda;
    let (cap, usable_bytes) =
        if is_gpu { cap_and_usable_on_gpu(info, request)? } else { cap_and_usable_on_cpu(info, request) };
    if let Some(cap) = cap.filter(|cap| cap.bytes > usable_bytes) {
        console.warn(Warning::CapAboveFree { target: info.target, cap_bytes: cap.bytes, usable_bytes });
    }
    Ok(Placement {
        device: info.into(),
        planned_gpu: None,
        cap,
        limit_bytes: Some(cap.map_or(usable_bytes, |cap| cap.bytes.min(usable_bytes))),
        gpu_room: if is_gpu {
            request.gpu_room(info.free_bytes + BARE_CONTEXT_BYTES, architecture_of(info))?
        } else {
            None
        },
        own_fraction: None,
        communication_bytes: request.communication_bytes(architecture_of(info)).filter(|_| is_gpu),
        shared: is_gpu && warn_if_shared(info, console),
        emulation: emulated::of_real_gpu(info, request),
    })
}

fn architecture_of(info: &DeviceInfo) -> u32 {
    TargetDevice::from(info).architecture.unwrap_or(AMPERE)
}

fn cap_and_usable_on_gpu(info: &DeviceInfo, request: &DeviceRequest) -> Result<(Option<Cap>, u64), String> {
    let free_bytes = info.free_bytes.min(info.capacity_bytes.saturating_sub(CONTEXT_BYTES));
    let beside_communication =
        free_bytes.saturating_sub(request.communication_bytes(architecture_of(info)).unwrap_or(0));
    let usable_bytes = overhead::pool_cap(beside_communication).max(POOL_STEP_BYTES);
    let mut cap = request.cuda_cap()?;
    // Only a cap keeps the allocator out of the memory that is set aside for communication.
    if request.gpus > 1 && cap.is_none_or(|cap| cap.bytes > usable_bytes) {
        cap = Some(Cap { bytes: usable_bytes, origin: CapOrigin::Gpu });
    }
    Ok((cap, usable_bytes))
}

fn cap_and_usable_on_cpu(info: &DeviceInfo, request: &DeviceRequest) -> (Option<Cap>, u64) {
    let of_host = cap_of_host(info);
    let cap = request.cpu_cap().unwrap_or(of_host);
    let usable_bytes = if cap.bytes <= info.free_bytes { cap.bytes } else { of_host.bytes };
    (Some(cap), usable_bytes)
}

fn cap_of_host(info: &DeviceInfo) -> Cap {
    Cap { bytes: overhead::host_cap(info.free_bytes), origin: CapOrigin::Host }
}

/// Returns whether other processes hold part of the GPU.
fn warn_if_shared(info: &DeviceInfo, console: &Console) -> bool {
    let used_bytes = info.capacity_bytes.saturating_sub(info.free_bytes);
    let Some(held_bytes) = overhead::held_by_others(used_bytes) else { return false };
    console.warn(Warning::GpuInUse { held_bytes });
    true
}
