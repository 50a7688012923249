//! Arithmetic on slices. [`Cpu`] holds the tuned kernels, and [`mod@reference`] a plain version of each.
//!
//! Activations are row-major `f32`. Matmuls and backward kernels add to their output, so biases, residuals and
//! gradient accumulation need no extra pass. No result depends on the number of threads.
//! A slice of the wrong length is the caller's bug, and causes a panic.

mod attention;
mod cost;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta_net;
pub mod format;
mod indexer;
mod matrix;
mod problem;
pub mod reference;
mod self_test;
mod streams;
mod test_result;

pub use attention::{
    Attention, AttentionGradients, AttentionHeads, AttentionInputs, AttentionMask, Segment, SelectedKeys,
};
pub use cost::Cost;
pub use cpu::Cpu;
pub use delta_net::{Carried, Decay, DeltaHeads, DeltaInputs, DeltaNet};
pub use format::Dtype;
pub use indexer::{IndexedSequence, Indexer, IndexerInputs};
pub use matrix::{Elements, Matrix};
pub use problem::{Activation, AdamW, Clipping, Dropout, Grouping, Heads, Norm, Projection};
pub use self_test::SampleWeights;
pub use streams::{Connections, MOST_SINKHORN_ITERATIONS, STREAM_WEIGHTS, STREAMS};
pub use test_result::{Speed, TestResult};
