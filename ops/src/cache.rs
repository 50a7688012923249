//! The KV cache, and attention over it. Neither has a backward pass.

use std::ops::Range;

use anyhow::Result;
use vlft_kernels::CachedAttention;

use crate::backend::Accumulator;
use crate::{Engine, RowIndex, Tape, Tensor, Var};

/// One layer's keys and values: [rows, kv_heads * head_dim] each.
pub struct KvCache([Accumulator; 2]);

/// For each query, the cache rows that it attends to: [queries, 2], as the first row and the count.
pub struct Spans(Tensor);

impl KvCache {
    pub fn new(engine: &Engine, rows: usize, width: usize) -> Result<Self> {
        Ok(Self([engine.compact_output((rows, width))?, engine.compact_output((rows, width))?]))
    }

    /// Zeroes `rows`, for another sequence: appending adds to what a row holds.
    pub fn clear(&self, engine: &Engine, rows: &Range<usize>) -> Result<()> {
        self.0.iter().try_for_each(|all| engine.backend.clear(&all.rows(rows.start, rows.len())?))
    }
}

impl Spans {
    pub fn new(engine: &Engine, spans: impl Iterator<Item = Range<usize>>) -> Result<Self> {
        let fields: Vec<_> = spans.flat_map(|span| [span.start as u32, span.len() as u32]).collect();
        let shape = (fields.len() / 2, 2);
        Ok(Self(engine.tensor(fields, shape)?))
    }
}

impl Tape {
    /// Writes keys and values to `rows` of the cache, which are new or have been cleared.
    pub fn append_to_cache(&self, cache: &KvCache, new: [&Var; 2], rows: &RowIndex) -> Result<()> {
        new.iter().zip(&cache.0).try_for_each(|(new, all)| self.backend().scatter_rows(&new.value, &rows.device, all))
    }

    /// `q`: [sequences, heads * head_dim]
    pub fn cached_attention(&self, q: &Var, cache: &KvCache, spans: &Spans, problem: CachedAttention) -> Result<Var> {
        let KvCache([k, v]) = cache;
        let out = self.engine().output_like(&q.value)?;
        self.backend().cached_attention(problem, &spans.0, [&q.value, k, v], &out)?;
        Ok(Var::constant(out.into_tensor()))
    }
}
