//! Fused operations on [`Tensor`]s. Each is a method of [`Tape`], with its backward written beside its forward.
//!
//! Activations are contiguous `f32` matrices. A GPU is bound by memory bandwidth, so when it computes in bf16 it also
//! stores in bf16 everything but the residual stream: this is the *compact type*. Frozen weights are a [`Weight`], in
//! their stored format. The ops are written once, against a back end that only launches kernels: the CPU's, CUDA's, or
//! the meta back end, which counts memory and computes nothing.

mod activation;
mod arithmetic;
mod attention;
mod backend;
mod cache;
mod delta_net;
mod engine;
mod experts;
mod heads;
mod indexer;
mod linear;
mod loss;
mod norm;
mod profile;
mod row_index;
mod rows;
mod stream;
mod streams;
mod tape;
mod tensor;
#[cfg(test)]
mod tests;
mod usage;
mod var;

#[cfg(feature = "cuda")]
pub use backend::cuda::Cuda;
pub use backend::{GpuMemory, Norm, ParameterUpdate, RotaryEmbedding, Weight};
pub use cache::{KvCache, Spans};
pub use delta_net::{DeltaCache, DeltaStates, DeltaWeights};
pub use engine::{Engine, Stopped};
pub use experts::Routing;
pub use heads::{HeadTransform, HeadTransforms, Projected};
pub use linear::{Linear, LowRank};
pub use loss::{LmHead, Logits, Token};
pub use profile::{KernelTime, Profile};
pub use row_index::RowIndex;
pub use stream::WeightStream;
pub use tape::Tape;
pub use tensor::{Scalar, Tensor, TokenLosses};
pub use usage::Usage;
pub use var::Var;
pub use vlft_kernels::{
    Activation, AdamW, Attention, AttentionHeads, AttentionMask, Connections, Decay, DeltaHeads, DeltaNet, Dtype,
    IndexedSequence, Indexer, IndexerInputs, MOST_SINKHORN_ITERATIONS, STREAM_WEIGHTS, STREAMS, Segment, SelectedKeys,
};
