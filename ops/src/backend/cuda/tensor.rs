//! A tensor in a GPU's memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use candle_core::{DType, Shape, WithDType};
use vlft_kernels::cuda::{Buffer, Gpu, ViewMut};

/// In a dry run it has a shape and no memory.
#[derive(Clone)]
pub(crate) struct DeviceTensor {
    gpu: Arc<Gpu>,
    buffer: Arc<Buffer<u8>>,
    /// Its first value's place in the buffer, in values.
    offset: usize,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
}

impl DeviceTensor {
    /// It holds anything. A kernel must fill it before it is read.
    pub(super) fn unset(gpu: &Arc<Gpu>, shape: Shape, dtype: DType) -> Result<Self> {
        let buffer = Arc::new(gpu.allocate(shape.elem_count() * dtype.size_in_bytes())?);
        Ok(Self { gpu: gpu.clone(), buffer, offset: 0, shape, dtype })
    }

    pub(crate) fn reshape(&self, shape: Shape) -> Result<Self> {
        ensure!(shape.elem_count() == self.shape.elem_count(), "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape, ..self.clone() })
    }

    pub(crate) fn rows(&self, first: usize, count: usize) -> Result<Self> {
        let (rows, width) = self.shape.dims2()?;
        ensure!(first + count <= rows, "cannot take rows {first}..{} of {rows}", first + count);
        Ok(Self { offset: self.offset + first * width, shape: (count, width).into(), ..self.clone() })
    }

    /// The values, to be changed in place. A tensor of bf16 passes for one of `f32`.
    pub(super) fn view<T: WithDType>(&self) -> ViewMut<'_, T> {
        let in_bf16 = T::DTYPE == DType::F32 && self.dtype == DType::BF16;
        assert!(in_bf16 || self.dtype == T::DTYPE, "a kernel wants {:?}, not {:?}", T::DTYPE, self.dtype);
        let address = self.buffer.address() + (self.offset * self.dtype.size_in_bytes()) as u64;
        // SAFETY: the view borrows the buffer, which `reshape` and `rows` never leave, and a GPU has one stream.
        unsafe { ViewMut::from_raw(address, self.shape.elem_count(), in_bf16) }
    }

    pub(crate) fn download<T: WithDType + Pod>(&self) -> Result<Vec<T>> {
        Ok(self.gpu.download(self.view().into())?)
    }

    pub(crate) fn download_reals(&self) -> Result<Vec<f32>> {
        Ok(self.gpu.download_reals(self.view().into())?)
    }
}
