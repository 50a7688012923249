//! RMSNorm and LayerNorm, with frozen weights.

use anyhow::Result;

use crate::backend::Accumulator;
use crate::{Engine, Norm, Tape, Tensor, Var};

impl Norm {
    pub(crate) fn output(&self, engine: &Engine, x: &Tensor) -> Result<Accumulator> {
        if self.keep_f32 { engine.output_like(x) } else { engine.compact_output(x.shape()) }
    }
}

impl Tape {
    pub fn norm(&self, x: &Var, norm: Norm) -> Result<Var> {
        let input = x.value.clone();
        let y = norm.output(self.engine(), &input)?;
        self.backend().norm(&norm, &input, &y)?;
        let dx = x.gradient.clone();
        let y = self.record(y.into_tensor(), x, dx.is_some(), move |engine, dy| {
            dx.map_or(Ok(()), |dx| engine.backend.norm_backward(&norm, &input, &dy, &dx.sum_with_compact_copy(engine)?))
        });
        // The gradient can be compact even where the output is kept in `f32`.
        Ok(y.with_compact_gradient(self.engine()))
    }
}
