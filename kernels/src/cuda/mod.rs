//! The CUDA kernels. A [`Gpu`] method has the name and the effect of the [`crate::Cpu`] method, on device memory.
//!
//! Calls queue work on one stream and return at once; only [`Gpu::download`] and the conservative path's grouped
//! products wait for it. No kernel uses atomics, so results repeat bit for bit. The kernels are in `device/`.
//!
//! Matmuls and attention have a *fast* path, on tensor cores, and a *conservative* one, which takes any shape and
//! stands in for a fast kernel that [`Gpu::self_test`] has found wrong.

mod activation;
mod attention;
mod blas;
mod convert;
mod delta_net;
mod launch;
mod matmul;
mod memory;
mod packings;
mod routing;
mod rows;
mod self_test;
mod staging;
#[cfg(test)]
mod tests;
mod training;
mod view;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::cublas::result::CublasError;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError};

pub use launch::Cost;
pub use memory::{Buffer, Memory};
pub use routing::{Grouping, Sorted};
pub use rows::{Dropout, Norm, Rotation};
pub use self_test::{Finding, Form, Speed};
pub use view::{View, ViewMut};
pub use weights::{Matrices, Weights};

/// The kernels, on one stream of one GPU.
pub struct Gpu {
    /// None in a dry run.
    device: Option<launch::Device>,
    conservative: bool,
    /// Sends few rows to the tensor cores too, so that the self-test can check those on small shapes.
    tiles_only: bool,
    /// The fast kernels that failed the self-test.
    switched_off: BTreeSet<String>,
    costs: Mutex<BTreeMap<String, Cost>>,
    packings: Mutex<packings::Packings>,
}

impl Gpu {
    /// All memory that it is given must be used on `stream` alone. From now on the device's pool keeps freed memory.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        memory::keep_freed_memory(stream.context())?;
        Ok(Self { device: Some(launch::Device::new(stream)?), ..Self::dry_run() })
    }

    /// Counts costs and does nothing else: it needs no GPU, its buffers take no memory, and downloads are zeros.
    pub fn dry_run() -> Self {
        Self {
            device: None,
            conservative: false,
            tiles_only: false,
            switched_off: BTreeSet::new(),
            costs: Mutex::default(),
            packings: Mutex::default(),
        }
    }

    /// Takes the conservative path everywhere, or again only where it must.
    pub fn set_conservative(&mut self, conservative: bool) {
        self.conservative = conservative;
    }

    /// What has been launched since the last call, by kernel. Each wait for the device is a "download".
    pub fn take_costs(&self) -> BTreeMap<String, Cost> {
        std::mem::take(&mut lock(&self.costs))
    }

    fn trusts(&self, fast_kernel: &str) -> bool {
        !self.conservative && !self.switched_off.contains(fast_kernel)
    }
}

/// A panic leaves none of these tables half changed.
fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A failure of the driver, of cuBLAS or of the self-test.
#[derive(Debug)]
pub struct Error(String);

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self("the GPU is out of memory".into()),
            code => Self(format!("{code:?}")),
        }
    }
}

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self(format!("{:?}", error.0))
    }
}
