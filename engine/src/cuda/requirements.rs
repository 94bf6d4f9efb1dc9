//! Refuses a driver, a cuDNN or a GPU that is too old, before a trial would fail on it.

use cudarc::driver::sys::{CUDA_VERSION, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use crate::driver::driver_to_install;
use crate::error::{Error, Result};

const CUDA: i32 = CUDA_VERSION as i32 / 1000;
/// CUDA 12.2, as the driver gives it.
const DRIVER_THAT_CAPS_POOLS: i32 = 12020;
const CUDNN_9: usize = 90000;

fn install_driver() -> String {
    format!("install {}", driver_to_install(Some(CUDA as u32), "a build"))
}

/// Why the driver did not start, and what to do.
pub(super) fn explain(error: DriverError) -> String {
    let advice = match error.0 {
        CUresult::CUDA_ERROR_NO_DEVICE => format!(
            "see what nvidia-smi and CUDA_VISIBLE_DEVICES show; a job or a container must ask for a GPU, and if no \
             driver is loaded, {}",
            install_driver()
        ),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            format!("take the toolkit's stubs off LD_LIBRARY_PATH, and if there is no driver, {}", install_driver())
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "libcuda.so.1 does not belong to the kernel's driver; restart the machine if that has been updated, or \
             take the other one off LD_LIBRARY_PATH"
                .into()
        }
        _ => format!("if nvidia-smi fails too, {}", install_driver()),
    };
    format!("{}; {advice}", Error::from(error))
}

/// `driver` is the latest version of CUDA that the driver runs.
pub(super) fn check(driver: i32, ordinal: usize) -> Result<()> {
    let refuse = |problem| Err(Error::Unavailable(problem));
    if driver < DRIVER_THAT_CAPS_POOLS.max(CUDA * 1000) {
        let (major, minor) = (driver / 1000, driver % 1000 / 10);
        return refuse(format!("the driver is too old: it runs CUDA {major}.{minor}; {}", install_driver()));
    }

    let device = result::device::get(ordinal as i32)?;
    // SAFETY: the driver has just given this device.
    let attribute = |name| unsafe { result::device::get_attribute(device, name) };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let architecture = 10 * major + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let oldest = env!("SWEEP_OLDEST_ARCHITECTURE");
    if oldest.parse().is_ok_and(|oldest| architecture < oldest) {
        return refuse(format!(
            "the GPU is sm_{architecture}, but these kernels are for sm_{oldest} and later; SWEEP_CUDA_ARCHITECTURES builds \
             them for any GPU from sm_75 on"
        ));
    }

    // Each CUDA has a cuDNN of its own, under the same file name.
    let (version, cuda) = (cudarc::cudnn::result::get_version(), cudarc::cudnn::result::get_cudart_version() / 1000);
    if version < CUDNN_9 || cuda != CUDA as usize {
        let major = version / if version < CUDNN_9 { 1000 } else { 10000 };
        return refuse(format!(
            "the library found is cuDNN {major} for CUDA {cuda}; install cuDNN 9 for CUDA {CUDA} (pip's \
             nvidia-cudnn-cu{CUDA}) in a folder of its own, and put its libraries first on LD_LIBRARY_PATH"
        ));
    }
    Ok(())
}
