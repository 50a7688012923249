//! Attention of one new query for each sequence. The KV cache is read in place, as packing it would take longer.

use rayon::prelude::*;

use super::math::{dot, exponentiate};
use super::{Cpu, row};
use crate::{AttentionInputs, CachedAttention};

impl Cpu {
    /// Writes `out`, shaped like `q`. `spans`: [queries, 2], the first row of each query's keys, and their number.
    pub fn cached_attention(self, problem: CachedAttention, spans: &[u32], inputs: AttentionInputs, out: &mut [f32]) {
        let CachedAttention { heads, kv_heads, head_dim } = problem;
        assert!(out.len() == inputs.q.len() && 2 * out.len() == spans.len() * heads * head_dim);
        // A task takes the query heads that share a KV head, and reads each key once for all of them.
        let task_width = heads / kv_heads * head_dim;
        out.par_chunks_mut(task_width).enumerate().for_each(|(task, out)| {
            let [first, keys] = [0, 1].map(|field| spans[task / kv_heads * 2 + field] as usize);
            let vector = |key: usize| (first + key) * kv_heads + task % kv_heads;
            let mut scores = vec![0.0; heads / kv_heads * keys];
            vectorized!(self, {
                for key in 0..keys {
                    for (head, q) in row(inputs.q, task, task_width).chunks_exact(head_dim).enumerate() {
                        scores[head * keys + key] = dot(q, row(inputs.k, vector(key), head_dim));
                    }
                }
                for scores in scores.chunks_exact_mut(keys) {
                    let inverse_sum = exponentiate(scores, problem.scale()).1.recip();
                    scores.iter_mut().for_each(|score| *score *= inverse_sum);
                }
                out.fill(0.0);
                for key in 0..keys {
                    for (head, out) in out.chunks_exact_mut(head_dim).enumerate() {
                        let weight = scores[head * keys + key];
                        let v = row(inputs.v, vector(key), head_dim);
                        out.iter_mut().zip(v).for_each(|(out, v)| *out = weight.mul_add(*v, *out));
                    }
                }
            });
        });
    }
}
