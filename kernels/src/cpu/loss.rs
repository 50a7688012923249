//! Softmax cross-entropy.

use rayon::prelude::*;

use super::Cpu;
use super::math::exponentiate;

impl Cpu {
    /// Returns the summed loss, and replaces `logits`, [labels, vocabulary], by its gradient: `softmax - one_hot`.
    pub fn cross_entropy(self, logits: &mut [f32], labels: &[u32]) -> f64 {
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
        losses.collect::<Vec<_>>().iter().sum()
    }
}
