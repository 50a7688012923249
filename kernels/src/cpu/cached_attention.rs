//! Attention of new queries to a KV cache. A task takes one sequence's queries in the heads that share a KV head.

use std::cell::RefCell;

use rayon::prelude::*;

use super::block::Block;
use super::gemm::Gemm;
use super::math::{exponentiate, zero_around};
use super::pack::{Buffer, Panels, Word};
use super::target::Target;
use super::{Cpu, row};
use crate::{AttentionHeads, AttentionInputs, Matrix, SelectedKeys};

thread_local!(static SCRATCH: RefCell<(Panels, [Buffer; 2])> = RefCell::default());

impl Cpu {
    /// Writes `out`, shaped like `q`. `spans`: [queries, 2], the first row of each query's keys, and their number.
    pub fn cached_attention(
        self,
        shape: AttentionHeads,
        spans: &[u32],
        selected: Option<&SelectedKeys>,
        inputs: AttentionInputs,
        out: &mut [f32],
    ) {
        let AttentionHeads { heads, kv_heads, head_dim, scale } = shape;
        assert!(out.len() == inputs.q.len() && 2 * out.len() == spans.len() * heads * head_dim);
        let sharing = heads / kv_heads;
        let mut out = Block::new(out, heads * head_dim);
        let mut first_query = 0;
        let mut tasks = Vec::new();
        // The spans of one sequence overlap.
        for spans in
            spans.as_chunks::<2>().0.chunk_by(|&[first, count], next| (first..first + count).contains(&next[0]))
        {
            let mut out = out.take_rows(spans.len());
            tasks.extend((0..kv_heads).map(|kv_head| (first_query, spans, kv_head, out.take_cols(sharing * head_dim))));
            first_query += spans.len();
        }

        let gemm = Gemm { cpu: self, word: Word::F32 };
        tasks.into_par_iter().for_each(|(first_query, spans, kv_head, mut out)| {
            let first_key = spans[0][0] as usize;
            let seen = |&[first, count]: &[u32; 2]| first as usize - first_key..(first + count) as usize - first_key;
            let keys = spans.iter().map(|span| seen(span).end).max().unwrap_or(0);
            let [k, v] = [inputs.k, inputs.v].map(|cache| {
                let of_head =
                    Matrix::dense(cache, kv_heads * head_dim).slice_cols(kv_head * head_dim..(kv_head + 1) * head_dim);
                of_head.slice_rows(first_key..first_key + keys)
            });
            SCRATCH.with_borrow_mut(|(panels, [vectors, scores])| {
                // [queries * sharing, head_dim]: first the queries, and then their outputs.
                let vectors = vectors.take(spans.len() * sharing * head_dim);
                for (query, vectors) in (first_query..).zip(vectors.chunks_exact_mut(sharing * head_dim)) {
                    vectors.copy_from_slice(row(inputs.q, query * kv_heads + kv_head, sharing * head_dim));
                }
                let scores = scores.take(spans.len() * sharing * keys);
                panels.pack(self, gemm.word, k.t());
                gemm.multiply_packed(
                    Matrix::dense(vectors, head_dim),
                    panels,
                    Target::overwrite(Block::new(scores, keys)),
                );
                vectorized!(self, {
                    for (index, scores) in scores.chunks_exact_mut(keys).enumerate() {
                        let seen = zero_around(scores, seen(&spans[index / sharing]));
                        if let Some(selected) = selected {
                            selected.hide_others(first_query + index / sharing, seen);
                        }
                        let inverse_sum = exponentiate(seen, scale).1.recip();
                        seen.iter_mut().for_each(|score| *score *= inverse_sum);
                    }
                });
                panels.pack(self, gemm.word, v);
                gemm.multiply_packed(
                    Matrix::dense(scores, keys),
                    panels,
                    Target::overwrite(Block::new(vectors, head_dim)),
                );
                vectors
                    .chunks_exact(sharing * head_dim)
                    .enumerate()
                    .for_each(|(query, vectors)| out.write_row(query, vectors));
            });
        });
    }
}
