//! The output head and the cross-entropy, fused so that only a few rows of logits exist at a time.

use anyhow::Result;

use crate::backend::{Product, Sum};
use crate::{Grouping, Tape, Var, Weight};

/// Rows of logits at a time: enough to repay reading the head, and 117 MB at Qwen's vocabulary.
pub const LOGIT_ROWS: usize = 192;

impl Tape {
    /// Each row's logits, in `f32` and on the host. This waits for a GPU.
    pub fn logits(&self, x: &Var, head: &Weight) -> Result<Vec<Vec<f32>>> {
        let (engine, logits) = (self.engine(), self.engine().output((x.rows(), head.shape[1]))?);
        self.backend().matmul(&x.value, head, Product::Transposed, &Grouping::default(), engine.dtype, &logits)?;
        Ok(logits.to_vec()?.chunks(head.shape[1]).map(<[f32]>::to_vec).collect())
    }

    /// The loss, summed over the rows of `x`. The backward pass starts from `scale` times this sum.
    pub fn cross_entropy(&self, x: &Var, head: &Weight, labels: &[u32], scale: f32) -> Result<f64> {
        let (engine, backend, plain) = (self.engine(), self.backend(), Grouping::default());
        let gradient = x.gradient.clone().filter(|_| self.is_recording());
        // The logits' gradient is at hand here, so it goes back through the head at once.
        let dx = gradient.as_ref().map(|_| engine.zeros(x.value.shape())).transpose()?;
        let rows = labels.len().div_ceil(labels.len().div_ceil(LOGIT_ROWS).max(1)).max(1);
        let mut loss = None;
        for (chunk, labels) in labels.chunks(rows).enumerate() {
            engine.check_stop()?;
            let logits = engine.output((labels.len(), head.shape[1]))?;
            let input = x.value.rows(chunk * rows, labels.len())?;
            backend.matmul(&input, head, Product::Transposed, &plain, engine.dtype, &logits)?;
            loss = Some(backend.cross_entropy(&logits, labels, loss)?);
            if let Some(dx) = &dx {
                let dx = Sum::onto(dx.rows(chunk * rows, labels.len())?);
                backend.matmul(&logits, head, Product::Plain, &plain, engine.dtype, &dx)?;
            }
        }
        if let Some((gradient, dx)) = gradient.zip(dx) {
            self.push(move |engine| engine.backend.add_scaled(&dx, scale, &gradient.sum(engine)?));
        }
        // Only now does the host wait for the device.
        loss.map_or(Ok(0.0), |loss| loss.to_scalar())
    }
}
