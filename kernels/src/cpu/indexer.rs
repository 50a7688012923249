//! Sparse attention's indexer. A task scores a strip of queries with one matmul, in `f32`.

use rayon::prelude::*;

use super::block::Block;
use super::gemm::Gemm;
use super::math::exponentiate;
use super::pack::Word;
use super::target::Target;
use super::{Cpu, row};
use crate::{IndexedSequence, Indexer, IndexerInputs, Matrix, SelectedKeys};

const STRIP_QUERIES: usize = 8;

impl Cpu {
    pub fn select_keys(self, problem: &Indexer, inputs: IndexerInputs<&[f32]>) -> SelectedKeys {
        let Indexer { heads, head_dim, budget, .. } = *problem;
        let words = problem.words();
        let mut bits = vec![u32::MAX; problem.queries() * words];
        let mut first_row = 0;
        for &sequence @ IndexedSequence { segment, .. } in &problem.sequences {
            let pools = self.pool_keys(problem, inputs, sequence);
            let strips = bits[first_row * words..][..segment.queries * words].par_chunks_mut(STRIP_QUERIES * words);
            strips.enumerate().for_each(|(strip, bits)| {
                let queries = strip * STRIP_QUERIES..strip * STRIP_QUERIES + bits.len() / words;
                let count = problem.pools_seen(segment, queries.end - 1);
                if count <= budget {
                    return;
                }
                let vectors = (first_row + queries.start) * heads..(first_row + queries.end) * heads;
                let q = Matrix::dense(inputs.q, head_dim).slice_rows(vectors);
                let keys = Matrix::dense(&pools, head_dim).slice_rows(0..count).t();
                let mut products = vec![0.0; q.rows() * count];
                Self::count_flops(2 * products.len() * head_dim);
                let target = Target::add_to(Block::new(&mut products, count));
                Gemm { cpu: self, word: Word::F32 }.multiply(q, keys, None, target);
                for ((query, products), bits) in queries.zip(products.chunks(heads * count)).zip(bits.chunks_mut(words))
                {
                    let mut scores = vec![0.0; problem.pools_seen(segment, query)];
                    vectorized!(self, {
                        for (products, weight) in
                            products.chunks(count).zip(row(inputs.weights, first_row + query, heads))
                        {
                            scores
                                .iter_mut()
                                .zip(products)
                                .for_each(|(score, product)| *score += weight * product.max(0.0));
                        }
                    });
                    clear_all_but_best(&scores, budget, bits);
                }
            });
            first_row += segment.queries;
        }
        problem.selection(bits)
    }

    /// [the sequence's whole pools, head_dim]
    fn pool_keys(self, problem: &Indexer, inputs: IndexerInputs<&[f32]>, sequence: IndexedSequence) -> Vec<f32> {
        let Indexer { head_dim, pool_size, .. } = *problem;
        let mut pools = vec![0.0; sequence.segment.keys / pool_size * head_dim];
        for_each_row!(self, &mut pools, head_dim, |pool, out| {
            let first = (sequence.first_key + pool * pool_size) * head_dim;
            let mut weights = vec![0.0; pool_size];
            for (channel, out) in out.iter_mut().enumerate() {
                let members = (channel..).step_by(head_dim);
                for (weight, at) in weights.iter_mut().zip(members.clone()) {
                    *weight = inputs.gates[first + at] + inputs.position_biases[at];
                }
                let (_, sum) = exponentiate(&mut weights, 1.0);
                *out =
                    weights.iter().zip(members).map(|(weight, at)| weight * inputs.keys[first + at]).sum::<f32>() / sum;
            }
        });
        pools
    }
}

fn clear_all_but_best(scores: &[f32], budget: usize, bits: &mut [u32]) {
    if scores.len() > budget {
        let mut order = Vec::from_iter(0..scores.len());
        order.select_nth_unstable_by(budget, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        order[budget..].iter().for_each(|pool| bits[pool / 32] ^= 1 << (pool % 32));
    }
}
