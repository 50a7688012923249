//! Fused operations on [`Tensor`]s. Each is a method of [`Tape`], with its backward written beside its forward.
//!
//! Values are contiguous matrices of `f32`. A GPU that multiplies in bf16 also stores in bf16 all that lies between one
//! residual and the next, with its gradient, as its speed is that of its memory.
//! Frozen weights stay in their stored format, outside `Tensor`.
//! The ops are written once, against a back end that only launches kernels.

mod activation;
mod attention;
mod backend;
mod cache;
mod delta_net;
mod engine;
mod experts;
mod linear;
mod loss;
mod norm;
mod profile;
mod rows;
mod tape;
mod tensor;
#[cfg(test)]
mod tests;
mod var;

pub use attention::RotaryEmbedding;
#[cfg(feature = "cuda")]
pub use backend::cuda::Cuda;
pub use backend::{GpuMemory, Grouping, ParameterUpdate, Weight};
pub use cache::{KvCache, Spans};
pub use delta_net::{DeltaStates, DeltaWeights};
pub use engine::{Engine, Stopped};
pub use linear::{Linear, LowRank};
pub use loss::LOGIT_ROWS;
pub use norm::Norm;
pub use profile::{KernelTime, Profile};
pub use rows::RowIndex;
pub use tape::Tape;
pub use tensor::Tensor;
pub use var::Var;
pub use vlft_kernels::{Activation, AdamW, Attention, CachedAttention, DeltaHeads, DeltaNet, Dtype, Segment};
