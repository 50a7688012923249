//! Where a GPU's time goes.

use serde::Serialize;

/// What a GPU did between [`crate::Engine::start_profile`] and [`crate::Engine::finish_profile`].
#[derive(Debug, Default, Serialize)]
pub struct Profile {
    /// Longest first.
    pub kernels: Vec<KernelTime>,
    /// For each pass through an MoE layer, the rows that each expert took.
    pub expert_rows: Vec<Vec<u32>>,
}

/// All launches of one kernel on one shape.
#[derive(Debug, Serialize)]
pub struct KernelTime {
    pub kernel: String,
    pub shape: Vec<usize>,
    pub launches: u64,
    pub seconds: f64,
    pub flops: u64,
    pub bytes: u64,
}
