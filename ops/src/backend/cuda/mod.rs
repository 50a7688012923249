//! Opens a GPU, and tests it before it is trusted.

mod launches;
mod tensor;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Shape};
use vlft_kernels::cuda::{self as kernels, CONSERVATIVE_VARIABLE, Cost, Form, Gpu, Options, SYNC_VARIABLE, TestResult};

use super::{Backend, GpuMemory};
use crate::tensor::Storage;
use crate::{Engine, Tensor};

pub(crate) use tensor::DeviceTensor;

/// A folder of compiled kernels, which take the place of the embedded ones.
const KERNELS: &str = "VLFT_KERNELS";
/// Set to 1 in a development build, it spares the tests a self-test at each start: seconds, on the interpreter.
const SKIP_SELF_TEST: &str = "VLFT_SKIP_SELF_TEST";

pub struct Cuda {
    gpu: Arc<Gpu>,
    name: String,
    /// The model's shapes that have passed their self-test. Absent where none is to be run.
    tested_shapes: Option<Mutex<BTreeSet<String>>>,
    /// While profiling, each routing's offsets. Reading them any earlier would make the host wait in a layer.
    profiled_offsets: Mutex<Option<Vec<Tensor>>>,
}

fn is_switched_on(variable: &str) -> Result<bool> {
    match std::env::var_os(variable).unwrap_or_default().to_str() {
        Some("" | "0") => Ok(false),
        Some("1") => Ok(true),
        _ => bail!("the variable {variable} must be 0 or 1"),
    }
}

/// A panic leaves none of these tables half changed.
fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cuda {
    fn new(gpu: Gpu, name: String) -> Self {
        Self { gpu: Arc::new(gpu), name, tested_shapes: None, profiled_offsets: Mutex::default() }
    }

    pub fn open(number: usize) -> Result<Self> {
        let conservative = is_switched_on(CONSERVATIVE_VARIABLE)?;
        let options = Options {
            waits_after_each_launch: is_switched_on(SYNC_VARIABLE)?,
            kernel_folder: std::env::var_os(KERNELS).filter(|folder| !folder.is_empty()).map(PathBuf::from),
        };
        let gpu = Gpu::open(number, &options).with_context(|| format!("cannot use cuda:{number}"))?;
        gpu.set_conservative(conservative);
        let mut description = vec![gpu.name().to_owned()];
        description.extend(conservative.then(|| "conservative path".into()));
        description.extend(options.kernel_folder.map(|folder| format!("kernels from {}", folder.display())));
        Ok(Self::new(gpu, format!("cuda:{number} ({})", description.join(", "))))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn memory(&self) -> Result<GpuMemory> {
        self.gpu_memory()?.context("a dry run has no memory")
    }

    pub fn module_origins(&self) -> BTreeMap<&'static str, String> {
        self.gpu.module_origins()
    }

    /// Holds each kernel against its reference. A fast one that is wrong is switched off, and any other is an error.
    pub fn self_test(&self, form: Form) -> Result<Vec<TestResult>> {
        self.verdict(self.gpu.self_test(form))
    }

    /// Runs `test` if this is the first time that the model brings this `shape`.
    fn test_once(&self, shape: String, test: impl FnOnce() -> kernels::Result<Vec<TestResult>>) -> Result<()> {
        if self.tested_shapes.as_ref().is_some_and(|tested| lock(tested).insert(shape)) {
            warn_of_faults(self.verdict(test())?);
        }
        Ok(())
    }

    fn verdict(&self, results: kernels::Result<Vec<TestResult>>) -> Result<Vec<TestResult>> {
        match results {
            Err(error @ kernels::Error::OutOfMemory) => Err(error.into()),
            results => {
                results.with_context(|| format!("{} cannot be trusted (model.device = \"cpu\" avoids it)", self.name))
            }
        }
    }

    /// A tensor that holds anything. A kernel must fill it before it is read.
    fn unset(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        Ok(Tensor(Storage::Cuda(DeviceTensor::unset(&self.gpu, shape.into(), dtype)?)))
    }
}

fn warn_of_faults(results: Vec<TestResult>) {
    for TestResult { kernel, fault, .. } in results {
        if let Some(fault) = fault {
            log::warn!(
                target: vlft_weights::OF_THIS_MACHINE,
                "THE CUDA KERNEL {kernel} FAILS ITS SELF-TEST: {fault}. The conservative path takes its place, \
                 and is right but slower. Please report this, with the output of `vlft doctor`"
            );
        }
    }
}

impl Engine {
    /// A GPU, in bf16, once it has passed the short self-test. The model's own shapes are tested as they first come.
    pub fn cuda(number: usize) -> Result<Self> {
        let mut cuda = Cuda::open(number)?;
        if !(cfg!(debug_assertions) && is_switched_on(SKIP_SELF_TEST)?) {
            warn_of_faults(cuda.self_test(Form::Short)?);
            cuda.tested_shapes = Some(Mutex::default());
        }
        Ok(Self::new(Arc::new(cuda)))
    }

    /// An engine that computes nothing and needs no GPU, and a way to take the costs of what it would have launched.
    pub fn cuda_dry_run() -> (Self, impl Fn() -> BTreeMap<String, Cost>) {
        let cuda = Arc::new(Cuda::new(Gpu::dry_run(), "a dry run".into()));
        (Self::new(cuda.clone()), move || cuda.gpu.take_costs())
    }
}
