//! The KV cache, and attention over it. Neither has a backward pass.

use std::ops::Range;

use anyhow::Result;
use vlft_kernels::{AttentionHeads, SelectedKeys};

use crate::backend::HeadsForward;
use crate::{Engine, HeadTransforms, Projected, RowIndex, Tape, Tensor, Var};

/// One layer's keys and values: [rows, kv_heads * head_dim] each. A row holds nothing until it is written.
pub struct KvCache([Tensor; 2]);

/// For each query, the cache rows that it attends to: [queries, 2], as the first row and the count.
#[derive(Clone)]
pub struct Spans(Tensor);

impl KvCache {
    pub fn new(engine: &Engine, rows: usize, width: usize) -> Result<Self> {
        let [k, v] = [(); 2].map(|()| engine.compact_output((rows, width)));
        Ok(Self([k?.into_tensor(), v?.into_tensor()]))
    }

    pub fn matrices(&self) -> [&Tensor; 2] {
        self.0.each_ref()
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
    /// [`Tape::prepare_heads`], with the keys and values written to `rows` of the cache. Returns the queries.
    pub fn prepare_into_cache(
        &self,
        qkv: &Projected,
        transforms: &HeadTransforms,
        cache: &KvCache,
        rows: &RowIndex,
    ) -> Result<Var> {
        let heads = qkv.heads(0, transforms);
        let x = &qkv.matrix(0).value;
        let q = self.engine().output_as(x, (heads.rows, heads.columns().len()))?.into_tensor();
        self.write_to_cache(Some(HeadsForward { heads: &heads, x, to: None, out: &q }), qkv, transforms, cache, rows)?;
        Ok(Var::constant(q))
    }

    /// Writes finished keys and values to `rows` of the cache.
    pub fn append_to_cache(&self, [k, v]: [&Var; 2], head_dim: usize, cache: &KvCache, rows: &RowIndex) -> Result<()> {
        self.write_to_cache(
            None,
            &Projected::Separate([k, k, v].map(Var::clone)),
            &HeadTransforms::none(head_dim),
            cache,
            rows,
        )
    }

    fn write_to_cache(
        &self,
        queries: Option<HeadsForward>,
        qkv: &Projected,
        transforms: &HeadTransforms,
        KvCache(cache): &KvCache,
        rows: &RowIndex,
    ) -> Result<()> {
        let heads = [1, 2].map(|part| qkv.heads(part, transforms));
        let cached = [0, 1].map(|at| HeadsForward {
            heads: &heads[at],
            x: &qkv.matrix(at + 1).value,
            to: Some(&rows.device),
            out: &cache[at],
        });
        self.backend().prepare_heads(&Vec::from_iter(cached.into_iter().chain(queries)))
    }

    /// `q`: [queries, heads * head_dim]
    pub fn cached_attention(
        &self,
        q: &Var,
        cache: &KvCache,
        spans: &Spans,
        selected: Option<&SelectedKeys>,
        shape: AttentionHeads,
    ) -> Result<Var> {
        let KvCache([k, v]) = cache;
        let out = self.engine().output_like(&q.value)?;
        self.backend().cached_attention(shape, &spans.0, selected, [&q.value, k, v], &out)?;
        Ok(Var::constant(out.into_tensor()))
    }
}
