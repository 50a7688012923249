//! Loads NVIDIA's libraries, which the program does not link, and finds out whether a GPU can be used.
//!
//! cudarc panics on a call into a missing library, so no other code may use cudarc before these checks have passed.
#![allow(unsafe_code)]

use std::fmt;

use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::{CUresult, cuDriverGetVersion};

use super::cublas_library::CUBLAS;
use super::modules::{CAPABILITIES, TOOLKIT_MAJOR};

/// Why no GPU, or not this one, can be used.
#[derive(Debug, PartialEq, Eq)]
pub enum Unusable {
    NoDriver,
    DriverFails(CUresult),
    /// Holds the CUDA version that the driver supports: 12080 is 12.8.
    OldDriver(i32),
    NoSuchGpu {
        number: usize,
        count: usize,
    },
    OldGpu {
        name: String,
        capability: u32,
    },
    /// Holds the dynamic loader's error message.
    NoCublas(String),
}

impl From<result::DriverError> for Unusable {
    fn from(error: result::DriverError) -> Self {
        Self::DriverFails(error.0)
    }
}

/// How many GPUs the driver offers: at least one.
pub fn gpu_count() -> Result<usize, Unusable> {
    // SAFETY: loading the driver runs only its own initializers.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(Unusable::NoDriver);
    }
    result::init()?;
    match result::device::get_count()? {
        ..=0 => Err(Unusable::DriverFails(CUresult::CUDA_ERROR_NO_DEVICE)),
        count => Ok(count as usize),
    }
}

/// Checks all that this GPU needs, and returns its compute capability: 121 is 12.1.
pub fn check_gpu(number: usize) -> Result<u32, Unusable> {
    let count = gpu_count()?;
    if number >= count {
        return Err(Unusable::NoSuchGpu { number, count });
    }
    let mut version = 0;
    // SAFETY: the driver is loaded, and writes one integer.
    unsafe { cuDriverGetVersion(&mut version) }.result()?;
    if version / 1000 < TOOLKIT_MAJOR {
        return Err(Unusable::OldDriver(version));
    }
    let device = result::device::get(number as i32)?;
    // SAFETY: the driver has just returned this device.
    let attribute = |name| unsafe { result::device::get_attribute(device, name) };
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let capability = (10 * major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
    if capability < CAPABILITIES[0] {
        return Err(Unusable::OldGpu { name: result::device::get_name(device)?, capability });
    }
    CUBLAS.as_ref().map(|_| capability).map_err(|cause| Unusable::NoCublas(cause.clone()))
}

impl fmt::Display for Unusable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let release = if TOOLKIT_MAJOR == 13 { " (release 580 or later)" } else { "" };
        let driver = format!("NVIDIA's driver for CUDA {TOOLKIT_MAJOR}{release}");
        match self {
            Self::NoDriver => write!(
                out,
                "the CUDA driver, libcuda.so.1, was not found; install {driver}, or start the container with --gpus all"
            ),
            Self::DriverFails(CUresult::CUDA_ERROR_NO_DEVICE) => {
                write!(
                    out,
                    "the CUDA driver offers no GPU; see what nvidia-smi says, and whether CUDA_VISIBLE_DEVICES is set"
                )
            }
            Self::DriverFails(CUresult::CUDA_ERROR_STUB_LIBRARY) => write!(
                out,
                "libcuda.so is the toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH, and install {driver}"
            ),
            Self::DriverFails(status) => write!(
                out,
                "the CUDA driver does not start ({status:?}); see what nvidia-smi says. Restart the machine if the \
                 driver was just updated, or else install {driver}"
            ),
            Self::OldDriver(version) => {
                write!(
                    out,
                    "the driver supports only CUDA {}.{}; install {driver}",
                    version / 1000,
                    version % 1000 / 10
                )
            }
            Self::NoSuchGpu { number, count } => {
                write!(out, "there is no cuda:{number}: the driver offers {count} GPUs, numbered from 0")
            }
            Self::OldGpu { name, capability: capability @ ..80 } => write!(
                out,
                "{name} has compute capability {:.1}, and the kernels need the bf16 tensor cores of 8.0 (Ampere) or later",
                f64::from(*capability) / 10.0
            ),
            Self::OldGpu { name, capability } => write!(
                out,
                "{name} is sm_{capability}, and this build has kernels only for sm_{} and later; install a released \
                 binary, or build without CUDA_COMPUTE_CAP",
                CAPABILITIES[0]
            ),
            Self::NoCublas(cause) => write!(
                out,
                "cuBLAS cannot be loaded ({cause}); install the CUDA {TOOLKIT_MAJOR} toolkit, or only the package \
                 libcublas-{TOOLKIT_MAJOR}-0 (apt) or nvidia-cublas (pip), and put the library's folder on \
                 LD_LIBRARY_PATH"
            ),
        }
    }
}

impl std::error::Error for Unusable {}
