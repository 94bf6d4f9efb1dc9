//! The driver's public calls, libcuda: for expandable segments, and for kernels that are compiled at run time.
//!
//! The driver's statuses have the same numbers as the runtime's.

use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use crate::ffi::{Handle, Out, SUCCESS, Status, Text, create_handle, lock, new_handle, refuse, succeed};
use crate::gpu::{self, DRIVER_VERSION, GPU, attribute};
use crate::memory::{self, CURRENT_DEVICE, PAGE_BYTES};
use crate::{events, hook, libraries, runtime};

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_FOUND: Status = 500;
const NOT_SUPPORTED: Status = 801;

/// What every kernel is said to need, and how many of its blocks are said to share a multiprocessor.
pub const REGISTERS_PER_THREAD: c_int = 32;
pub const ACTIVE_BLOCKS: c_int = 2;

// Finding functions by name.

/// The newest version of a function that the emulator has.
fn function(name: &str) -> Option<usize> {
    ["_v2", ""].iter().find_map(|version| libraries::function(c"libcuda.so.1", &format!("{name}{version}")))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(name: Text, address: Out<usize>) -> Status {
    let found = function(&name.read());
    address.set(found.unwrap_or(0));
    if found.is_some() { SUCCESS } else { NOT_FOUND }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(name: Text, address: Out<usize>, _: c_int, _: u64, is_missing: Out<c_int>) -> Status {
    let status = cuGetProcAddress(name, address);
    is_missing.set((status != SUCCESS).into());
    status
}

/// PyTorch looks up many functions that it may never call, and stops if one is missing. So a function that is not
/// emulated gets one of these, which fails under the name at the same index of `REFUSED_NAMES`.
const REFUSALS: [[extern "C" fn() -> Status; 8]; 8] =
    [row::<0>(), row::<1>(), row::<2>(), row::<3>(), row::<4>(), row::<5>(), row::<6>(), row::<7>()];
static REFUSED_NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());

const fn row<const ROW: usize>() -> [extern "C" fn() -> Status; 8] {
    extern "C" fn fail<const ROW: usize, const COLUMN: usize>() -> Status {
        events::refuse_call(&lock(&REFUSED_NAMES)[ROW * 8 + COLUMN]);
        NOT_SUPPORTED
    }
    [
        fail::<ROW, 0>,
        fail::<ROW, 1>,
        fail::<ROW, 2>,
        fail::<ROW, 3>,
        fail::<ROW, 4>,
        fail::<ROW, 5>,
        fail::<ROW, 6>,
        fail::<ROW, 7>,
    ]
}

/// The result is null once all of `REFUSALS` are taken.
pub fn function_or_refusal(name: &str) -> usize {
    function(name).unwrap_or_else(|| {
        let mut names = lock(&REFUSED_NAMES);
        let index = names.iter().position(|known| known == name).unwrap_or(names.len());
        if index == names.len() {
            names.push(name.into());
        }
        REFUSALS.as_flattened().get(index).map_or(0, |&refusal| refusal as usize)
    })
}

/// Only NVIDIA's own runtime asks for the private tables, as it starts.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable() -> Status {
    events::refuse_real_runtime();
    NOT_SUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    text.set(runtime::cudaGetErrorString(status))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, text: Out<*const c_char>) -> Status {
    cuGetErrorString(status, text)
}

// The emulator logs nothing, so a callback is never called.
succeed!(cuLogsUnregisterCallback);

#[unsafe(no_mangle)]
extern "C" fn cuLogsRegisterCallback(_callback: usize, _data: usize, registration: Out<Handle>) -> Status {
    registration.set(new_handle())
}

// Devices and contexts. Each GPU has one context, which always exists.

const FIRST_CONTEXT: Handle = 1;

succeed!(cuInit cuCtxSynchronize cuCtxSetCurrent cuCtxSetLimit cuDevicePrimaryCtxRelease_v2 cuStreamSynchronize);
succeed!(cuCtxPushCurrent cuCtxPushCurrent_v2);

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    version.set(DRIVER_VERSION)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    count.set(gpu::count())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    device.set(ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<c_char>, capacity: c_int) -> Status {
    name.set_text(&GPU.name, capacity as usize)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: c_int) -> Status {
    uuid.set(gpu::uuid(device))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>) -> Status {
    bytes.set(GPU.total_bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int) -> Status {
    value.set(GPU.attribute(attribute))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(_device: c_int, flags: Out<c_int>, is_active: Out<c_int>) -> Status {
    flags.set(0);
    is_active.set(1)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Status {
    context.set(FIRST_CONTEXT + device as Handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    cuDevicePrimaryCtxRetain(context, CURRENT_DEVICE.get())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    cuCtxGetCurrent(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent(context: Out<Handle>) -> Status {
    cuCtxGetCurrent(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(_stream: Handle, context: Out<Handle>) -> Status {
    cuCtxGetCurrent(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, is_capturing: Out<c_int>) -> Status {
    runtime::cudaStreamIsCapturing(stream, is_capturing)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<c_int>) -> Status {
    device.set(CURRENT_DEVICE.get())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(limit: Out<usize>) -> Status {
    limit.set(0)
}

// Memory.

succeed!(cuMemMap cuMemUnmap cuMemSetAccess cuMemsetD8Async cuMemsetD32Async cuStreamWriteValue32_v2);
succeed!(cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2);

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<Handle>, bytes: usize) -> Status {
    memory::allocate(bytes).map_or(OUT_OF_MEMORY, |allocated| address.set(allocated))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: Handle) -> Status {
    runtime::cudaFree(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free_bytes: Out<usize>, total_bytes: Out<usize>) -> Status {
    runtime::cudaMemGetInfo(free_bytes, total_bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: Out<Handle>, bytes: usize) -> Status {
    memory::reserve_addresses(bytes).map_or(OUT_OF_MEMORY, |reserved| address.set(reserved))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: Handle) -> Status {
    runtime::cudaFree(address)
}

/// The handle of physical memory is an allocation's address.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<Handle>, bytes: usize) -> Status {
    cuMemAlloc_v2(handle, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    cuMemFree_v2(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: Out<usize>) -> Status {
    bytes.set(PAGE_BYTES)
}

/// Triton asks this of each tensor that it passes to a kernel.
#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(value: Out<usize>, attribute: c_int, address: usize) -> Status {
    const DEVICE_POINTER: c_int = 3;
    if attribute != DEVICE_POINTER {
        events::refuse_call(&format!("cuPointerGetAttribute for attribute {attribute}"));
        return NOT_SUPPORTED;
    }
    if memory::is_on_gpu(address) { value.set(address) } else { INVALID_VALUE }
}

// Kernels.

create_handle!(cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleGetFunction);
succeed!(cuModuleUnload cuFuncSetAttribute cuFuncSetCacheConfig cuTensorMapEncodeTiled cuTensorMapEncodeIm2col);
create_handle!(cuLibraryLoadData cuLibraryLoadFromFile cuLibraryGetKernel cuKernelGetFunction);
succeed!(cuLibraryUnload cuKernelSetAttribute);
// cuDNN looks these up as it starts, and would print a line for each that is missing.
refuse!(NOT_SUPPORTED; cuLinkCreate cuLinkCreate_v2 cuLinkAddData cuLinkAddData_v2 cuLinkComplete cuLinkDestroy);
refuse!(NOT_SUPPORTED; cuOccupancyMaxPotentialClusterSize);

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<c_int>, attribute: c_int) -> Status {
    const THREADS_PER_BLOCK: c_int = 0;
    const REGISTERS: c_int = 4;
    value.set(match attribute {
        THREADS_PER_BLOCK => GPU.attribute(attribute::THREADS_PER_BLOCK),
        REGISTERS => REGISTERS_PER_THREAD,
        _ => 0,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuKernelGetAttribute(value: Out<c_int>, attribute: c_int) -> Status {
    cuFuncGetAttribute(value, attribute)
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<c_int>) -> Status {
    blocks.set(ACTIVE_BLOCKS)
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveClusters(clusters: Out<c_int>) -> Status {
    clusters.set(GPU.attribute(attribute::MULTIPROCESSORS))
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(kernel: Handle) -> Status {
    hook::count_launch(kernel);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchCooperativeKernel(kernel: Handle) -> Status {
    cuLaunchKernel(kernel)
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernelEx(_configuration: usize, kernel: Handle) -> Status {
    cuLaunchKernel(kernel)
}
