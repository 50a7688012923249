//! The output head and the cross-entropy, fused so that only a few rows of logits exist at a time.

use anyhow::Result;
use candle_core::Device;

use crate::backend::{Product, Sum};
use crate::{Grouping, Tape, Var, Weight};

/// Rows of logits at a time: enough to repay reading the head, and 117 MB at Qwen's vocabulary.
pub const LOGIT_ROWS: usize = 192;

impl Tape {
    /// Each row's logits, in `f32` and on the host. This waits for a GPU.
    pub fn logits(&self, x: &Var, head: &Weight) -> Result<Vec<Vec<f32>>> {
        let (engine, logits) = (self.engine(), self.engine().output((x.rows(), head.shape[1]))?);
        self.backend().matmul(&x.value, head, Product::Transposed, &Grouping::default(), engine.dtype, &logits)?;
        Ok(logits.to_device(&Device::Cpu)?.to_vec2()?)
    }

    /// The loss, summed over the rows of `x`. The backward pass starts from `scale` times this sum.
    pub fn cross_entropy(&self, x: &Var, head: &Weight, labels: &[u32], scale: f32) -> Result<f64> {
        let (engine, backend, plain) = (self.engine(), self.backend(), Grouping::default());
        let gradient = x.gradient.clone().filter(|_| self.is_recording());
        // The logits' gradient is at hand here, so it goes back through the head at once.
        let dx = gradient.as_ref().map(|_| engine.zeros(x.value.shape())).transpose()?;
        let (mut losses, rows) = (Vec::new(), labels.len().div_ceil(labels.len().div_ceil(LOGIT_ROWS).max(1)).max(1));
        for (chunk, labels) in labels.chunks(rows).enumerate() {
            engine.check_stop()?;
            let logits = engine.output((labels.len(), head.shape[1]))?;
            let input = x.value.narrow(0, chunk * rows, labels.len())?;
            backend.matmul(&input, head, Product::Transposed, &plain, engine.dtype, &logits)?;
            losses.push(backend.cross_entropy(&logits, labels)?);
            if let Some(dx) = &dx {
                let dx = Sum::onto(dx.narrow(0, chunk * rows, labels.len())?);
                backend.matmul(&logits, head, Product::Plain, &plain, engine.dtype, &dx)?;
            }
        }
        if let Some((gradient, dx)) = gradient.zip(dx) {
            self.push(move |engine| engine.backend.add_scaled(&dx, scale, &gradient.sum(engine)?));
        }
        // Only now does the host wait for the device.
        losses.iter().try_fold(0.0, |sum, loss| Ok(sum + loss.to_scalar::<f64>()?))
    }
}
