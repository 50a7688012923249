//! The softmax over a vocabulary: the cross-entropy, and the greedy token.

use rayon::prelude::*;

use super::Cpu;
use super::activation::soft_cap;
use super::math::{exponentiate, max, probability, sum_of};

#[inline(always)]
fn plain_loss(logits: &mut [f32], label: usize) -> f64 {
    let label_logit = logits[label];
    let (max_logit, sum) = exponentiate(logits, 1.0);
    let inverse_sum = sum.recip();
    logits.iter_mut().for_each(|weight| *weight *= inverse_sum);
    logits[label] -= 1.0;
    f64::from(max_logit - label_logit) + f64::from(sum).ln()
}

/// The cap's slope follows from its value, so the capped logits are kept and their exponentials computed twice.
#[inline(always)]
fn capped_loss(logits: &mut [f32], label: usize, cap: f32) -> f64 {
    logits.iter_mut().for_each(|logit| *logit = soft_cap(*logit, cap).value);
    let label_logit = logits[label];
    let max_logit = max(logits);
    let sum = sum_of(logits, logits, |logit, _| probability(logit - max_logit));
    let inverse_sum = sum.recip();
    let slope = |capped: f32| 1.0 - capped * capped * (cap * cap).recip();
    logits.iter_mut().for_each(|logit| *logit = probability(*logit - max_logit) * inverse_sum * slope(*logit));
    logits[label] -= slope(label_logit);
    f64::from(max_logit - label_logit) + f64::from(sum).ln()
}

impl Cpu {
    /// Returns each row's loss, and replaces `logits`, [labels, vocabulary], by its gradient: `softmax - one_hot`. With
    /// a `soft_cap`, the loss is that of the capped logits, and the gradient that of the raw ones.
    pub fn cross_entropy(self, logits: &mut [f32], labels: &[u32], soft_cap: Option<f32>) -> Vec<f64> {
        let rows = logits.par_chunks_mut(logits.len() / labels.len()).zip(labels);
        let losses = rows.map(|(logits, &label)| {
            vectorized!(self, {
                match soft_cap {
                    Some(cap) => capped_loss(logits, label as usize, cap),
                    None => plain_loss(logits, label as usize),
                }
            })
        });
        losses.collect()
    }

    /// Writes each row's first column with the largest logit, and that column's log-probability. The column is exact
    /// as an `f32`, since no vocabulary has 2^24 tokens. A NaN or an infinity in the row makes the log-probability NaN.
    pub fn most_likely(self, logits: &[f32], columns: &mut [f32], logprobs: &mut [f32]) {
        (logits.par_chunks(logits.len() / columns.len()), columns, logprobs).into_par_iter().for_each(
            |(logits, column, logprob)| {
                vectorized!(self, {
                    let largest = max(logits);
                    *column = logits.iter().position(|&logit| logit == largest).unwrap_or(0) as f32;
                    *logprob = -sum_of(logits, logits, |logit, _| probability(logit - largest)).ln();
                });
            },
        );
    }
}
