//! Compares each kernel with its reference: for `cargo test`, for `vlft doctor`, and before a GPU is used.
//!
//! A *case* samples a kernel's inputs, and hands the kernel to a [`harness::KernelTest`], of which there is one for the
//! CPU and one for a GPU. The cases in the modules here run on both. Matmuls and attention choose among several
//! kernels on a GPU, so each device has its own cases for those.
// The helpers that only the GPU's cases use are checked in a build with CUDA.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod harness;
mod indexer;
mod mixers;
mod rowwise;
mod samples;
mod streams;
#[cfg(feature = "cuda")]
mod upload;
mod weights;

pub use weights::SampleWeights;
