//! A mixture of experts' router: each token's `top_k` largest logits, and the softmax over those.

use rayon::prelude::*;

use super::Cpu;
use super::math::{dot, exponentiate};

impl Cpu {
    /// `logits`: [tokens, experts]. Returns choices and weights, both [tokens, top_k]. A tie goes to the lower expert.
    pub fn route(self, logits: &[f32], experts: usize, top_k: usize) -> (Vec<u32>, Vec<f32>) {
        let count = logits.len() / experts * top_k;
        let mut choices = vec![0; count];
        let mut weights = vec![0.0; count];
        let tokens = (logits.par_chunks(experts), choices.par_chunks_mut(top_k), weights.par_chunks_mut(top_k));
        tokens.into_par_iter().with_min_len(64).for_each_init(Vec::new, |order, (logits, choices, weights)| {
            order.clear();
            order.extend(0..experts as u32);
            order.select_nth_unstable_by(top_k - 1, |&a, &b| {
                logits[b as usize].total_cmp(&logits[a as usize]).then(a.cmp(&b))
            });
            choices.copy_from_slice(&order[..top_k]);
            choices.sort_unstable();
            weights.iter_mut().zip(choices).for_each(|(weight, choice)| *weight = logits[*choice as usize]);
            let (_, sum) = vectorized!(self, exponentiate(weights, 1.0));
            weights.iter_mut().for_each(|weight| *weight /= sum);
        });
        (choices, weights)
    }

    /// The softmax's backward, `w ∘ (dw - w · dw)`, added at the chosen logits.
    pub fn route_backward(
        self,
        choices: &[u32],
        weights: &[f32],
        d_weights: &[f32],
        top_k: usize,
        d_logits: &mut [f32],
    ) {
        let experts = d_logits.len() / (choices.len() / top_k);
        for (token, d_logits) in d_logits.chunks_exact_mut(experts).enumerate() {
            let of_token = token * top_k..(token + 1) * top_k;
            let mean = dot(&weights[of_token.clone()], &d_weights[of_token.clone()]);
            of_token.for_each(|i| d_logits[choices[i] as usize] += weights[i] * (d_weights[i] - mean));
        }
    }
}
