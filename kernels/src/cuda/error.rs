//! What can go wrong on a GPU.

use std::fmt;

use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::cublasStatus_t;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

#[derive(Debug)]
pub enum Error {
    OutOfMemory,
    /// Any other status of the driver or of cuBLAS, by name. An earlier launch may have caused it.
    Status(String),
    /// A failure whose message is ready for the user, and needs no more context.
    Message(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::OutOfMemory => "the GPU is out of memory; end its other programs, or lower train.memory_limit",
            Self::Status(text) | Self::Message(text) => text,
        })
    }
}

impl std::error::Error for Error {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory,
            status => Self::Status(format!("{status:?}")),
        }
    }
}

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        match error.0 {
            cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Self::OutOfMemory,
            status => Self::Status(format!("{status:?}")),
        }
    }
}
