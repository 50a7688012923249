//! RMSNorm and LayerNorm, with frozen gains.

use anyhow::Result;

use crate::{Tape, Tensor, Var};

/// Normalizes each run of as many values as `gain` has: LayerNorm where there is a bias, RMSNorm where there is none.
pub struct Norm {
    pub gain: Tensor,
    pub bias: Option<Tensor>,
    pub eps: f32,
}

impl Tape {
    pub fn norm(&self, x: &Var, norm: Norm) -> Result<Var> {
        let (input, y) = (x.value.clone(), self.engine().output_like(&x.value)?);
        self.backend().norm(&norm, &input, &y)?;
        let y = self.record_unary(y, x, move |backend, dy, dx| backend.norm_backward(&norm, &input, dy, dx));
        // A router needs the value exactly, but several matmuls and their adapters each add to the gradient.
        Ok(y.with_compact_gradient(self.engine()))
    }
}
