//! Contiguous values on the host or on a GPU, or only their shape.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Shape, WithDType};
#[cfg(feature = "cuda")]
use vlft_kernels::cuda::{Buffer, Gpu, ViewMut};

use crate::usage::Allocation;

/// Clones, reshapes and row ranges share their storage.
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    /// Of the first element in the storage, in elements.
    pub(crate) offset: usize,
    shape: Shape,
    pub(crate) dtype: DType,
}

/// An `f64` that stays on the device until [`crate::Engine::read`] asks for it, so that nothing waits for a GPU sooner.
pub struct Scalar(pub(crate) Tensor);

/// The loss of each supervised token, in chunks. Like a [`Scalar`], they stay on the device until they are read.
pub struct TokenLosses(pub(crate) Vec<Tensor>);

#[derive(Clone)]
pub(crate) enum Storage {
    /// One-dimensional.
    Host(candle_core::Tensor),
    #[cfg(feature = "cuda")]
    Cuda(Arc<Gpu>, Arc<Buffer<u8>>),
    /// No values. Its bytes count as in use until the last clone is dropped.
    Meta(#[expect(dead_code)] Arc<Allocation>),
}

impl Tensor {
    pub(crate) fn new(storage: Storage, shape: Shape, dtype: DType) -> Self {
        Self { storage, offset: 0, shape, dtype }
    }

    pub(crate) fn on_host<T: WithDType>(values: Vec<T>, shape: impl Into<Shape>) -> Result<Self> {
        let len = values.len();
        let storage = Storage::Host(candle_core::Tensor::from_vec(values, len, &Device::Cpu)?);
        Self::new(storage, len.into(), T::DTYPE).reshape(shape)
    }

    /// The whole storage, for the CPU's kernels.
    pub(crate) fn host(&self) -> &candle_core::Tensor {
        let Storage::Host(tensor) = &self.storage else { panic!("a CPU kernel needs a tensor on the host") };
        tensor
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    /// The columns of a matrix.
    pub(crate) fn width(&self) -> usize {
        self.dims()[1]
    }

    pub fn elem_count(&self) -> usize {
        self.shape.elem_count()
    }

    pub(crate) fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        ensure!(shape.elem_count() == self.elem_count(), "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape, ..self.clone() })
    }

    /// `count` rows of a matrix, starting at row `first`.
    pub(crate) fn rows(&self, first: usize, count: usize) -> Result<Self> {
        let (rows, width) = self.shape.dims2()?;
        ensure!(first + count <= rows, "cannot take rows {first}..{} of {rows}", first + count);
        Ok(Self { offset: self.offset + first * width, shape: (count, width).into(), ..self.clone() })
    }

    /// The values, row by row. This waits for a GPU.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match &self.storage {
            Storage::Host(all) => Ok(all.narrow(0, self.offset, self.elem_count())?.to_vec1()?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(gpu, _) => Ok(gpu.download_reals(self.on_device().into())?),
            Storage::Meta(_) => bail!("a meta tensor has no values"),
        }
    }

    /// The values, for a CUDA kernel to read or to change in place. Kernels that take `f32` also take bf16.
    #[cfg(feature = "cuda")]
    #[allow(unsafe_code)]
    pub(crate) fn on_device<T: WithDType>(&self) -> ViewMut<'_, T> {
        let Storage::Cuda(_, buffer) = &self.storage else { panic!("a CUDA kernel needs a tensor on the GPU") };
        let in_bf16 = T::DTYPE == DType::F32 && self.dtype == DType::BF16;
        assert!(in_bf16 || self.dtype == T::DTYPE, "a kernel wants {:?}, not {:?}", T::DTYPE, self.dtype);
        let address = buffer.address() + (self.offset * self.dtype.size_in_bytes()) as u64;
        // SAFETY: the view borrows the buffer, `reshape` and `rows` stay within its bounds, and a GPU has one stream.
        unsafe { ViewMut::from_raw(address, self.elem_count(), in_bf16) }
    }
}
