//! Self-attention, with three input projections or one.

use anyhow::{Result, ensure};
use vlft_ops::{Activation, Attention, CachedAttention, KvCache, Var};

use super::{Context, Linear, Mixer, NewNorm, Norm, Rope};
use crate::config::TextConfig;
use crate::registry::Scope;

/// Attention between its projections: the heads' layout, and their RoPE.
#[derive(Clone)]
pub(crate) struct Heads {
    heads: usize,
    kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) rope: Option<Rope>,
}

impl Heads {
    pub(crate) fn of_decoder(config: &TextConfig, rope: &Rope) -> Self {
        let heads = config.num_attention_heads;
        Self { heads, kv_heads: config.kv_heads(), head_dim: config.head_dim(), rope: Some(rope.clone()) }
    }

    /// Multi-head attention without shared keys, and without RoPE.
    pub(crate) fn dividing(hidden_size: usize, heads: usize) -> Result<Self> {
        ensure!(hidden_size.is_multiple_of(heads), "the number of heads must divide hidden_size");
        Ok(Self { heads, kv_heads: heads, head_dim: hidden_size / heads, rope: None })
    }

    /// `module` names the layer's entry in the KV cache.
    fn attend(&self, context: &Context, module: &str, [mut q, mut k, v]: [Var; 3]) -> Result<Var> {
        let Context { tape, sequences, cache } = context;
        let Self { heads, kv_heads, head_dim, .. } = *self;
        if let Some(rope) = &self.rope {
            q = sequences.query_positions.rotate(tape, &q, rope)?;
            k = sequences.key_positions.rotate(tape, &k, rope)?;
        }
        if let Some(cache) = cache {
            let kv_cache = cache.entry(module, || KvCache::new(tape.engine(), cache.capacity.tokens, k.width()))?;
            cache.reused_rows.iter().try_for_each(|rows| kv_cache.clear(tape.engine(), rows))?;
            tape.append_to_cache(&kv_cache, [&k, &v], &cache.rows)?;
            if let Some(spans) = &cache.spans {
                return tape.cached_attention(&q, &kv_cache, spans, CachedAttention { heads, kv_heads, head_dim });
            }
        }
        let segments = sequences.segments.clone();
        tape.attention([q, k, v], Attention { heads, kv_heads, head_dim, causal: sequences.causal, segments })
    }
}

/// How a family's [`SelfAttention`] differs from Llama's, which is the default.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionOptions {
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    /// The output projection's name, if it is not `o_proj`.
    pub(crate) output_name: Option<&'static str>,
    /// `q_norm` and `k_norm` on each head, with their epsilon.
    pub(crate) head_norms: Option<(NewNorm, f32)>,
    /// `q_proj` gives each head a query, followed by the logits of a sigmoid gate on that head's output.
    pub(crate) is_gated: bool,
}

impl AttentionOptions {
    pub(crate) fn with_bias(bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..Self::default() }
    }
}

pub(crate) struct SelfAttention {
    name: String,
    heads: Heads,
    qkv: [Linear; 3],
    output: Linear,
    head_norms: Option<[Norm; 2]>,
    is_gated: bool,
}

impl SelfAttention {
    pub(crate) fn new(scope: &Scope, hidden_size: usize, heads: Heads, options: AttentionOptions) -> Self {
        let AttentionOptions { qkv_bias, output_bias, output_name, head_norms, is_gated } = options;
        let head_dim = heads.head_dim;
        let q_heads = if is_gated { 2 * heads.heads } else { heads.heads };
        let qkv = [("q_proj", q_heads), ("k_proj", heads.kv_heads), ("v_proj", heads.kv_heads)]
            .map(|(name, count)| Linear::new(&scope.at(name), hidden_size, count * head_dim, qkv_bias));
        let output = scope.at(output_name.unwrap_or("o_proj"));
        let output = Linear::new(&output, heads.heads * head_dim, hidden_size, output_bias);
        let head_norms =
            head_norms.map(|(norm, eps)| ["q_norm", "k_norm"].map(|name| norm(&scope.at(name), head_dim, eps)));
        Self { name: scope.name.clone(), heads, qkv, output, head_norms, is_gated }
    }
}

impl Mixer for SelfAttention {
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var> {
        let tape = context.tape;
        let [q_proj, k_proj, v_proj] = &self.qkv;
        let mut gate = None;
        let mut q = q_proj.forward(tape, &context.sequences.output_rows(tape, x)?)?;
        let mut k = k_proj.forward(tape, x)?;
        if self.is_gated {
            let [queries, logits] = tape.split(&q, self.heads.head_dim)?;
            q = queries;
            gate = Some(logits);
        }
        if let Some([q_norm, k_norm]) = &self.head_norms {
            q = q_norm.forward(tape, &q)?;
            k = k_norm.forward(tape, &k)?;
        }
        let mut attended = self.heads.attend(context, &self.name, [q, k, v_proj.forward(tape, x)?])?;
        if let Some(gate) = gate {
            attended = tape.glu(Activation::Sigmoid, gate, attended)?;
        }
        self.output.add_to(tape, &attended, Some(residual))
    }
}

/// Attention with one `qkv` projection. It computes an output for every row, so it serves only vision towers.
pub(crate) struct FusedAttention {
    name: String,
    heads: Heads,
    qkv: Linear,
    output: Linear,
}

impl FusedAttention {
    pub(crate) fn new(scope: &Scope, heads: Heads) -> Self {
        let hidden_size = heads.heads * heads.head_dim;
        let qkv = Linear::new(&scope.at("qkv"), hidden_size, 3 * hidden_size, true);
        let output = Linear::new(&scope.at("proj"), hidden_size, hidden_size, true);
        Self { name: scope.name.clone(), heads, qkv, output }
    }
}

impl Mixer for FusedAttention {
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var> {
        let qkv = context.tape.split(&self.qkv.forward(context.tape, x)?, x.width())?;
        self.output.add_to(context.tape, &self.heads.attend(context, &self.name, qkv)?, Some(residual))
    }
}
