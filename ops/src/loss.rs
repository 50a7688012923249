//! The output head: with the cross-entropy, fused so that only a few rows of logits exist at a time; and in generation.

use anyhow::Result;
use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::backend::{Accumulator, Addends, Grouping, Part, Product};
use crate::{Activation, Tape, Tensor, TokenLosses, Var, Weight};

/// The most rows of logits at a time: enough to amortize reading the head, and 117 MB for a vocabulary of 152,000.
pub(crate) const LOGIT_ROWS: usize = 192;
/// A GPU multiplies faster beside its bandwidth, so it needs more rows for the same effect.
const LOGIT_ROWS_ON_GPU: usize = 512;

#[derive(Clone, Copy)]
pub struct LmHead<'a> {
    pub weight: &'a Weight,
    /// A logit `z` becomes `cap · tanh(z / cap)`.
    pub soft_cap: Option<f32>,
}

/// A token, with its log-probability under the model.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    /// NaN if the logits are not finite.
    pub logprob: f32,
}

/// The logits of some rows, on the device.
pub struct Logits<'a> {
    tape: &'a Tape,
    /// `f32` [rows, vocabulary]
    values: Tensor,
}

impl Logits<'_> {
    /// Each row's most likely token, and of equals the first. This waits for a GPU, which sends eight bytes a row.
    pub fn most_likely(&self) -> Result<Vec<Token>> {
        let results = self.tape.backend().most_likely(&self.values)?.to_vec()?;
        let (ids, logprobs) = results.split_at(results.len() / 2);
        Ok(ids.iter().zip(logprobs).map(|(&id, &logprob)| Token { id: id as u32, logprob }).collect())
    }

    /// One row's logits. This waits for a GPU.
    pub fn row(&self, row: usize) -> Result<Vec<f32>> {
        self.values.rows(row, 1)?.to_vec()
    }
}

impl Tape {
    pub fn logits(&self, x: &Var, head: LmHead) -> Result<Logits<'_>> {
        let mut logits = Var::constant(self.head_forward(&x.value, head.weight)?);
        if let Some(cap) = head.soft_cap {
            logits = self.activate(&logits, Activation::SoftCap(cap))?;
        }
        Ok(Logits { tape: self, values: logits.value })
    }

    /// The loss of each row of `x`. The backward pass starts from `scale` times their sum.
    pub fn cross_entropy(&self, x: &Var, head: LmHead, labels: &[u32], scale: f32) -> Result<TokenLosses> {
        let engine = self.engine();
        let backend = self.backend();
        let gradient = x.gradient.clone().filter(|_| self.is_recording());
        // The kernel overwrites the logits with their gradient, so each chunk's goes back through the head at once.
        let dx = gradient.as_ref().map(|_| engine.zeros(x.value.shape())).transpose()?;
        // Chunks of equal size.
        let most_rows = if engine.is_gpu() { LOGIT_ROWS_ON_GPU } else { LOGIT_ROWS };
        let rows = labels.len().div_ceil(labels.len().div_ceil(most_rows).max(1)).max(1);
        let mut losses = Vec::new();
        for (chunk, labels) in labels.chunks(rows).enumerate() {
            engine.check_stop()?;
            let input = x.value.rows(chunk * rows, labels.len())?;
            let logits = self.head_forward(&input, head.weight)?;
            losses.push(backend.cross_entropy(&logits, labels, head.soft_cap)?);
            if let Some(dx) = &dx {
                let dx = Accumulator::onto(dx.rows(chunk * rows, labels.len())?);
                let part = Part { x: &logits, weight: head.weight, addends: Addends::default() };
                backend.linear_backward(&[part], &self.head_product(), &dx)?;
            }
        }
        if let Some((gradient, dx)) = gradient.zip(dx) {
            self.push(move |engine| engine.backend.add_scaled(&dx, scale, &gradient.sum(engine)?));
        }
        Ok(TokenLosses(losses))
    }

    fn head_forward(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        let part = Part { x, weight, addends: Addends::default() };
        Ok(self.backend().linear(&[part], &self.head_product(), DType::F32)?.remove(0))
    }

    fn head_product(&self) -> Product {
        Product { rows: Grouping::default(), dtype: self.engine().dtype }
    }
}
