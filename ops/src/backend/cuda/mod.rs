//! Opens a GPU, and tests it before it is trusted.

mod launches;
mod views;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::{CudaDevice, Device};
use vlft_kernels::cuda::{Cost, Finding, Form, Gpu};

use super::{Backend, GpuMemory};
use crate::Engine;

/// Set to 1, it keeps every kernel on the conservative path.
const CONSERVATIVE: &str = "VLFT_CONSERVATIVE";
/// Set to 1 in a development build, it spares the tests a self-test at each start: seconds, on the interpreter.
const SKIP_SELF_TEST: &str = "VLFT_SKIP_SELF_TEST";

/// One GPU, with one stream that candle and the kernels share.
pub struct Cuda {
    gpu: Gpu,
    device: Device,
    name: String,
}

impl Cuda {
    /// How many GPUs the driver offers.
    pub fn count() -> Result<usize> {
        let count = CudaContext::device_count().map_err(|error| anyhow::anyhow!("{:?}", error.0));
        Ok(count.context("the CUDA driver does not start")? as usize)
    }

    #[allow(unsafe_code)]
    pub fn open(number: usize) -> Result<Self> {
        let count = Self::count()?;
        ensure!(number < count, "there is no cuda:{number}: the driver offers {count} GPUs, numbered from 0");
        let conservative = match std::env::var_os(CONSERVATIVE).unwrap_or_default().to_str() {
            Some("" | "0") => false,
            Some("1") => true,
            _ => bail!("the variable {CONSERVATIVE} must be 0 or 1"),
        };
        let device = CudaDevice::new_with_stream(number).with_context(|| format!("cannot open cuda:{number}"))?;
        // SAFETY: the events order a tensor's uses on several streams. There is only this one, and no tensor yet.
        unsafe { device.disable_event_tracking() };
        let (stream, path) = (device.cuda_stream(), if conservative { ", conservative path" } else { "" });
        let name = format!("cuda:{number} ({}{path})", stream.context().name()?);
        let mut gpu = Gpu::new(stream).with_context(|| format!("cannot set up {name}"))?;
        gpu.set_conservative(conservative);
        Ok(Self { gpu, device: Device::Cuda(device), name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn memory(&self) -> Result<GpuMemory> {
        self.gpu_memory()?.context("a dry run has no memory")
    }

    /// Holds each kernel against its reference. A fast one that is wrong is switched off, and any other is an error.
    pub fn self_test(&mut self, form: Form) -> Result<Vec<Finding>> {
        let advice = format!("try {CONSERVATIVE}=1, or model.device = \"cpu\"");
        self.gpu.self_test(form).with_context(|| format!("{} cannot be trusted ({advice})", self.name))
    }
}

impl Engine {
    /// A GPU, in bf16, once it has passed the short self-test.
    pub fn cuda(number: usize) -> Result<Self> {
        let mut cuda = Cuda::open(number)?;
        let is_skipped = cfg!(debug_assertions) && std::env::var_os(SKIP_SELF_TEST).is_some_and(|value| value == "1");
        for Finding { kernel, fault, .. } in if is_skipped { Vec::new() } else { cuda.self_test(Form::Short)? } {
            if let Some(fault) = fault {
                log::warn!(
                    target: vlft_weights::OF_THIS_MACHINE,
                    "THE CUDA KERNEL {kernel} FAILS ITS SELF-TEST: {fault}. The conservative path takes its place, \
                     and is right but slower. Please report this, with the output of `vlft doctor`"
                );
            }
        }
        Ok(Self::new(Arc::new(cuda)))
    }

    /// An engine that computes nothing and needs no GPU, and a way to take the costs of what it would have launched.
    pub fn cuda_dry_run() -> (Self, impl Fn() -> BTreeMap<String, Cost>) {
        let cuda = Arc::new(Cuda { gpu: Gpu::dry_run(), device: Device::Cpu, name: "a dry run".into() });
        (Self::new(cuda.clone()), move || cuda.gpu.take_costs())
    }
}
