//! A device, and the type in which it multiplies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use candle_core::{Shape, WithDType};
use vlft_kernels::{Cpu, Dtype};
use vlft_weights::Frozen;

use crate::backend::{Accumulator, Backend};
use crate::{GpuMemory, ParameterUpdate, Profile, Tensor, Weight};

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
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self { dtype: backend.fastest_dtype(), backend, stop: Arc::default() }
    }

    /// This CPU's fastest kernels, in their fastest type.
    pub fn cpu() -> Self {
        Self::with_kernels(Cpu::fastest())
    }

    pub fn with_kernels(cpu: Cpu) -> Self {
        Self::new(Arc::new(cpu))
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

    /// Absent for a CPU.
    pub fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        self.backend.gpu_memory()
    }

    /// Gives back the memory that a GPU keeps for later tensors.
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

    pub fn tensor<T: WithDType>(&self, values: Vec<T>, shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.upload(Tensor::on_host(values, shape)?)
    }

    /// [`Engine::tensor`] for values that stay the caller's. A GPU takes them without another copy on the host.
    pub fn tensor_from(&self, values: &[f32], shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.upload_borrowed(values, &shape.into())
    }

    pub fn zeros(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.zeros(&shape.into())
    }

    /// An empty sum that may be stored in the type of the matmuls.
    pub(crate) fn compact_output(&self, shape: impl Into<Shape>) -> Result<Accumulator> {
        self.backend.output(&shape.into(), self.backend.compact_type(self.dtype))
    }

    /// An empty sum that is stored as `x` is.
    pub(crate) fn output_as(&self, x: &Tensor, shape: impl Into<Shape>) -> Result<Accumulator> {
        self.backend.output(&shape.into(), x.dtype())
    }

    pub(crate) fn output_like(&self, x: &Tensor) -> Result<Accumulator> {
        self.output_as(x, x.shape())
    }

    /// `x` in the compact type, for several matmuls that would each round it.
    pub(crate) fn compacted(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype() == self.backend.compact_type(self.dtype) {
            return Ok(x.clone());
        }
        let out = self.compact_output(x.shape())?;
        self.backend.add_scaled(x, 1.0, &out)?;
        Ok(out.into_tensor())
    }

    /// The Euclidean norm of all `tensors` together.
    pub fn norm(&self, tensors: &[Tensor]) -> Result<f64> {
        Ok(self.backend.sum_of_squares(tensors)?.sqrt())
    }

    /// Updates each parameter and its two moments in place.
    pub fn adamw(&self, updates: &[ParameterUpdate]) -> Result<()> {
        self.backend.adamw(updates)
    }
}
