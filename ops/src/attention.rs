//! Rotary embedding, and attention over packed sequences.

use anyhow::Result;
use vlft_kernels::Attention;

use crate::var::Gradient;
use crate::{Engine, Tape, Tensor, Var};

/// Each row's rotation: in every head, the pair `(i, pairs + i)` turns by the row's `i`-th angle.
#[derive(Clone)]
pub struct RotaryEmbedding {
    /// [rows, pairs]
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
    pub(crate) head_dim: usize,
}

impl RotaryEmbedding {
    /// `radians`: [rows, pairs]
    pub fn new(engine: &Engine, radians: &[f32], pairs: usize, head_dim: usize) -> Result<Self> {
        let (sin, cos) = radians.iter().map(|angle| angle.sin_cos()).unzip();
        let shape = (radians.len() / pairs, pairs);
        Ok(Self { cos: engine.tensor(cos, shape)?, sin: engine.tensor(sin, shape)?, head_dim })
    }
}

impl Tape {
    pub fn rotate(&self, x: &Var, angles: &RotaryEmbedding) -> Result<Var> {
        let angles = angles.clone();
        let y = self.engine().output_like(&x.value)?;
        self.backend().rotate(&angles, false, &x.value, &y)?;
        // A rotation's transpose is its inverse.
        Ok(self.record_unary(y, x, move |backend, dy, dx| backend.rotate(&angles, true, dy, dx)))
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
