//! A mixture of experts' router: each token's `top_k` largest logits, and the softmax over those; or the
//! same by sigmoids.

use rayon::prelude::*;

use super::Cpu;
use super::math::{dot, exponentiate, sigmoid};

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

    /// [`Cpu::route`] by the largest `sigmoid(logit) + bias`. The weights are the chosen sigmoids, over their sum.
    pub fn route_by_sigmoid(self, logits: &[f32], biases: &[f32], top_k: usize) -> (Vec<u32>, Vec<f32>) {
        let experts = biases.len();
        let mut biased = logits.to_vec();
        for_each_row!(self, &mut biased, experts, |_, biased| {
            biased.iter_mut().zip(biases).for_each(|(logit, bias)| *logit = sigmoid(*logit) + bias);
        });
        let (choices, mut weights) = self.route(&biased, experts, top_k);
        for_each_row!(self, &mut weights, top_k, |token, weights| {
            for (weight, &choice) in weights.iter_mut().zip(&choices[token * top_k..]) {
                *weight = sigmoid(logits[token * experts + choice as usize]);
            }
            let sum: f32 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= sum);
        });
        (choices, weights)
    }

    /// The softmax's backward, `w ∘ (dw - w · dw)`, added at the chosen logits. Sigmoids over their sum are the softmax
    /// of `ln sigmoid(logit)`, whose slope is `sigmoid(-logit)`: only that router gives its `logits`.
    pub fn route_backward(
        self,
        choices: &[u32],
        weights: &[f32],
        d_weights: &[f32],
        top_k: usize,
        logits: Option<&[f32]>,
        d_logits: &mut [f32],
    ) {
        let experts = d_logits.len() / (choices.len() / top_k);
        for (token, d_logits) in d_logits.chunks_exact_mut(experts).enumerate() {
            let of_token = token * top_k..(token + 1) * top_k;
            let mean = dot(&weights[of_token.clone()], &d_weights[of_token.clone()]);
            for i in of_token {
                let expert = choices[i] as usize;
                let slope = logits.map_or(1.0, |logits| sigmoid(-logits[token * experts + expert]));
                d_logits[expert] += weights[i] * (d_weights[i] - mean) * slope;
            }
        }
    }
}
