//! RMSNorm and LayerNorm, with frozen weights.

use anyhow::Result;
use candle_core::DType;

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

    /// `scale · (residual + norm(x))`, in `f32`: a post-norm on its way into the residual stream.
    pub fn add_norm(&self, residual: &Var, x: &Var, norm: Norm, scale: f32) -> Result<Var> {
        let input = x.value.clone();
        let y = self.backend().output(input.shape().clone(), DType::F32)?;
        self.backend().add_norm(&norm, &input, &residual.value, scale, &y)?;
        let [d_residual, dx] = [residual, x].map(|input| input.gradient.clone());
        Ok(self.record(y.into_tensor(), residual, d_residual.is_some() || dx.is_some(), move |engine, mut dy| {
            if scale != 1.0 {
                let scaled = engine.output_like(&dy)?;
                engine.backend.add_scaled(&dy, scale, &scaled)?;
                dy = scaled.into_tensor();
            }
            if let Some(dx) = dx {
                engine.backend.norm_backward(&norm, &input, &dy, &dx.sum_with_compact_copy(engine)?)?;
            }
            d_residual.map_or(Ok(()), |gradient| gradient.add(engine, dy))
        }))
    }
}
