//! CUDA's runtime, libcudart, in versions 12 and 13.
//!
//! A call that is not here reaches NVIDIA's runtime, which fails as it starts. `events.rs` then finds the call's name.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{ptr, slice};

use crate::blocks::Blocks;
use crate::ffi::{Handle, Out, SUCCESS, Status, Text, create_handle, export, new_handle, refuse, succeed};
use crate::gpu::{self, DRIVER_VERSION, GPU};
use crate::memory::{self, CURRENT_DEVICE};
use crate::{driver, events, fatbin, hook, libraries, managed, properties, queue, streams};

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const INVALID_DEVICE: Status = 101;
const NO_KERNEL_IMAGE: Status = 209;
const NOT_READY: Status = 600;
const NOT_SUPPORTED: Status = 801;

// Errors.

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(SUCCESS) };
}

fn fail(status: Status) -> Status {
    LAST_ERROR.set(status);
    status
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Status {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(status: Status) -> *const c_char {
    name_and_text(status).0.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetErrorString(status: Status) -> *const c_char {
    name_and_text(status).1.as_ptr()
}

fn name_and_text(status: Status) -> (&'static CStr, &'static CStr) {
    match status {
        SUCCESS => (c"cudaSuccess", c"no error"),
        INVALID_VALUE => (c"cudaErrorInvalidValue", c"invalid argument"),
        OUT_OF_MEMORY => (c"cudaErrorMemoryAllocation", c"out of memory"),
        INVALID_CONFIGURATION => (c"cudaErrorInvalidConfiguration", c"invalid configuration argument"),
        INVALID_DEVICE => (c"cudaErrorInvalidDevice", c"invalid device ordinal"),
        NO_KERNEL_IMAGE => (c"cudaErrorNoKernelImageForDevice", c"no kernel image is available for the device"),
        _ => (c"cudaErrorNotSupported", c"operation not supported on sweep's emulated GPU"),
    }
}

// Devices.

succeed!(cudaSetDeviceFlags cudaDeviceSetLimit cudaDeviceEnablePeerAccess);
succeed!(cudaProfilerStart cudaProfilerStop);

#[unsafe(no_mangle)]
extern "C" fn cudaDriverGetVersion(version: Out<c_int>) -> Status {
    version.set(DRIVER_VERSION)
}

#[unsafe(no_mangle)]
extern "C" fn cudaRuntimeGetVersion(version: Out<c_int>) -> Status {
    version.set(if is_cuda_13() { 13_000 } else { 12_090 })
}

fn is_cuda_13() -> bool {
    libraries::function(c"libcudart.so.13", "cudaMalloc").is_some()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: Out<c_int>) -> Status {
    count.set(gpu::count())
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(device: Out<c_int>) -> Status {
    device.set(CURRENT_DEVICE.get())
}

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(device: c_int) -> Status {
    if device != CURRENT_DEVICE.get() && !(0..gpu::count()).contains(&device) {
        return fail(INVALID_DEVICE);
    }
    CURRENT_DEVICE.set(device);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetAttribute(value: Out<c_int>, attribute: c_int) -> Status {
    value.set(GPU.attribute(attribute))
}

/// CUDA 11 gave this name to a third layout.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(result: Out<[u8; properties::CUDA_13_BYTES]>, device: c_int) -> Status {
    if !is_cuda_13() {
        crate::events::refuse_call("CUDA 11's cudaGetDeviceProperties");
        return fail(NOT_SUPPORTED);
    }
    result.set(properties::for_cuda_13(device))
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(result: Out<[u8; properties::CUDA_12_BYTES]>, device: c_int) -> Status {
    result.set(properties::for_cuda_12(device))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetPCIBusId(text: Out<c_char>, capacity: c_int, device: c_int) -> Status {
    text.set_text(&format!("0000:{device:02x}:00.0"), capacity as usize)
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceCanAccessPeer(can_access: Out<c_int>) -> Status {
    can_access.set(0)
}

/// The later parameters differ between this function and `cudaGetDriverEntryPointByVersion`.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPoint(name: Text, function: Out<usize>, _flags: u64, result: Out<c_int>) -> Status {
    result.set(SUCCESS);
    function.set(driver::function_or_refusal(&name.read()))
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPointByVersion(
    name: Text,
    function: Out<usize>,
    _version: c_uint,
    flags: u64,
    result: Out<c_int>,
) -> Status {
    cudaGetDriverEntryPoint(name, function, flags, result)
}

// Memory.

unsafe extern "C" {
    fn posix_memalign(address: &mut usize, alignment: usize, bytes: usize) -> c_int;
    fn free(address: usize);
}

/// DDP and FSDP check that memory is pinned with `Tensor.is_pinned`.
static PINNED: Blocks = Blocks::new();

succeed!(cudaMemPrefetchAsync cudaMemPrefetchAsync_v2 cudaMemAdvise cudaMemAdvise_v2 cudaStreamAttachMemAsync);
succeed!(cudaMemset cudaMemsetAsync cudaMemcpyPeer cudaMemcpyPeerAsync cudaMemcpyToSymbol cudaMemcpyToSymbolAsync);
// How much the driver's own pool reserves is not documented.
refuse!(fail(NOT_SUPPORTED); cudaMallocAsync cudaDeviceGetDefaultMemPool);

#[unsafe(no_mangle)]
pub extern "C" fn cudaMalloc(address: Out<Handle>, bytes: usize) -> Status {
    memory::allocate(bytes).map_or_else(|| fail(OUT_OF_MEMORY), |allocated| address.set(allocated))
}

#[unsafe(no_mangle)]
extern "C" fn cudaMallocManaged(address: Out<usize>, bytes: usize) -> Status {
    managed::allocate(bytes.max(1)).map_or_else(|| fail(OUT_OF_MEMORY), |allocated| address.set(allocated))
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaFree(address: Handle) -> Status {
    managed::free(address);
    memory::free(address);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaMemGetInfo(free_bytes: Out<usize>, total_bytes: Out<usize>) -> Status {
    free_bytes.set(memory::free_bytes(CURRENT_DEVICE.get()));
    total_bytes.set(GPU.total_bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetSymbolAddress(address: Out<Handle>) -> Status {
    memory::reserve_addresses(1).map_or_else(|| fail(OUT_OF_MEMORY), |reserved| address.set(reserved))
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostAlloc(address: Out<usize>, bytes: usize) -> Status {
    const HOST_PAGE_BYTES: usize = 4096;
    let mut allocated = 0;
    // SAFETY: the alignment is a power of two.
    if unsafe { posix_memalign(&mut allocated, HOST_PAGE_BYTES, bytes) } != 0 {
        events::report_lack_of_host_memory(bytes, "pinned");
        return fail(OUT_OF_MEMORY);
    }
    PINNED.add(allocated, bytes);
    address.set(allocated)
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostRegister(address: usize, bytes: usize) -> Status {
    PINNED.add(address, bytes);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostUnregister(address: usize) -> Status {
    PINNED.remove(address);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaMallocHost(address: Out<usize>, bytes: usize) -> Status {
    cudaHostAlloc(address, bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaFreeHost(address: usize) -> Status {
    PINNED.remove(address);
    // SAFETY: the caller got the address from `cudaHostAlloc`.
    unsafe { free(address) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostGetDevicePointer(on_gpu: Out<usize>, on_host: usize) -> Status {
    on_gpu.set(on_host)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudaMemcpy(target: *mut u8, source: *const u8, bytes: usize) -> Status {
    if bytes == 0 || memory::is_on_gpu(target.addr()) || managed::contains(target.addr()) {
        return SUCCESS;
    }
    // SAFETY: the caller has that many bytes at each address that is on the host.
    unsafe {
        if memory::is_on_gpu(source.addr()) {
            hook::read_back(slice::from_raw_parts_mut(target, bytes));
        } else {
            ptr::copy(source, target, bytes);
        }
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpyAsync(target: *mut u8, source: *const u8, bytes: usize) -> Status {
    // SAFETY: the two functions ask the same of their callers.
    unsafe { cudaMemcpy(target, source, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpy2DAsync(
    target: *mut u8,
    target_pitch: usize,
    source: *const u8,
    source_pitch: usize,
    row_bytes: usize,
    rows: usize,
) -> Status {
    for row in 0..rows {
        // SAFETY: the caller has that many rows at each address that is on the host.
        unsafe {
            cudaMemcpy(target.wrapping_add(row * target_pitch), source.wrapping_add(row * source_pitch), row_bytes)
        };
    }
    SUCCESS
}

/// The start of `cudaPointerAttributes`.
#[repr(C)]
struct PointerAttributes {
    memory_type: c_int,
    device: c_int,
    on_gpu: usize,
    on_host: usize,
}

#[unsafe(no_mangle)]
extern "C" fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) -> Status {
    const UNREGISTERED: c_int = 0;
    const HOST: c_int = 1;
    const DEVICE: c_int = 2;
    const MANAGED: c_int = 3;
    attributes.set(if memory::is_on_gpu(address) {
        PointerAttributes { memory_type: DEVICE, device: memory::device_of(address), on_gpu: address, on_host: 0 }
    } else if managed::contains(address) {
        PointerAttributes { memory_type: MANAGED, device: CURRENT_DEVICE.get(), on_gpu: address, on_host: address }
    } else if PINNED.contains(address) {
        PointerAttributes { memory_type: HOST, device: 0, on_gpu: address, on_host: address }
    } else {
        PointerAttributes { memory_type: UNREGISTERED, device: 0, on_gpu: 0, on_host: address }
    })
}

// Kernels. nvcc writes the calls that begin with two underscores into every program that it compiles.

const INVALID_CONFIGURATION: Status = 9;

/// The size of a grid or a block.
#[derive(Clone, Copy)]
#[repr(C)]
struct Dimensions {
    x: c_uint,
    y: c_uint,
    z: c_uint,
}

thread_local! {
    /// The grid of the launch that is being made. Its other settings decide nothing here.
    static GRID: Cell<Dimensions> = const { Cell::new(Dimensions { x: 1, y: 1, z: 1 }) };
}

succeed!(__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterVar __cudaInitModule);
succeed!(cudaFuncSetAttribute cudaFuncSetCacheConfig cudaKernelSetAttributeForDevice cudaLibraryUnload);
create_handle!(cudaLibraryLoadData cudaLibraryLoadFromFile cudaLibraryGetKernel);

/// The start of `__fatBinC_Wrapper_t`.
#[repr(C)]
struct FatBinaryWrapper {
    magic_and_version: [c_int; 2],
    fat_binary: Handle,
}

/// The handle is the fat binary's address.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: &FatBinaryWrapper) -> Handle {
    wrapper.fat_binary
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(fat_binary: Handle, kernel: usize) {
    fatbin::register(kernel, fat_binary);
}

/// The architecture of the code that the GPU would run for a kernel, or else the names of those that it has code for.
/// The hook has checked PyTorch's own.
fn architecture_of(kernel: usize) -> Result<c_int, String> {
    let images = if hook::is_pytorchs(kernel) { Vec::new() } else { fatbin::images_of(kernel) };
    if images.is_empty() {
        return Ok(hook::kernel_architecture());
    }
    let usable = images.iter().filter(|image| image.runs_on(GPU.architecture));
    usable.map(|image| image.architecture).max().ok_or_else(|| fatbin::names(&images))
}

#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(kernel: Out<usize>, function: usize) -> Status {
    kernel.set(function)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(grid: Dimensions) -> Status {
    GRID.set(grid);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration(
    grid: Out<Dimensions>,
    block: Out<Dimensions>,
    shared_bytes: Out<usize>,
    stream: Out<Handle>,
) -> Status {
    grid.set(GRID.get());
    block.set(Dimensions { x: 1, y: 1, z: 1 });
    shared_bytes.set(0);
    stream.set(0)
}

/// A grid that is too large fails as on a real GPU. For some ops that limits the batch before memory does.
#[unsafe(no_mangle)]
extern "C" fn cudaLaunchKernel(kernel: usize, grid: Dimensions) -> Status {
    if let Err(compiled_for) = architecture_of(kernel) {
        events::refuse_kernel(kernel, &compiled_for, GPU.architecture);
        return fail(NO_KERNEL_IMAGE);
    }
    hook::count_launch(kernel);
    let fits = |size: c_uint, limit: c_int| size <= GPU.attribute(limit) as c_uint;
    let (x, y, z) = (gpu::attribute::GRID_X, gpu::attribute::GRID_Y, gpu::attribute::GRID_Z);
    if fits(grid.x, x) && fits(grid.y, y) && fits(grid.z, z) { SUCCESS } else { fail(INVALID_CONFIGURATION) }
}

#[unsafe(no_mangle)]
extern "C" fn __cudaLaunchKernel(kernel: usize, grid: Dimensions) -> Status {
    cudaLaunchKernel(kernel, grid)
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchCooperativeKernel(kernel: usize, grid: Dimensions) -> Status {
    cudaLaunchKernel(kernel, grid)
}

/// A launch's configuration begins with its grid.
#[unsafe(no_mangle)]
extern "C" fn cudaLaunchKernelExC(grid: &Dimensions, kernel: usize) -> Status {
    cudaLaunchKernel(kernel, *grid)
}

/// The start of `cudaFuncAttributes`.
#[derive(Default)]
#[repr(C)]
struct KernelAttributes {
    shared_constant_and_local_bytes: [usize; 3],
    threads_per_block: c_int,
    registers: c_int,
    ptx_architecture: c_int,
    binary_architecture: c_int,
    cache_mode: c_int,
    dynamic_shared_bytes: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(attributes: Out<KernelAttributes>, kernel: usize) -> Status {
    // A kernel with no code for the GPU is refused only if it is launched.
    let architecture = architecture_of(kernel).unwrap_or_else(|_| hook::kernel_architecture());
    attributes.set(KernelAttributes {
        threads_per_block: GPU.attribute(gpu::attribute::THREADS_PER_BLOCK),
        registers: driver::REGISTERS_PER_THREAD,
        ptx_architecture: architecture,
        binary_architecture: architecture,
        ..KernelAttributes::default()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<c_int>) -> Status {
    blocks.set(driver::ACTIVE_BLOCKS)
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<c_int>) -> Status {
    blocks.set(driver::ACTIVE_BLOCKS)
}

// Streams and events. `queue.rs` says when their work is done.

create_handle!(cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority);
create_handle!(cudaEventCreate cudaEventCreateWithFlags);
succeed!(cudaStreamDestroy cudaStreamQuery);

export! {
    [cudaDeviceSynchronize cudaStreamSynchronize] () {
        queue::wait_for_all();
        SUCCESS
    }

    [cudaEventSynchronize] (event: Handle) {
        queue::wait_for(event);
        SUCCESS
    }

    [cudaEventQuery] (event: Handle) {
        if queue::is_pending_for_caller(event) { NOT_READY } else { SUCCESS }
    }

    [cudaEventDestroy] (event: Handle) {
        queue::forget(event);
        SUCCESS
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetStreamPriorityRange(lowest: Out<c_int>, highest: Out<c_int>) -> Status {
    lowest.set(0);
    highest.set(-5)
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetPriority(_stream: Handle, priority: Out<c_int>) -> Status {
    priority.set(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecord(event: Handle, stream: Handle) -> Status {
    streams::record_event(event, stream);
    queue::record(event);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecordWithFlags(event: Handle, stream: Handle) -> Status {
    cudaEventRecord(event, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamWaitEvent(stream: Handle, event: Handle) -> Status {
    streams::wait_for_event(stream, event);
    SUCCESS
}

/// Everything takes equally long, so an autotuner keeps its first candidate. It is long enough to be tried few times.
#[unsafe(no_mangle)]
extern "C" fn cudaEventElapsedTime(milliseconds: Out<f32>) -> Status {
    milliseconds.set(100.0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventElapsedTime_v2(milliseconds: Out<f32>) -> Status {
    cudaEventElapsedTime(milliseconds)
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchHostFunc(_stream: Handle, function: extern "C" fn(*mut c_void), data: *mut c_void) -> Status {
    function(data);
    SUCCESS
}

// Graphs.

create_handle!(cudaGraphInstantiate cudaGraphInstantiateWithFlags);
succeed!(cudaGraphDestroy cudaGraphExecDestroy cudaGraphUpload cudaThreadExchangeStreamCaptureMode);

#[unsafe(no_mangle)]
extern "C" fn cudaStreamBeginCapture(stream: Handle) -> Status {
    streams::begin_capture(stream);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    streams::end_capture(stream).map_or_else(|| fail(INVALID_VALUE), |captured| graph.set(captured))
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaStreamIsCapturing(stream: Handle, is_capturing: Out<c_int>) -> Status {
    is_capturing.set(streams::graph_of(stream).is_some().into())
}

/// The parameters after `graph` differ between the versions. They list the graph's nodes, and PyTorch asks for those
/// only when it frees a block during a capture with `graph_capture_record_stream_reuse` on.
#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetCaptureInfo(
    stream: Handle,
    is_capturing: Out<c_int>,
    id: Out<u64>,
    graph: Out<Handle>,
    nodes: usize,
) -> Status {
    let captured = streams::graph_of(stream);
    if captured.is_some() && nodes != 0 {
        crate::events::refuse_call("cudaStreamGetCaptureInfo for a graph's nodes");
        return fail(NOT_SUPPORTED);
    }
    id.set(captured.unwrap_or(0) as u64);
    graph.set(captured.unwrap_or(0));
    cudaStreamIsCapturing(stream, is_capturing)
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamGetCaptureInfo_v2(
    stream: Handle,
    is_capturing: Out<c_int>,
    id: Out<u64>,
    graph: Out<Handle>,
    nodes: usize,
) -> Status {
    cudaStreamGetCaptureInfo(stream, is_capturing, id, graph, nodes)
}

/// PyTorch asks only for the count, to warn of an empty graph.
#[unsafe(no_mangle)]
extern "C" fn cudaGraphGetNodes(_graph: Handle, nodes: Out<Handle>, count: Out<usize>) -> Status {
    nodes.set(new_handle());
    count.set(1)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGraphLaunch(graph: Handle) -> Status {
    hook::count_launch(graph);
    SUCCESS
}
