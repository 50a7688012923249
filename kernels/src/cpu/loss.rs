//! The softmax over a vocabulary: the cross-entropy, and the greedy token.

use rayon::prelude::*;

use super::Cpu;
use super::math::{exponentiate, max, probability, sum_of};

impl Cpu {
    /// Returns each row's loss, and replaces `logits`, [labels, vocabulary], by its gradient: `softmax - one_hot`.
    pub fn cross_entropy(self, logits: &mut [f32], labels: &[u32]) -> Vec<f64> {
        let rows = logits.par_chunks_mut(logits.len() / labels.len()).zip(labels);
        let losses = rows.map(|(logits, &label)| {
            vectorized!(self, {
                let label_logit = logits[label as usize];
                let (max_logit, sum) = exponentiate(logits, 1.0);
                let inverse_sum = sum.recip();
                logits.iter_mut().for_each(|weight| *weight *= inverse_sum);
                logits[label as usize] -= 1.0;
                f64::from(max_logit - label_logit) + f64::from(sum).ln()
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
