//! Attention over packed sequences.

use anyhow::Result;
use vlft_kernels::Attention;

use crate::var::Gradient;
use crate::{Tape, Var};

impl Tape {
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
