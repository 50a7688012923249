//! Merging adapters into checkpoints, and converting them between layouts. It works from names, and knows no model.

mod convert;
mod encode;
mod merge;
mod vllm;

pub use crate::adapter::stored::{Layout, LeftOut, Lora, Update};
pub use crate::names::is_vision;
pub(crate) use crate::staging::Staging;
pub use convert::{Conversion, Converted};
pub use merge::{ImageSize, InferenceFiles, Merge, MergeFormat, Merged, check_fit};
pub use vllm::{VllmFit, vllm_fit};

use vlft_kernels::{Cpu, Matrix};

/// Each of the matrices of `rows` by `cols` in `values`, transposed.
pub(crate) fn transposed(values: &[f32], rows: usize, cols: usize) -> Vec<f32> {
    let cpu = Cpu::fastest();
    let mut out = vec![0.0; values.len()];
    for (matrix, out) in values.chunks(rows * cols).zip(out.chunks_mut(rows * cols)) {
        cpu.unpack(Matrix::dense(matrix, cols).t(), out);
    }
    out
}
