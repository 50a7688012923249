//! Sparse attention's choice of keys. See [`Indexer`].

use anyhow::Result;
use vlft_kernels::{Indexer, IndexerInputs, SelectedKeys};

use crate::{Tape, Tensor};

impl Tape {
    /// This waits for a GPU.
    pub fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<&Tensor>) -> Result<SelectedKeys> {
        self.backend().select_keys(problem, inputs)
    }
}
