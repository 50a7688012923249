//! Loads cuBLAS by its versioned name.
//!
//! cudarc would take any `libcublas.so` first, and that is often an older toolkit's, which has no code for a new GPU.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cublasStatus_t,
    cudaDataType,
};
use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::modules::TOOLKIT_MAJOR;

type GemmEx = unsafe extern "C" fn(
    handle: cublasHandle_t,
    transpose_a: cublasOperation_t,
    transpose_b: cublasOperation_t,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: *const c_void,
    a: *const c_void,
    a_type: cudaDataType,
    a_stride: c_int,
    b: *const c_void,
    b_type: cudaDataType,
    b_stride: c_int,
    beta: *const c_void,
    c: *mut c_void,
    c_type: cudaDataType,
    c_stride: c_int,
    compute_type: cublasComputeType_t,
    algorithm: cublasGemmAlgo_t,
) -> cublasStatus_t;

pub(super) struct Cublas {
    pub(super) create: unsafe extern "C" fn(*mut cublasHandle_t) -> cublasStatus_t,
    pub(super) destroy: unsafe extern "C" fn(cublasHandle_t) -> cublasStatus_t,
    pub(super) set_stream: unsafe extern "C" fn(cublasHandle_t, CUstream) -> cublasStatus_t,
    pub(super) set_math_mode: unsafe extern "C" fn(cublasHandle_t, cublasMath_t) -> cublasStatus_t,
    pub(super) gemm_ex: GemmEx,
    /// The function pointers are valid while the library stays loaded.
    _library: Library,
}

/// The library, or the dynamic loader's error message.
pub(super) static CUBLAS: LazyLock<Result<Cublas, String>> =
    LazyLock::new(|| load().map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string()));

fn load() -> Result<Cublas, libloading::Error> {
    // SAFETY: loading cuBLAS runs only its own initializers, and the types are those that cublas_api.h declares.
    unsafe {
        let library = Library::new(format!("libcublas.so.{TOOLKIT_MAJOR}"))?;
        Ok(Cublas {
            create: *library.get("cublasCreate_v2")?,
            destroy: *library.get("cublasDestroy_v2")?,
            set_stream: *library.get("cublasSetStream_v2")?,
            set_math_mode: *library.get("cublasSetMathMode")?,
            gemm_ex: *library.get("cublasGemmEx")?,
            _library: library,
        })
    }
}
