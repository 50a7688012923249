//! RMSNorm and LayerNorm, with frozen weights.

use anyhow::Result;

use crate::{Norm, Tape, Var};

impl Tape {
    pub fn norm(&self, x: &Var, norm: Norm) -> Result<Var> {
        let engine = self.engine();
        let input = x.value.clone();
        let y = if norm.keep_f32 { engine.output_like(&input)? } else { engine.compact_output(input.shape())? };
        self.backend().norm(&norm, &input, &y)?;
        let y = self.record_unary(y, x, move |backend, dy, dx| backend.norm_backward(&norm, &input, dy, dx));
        // The gradient can be compact even where the output is kept in `f32`.
        Ok(y.with_compact_gradient(engine))
    }
}
