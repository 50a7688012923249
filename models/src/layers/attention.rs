//! Self-attention, with three input projections or one.

use anyhow::{Result, ensure};
use vlft_ops::{
    Activation, Attention, AttentionHeads, AttentionMask, HeadTransform, HeadTransforms, KvCache, Projected,
    SelectedKeys, Var,
};

use super::{Capacity, Context, Linear, Mixer, NewNorm, Norm, Rope};
use crate::config::TextConfig;
use crate::registry::Scope;

/// Attention between its projections: the heads' layout, their RoPE, and their window.
#[derive(Clone)]
pub(crate) struct Heads {
    pub(crate) shape: AttentionHeads,
    pub(crate) rope: Option<Rope>,
    pub(crate) window: Option<SlidingWindow>,
}

#[derive(Clone, Copy)]
pub(crate) struct SlidingWindow {
    /// The most keys that a query sees up to and with its own.
    pub(crate) size: usize,
    /// An image's tokens also see the later tokens of that image.
    pub(crate) has_bidirectional_images: bool,
}

impl Heads {
    pub(crate) fn of_decoder(config: &TextConfig, rope: &Rope) -> Self {
        let shape = AttentionHeads::new(config.num_attention_heads, config.kv_heads(), config.head_dim());
        Self { shape, rope: Some(rope.clone()), window: None }
    }

    /// Multi-head attention without shared keys, and without RoPE.
    pub(crate) fn dividing(hidden_size: usize, heads: usize) -> Result<Self> {
        ensure!(hidden_size.is_multiple_of(heads), "the number of heads must divide hidden_size");
        Ok(Self { shape: AttentionHeads::new(heads, heads, hidden_size / heads), rope: None, window: None })
    }

    /// `norms` are those of the queries' and the keys' heads.
    pub(crate) fn transforms(&self, context: &Context, norms: [Option<&Norm>; 2]) -> Result<HeadTransforms> {
        let rotary =
            self.rope.as_ref().map(|rope| context.sequences.rotary(context.tape.engine(), rope)).transpose()?;
        let [queries, keys] = [0, 1].map(|part| {
            let norm = norms[part].map(|norm| norm.loaded(false)).transpose()?;
            anyhow::Ok(HeadTransform { norm, rotary: rotary.as_ref().map(|tables| tables[part].clone()) })
        });
        Ok(HeadTransforms { head_dim: self.shape.head_dim, parts: [queries?, keys?] })
    }

    /// `module` names the layer's entry in the KV cache.
    pub(crate) fn attend(
        &self,
        context: &Context,
        module: &str,
        projected: Projected,
        transforms: &HeadTransforms,
    ) -> Result<Var> {
        self.attend_to(None, context, module, projected, transforms)
    }

    /// [`Heads::attend`], only to the `selected` keys if there is a selection.
    pub(crate) fn attend_to(
        &self,
        selected: Option<SelectedKeys>,
        Context { tape, sequences, cache }: &Context,
        module: &str,
        projected: Projected,
        transforms: &HeadTransforms,
    ) -> Result<Var> {
        let shape @ AttentionHeads { kv_heads, head_dim, .. } = self.shape;
        let window = self.window.map(|window| window.size);
        let new_cache = |capacity: Capacity| KvCache::new(tape.engine(), capacity.tokens, kv_heads * head_dim);
        if let Some((cache, spans)) = cache.and_then(|cache| Some((cache, cache.spans.as_ref()?))) {
            let kv_cache = cache.entry(module, new_cache)?;
            let q = tape.prepare_into_cache(&projected, transforms, &kv_cache, &cache.rows)?;
            let spans = spans.within(tape.engine(), window.unwrap_or(usize::MAX))?;
            return tape.cached_attention(&q, &kv_cache, &spans, selected.as_ref(), shape);
        }
        let qkv = tape.prepare_heads(projected, transforms)?;
        if let Some(cache) = cache {
            tape.append_to_cache([&qkv[1], &qkv[2]], head_dim, &*cache.entry(module, new_cache)?, &cache.rows)?;
        }
        let sees_images_whole = self.window.is_some_and(|window| window.has_bidirectional_images);
        let bidirectional_spans = if sees_images_whole { sequences.tile_rows.clone() } else { Vec::new() };
        let mask = AttentionMask { causal: sequences.causal, window, bidirectional_spans, selected };
        tape.attention(qkv, Attention { shape, mask, segments: sequences.segments.clone() })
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
        let shape @ AttentionHeads { kv_heads, head_dim, .. } = heads.shape;
        let q_heads = if is_gated { 2 * shape.heads } else { shape.heads };
        let qkv = [("q_proj", q_heads), ("k_proj", kv_heads), ("v_proj", kv_heads)]
            .map(|(name, count)| Linear::new(&scope.at(name), hidden_size, count * head_dim, qkv_bias));
        let output = scope.at(output_name.unwrap_or("o_proj"));
        let output = Linear::new(&output, shape.heads * head_dim, hidden_size, output_bias);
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
            let [queries, logits] = tape.split(&q, self.heads.shape.head_dim)?;
            q = queries;
            gate = Some(logits);
        }
        let norms = self.head_norms.as_ref().map_or([None; 2], |norms| norms.each_ref().map(Some));
        let transforms = self.heads.transforms(context, norms)?;
        let mut attended = self.heads.attend(context, &self.name, Projected::Separate([q, k, v]), &transforms)?;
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
    head_norms: Option<[Norm; 2]>,
}

impl FusedAttention {
    pub(crate) fn new(scope: &Scope, heads: Heads) -> Self {
        let hidden_size = heads.shape.heads * heads.shape.head_dim;
        let qkv = Linear::new(&scope.at("qkv"), hidden_size, 3 * hidden_size, true);
        let output = Linear::new(&scope.at("proj"), hidden_size, hidden_size, true);
        Self { name: scope.name.clone(), heads, qkv, output, head_norms: None }
    }

    /// With `q_norm` and `k_norm` on each head.
    pub(crate) fn with_head_norms(self, scope: &Scope, eps: f32) -> Self {
        let norm = |name| Norm::rms(&scope.at(name), self.heads.shape.head_dim, eps);
        Self { head_norms: Some(["q_norm", "k_norm"].map(norm)), ..self }
    }
}

impl Mixer for FusedAttention {
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var> {
        let qkv = Projected::Joined(self.qkv.forward(context.tape, x)?);
        let norms = self.head_norms.as_ref().map_or([None; 2], |norms| norms.each_ref().map(Some));
        let attended = self.heads.attend(context, &self.name, qkv, &self.heads.transforms(context, norms)?)?;
        self.output.add_to(context.tape, &attended, Some(residual))
    }
}
