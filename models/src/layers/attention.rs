//! Self-attention, with three input projections or one.

use anyhow::{Result, ensure};
use vlft_ops::{Activation, Attention, CachedAttention, HeadTransforms, KvCache, Projected, Var};

use super::{Capacity, Context, Linear, Mixer, NewNorm, Norm, Rope};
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

    /// `module` names the layer's entry in the KV cache. `norms` are those of the queries' and the keys' heads.
    fn attend(&self, context: &Context, module: &str, projected: Projected, norms: Option<&[Norm; 2]>) -> Result<Var> {
        let Context { tape, sequences, cache } = context;
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let norms = norms.map(|[q, k]| anyhow::Ok([q.loaded(false)?, k.loaded(false)?])).transpose()?;
        let rotary = self.rope.as_ref().map(|rope| sequences.rotary(tape.engine(), rope)).transpose()?;
        let transforms = HeadTransforms { head_dim, norms, rotary };
        let new_cache = |capacity: Capacity| KvCache::new(tape.engine(), capacity.tokens, kv_heads * head_dim);
        if let Some((cache, spans)) = cache.and_then(|cache| Some((cache, cache.spans.as_ref()?))) {
            let kv_cache = cache.entry(module, new_cache)?;
            let q = tape.prepare_into_cache(&projected, &transforms, &kv_cache, &cache.rows)?;
            return tape.cached_attention(&q, &kv_cache, spans, CachedAttention { heads, kv_heads, head_dim });
        }
        let qkv = tape.prepare_heads(projected, &transforms)?;
        if let Some(cache) = cache {
            tape.append_to_cache(&qkv, head_dim, &*cache.entry(module, new_cache)?, &cache.rows)?;
        }
        let segments = sequences.segments.clone();
        tape.attention(qkv, Attention { heads, kv_heads, head_dim, causal: sequences.causal, segments })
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
        let [mut q, k, v] = if context.sequences.needs_all_rows() {
            Linear::together(tape, x, [q_proj, k_proj, v_proj])?
        } else {
            let [k, v] = Linear::together(tape, x, [k_proj, v_proj])?;
            [q_proj.forward(tape, &context.sequences.output_rows(tape, x)?)?, k, v]
        };
        let mut gate = None;
        if self.is_gated {
            let [queries, logits] = tape.split(&q, self.heads.head_dim)?;
            q = queries;
            gate = Some(logits);
        }
        let mut attended =
            self.heads.attend(context, &self.name, Projected::Separate([q, k, v]), self.head_norms.as_ref())?;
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
        let qkv = Projected::Joined(self.qkv.forward(context.tape, x)?);
        self.output.add_to(context.tape, &self.heads.attend(context, &self.name, qkv, None)?, Some(residual))
    }
}
