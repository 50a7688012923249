//! Opens a GPU, and tests it before it is trusted.

mod launches;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use vlft_kernels::cuda::{self as kernels, CONSERVATIVE_VARIABLE, Form, Gpu, Options, SYNC_VARIABLE, TestResult};

use super::{Backend, GpuMemory};
use crate::Tensor;

/// The variable that names a folder of compiled kernels to load instead of the embedded ones.
const KERNELS: &str = "VLFT_KERNELS";
/// The variable that skips the self-test in a debug build. On the interpreter, it takes seconds at each start.
const SKIP_SELF_TEST: &str = "VLFT_SKIP_SELF_TEST";

pub struct Cuda {
    pub(crate) gpu: Arc<Gpu>,
    name: String,
    /// The model's shapes that have passed their self-test. Absent if the self-test is skipped.
    tested_shapes: Option<Mutex<BTreeSet<String>>>,
    /// While profiling, each MoE layer's expert offsets. They are read at the end, so that no layer waits for the GPU.
    profiled_offsets: Mutex<Option<Vec<Tensor>>>,
}

fn is_switched_on(variable: &str) -> Result<bool> {
    match std::env::var_os(variable).unwrap_or_default().to_str() {
        Some("" | "0") => Ok(false),
        Some("1") => Ok(true),
        _ => bail!("the variable {variable} must be 0 or 1"),
    }
}

/// Ignores poisoning: no panic can leave these tables half updated.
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

    /// Opens a GPU and runs the short self-test. Each of the model's shapes is tested when it first occurs.
    pub(crate) fn open_tested(number: usize) -> Result<Self> {
        let mut cuda = Self::open(number)?;
        if !(cfg!(debug_assertions) && is_switched_on(SKIP_SELF_TEST)?) {
            warn_of_faults(cuda.self_test(Form::Short)?);
            cuda.tested_shapes = Some(Mutex::default());
        }
        Ok(cuda)
    }

    pub(crate) fn dry_run() -> Self {
        Self::new(Gpu::dry_run(), "a dry run".into())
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

    /// Compares each kernel with its reference. A wrong fast kernel is switched off; any other wrong one is an error.
    pub fn self_test(&self, form: Form) -> Result<Vec<TestResult>> {
        self.explain_failure(self.gpu.self_test(form))
    }

    /// Runs `test` the first time that this `shape` occurs.
    fn test_once(&self, shape: String, test: impl FnOnce() -> kernels::Result<Vec<TestResult>>) -> Result<()> {
        if self.tested_shapes.as_ref().is_some_and(|tested| lock(tested).insert(shape)) {
            warn_of_faults(self.explain_failure(test())?);
        }
        Ok(())
    }

    fn explain_failure(&self, results: kernels::Result<Vec<TestResult>>) -> Result<Vec<TestResult>> {
        match results {
            Err(error @ kernels::Error::OutOfMemory) => Err(error.into()),
            results => {
                results.with_context(|| format!("{} cannot be trusted (model.device = \"cpu\" avoids it)", self.name))
            }
        }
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
