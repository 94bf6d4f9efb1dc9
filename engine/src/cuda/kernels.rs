//! Finds our kernels in the fatbins that `build.rs` made, and launches them.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_void};

use cudarc::driver::{CudaContext, result, sys};

use super::{Gpu, Operand};
use crate::error::{Error, Result};
use crate::launch::{Argument, Kernel, Launch, Words};

/// The kernels of one folder.
struct Family {
    name: &'static str,
    fatbin: &'static [u8],
    /// A line for each kernel: its symbol, a space, and for each parameter `r` if it is `const` or else `w`.
    signatures: &'static str,
}

const FAMILIES: &[Family] = include!(concat!(env!("OUT_DIR"), "/families.rs"));

/// The driver copies as many words as a parameter has, so each argument is padded to the size of the largest.
const MOST_WORDS: usize = 32;

#[derive(Clone, Copy)]
struct Loaded {
    function: sys::CUfunction,
    /// See `Family::signatures`.
    signature: &'static str,
    /// How many blocks the whole GPU runs at once.
    resident_blocks: usize,
    /// Whether it was compiled with `await_inputs`, and so may be launched before the kernel ahead of it has ended.
    awaits_inputs: bool,
}

pub(super) struct Kernels {
    multiprocessors: usize,
    may_launch_early: bool,
    modules: RefCell<HashMap<&'static str, sys::CUmodule>>,
    /// By kernel, threads in a block and shared bytes.
    loaded: RefCell<HashMap<(Kernel, usize, usize), Loaded>>,
}

impl Kernels {
    pub fn new(context: &CudaContext, may_launch_early: bool) -> Result<Self> {
        let multiprocessors = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            multiprocessors: multiprocessors as usize,
            may_launch_early,
            modules: RefCell::default(),
            loaded: RefCell::default(),
        })
    }

    fn module(&self, &Family { name: family, fatbin, .. }: &Family) -> Result<sys::CUmodule> {
        if let Some(&module) = self.modules.borrow().get(family) {
            return Ok(module);
        }
        // The driver wants an aligned image, and may load a kernel from it later, on first use.
        let image = vec![0u64; fatbin.len().div_ceil(8)].leak();
        // SAFETY: `image` has room for the fatbin, which nvcc made.
        let module = unsafe {
            image.as_mut_ptr().cast::<u8>().copy_from(fatbin.as_ptr(), fatbin.len());
            result::module::load_data(image.as_ptr().cast())?
        };
        self.modules.borrow_mut().insert(family, module);
        Ok(module)
    }

    fn load(&self, kernel: Kernel, threads: usize, dynamic_shared_bytes: usize) -> Result<Loaded> {
        if let Some(&loaded) = self.loaded.borrow().get(&(kernel, threads, dynamic_shared_bytes)) {
            return Ok(loaded);
        }
        let symbol = format!("{}_{}{}", kernel.name, kernel.dtype, if kernel.aligned { "" } else { "_unaligned" });
        let (family, signature) = find(&symbol)?;
        let symbol = CString::new(symbol).expect("a kernel's name has no NUL");
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: modules are never unloaded while the context lives, so their functions stay valid.
        let (function, blocks, architecture) = unsafe {
            let function = result::module::get_function(self.module(family)?, symbol)?;
            if result::function::get_function_attribute(function, limit)? < dynamic_shared_bytes as i32 {
                result::function::set_function_attribute(function, limit, dynamic_shared_bytes as i32).map_err(
                    |_| Error::SizeLimit(format!("{} is too wide for this GPU's shared memory", kernel.name)),
                )?;
            }
            let blocks =
                result::occupancy::max_active_block_per_multiprocessor(function, threads as i32, dynamic_shared_bytes)?;
            let compiled_for = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
            (function, blocks, result::function::get_function_attribute(function, compiled_for)?)
        };
        let resident_blocks = blocks.max(1) as usize * self.multiprocessors;
        let loaded = Loaded { function, signature, resident_blocks, awaits_inputs: architecture >= 90 };
        self.loaded.borrow_mut().insert((kernel, threads, dynamic_shared_bytes), loaded);
        Ok(loaded)
    }
}

/// The family that holds a kernel, and the kernel's signature.
fn find(symbol: &str) -> Result<(&'static Family, &'static str)> {
    let in_family = |family: &'static Family| {
        let signature = family.signatures.lines().find_map(|line| line.strip_prefix(symbol)?.strip_prefix(' '))?;
        Some((family, signature))
    };
    FAMILIES.iter().find_map(in_family).ok_or_else(|| Error::Failed(format!("there is no kernel {symbol}")))
}

impl Gpu {
    pub fn launch(&self, launch: &Launch, arguments: &[&dyn Argument]) -> Result<()> {
        let Launch { kernel, grid: [mut x, y, z], block: [across, down], dynamic_shared_bytes, strides, .. } = *launch;
        let in_kernel = |error| match error {
            Error::Failed(cause) => Error::Failed(format!("{cause} on launching {}", kernel.name)),
            other => other,
        };
        let loaded = self.kernels.load(kernel, across * down, dynamic_shared_bytes).map_err(in_kernel)?;
        if strides {
            x = x.min((loaded.resident_blocks / (y * z)).max(1));
        }
        if arguments.len() != loaded.signature.len() {
            let (taken, given) = (loaded.signature.len(), arguments.len());
            return Err(Error::Failed(format!("{} takes {taken} arguments, not {given}", kernel.name)));
        }
        #[cfg(test)]
        tests::check_argument_sizes(loaded.function, arguments).map_err(in_kernel)?;
        let mut words: Vec<Words> = arguments.iter().map(|argument| argument.words()).collect();
        words.iter_mut().for_each(|words| words.resize(MOST_WORDS, 0));
        let mut pointers: Vec<_> = words.iter_mut().map(|words| words.as_mut_ptr().cast::<c_void>()).collect();
        let mut operands = Vec::new();
        for (argument, access) in arguments.iter().zip(loaded.signature.chars()) {
            operands.extend(argument.arrays().into_iter().map(|array| Operand { array, is_written: access == 'w' }));
        }
        // SAFETY: zero is a valid attribute, which the next lines then fill in.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let mut config = sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: z as u32,
            blockDimX: across as u32,
            blockDimY: down as u32,
            blockDimZ: 1,
            sharedMemBytes: dynamic_shared_bytes as u32,
            hStream: std::ptr::null_mut(),
            attrs: &mut early,
            numAttrs: (loaded.awaits_inputs && self.kernels.may_launch_early).into(),
        };
        let start = |stream| {
            config.hStream = stream;
            // SAFETY: the op passes the arguments of the kernel's signature, and arrays of the sizes that it expects.
            Ok(unsafe { sys::cuLaunchKernelEx(&config, loaded.function, pointers.as_mut_ptr(), std::ptr::null_mut()) }
                .result()?)
        };
        let submitted = if launch.runs_alone {
            self.submit_exclusive(&operands, start)
        } else {
            self.submit(&operands, None, start)
        };
        submitted.map_err(in_kernel)
    }
}
