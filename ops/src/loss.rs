//! The output head and the cross-entropy, fused so that only a few rows of logits exist at a time.

use anyhow::Result;
use candle_core::DType;

use crate::backend::{Accumulator, Addends, Product};
use crate::{Grouping, Tape, Var, Weight};

/// The most rows of logits at a time: enough to amortize reading the head, and 117 MB for a vocabulary of 152,000.
pub(crate) const LOGIT_ROWS: usize = 192;

impl Tape {
    /// Each row's logits, in `f32` and on the host. This waits for a GPU.
    pub fn logits(&self, x: &Var, head: &Weight) -> Result<Vec<Vec<f32>>> {
        let logits = self.backend().linear(&x.value, &self.head_product(head), Addends::default(), DType::F32)?;
        Ok(logits.to_vec()?.chunks(head.shape[1]).map(<[f32]>::to_vec).collect())
    }

    /// The loss, summed over the rows of `x`. The backward pass starts from `scale` times this sum.
    pub fn cross_entropy(&self, x: &Var, head: &Weight, labels: &[u32], scale: f32) -> Result<f64> {
        let engine = self.engine();
        let backend = self.backend();
        let product = self.head_product(head);
        let gradient = x.gradient.clone().filter(|_| self.is_recording());
        // The kernel overwrites the logits with their gradient, so each chunk's goes back through the head at once.
        let dx = gradient.as_ref().map(|_| engine.zeros(x.value.shape())).transpose()?;
        // Chunks of equal size.
        let rows = labels.len().div_ceil(labels.len().div_ceil(LOGIT_ROWS).max(1)).max(1);
        let mut loss = None;
        for (chunk, labels) in labels.chunks(rows).enumerate() {
            engine.check_stop()?;
            let input = x.value.rows(chunk * rows, labels.len())?;
            let logits = backend.linear(&input, &product, Addends::default(), DType::F32)?;
            loss = Some(backend.cross_entropy(&logits, labels, loss)?);
            if let Some(dx) = &dx {
                let dx = Accumulator::onto(dx.rows(chunk * rows, labels.len())?);
                backend.linear_backward(&logits, &product, None, &dx)?;
            }
        }
        if let Some((gradient, dx)) = gradient.zip(dx) {
            self.push(move |engine| engine.backend.add_scaled(&dx, scale, &gradient.sum(engine)?));
        }
        // Only now does the host wait for the device.
        loss.map_or(Ok(0.0), |loss| loss.to_scalar())
    }

    fn head_product(&self, head: &Weight) -> Product {
        Product { weight: head.clone(), rows: Grouping::default(), dtype: self.engine().dtype }
    }
}
