//! The parameters of sparse attention's indexer, which selects the keys that each query attends to. It has no gradient.
//!
//! From a sequence's start, every `pool_size` keys are averaged into one, by a softmax for each channel over
//! `gates + position_biases`. A query scores each whole pool up to its own position with `Σₕ weightₕ · relu(qₕ · pool)`.
//! It attends to its best `budget` pools, and to the unfinished one. A tie goes to the earlier pool.

use crate::{Segment, SelectedKeys};

#[derive(Clone, Debug)]
pub struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    pub pool_size: usize,
    /// In pools.
    pub budget: usize,
    /// Their queries lie end to end.
    pub sequences: Vec<IndexedSequence>,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexedSequence {
    /// Its first row in the keys, which may be a KV cache.
    pub first_key: usize,
    pub segment: Segment,
}

/// `V` is a slice of values, on the host or on a GPU.
#[derive(Clone, Copy)]
pub struct IndexerInputs<V> {
    /// [queries, heads * head_dim]
    pub q: V,
    /// [queries, heads]
    pub weights: V,
    /// [rows, head_dim]
    pub keys: V,
    pub gates: V,
    /// [pool_size, head_dim]
    pub position_biases: V,
}

impl Indexer {
    /// Whether every query attends to all keys up to its own.
    pub fn selects_all(&self) -> bool {
        self.most_pools() <= self.budget
    }

    pub fn queries(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.segment.queries).sum()
    }

    /// The whole pools of the longest sequence.
    pub fn most_pools(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.segment.keys / self.pool_size).max().unwrap_or(0)
    }

    /// The words of a query in [`SelectedKeys`].
    pub fn words(&self) -> usize {
        (self.most_pools() + 1).div_ceil(32)
    }

    /// `bits`: [queries, words]
    pub fn selection(&self, bits: Vec<u32>) -> SelectedKeys {
        SelectedKeys { pool_size: self.pool_size, words: self.words(), bits }
    }

    /// The number of whole pools that a segment's `query`-th query sees.
    pub(crate) fn pools_seen(&self, segment: Segment, query: usize) -> usize {
        (segment.keys - segment.queries + query + 1) / self.pool_size
    }
}

impl<V> IndexerInputs<V> {
    pub fn map<'a, W>(&'a self, convert: impl Fn(&'a V) -> W) -> IndexerInputs<W> {
        let [q, weights, keys, gates, position_biases] =
            [&self.q, &self.weights, &self.keys, &self.gates, &self.position_biases].map(convert);
        IndexerInputs { q, weights, keys, gates, position_biases }
    }
}
