//! Self-attention, with three input projections or one.

use anyhow::{Result, ensure};
use vlft_ops::{Activation, Attention, CachedAttention, KvCache, RotaryEmbedding, Tape, Var};

use super::{Capacity, LayerCache, Linear, Mixer, NewNorm, Norm, Sequences};
use crate::Selection;
use crate::config::TextConfig;
use crate::footprint::Footprint;
use crate::registry::Scope;

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    queries: usize,
    keys: usize,
    pub(crate) size: usize,
}

impl Heads {
    pub(crate) fn of_decoder(config: &TextConfig) -> Self {
        Self { queries: config.num_attention_heads, keys: config.kv_heads(), size: config.head_dim() }
    }

    /// `count` heads that share `width`, each with keys of its own.
    pub(crate) fn dividing(width: usize, count: usize) -> Result<Self> {
        ensure!(width.is_multiple_of(count), "the number of heads must divide hidden_size");
        Ok(Self { queries: count, keys: count, size: width / count })
    }

    fn attend(
        self,
        tape: &Tape,
        [q, k, v]: [Var; 3],
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var> {
        let turn =
            |x: Var, angles: Option<&RotaryEmbedding>| angles.map_or(Ok(x.clone()), |angles| tape.rotate(&x, angles));
        let q = turn(q, sequences.query_angles())?;
        let k = turn(k, sequences.angles.as_ref())?;
        let Self { queries: heads, keys: kv_heads, size: head_dim } = self;
        if let Some(LayerCache { placement, kept }) = layer_cache {
            let cache = kept.get_or_create(|| KvCache::new(tape.engine(), placement.capacity.tokens, k.width()))?;
            placement.reused_rows.iter().try_for_each(|rows| cache.clear(tape.engine(), rows))?;
            tape.append_to_cache(cache, [&k, &v], &placement.rows)?;
            if let Some(spans) = &placement.spans {
                return tape.cached_attention(&q, cache, spans, CachedAttention { heads, kv_heads, head_dim });
            }
        }
        let causal = sequences.causal;
        let segments = sequences.segments.clone();
        tape.attention([q, k, v], Attention { heads, kv_heads, head_dim, causal, segments })
    }

    fn cache_values(self, capacity: Capacity) -> usize {
        capacity.tokens * 2 * self.keys * self.size
    }

    /// Queries, keys, values and output are kept. Each has a gradient, and so has each head's copy of its keys.
    fn footprint(self, kept_besides: usize) -> Footprint {
        let queries = self.queries * self.size;
        let keys = self.keys * self.size;
        Footprint { kept: kept_besides + 2 * (queries + keys), passing: 4 * queries + 2 * keys }
    }
}

pub(crate) struct SelfAttention {
    heads: Heads,
    qkv: [Linear; 3],
    output: Linear,
    /// For each head of the queries and of the keys.
    norms: Option<[Norm; 2]>,
    /// `q_proj` gives each head a query, and after it the logits of a gate on its output.
    is_gated: bool,
}

impl SelfAttention {
    /// `output` is the last projection's name. `biases` says whether the first three, and the last, have one.
    pub(crate) fn new(scope: &Scope, width: usize, heads: Heads, output: &str, biases: [bool; 2]) -> Self {
        Self::build(scope, width, heads, output, biases, false)
    }

    pub(crate) fn gated(scope: &Scope, width: usize, heads: Heads, bias: bool) -> Self {
        Self::build(scope, width, heads, "o_proj", [bias; 2], true)
    }

    fn build(scope: &Scope, width: usize, heads: Heads, output: &str, biases: [bool; 2], is_gated: bool) -> Self {
        let queries = if is_gated { 2 * heads.queries } else { heads.queries };
        let qkv = [("q_proj", queries), ("k_proj", heads.keys), ("v_proj", heads.keys)]
            .map(|(name, count)| Linear::new(&scope.at(name), width, count * heads.size, biases[0]));
        let output = Linear::new(&scope.at(output), heads.queries * heads.size, width, biases[1]);
        Self { heads, qkv, output, norms: None, is_gated }
    }

    pub(crate) fn with_head_norms(self, scope: &Scope, norm: NewNorm, eps: f32) -> Self {
        Self { norms: Some(["q_norm", "k_norm"].map(|name| norm(&scope.at(name), self.heads.size, eps))), ..self }
    }
}

impl Mixer for SelfAttention {
    fn forward(
        &self,
        tape: &Tape,
        x: &Var,
        residual: &Var,
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var> {
        let [to_q, to_k, to_v] = &self.qkv;
        let mut gate = None;
        let mut q = to_q.forward(tape, &sequences.wanted(tape, x)?)?;
        let mut k = to_k.forward(tape, x)?;
        if self.is_gated {
            let [queries, logits] = tape.split(&q, self.heads.size)?;
            (q, gate) = (queries, Some(logits));
        }
        if let Some([q_norm, k_norm]) = &self.norms {
            (q, k) = (q_norm.forward(tape, &q)?, k_norm.forward(tape, &k)?);
        }
        let mut mixed = self.heads.attend(tape, [q, k, to_v.forward(tape, x)?], sequences, layer_cache)?;
        if let Some(gate) = gate {
            mixed = tape.glu(Activation::Sigmoid, gate, mixed)?;
        }
        self.output.add_to(tape, &mixed, Some(residual))
    }

    fn cache_values(&self, capacity: Capacity) -> usize {
        self.heads.cache_values(capacity)
    }

    fn footprint(&self, selection: &Selection) -> Footprint {
        let queries = self.output.inputs();
        let normalized = if self.norms.is_some() { queries + self.qkv[1].outputs() } else { 0 };
        // Without a gate, the last projection's input is the output that attention keeps.
        let last = if self.is_gated {
            queries + Linear::kept(&[&self.output], selection)
        } else {
            self.output.rank(selection)
        };
        self.heads.footprint(Linear::kept(&self.qkv.each_ref(), selection) + normalized + last)
    }
}

/// For a tower, where every row needs an output.
pub(crate) struct FusedAttention {
    heads: Heads,
    qkv: Linear,
    output: Linear,
}

impl FusedAttention {
    pub(crate) fn new(scope: &Scope, heads: Heads) -> Self {
        let width = heads.queries * heads.size;
        let qkv = Linear::new(&scope.at("qkv"), width, 3 * width, true);
        Self { heads, qkv, output: Linear::new(&scope.at("proj"), width, width, true) }
    }
}

impl Mixer for FusedAttention {
    fn forward(
        &self,
        tape: &Tape,
        x: &Var,
        residual: &Var,
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var> {
        let qkv = tape.split(&self.qkv.forward(tape, x)?, x.width())?;
        self.output.add_to(tape, &self.heads.attend(tape, qkv, sequences, layer_cache)?, Some(residual))
    }

    fn cache_values(&self, capacity: Capacity) -> usize {
        self.heads.cache_values(capacity)
    }

    fn footprint(&self, selection: &Selection) -> Footprint {
        self.heads.footprint(Linear::kept(&[&self.qkv], selection) + self.output.rank(selection))
    }
}
