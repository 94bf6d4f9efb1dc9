//! cuDNN's graph interface, through which PyTorch runs convolutions and attention.
//!
//! From 9.8 on, cuDNN can choose engines for a GPU that is only described to it, and tell their workspace sizes. A plan
//! is never built from them, since that compiles and loads kernels. An older cuDNN is not asked at all: it is said to
//! have one engine, which needs no workspace.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{LazyLock, Mutex};

use super::real;
use crate::ffi::{Handle, Out, SUCCESS, Status, lock, new_handle};
use crate::gpu::{DRIVER_VERSION, GPU, attribute};

// The kinds of descriptor.
const CONVOLUTION: c_int = 1;
const ENGINE: c_int = 2;
const ENGINE_CONFIG: c_int = 3;
const HEURISTIC: c_int = 4;
const PLAN: c_int = 5;
const KNOB_CHOICE: c_int = 7;
const KNOB_INFO: c_int = 8;
const OPERATION_GRAPH: c_int = 15;
const VARIANT_PACK: c_int = 16;
const DEVICE_PROPERTIES: c_int = 38;

// The names of attributes.
const HEURISTIC_RESULTS: c_int = 202;
const HEURISTIC_DEVICE: c_int = 204;
const CONFIG_ENGINE: c_int = 300;
const CONFIG_WORKSPACE_SIZE: c_int = 303;
const PLAN_CONFIG: c_int = 401;
const PLAN_WORKSPACE_SIZE: c_int = 402;
const GRAPH_ENGINE_COUNT: c_int = 802;
const ENGINE_INDEX: c_int = 1301;
const ENGINE_DEVICE: c_int = 1307;
const DEVICE_JSON: c_int = 2702;

// The types of attributes.
const TYPE_HANDLE: c_int = 0;
const TYPE_INT64: c_int = 3;
const TYPE_DESCRIPTOR: c_int = 15;
const TYPE_CHAR: c_int = 24;

const FIRST_VERSION_WITH_DESCRIBED_GPUS: usize = 90_800;

/// The descriptors that the real library does not know of. A plan has its workspace size, and the others zero.
static STUBS: Mutex<BTreeMap<Handle, i64>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Whether the graph that is being described has a convolution, and whether the last whole one has. PyTorch makes a
    /// graph's plans before it describes the next.
    static HAS_CONVOLUTION: Cell<bool> = const { Cell::new(false) };
    static IS_PLANNING_CONVOLUTION: Cell<bool> = const { Cell::new(false) };
}

/// The GPU as a descriptor of the real library's, or `None` if that is too old to take one.
static DESCRIBED_GPU: LazyLock<Option<Handle>> = LazyLock::new(|| {
    if real!(cudnnGetVersion() -> usize) < FIRST_VERSION_WITH_DESCRIBED_GPUS {
        return None;
    }
    let descriptor = create_real(DEVICE_PROPERTIES).ok();
    let is_described = |&descriptor: &Handle| {
        let json = gpu_as_json();
        let status = set_real(descriptor, DEVICE_JSON, TYPE_CHAR, json.len() as i64, json.as_ptr().cast());
        status == SUCCESS && finalize_real(descriptor) == SUCCESS
    };
    descriptor.filter(is_described).or_else(|| {
        crate::events::refuse_call("a cuDNN that does not accept the description of this GPU");
        None
    })
});

fn gpu_as_json() -> String {
    use attribute::*;
    let attributes = [
        ("multiProcessorCount", MULTIPROCESSORS),
        ("warpSize", WARP_SIZE),
        ("maxSharedMemoryPerBlock", SHARED_MEMORY_PER_BLOCK),
        ("maxSharedMemoryPerBlockOptin", SHARED_MEMORY_PER_BLOCK_OPT_IN),
        ("reservedSharedMemoryPerBlock", RESERVED_SHARED_MEMORY),
        ("maxRegistersPerSM", REGISTERS_PER_MULTIPROCESSOR),
        ("maxCtasPerSM", BLOCKS_PER_MULTIPROCESSOR),
        ("maxThreadsPerBlock", THREADS_PER_BLOCK),
        ("maxThreadsPerSM", THREADS_PER_MULTIPROCESSOR),
        ("regsPerBlock", REGISTERS_PER_BLOCK),
        ("smClockRateKHz", CLOCK_KHZ),
        ("memClockRateKHz", MEMORY_CLOCK_KHZ),
        ("memoryBusWidth", MEMORY_BUS_BITS),
        ("l2CacheSize", L2_BYTES),
        ("supportCoopLaunch", COOPERATIVE_LAUNCH),
    ];
    let mut fields = attributes.map(|(name, number)| format!("\"{name}\":{}", GPU.attribute(number))).to_vec();
    fields.extend([
        format!("\"deviceVer\":{}", GPU.architecture * 10),
        format!("\"totalGlobalMem\":{}", GPU.total_bytes),
        format!("\"maxBlockSize\":{:?}", [BLOCK_X, BLOCK_Y, BLOCK_Z].map(|number| GPU.attribute(number))),
        format!("\"maxGridSize\":{:?}", [GRID_X, GRID_Y, GRID_Z].map(|number| GPU.attribute(number))),
        r#""oversizedSharedMemoryPerBlock":0,"smCountOrigin":0"#.into(),
        format!("\"driverVer\":{DRIVER_VERSION}"),
        r#""pciDeviceId":0,"isTccDriver":0,"cudaDeviceId":0,"deviceName":"emulated""#.into(),
    ]);
    format!("{{{}}}", fields.join(","))
}

fn is_stubbed(kind: c_int) -> bool {
    match kind {
        PLAN | VARIANT_PACK => true,
        ENGINE | ENGINE_CONFIG | HEURISTIC | KNOB_CHOICE | KNOB_INFO | OPERATION_GRAPH => DESCRIBED_GPU.is_none(),
        _ => false,
    }
}

fn is_stub(descriptor: Handle) -> bool {
    lock(&STUBS).contains_key(&descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: c_int, result: Out<Handle>) -> Status {
    match kind {
        CONVOLUTION => HAS_CONVOLUTION.set(true),
        OPERATION_GRAPH => IS_PLANNING_CONVOLUTION.set(HAS_CONVOLUTION.take()),
        _ => {}
    }
    if is_stubbed(kind) {
        let stub = new_handle();
        lock(&STUBS).insert(stub, 0);
        return result.set(stub);
    }
    let descriptor = match create_real(kind) {
        Ok(descriptor) => descriptor,
        Err(status) => return status,
    };
    let device_attribute = match kind {
        HEURISTIC => Some(HEURISTIC_DEVICE),
        ENGINE => Some(ENGINE_DEVICE),
        _ => None,
    };
    if let (Some(name), Some(gpu)) = (device_attribute, *DESCRIBED_GPU) {
        set_real(descriptor, name, TYPE_DESCRIPTOR, 1, &gpu);
    }
    result.set(descriptor)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendSetAttribute(
    descriptor: Handle,
    name: c_int,
    value_type: c_int,
    count: i64,
    values: *const Handle,
) -> Status {
    if !is_stub(descriptor) {
        // The handle is the emulator's, which the real library must not be given.
        return if value_type == TYPE_HANDLE { SUCCESS } else { set_real(descriptor, name, value_type, count, values) };
    }
    if name != PLAN_CONFIG {
        return SUCCESS;
    }
    // SAFETY: this attribute's value is one descriptor.
    let config = unsafe { values.read() };
    let mut workspace_bytes = 0;
    if !is_stub(config) {
        let status = get_real(config, CONFIG_WORKSPACE_SIZE, TYPE_INT64, 1, &mut 0, &mut workspace_bytes);
        if status != SUCCESS {
            return status;
        }
    }
    lock(&STUBS).insert(descriptor, workspace_bytes);
    // Attention has no slower algorithm to fall back on, so its workspace is a request like any other.
    if IS_PLANNING_CONVOLUTION.get() {
        crate::events::report_workspace(workspace_bytes);
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendGetAttribute(
    descriptor: Handle,
    name: c_int,
    value_type: c_int,
    capacity: i64,
    count: *mut i64,
    values: *mut i64,
) -> Status {
    let stub = lock(&STUBS).get(&descriptor).copied();
    let Some(workspace_bytes) = stub else { return get_real(descriptor, name, value_type, capacity, count, values) };
    // Where the result is a descriptor, the caller has made it, and it is a stub that needs no filling in.
    let (found, number) = match name {
        PLAN_WORKSPACE_SIZE | CONFIG_WORKSPACE_SIZE => (1, Some(workspace_bytes)),
        GRAPH_ENGINE_COUNT => (1, Some(1)),
        ENGINE_INDEX => (1, Some(0)),
        HEURISTIC_RESULTS | CONFIG_ENGINE => (1, None),
        _ => (0, None),
    };
    // SAFETY: each pointer is null or has room for one number.
    unsafe {
        if let Some(count) = count.as_mut() {
            *count = found;
        }
        if let Some((value, number)) = values.as_mut().filter(|_| capacity > 0).zip(number) {
            *value = number;
        }
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendFinalize(descriptor: Handle) -> Status {
    if is_stub(descriptor) { SUCCESS } else { finalize_real(descriptor) }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendDestroyDescriptor(descriptor: Handle) -> Status {
    let stub = lock(&STUBS).remove(&descriptor);
    if stub.is_some() { SUCCESS } else { real!(cudnnBackendDestroyDescriptor(descriptor => Handle) -> Status) }
}

fn create_real(kind: c_int) -> Result<Handle, Status> {
    let mut descriptor = 0;
    let status =
        real!(cudnnBackendCreateDescriptor(kind => c_int, ptr::from_mut(&mut descriptor) => *mut Handle) -> Status);
    if status == SUCCESS { Ok(descriptor) } else { Err(status) }
}

fn set_real(descriptor: Handle, name: c_int, value_type: c_int, count: i64, values: *const Handle) -> Status {
    real!(cudnnBackendSetAttribute(
        descriptor => Handle, name => c_int, value_type => c_int, count => i64, values => *const Handle
    ) -> Status)
}

fn get_real(
    descriptor: Handle,
    name: c_int,
    value_type: c_int,
    capacity: i64,
    count: *mut i64,
    values: *mut i64,
) -> Status {
    real!(cudnnBackendGetAttribute(
        descriptor => Handle, name => c_int, value_type => c_int, capacity => i64, count => *mut i64, values => *mut i64
    ) -> Status)
}

fn finalize_real(descriptor: Handle) -> Status {
    real!(cudnnBackendFinalize(descriptor => Handle) -> Status)
}
