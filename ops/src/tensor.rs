//! Contiguous values on the host or on a GPU.

use anyhow::Result;
use candle_core::{DType, Device, Shape, WithDType};

#[cfg(feature = "cuda")]
use crate::backend::cuda::DeviceTensor;

/// Clones, reshapes and runs of rows share their storage.
#[derive(Clone)]
pub struct Tensor(pub(crate) Storage);

#[derive(Clone)]
pub(crate) enum Storage {
    Host(candle_core::Tensor),
    #[cfg(feature = "cuda")]
    Cuda(DeviceTensor),
}

impl Tensor {
    pub(crate) fn on_host<T: WithDType>(values: Vec<T>, shape: impl Into<Shape>) -> Result<Self> {
        Ok(Self(Storage::Host(candle_core::Tensor::from_vec(values, shape.into(), &Device::Cpu)?)))
    }

    /// For the CPU's kernels.
    pub(crate) fn host(&self) -> &candle_core::Tensor {
        match &self.0 {
            Storage::Host(tensor) => tensor,
            #[cfg(feature = "cuda")]
            Storage::Cuda(_) => panic!("a tensor on a GPU was given to a CPU kernel"),
        }
    }

    pub fn shape(&self) -> &Shape {
        match &self.0 {
            Storage::Host(tensor) => tensor.shape(),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => &tensor.shape,
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        match &self.0 {
            Storage::Host(tensor) => tensor.dtype(),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => tensor.dtype,
        }
    }

    pub fn dims(&self) -> &[usize] {
        self.shape().dims()
    }

    pub fn elem_count(&self) -> usize {
        self.shape().elem_count()
    }

    pub(crate) fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        Ok(Self(match &self.0 {
            Storage::Host(tensor) => Storage::Host(tensor.reshape(shape.into())?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => Storage::Cuda(tensor.reshape(shape.into())?),
        }))
    }

    /// `count` rows of a matrix, from the `first` on.
    pub(crate) fn rows(&self, first: usize, count: usize) -> Result<Self> {
        Ok(Self(match &self.0 {
            Storage::Host(tensor) => Storage::Host(tensor.narrow(0, first, count)?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => Storage::Cuda(tensor.rows(first, count)?),
        }))
    }

    /// The values, row by row. This waits for a GPU.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match &self.0 {
            Storage::Host(tensor) => Ok(tensor.flatten_all()?.to_vec1()?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => tensor.download_reals(),
        }
    }

    /// The value of an `f64` scalar. This waits for a GPU.
    pub(crate) fn to_scalar(&self) -> Result<f64> {
        match &self.0 {
            Storage::Host(tensor) => Ok(tensor.to_scalar()?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(tensor) => Ok(tensor.download()?[0]),
        }
    }
}
