//! The CUDA backend: one GPU and one stream, used from one thread. Only a recorded step runs launches side by side.

mod blas;
mod dnn;
mod graph;
mod kernels;
mod pool;
mod requirements;
mod submit;
mod timing;

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use cudarc::driver::{CudaStream, DriverError, result, sys};

pub(crate) use graph::Graph;
pub(crate) use pool::Allocation;
use submit::Operand;

use crate::array::Array;
use crate::error::{Error, Result};
use crate::hardware::HardwareInfo;

/// CUDA 12.3, as the driver gives it.
const DRIVER_THAT_RECORDS_EARLY_LAUNCHES: i32 = 12030;

pub(crate) struct Gpu {
    // Dropped in this order: the libraries go before the stream that they use.
    blas: blas::Blas,
    /// cuDNN takes a while to load, and not every model convolves.
    dnn: OnceCell<dnn::Dnn>,
    kernels: kernels::Kernels,
    pool: RefCell<Option<pool::Pool>>,
    recording: RefCell<Option<graph::Recording>>,
    timing: RefCell<Option<Vec<timing::Span>>>,
    stream: Arc<CudaStream>,
    /// Runs stock candle models, on the same stream.
    #[cfg(feature = "cuda")]
    candle: candle_core::CudaDevice,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let text =
            error.error_string().map_or_else(|_| "CUDA failed".into(), |text| text.to_string_lossy().into_owned());
        match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory("CUDA is out of memory".into()),
            code => Self::Failed(format!("{text} ({code:?})")),
        }
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let unavailable =
            |cause: &dyn std::fmt::Display| Error::Unavailable(format!("cannot use cuda:{ordinal}: {cause}"));
        let mut driver = 0;
        // SAFETY: `driver` is there to be written.
        let started = unsafe { sys::cuDriverGetVersion(&mut driver) }.result().and_then(|()| result::init());
        let count = started.and_then(|()| result::device::get_count());
        let count = count.map_err(|error| unavailable(&requirements::explain(error)))?;
        if ordinal >= count as usize {
            return Err(unavailable(&format_args!("this machine shows {count} CUDA device(s), numbered from 0")));
        }
        requirements::check(driver, ordinal).map_err(|error| unavailable(&error))?;

        // candle cannot adopt a stream, so a build that has its kernels uses the one that it creates.
        #[cfg(feature = "cuda")]
        let (stream, candle) = {
            let candle = candle_core::CudaDevice::new_with_stream(ordinal);
            let candle = candle.map_err(|error| unavailable(&Error::from(error)))?;
            (candle.cuda_stream(), candle)
        };
        #[cfg(not(feature = "cuda"))]
        let stream = cudarc::driver::CudaContext::new(ordinal)
            .and_then(|context| context.new_stream())
            .map_err(|error| unavailable(&Error::from(error)))?;

        if !stream.context().has_async_alloc() {
            return Err(unavailable(&"it has no stream-ordered memory pools, which measure and cap its memory"));
        }
        // SAFETY: all work goes to this one stream, so no buffer needs an event to order its use.
        unsafe { stream.context().disable_event_tracking() };
        Ok(Self {
            blas: blas::Blas::new().map_err(|error| unavailable(&error))?,
            dnn: OnceCell::new(),
            kernels: kernels::Kernels::new(stream.context(), driver >= DRIVER_THAT_RECORDS_EARLY_LAUNCHES)?,
            pool: RefCell::new(None),
            recording: RefCell::new(None),
            timing: RefCell::new(None),
            stream,
            #[cfg(feature = "cuda")]
            candle,
        })
    }

    pub fn info(&self) -> Result<HardwareInfo> {
        let context = self.stream.context();
        let ((free, total), (major, minor)) = (context.mem_get_info()?, context.compute_capability()?);
        Ok(HardwareInfo {
            name: context.name()?,
            capacity_bytes: total as u64,
            free_bytes: free as u64,
            compute_capability: Some((major as u32, minor as u32)),
        })
    }

    #[cfg(feature = "cuda")]
    pub fn candle(&self) -> candle_core::Device {
        candle_core::Device::Cuda(self.candle.clone())
    }

    pub fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    pub fn fill_bytes(&self, array: &Array, byte: u8) -> Result<()> {
        self.submit(&[Operand::written(array)], None, |stream| {
            // SAFETY: the range is the array's own.
            Ok(unsafe { result::memset_d8_async(array.address() as u64, byte, array.bytes(), stream) }?)
        })
    }

    pub fn copy(&self, from: &Array, to: &Array) -> Result<()> {
        let bytes = from.bytes().min(to.bytes());
        self.submit(&[Operand::read(from), Operand::written(to)], None, |stream| {
            // SAFETY: both arrays hold that many bytes.
            Ok(unsafe { result::memcpy_dtod_async(to.address() as u64, from.address() as u64, bytes, stream) }?)
        })
    }

    pub fn upload(&self, words: &[u32], to: &Array) -> Result<()> {
        assert!(to.bytes() <= size_of_val(words));
        // SAFETY: both sides hold that many bytes, and the driver has staged pageable memory when it returns.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.address() as u64, words.as_ptr().cast(), to.bytes(), self.stream.cu_stream())
        };
        Ok(status.result()?)
    }

    pub fn download(&self, from: &Array, words: &mut [u32]) -> Result<()> {
        assert!(from.bytes() <= size_of_val(words));
        // SAFETY: both sides hold that many bytes, and the copy ends before `words` is given back.
        let status = unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                words.as_mut_ptr().cast(),
                from.address() as u64,
                from.bytes(),
                self.stream.cu_stream(),
            )
        };
        status.result()?;
        self.synchronize()
    }
}

/// An array's address as the libraries take it.
fn pointer(array: &Array) -> *mut std::ffi::c_void {
    std::ptr::without_provenance_mut(array.address())
}

/// The first or the last `bytes` of a workspace, if a library needs any. cuBLAS takes the one end and cuDNN the other,
/// so that their launches can overlap.
fn end_of_workspace(workspace: &Array, bytes: usize, last: bool) -> Option<Array> {
    const ALIGNMENT: usize = 256;
    let len = (bytes.next_multiple_of(ALIGNMENT) / size_of::<f32>()).min(workspace.len());
    let room_before = (workspace.len() - len) / ALIGNMENT * ALIGNMENT;
    (bytes > 0).then(|| workspace.part(if last { room_before } else { 0 }, [len]))
}

/// The largest power of two of bytes, up to 256, that divides every address.
fn common_alignment<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> usize {
    1 << arrays.into_iter().fold(256, |bits, array| bits | array.address()).trailing_zeros()
}
