//! RMSNorm and LayerNorm, with frozen gains.

use anyhow::Result;

use crate::{Tape, Tensor, Var};

/// Normalizes each run of as many values as `gain` has: LayerNorm where there is a bias, RMSNorm where there is none.
pub struct Norm {
    pub gain: Tensor,
    pub bias: Option<Tensor>,
    pub eps: f32,
    /// The output stays as exact as the input, for an exact product. Otherwise it is stored in the type of the matmuls.
    pub exact: bool,
}

impl Tape {
    pub fn norm(&self, x: &Var, norm: Norm) -> Result<Var> {
        let engine = self.engine();
        let input = x.value.clone();
        let y = if norm.exact { engine.output_like(&input)? } else { engine.compact_output(input.shape())? };
        self.backend().norm(&norm, &input, &y)?;
        let y = self.record_unary(y, x, move |backend, dy, dx| backend.norm_backward(&norm, &input, dy, dx));
        // Only the value of an exact one needs `f32`.
        Ok(y.with_compact_gradient(engine))
    }
}
