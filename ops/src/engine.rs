//! A device, and its compute type: the one in which matmuls run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use candle_core::{Shape, WithDType};
use vlft_kernels::{Cpu, Dtype};
use vlft_weights::Frozen;

#[cfg(feature = "cuda")]
use crate::backend::cuda::Cuda;
use crate::backend::meta::Meta;
use crate::backend::{Accumulator, Backend};
use crate::{GpuMemory, ParameterUpdate, Profile, Scalar, Tensor, TokenLosses, Usage, Weight};

#[derive(Clone)]
pub struct Engine {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) dtype: Dtype,
    stop: Arc<AtomicBool>,
}

/// The error of work that was abandoned because the engine's stop flag was set.
#[derive(Debug)]
pub struct Stopped;

impl std::fmt::Display for Stopped {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("interrupted")
    }
}

impl std::error::Error for Stopped {}

impl Engine {
    fn new(backend: Arc<dyn Backend>, dtype: Dtype) -> Self {
        Self { backend, dtype, stop: Arc::default() }
    }

    /// This CPU's fastest kernels, in bf16 if it has instructions for that.
    pub fn cpu() -> Self {
        Self::with_kernels(Cpu::fastest())
    }

    pub fn with_kernels(cpu: Cpu) -> Self {
        Self::new(Arc::new(cpu), if cpu.has_bf16() { Dtype::Bf16 } else { Dtype::F32 })
    }

    /// A GPU that has passed its self-test, in bf16.
    #[cfg(feature = "cuda")]
    pub fn cuda(number: usize) -> Result<Self> {
        Ok(Self::new(Arc::new(Cuda::open_tested(number)?), Dtype::Bf16))
    }

    /// An engine that needs no GPU and only records each kernel's cost, with the function that takes those costs.
    #[cfg(feature = "cuda")]
    pub fn cuda_dry_run() -> (Self, impl Fn() -> std::collections::BTreeMap<String, vlft_kernels::cuda::Cost>) {
        let cuda = Arc::new(Cuda::dry_run());
        (Self::new(cuda.clone(), Dtype::Bf16), move || cuda.gpu.take_costs())
    }

    /// An engine whose tensors have shapes and no values, with the counters of what a CPU or a GPU would have used.
    pub fn meta(is_gpu: bool, dtype: Dtype) -> (Self, Arc<Usage>) {
        let usage = Arc::<Usage>::default();
        (Self::new(Arc::new(Meta { is_gpu, usage: usage.clone() }), dtype), usage)
    }

    pub fn with_dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    /// Once `stop` is set, the next matmul fails with [`Stopped`]. An optimizer update is never cut short.
    pub fn with_stop_flag(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn is_gpu(&self) -> bool {
        self.backend.is_gpu()
    }

    /// Absent for a CPU.
    pub fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        self.backend.gpu_memory()
    }

    /// Returns the free blocks of a GPU's memory pool to the system.
    pub fn trim(&self) -> Result<()> {
        self.backend.trim()
    }

    /// Times each of a GPU's launches from now on.
    pub fn start_profile(&self) {
        self.backend.start_profile();
    }

    /// Empty for a CPU.
    pub fn finish_profile(&self) -> Result<Profile> {
        self.backend.finish_profile()
    }

    pub fn check_stop(&self) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) { Err(Stopped.into()) } else { Ok(()) }
    }

    pub fn place(&self, frozen: Arc<Frozen>) -> Result<Weight> {
        self.backend.place(frozen, self.dtype)
    }

    /// Whether packing more rows into a matmul by this weight is faster, and changes no bit of any row's result.
    pub fn can_pack(&self, weight: &Weight) -> bool {
        self.backend.can_pack(weight, self.dtype)
    }

    pub fn tensor<T: WithDType>(&self, values: Vec<T>, shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.upload(Tensor::on_host(values, shape)?)
    }

    /// [`Engine::tensor`] from a slice. A GPU reads it without another copy on the host.
    pub fn tensor_from(&self, values: &[f32], shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.upload_slice(values, shape.into())
    }

    /// [`Engine::tensor`] for values that are costly to compute: the meta engine does not ask for them.
    pub fn tensor_with(&self, shape: impl Into<Shape>, values: impl FnOnce() -> Result<Vec<f32>>) -> Result<Tensor> {
        if self.backend.is_meta() { self.zeros(shape) } else { self.tensor(values()?, shape) }
    }

    pub fn zeros(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.zeros(shape.into())
    }

    /// A new output in the compact type.
    pub(crate) fn compact_output(&self, shape: impl Into<Shape>) -> Result<Accumulator> {
        self.backend.output(shape.into(), self.backend.compact_type(self.dtype))
    }

    /// A new output in the type of `x`.
    pub(crate) fn output_as(&self, x: &Tensor, shape: impl Into<Shape>) -> Result<Accumulator> {
        self.backend.output(shape.into(), x.dtype)
    }

    pub(crate) fn output_like(&self, x: &Tensor) -> Result<Accumulator> {
        self.output_as(x, x.shape())
    }

    /// `x` in the compact type, so that several matmuls need not each round it.
    pub(crate) fn compacted(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype == self.backend.compact_type(self.dtype) {
            return Ok(x.clone());
        }
        let out = self.compact_output(x.shape())?;
        self.backend.add_scaled(x, 1.0, &out)?;
        Ok(out.into_tensor())
    }

    /// The sum of the squares of all values.
    pub fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Scalar> {
        self.backend.sum_of_squares(tensors).map(Scalar)
    }

    /// The scalars' values, followed by the tokens' losses. This waits for a GPU, once.
    pub fn read(&self, scalars: &[&Scalar], losses: &[TokenLosses]) -> Result<Vec<f64>> {
        let chunks = losses.iter().flat_map(|TokenLosses(chunks)| chunks);
        self.backend.read_scalars(&Vec::from_iter(scalars.iter().map(|Scalar(tensor)| tensor).chain(chunks)))
    }

    /// Updates each parameter and its two moments in place, with the gradients clipped to `max_norm` unless that is
    /// zero. `squares` is the gradients' [`Engine::sum_of_squares`]. If it is not finite, nothing changes.
    pub fn adamw(&self, updates: &[ParameterUpdate], Scalar(squares): &Scalar, max_norm: f64) -> Result<()> {
        self.backend.adamw(updates, squares, max_norm)
    }
}
