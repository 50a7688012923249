//! Rotary embedding, and attention over packed sequences.

use anyhow::Result;
use vlft_kernels::Attention;

use crate::var::Gradient;
use crate::{Engine, RotaryEmbedding, Tape, Var};

impl RotaryEmbedding {
    /// `angle(row, pair)` is in radians. Only the first `pairs` pairs of each head are rotated.
    pub fn new(
        engine: &Engine,
        [rows, pairs]: [usize; 2],
        head_dim: usize,
        angle: impl Fn(usize, usize) -> f32,
    ) -> Result<Self> {
        let mut sines = Vec::new();
        let cos = engine.tensor_with((rows, pairs), || {
            let cosines;
            (sines, cosines) = (0..rows * pairs).map(|at| angle(at / pairs, at % pairs).sin_cos()).unzip();
            Ok(cosines)
        })?;
        Ok(Self { cos, sin: engine.tensor_with((rows, pairs), || Ok(sines))?, head_dim })
    }
}

impl Tape {
    pub fn rotate(&self, x: &Var, rotary: RotaryEmbedding) -> Result<Var> {
        let y = self.engine().output_like(&x.value)?;
        self.backend().rotate(&rotary, false, &x.value, &y)?;
        // A rotation's transpose is its inverse.
        Ok(self.record_unary(y, x, move |backend, dy, dx| backend.rotate(&rotary, true, dy, dx)))
    }

    /// `q`: [queries, heads * head_dim]; `k` and `v`: [keys, kv_heads * head_dim].
    pub fn attention(&self, qkv: [Var; 3], problem: Attention) -> Result<Var> {
        let [y, logsumexp] = self.backend().attention(&problem, qkv.each_ref().map(Var::value), self.engine().dtype)?;
        let needed = qkv.iter().any(|input| input.gradient.is_some());
        Ok(self.record(y.clone(), &qkv[0].clone(), needed, move |engine, dy| {
            let [dq, dk, dv] = qkv.each_ref().map(|input| Gradient::sum_or_scratch(input, engine));
            let inputs = qkv.each_ref().map(Var::value);
            let saved = [&y, &logsumexp, &dy];
            engine.backend.attention_backward(&problem, inputs, engine.dtype, saved, [&dq?, &dk?, &dv?])
        }))
    }
}
