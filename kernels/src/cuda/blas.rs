//! cuBLAS's matrix product, on row-major operands.
#![allow(unsafe_code)]

use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cudaDataType,
};
use cudarc::driver::CudaStream;

use super::cublas_library::{CUBLAS, Cublas};
use super::launch::{Argument, Partly};
use super::{Cost, Gpu, Result, View, ViewMut};
use crate::Dtype;

/// A cuBLAS handle.
pub(super) struct Blas {
    library: &'static Cublas,
    handle: cublasHandle_t,
    /// The handle must not outlive its context.
    _stream: Arc<CudaStream>,
}

// SAFETY: cuBLAS lets any thread use a handle whose settings no longer change.
unsafe impl Send for Blas {}
// SAFETY: as above.
unsafe impl Sync for Blas {}

impl Blas {
    pub(super) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let library = CUBLAS.as_ref().expect("a GPU is checked before it is opened");
        let mut handle = null_mut();
        // SAFETY: the stream's context is current, and cuBLAS writes one pointer.
        unsafe { (library.create)(&mut handle) }.result()?;
        let blas = Self { library, handle, _stream: stream.clone() };
        // Otherwise cuBLAS may sum the parts of a long product in its output's type, bf16.
        let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive, and holds the stream.
        unsafe {
            (library.set_stream)(handle, stream.cu_stream()).result()?;
            (library.set_math_mode)(handle, mode).result()?;
        }
        Ok(blas)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is alive until here.
        unsafe { (self.library.destroy)(self.handle) };
    }
}

/// Stored rows of `f32` or bf16 values that lie `stride` values apart, seen as they are or transposed.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    bytes: View<'a, u8>,
    dtype: Dtype,
    stride: usize,
    transposed: bool,
}

pub(super) fn size_of_value(dtype: Dtype) -> usize {
    if dtype == Dtype::F32 { 4 } else { 2 }
}

impl<'a> Operand<'a> {
    pub(super) fn new<T>(values: View<'a, T>, dtype: Dtype, stride: usize) -> Self {
        Self { bytes: View::new(values.address, values.bytes()), dtype, stride, transposed: false }
    }

    pub(super) fn transposed_if(self, transposed: bool) -> Self {
        Self { transposed, ..self }
    }

    /// The submatrix that starts at this stored row and column.
    pub(super) fn skip(self, rows: usize, cols: usize) -> Self {
        let start = (rows * self.stride + cols) * size_of_value(self.dtype);
        Self { bytes: self.bytes.slice(start..self.bytes.len), ..self }
    }

    fn holds(&self, rows: usize, cols: usize) -> bool {
        let (rows, cols) = if self.transposed { (cols, rows) } else { (rows, cols) };
        cols <= self.stride && ((rows - 1) * self.stride + cols) * size_of_value(self.dtype) <= self.bytes.len
    }

    fn operation(&self) -> cublasOperation_t {
        if self.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    }
}

impl Gpu {
    /// `out += left · right`, where the rows of `out` lie `stride` apart. No dimension is zero.
    ///
    /// Only bf16 factors can have a bf16 output.
    pub(super) fn gemm(&self, factors: [Operand; 2], shape: [usize; 3], out: ViewMut, stride: usize) -> Result<()> {
        let [left, right] = factors;
        let [rows, depth, width] = shape;
        assert!(left.dtype == right.dtype && left.holds(rows, depth) && right.holds(depth, width));
        let stored = out.view().stored_as();
        assert!(Operand::new(out.view(), stored, stride).holds(rows, width) && (!out.in_bf16 || left.dtype == stored));
        let name = if left.dtype == Dtype::F32 { "cublas_f32" } else { "cublas_bf16" };
        let [input, output] = [left.dtype, stored].map(|dtype| match dtype {
            Dtype::F32 => cudaDataType::CUDA_R_32F,
            Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
        });
        let alpha = 1f32;
        let beta = f32::from(!out.blank);
        let to = out.address;
        let len = out.len;
        let bytes = (rows + width) * depth * size_of_value(left.dtype)
            + Partly { argument: out, part: rows * width, whole: len }.traffic();
        let int = |value: usize| i32::try_from(value).expect("a dimension is below 2^31");
        self.dispatch(name, shape, Cost::once(2 * rows * depth * width, bytes), |device| {
            // cuBLAS is column-major, and so it is asked for the transpose: outᵀ += rightᵀ · leftᵀ.
            // SAFETY: all three matrices lie within their views, as asserted, and the scalars are read at once.
            Ok(unsafe {
                (device.blas.library.gemm_ex)(
                    device.blas.handle,
                    right.operation(),
                    left.operation(),
                    int(width),
                    int(rows),
                    int(depth),
                    from_ref(&alpha).cast(),
                    right.bytes.address as _,
                    input,
                    int(right.stride),
                    left.bytes.address as _,
                    input,
                    int(left.stride),
                    from_ref(&beta).cast(),
                    to as _,
                    output,
                    int(stride),
                    cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            }
            .result()?)
        })
    }
}
