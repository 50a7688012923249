//! The CUDA kernels. Each method of [`Gpu`] does on device memory what the [`crate::Cpu`] method of that name does.
//!
//! Calls queue work on one stream and return at once; only [`Gpu::download`], [`Gpu::select_keys`] and the conservative
//! path's grouped products wait for the GPU.
//! No kernel uses atomics, so results repeat bit for bit. The kernels are in `device/`.
//!
//! Matmuls, LoRA and attention have a *fast* path, on tensor cores, and a *conservative* one, which takes any shape and
//! replaces a fast kernel that [`Gpu::self_test`] has found wrong.

mod activation;
mod allocation;
pub(crate) mod attention;
mod blas;
mod conservative;
mod context;
mod convert;
mod cublas_library;
mod delta_net;
mod driver;
mod epilogue;
mod error;
mod fused;
mod heads;
mod indexer;
mod launch;
mod lora;
pub(crate) mod matmul;
mod memory;
mod modules;
mod packings;
mod profile;
mod routing;
mod rows;
mod staging;
mod streams;
mod training;
mod view;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use context::{Options, SYNC_VARIABLE};
pub use driver::{Unusable, check_gpu, gpu_count};
pub use error::{Error, Result};
pub use heads::{HeadsBackward, HeadsForward};
pub use lora::{Addends, LoraDown, LoraOuter, Masked, Update};
pub use matmul::Part;
pub use memory::{Buffer, Memory};
pub use profile::KernelTime;
pub use routing::{Grouping, Router, Sorted};
pub use rows::{Dropout, Norm};
pub use training::Parameter;
pub use view::{View, ViewMut};
pub use weights::{Matrices, Weights};

pub use crate::{Cost, TestResult};

/// The environment variable that forces the conservative path.
pub const CONSERVATIVE_VARIABLE: &str = "VLFT_CONSERVATIVE";

/// How much of [`Gpu::self_test`] to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Compares each kernel with its reference, on small shapes. Its results must also repeat bit for bit.
    Short,
    /// Also times each kernel on a 30B model's shapes, where it must again agree with the CPU.
    Long,
    /// The long form on tiny shapes, for a simulated GPU. Its speeds mean nothing.
    LongButSmall,
}

/// The kernels, on one stream of one GPU.
pub struct Gpu {
    /// None in a dry run.
    device: Option<context::Device>,
    paths: Mutex<Paths>,
    pub(crate) costs: Mutex<BTreeMap<String, Cost>>,
    packings: Mutex<packings::Packings>,
    /// For buffers that have no memory.
    next_address: AtomicU64,
}

/// Which of the fast kernels may run.
#[derive(Default)]
pub(crate) struct Paths {
    pub(crate) conservative: bool,
    /// Bypasses the few-rows kernels, so that the self-test can reach the tensor-core kernels with small shapes.
    pub(crate) tiles_only: bool,
    /// The fast kernels that failed the self-test.
    pub(crate) switched_off: BTreeSet<String>,
}

impl Gpu {
    /// Loads the driver and cuBLAS, and opens the GPU of this number.
    pub fn open(number: usize, options: &Options) -> Result<Self> {
        Ok(Self { device: Some(context::Device::open(number, options)?), ..Self::dry_run() })
    }

    /// Counts costs and does nothing else: it needs no GPU, its buffers take no memory, and downloads are zeros.
    pub fn dry_run() -> Self {
        Self {
            device: None,
            paths: Mutex::default(),
            costs: Mutex::default(),
            packings: Mutex::default(),
            next_address: AtomicU64::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.device.as_ref().map_or("a dry run", |device| &device.name)
    }

    /// Forces the conservative path for every operation, or stops forcing it.
    pub fn set_conservative(&self, conservative: bool) {
        self.paths().conservative = conservative;
    }

    /// What has been launched since the last call, by kernel. Each wait for the device is a "download".
    pub fn take_costs(&self) -> BTreeMap<String, Cost> {
        std::mem::take(&mut lock(&self.costs))
    }

    pub(crate) fn paths(&self) -> MutexGuard<'_, Paths> {
        lock(&self.paths)
    }

    pub(crate) fn trusts(&self, fast_kernel: &str) -> bool {
        let paths = self.paths();
        !paths.conservative && !paths.switched_off.contains(fast_kernel)
    }
}

/// Ignores poisoning, since no panic can leave one of these tables half changed.
pub(crate) fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}
