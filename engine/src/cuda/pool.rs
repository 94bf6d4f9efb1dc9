//! Each trial allocates from a fresh stream-ordered pool, whose size is the cap and whose counters are the meter.

use cudarc::driver::result::mem_pool;
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use cudarc::driver::{CudaSlice, DevicePtr};

use super::Gpu;
use crate::error::{Error, Result, mebibytes};
use crate::hardware::{Meters, POOL_STEP_BYTES, Peaks};
use crate::memory::Storage;

pub(crate) type Allocation = CudaSlice<u8>;

pub(super) struct Pool {
    handle: sys::CUmemoryPool,
    cap: Option<u64>,
}

impl Pool {
    fn get(&self, attribute: Attribute) -> Result<u64> {
        let mut value = 0u64;
        // SAFETY: the pool is alive, and each attribute read here has 64 bits.
        unsafe { mem_pool::get_attribute(self.handle, attribute, (&raw mut value).cast()) }?;
        Ok(value)
    }

    fn set(&self, attribute: Attribute, mut value: u64) -> Result<()> {
        // SAFETY: as for `get`.
        Ok(unsafe { mem_pool::set_attribute(self.handle, attribute, (&raw mut value).cast()) }?)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the driver keeps a destroyed pool until its last buffer is freed, and falls back to the default
        // one. These fail only in a poisoned context, which `close_pool` reports.
        unsafe {
            let _ = mem_pool::trim_to(self.handle, 0);
            let _ = mem_pool::destroy(self.handle);
        }
    }
}

impl Gpu {
    pub fn open_pool(&self, cap: Option<u64>) -> Result<()> {
        if let Some(cap @ ..POOL_STEP_BYTES) = cap {
            let (cap, step) = (mebibytes(cap), mebibytes(POOL_STEP_BYTES));
            return Err(Error::OutOfMemory(format!(
                "the cap of {cap} is below the {step} that CUDA reserves at a time"
            )));
        }
        let context = self.stream.context();
        // A pool sets aside addresses for its whole size, so a cap that the GPU cannot reach is left off.
        let cap = cap.filter(|&cap| context.total_mem().is_ok_and(|total| cap < total as u64));
        // The driver would round a cap up to a whole step, so it is rounded down first.
        let most_bytes = cap.map_or(0, |cap| cap - cap % POOL_STEP_BYTES);
        let handle = {
            // The layout of these properties differs between toolkits; all agree on the fields set here.
            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let properties = properties.as_mut_ptr();
            // SAFETY: zero is each other field's default, and a location is its type and then its ordinal.
            unsafe {
                (&raw mut (*properties).allocType).write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
                let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.ordinal() as i32];
                (&raw mut (*properties).location).cast::<[i32; 2]>().write(location);
                (&raw mut (*properties).maxSize).write(most_bytes as usize);
                mem_pool::create(properties)?
            }
        };
        let pool = Pool { handle, cap };
        // Giving memory back at each synchronisation would make every step pay for it again.
        pool.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        // SAFETY: the pool was made for this device.
        unsafe { sys::cuDeviceSetMemPool(context.cu_device(), handle) }.result()?;
        self.pool.replace(Some(pool));
        Ok(())
    }

    fn with_pool<T>(&self, read: impl FnOnce(&Pool) -> Result<T>) -> Result<T> {
        self.pool.borrow().as_ref().map_or_else(|| Err(Error::Failed("no trial is running".into())), read)
    }

    pub fn reset_peaks(&self) -> Result<()> {
        self.with_pool(|pool| {
            pool.set(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
            pool.set(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
        })
    }

    pub fn peaks(&self) -> Result<Peaks> {
        let (free, total) = self.stream.context().mem_get_info()?;
        self.with_pool(|pool| {
            let held = pool.get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
            let used = pool.get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
            // After a reset a high mark stays at zero until the next allocation, and a planned step makes none.
            Ok(Peaks {
                allocated: pool.get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(used),
                reserved: pool.get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?.max(held),
                outside_pool: ((total - free) as u64).checked_sub(held),
                now: Meters { allocated: used, reserved: held, free: Some(free as u64) },
            })
        })
    }

    /// Whether the context still works and the pool was empty.
    pub fn close_pool(&self) -> Result<bool> {
        let pool = self.pool.take();
        self.synchronize()?;
        pool.map_or(Ok(true), |pool| Ok(pool.get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)? == 0))
    }

    pub fn allocate(&self, bytes: usize) -> Result<Storage<Allocation>> {
        // SAFETY: any bytes are a valid float, and ops write a buffer before they read it.
        let attempt = || Ok(unsafe { self.stream.alloc::<u8>(bytes) }?);
        let allocation = attempt().or_else(|_: Error| {
            self.gather_free_memory()?;
            attempt()
        });
        let allocation = allocation.map_err(|error| self.name_the_cap(error))?;
        let address = allocation.device_ptr(&self.stream).0 as usize;
        Ok(Storage { _owner: allocation, address })
    }

    /// Adds the trial's cap, if it has one, to an out-of-memory error.
    fn name_the_cap(&self, error: Error) -> Error {
        let cap = self.pool.borrow().as_ref().and_then(|pool| pool.cap);
        match (error, cap) {
            (Error::OutOfMemory(cause), Some(cap)) => {
                Error::OutOfMemory(format!("{cause} under the cap of {}", mebibytes(cap)))
            }
            (error, _) => error,
        }
    }

    /// The pool can move free memory to where a new buffer needs it only once the kernels that used it have ended.
    fn gather_free_memory(&self) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the pool is alive, and this touches no buffer.
        self.with_pool(|pool| Ok(unsafe { mem_pool::trim_to(pool.handle, 0) }?))
    }
}
