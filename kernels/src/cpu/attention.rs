//! Fused attention. A task is one head of one sequence: it packs the keys and values once, then takes the queries
//! a strip at a time, so it holds a strip of scores and never a length-by-length matrix.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::gemm::Gemm;
use super::math::{exponentiate, exponentiate_for_bf16, probability, sum_of, zero_around};
use super::pack::{Buffer, Panels, Word, f32_row, left_words};
use super::target::Target;
use super::{Cpu, row};
use crate::attention::PlacedSegment;
use crate::{Attention, AttentionGradients, AttentionInputs, Dtype, Matrix, Segment};

const STRIP_QUERIES: usize = 96;

#[derive(Default)]
struct Scratch {
    keys_t: Panels,
    keys: Panels,
    values: Panels,
    strip: Panels,
    scores: Buffer,
    score_gradients: Buffer,
    words: Buffer,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// One head of one sequence.
struct Head<'a> {
    gemm: Gemm,
    problem: &'a Attention,
    placed: PlacedSegment,
    index: usize,
    query_rows: Range<usize>,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
}

impl Cpu {
    /// Writes `out`, shaped like `q`, and `logsumexp`, [queries, heads]: each softmax's log-denominator.
    pub fn attention(
        self,
        problem: &Attention,
        inputs: AttentionInputs,
        dtype: Dtype,
        out: &mut [f32],
        logsumexp: &mut [f32],
    ) {
        Self::count_flops(problem.flops(2));
        let out = per_head(problem, out, problem.shape.head_dim, |segment| segment.queries);
        let logsumexp = per_head(problem, logsumexp, 1, |segment| segment.queries);
        (self.heads(problem, inputs, dtype), out, logsumexp).into_par_iter().with_max_len(1).for_each(
            |(head, out, logsumexp)| SCRATCH.with_borrow_mut(|scratch| head.forward(scratch, out, logsumexp)),
        );
    }

    /// Adds to `gradients`, given what [`Cpu::attention`] wrote (`out`, `logsumexp`) and the gradient of `out`.
    pub fn attention_backward(
        self,
        problem: &Attention,
        inputs: AttentionInputs,
        dtype: Dtype,
        [out, logsumexp, d_out]: [&[f32]; 3],
        gradients: AttentionGradients,
    ) {
        Self::count_flops(problem.flops(5));
        // Heads that share keys would race on dK and dV, so each head writes a copy, and the copies are summed.
        let group = problem.shape.heads / problem.shape.kv_heads;
        let head_dim = problem.shape.head_dim;
        let mut dk = self.zeros(inputs.k.len() * group);
        let mut dv = self.zeros(inputs.v.len() * group);
        let tasks = (
            self.heads(problem, inputs, dtype),
            per_head(problem, gradients.q, head_dim, |segment| segment.queries),
            per_head(problem, &mut dk, head_dim, |segment| segment.keys),
            per_head(problem, &mut dv, head_dim, |segment| segment.keys),
        );
        tasks.into_par_iter().with_max_len(1).for_each(|(head, dq, dk, dv)| {
            SCRATCH.with_borrow_mut(|scratch| head.backward(scratch, [out, logsumexp, d_out], [dq, dk, dv]));
        });
        for (by_head, total) in [(dk, gradients.k), (dv, gradients.v)] {
            for_each_row!(self, total, head_dim, |i, total| {
                for term in row(&by_head, i, group * head_dim).chunks_exact(head_dim) {
                    total.iter_mut().zip(term).for_each(|(total, term)| *total += term);
                }
            });
        }
    }

    fn heads<'a>(self, problem: &'a Attention, inputs: AttentionInputs<'a>, dtype: Dtype) -> Vec<Head<'a>> {
        let gemm = Gemm { cpu: self, word: Word::new(self, dtype) };
        let mut heads = Vec::new();
        for placed @ PlacedSegment { segment, first_query, first_key } in problem.placed_segments() {
            let query_rows = first_query..first_query + segment.queries;
            let key_rows = first_key..first_key + segment.keys;
            for index in 0..problem.shape.heads {
                let q = head_of(inputs.q, problem.shape.heads, problem.shape.head_dim, index)
                    .slice_rows(query_rows.clone());
                let [k, v] = [inputs.k, inputs.v].map(|values| {
                    head_of(values, problem.shape.kv_heads, problem.shape.head_dim, problem.kv_head(index))
                        .slice_rows(key_rows.clone())
                });
                heads.push(Head { gemm, problem, placed, index, query_rows: query_rows.clone(), q, k, v });
            }
        }
        heads
    }
}

fn head_of(values: &[f32], heads: usize, width: usize, index: usize) -> Matrix<'_> {
    Matrix::dense(values, heads * width).slice_cols(index * width..(index + 1) * width)
}

/// Splits [rows, heads * width] into one block for each task, in the order of [`Cpu::heads`].
fn per_head<'a>(
    problem: &Attention,
    values: &'a mut [f32],
    width: usize,
    rows: fn(&Segment) -> usize,
) -> Vec<Block<'a>> {
    let mut rest = Block::new(values, problem.shape.heads * width);
    let mut blocks = Vec::new();
    for segment in &problem.segments {
        let mut sequence = rest.take_rows(rows(segment));
        blocks.extend((0..problem.shape.heads).map(|_| sequence.take_cols(width)));
    }
    assert_eq!(rest.rows(), 0);
    blocks
}

impl Head<'_> {
    /// For each strip: its queries, the keys that any of them sees, and the row stride of its scores. The keys start
    /// with a panel. The stride is an odd number of cache lines, which spreads a column over the cache's sets.
    fn strips(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>, usize)> {
        let queries = self.placed.segment.queries;
        let panel = self.gemm.cpu.panel_width();
        (0..queries).step_by(STRIP_QUERIES).map(move |first| {
            let end = (first + STRIP_QUERIES).min(queries);
            let [of_first, of_last] = [first, end - 1].map(|query| self.problem.visible(self.placed, query));
            let keys = of_first.start / panel * panel..of_last.end;
            let stride = (keys.len().div_ceil(16) | 1) * 16;
            (first..end, keys, stride)
        })
    }

    /// The columns that a query sees, in scores that start with the key `first_key`.
    #[inline(always)]
    fn seen(&self, query: usize, first_key: usize) -> Range<usize> {
        let keys = self.problem.visible(self.placed, query);
        keys.start - first_key..keys.end - first_key
    }

    /// `scores` are those of all keys in the query's range.
    #[inline(always)]
    fn hide_unselected(&self, query: usize, scores: &mut [f32]) {
        if let Some(selected) = &self.problem.mask.selected {
            selected.hide_others(self.placed.first_query + query, scores);
        }
    }

    /// `origin` is the row and the column of `rhs` at which the product starts.
    fn multiply(&self, lhs: Matrix, rhs: &Panels, origin: [usize; 2], words: &mut Buffer, target: Target) {
        self.gemm.multiply_packed_from(left_words(self.gemm.cpu, self.gemm.word, lhs, words), rhs, origin, target);
    }

    fn forward(&self, scratch: &mut Scratch, mut out: Block, mut logsumexp: Block) {
        let Gemm { cpu, word } = self.gemm;
        let scale = self.problem.shape.scale;
        scratch.keys_t.pack(cpu, word, self.k.t());
        scratch.values.pack(cpu, word, self.v);
        for (queries, keys, stride) in self.strips() {
            let (first_key, keys) = (keys.start, keys.len());
            let scores = scratch.scores.take(queries.len() * stride);
            let mut out = out.take_rows(queries.len());
            let target = Target::overwrite(Block::new(scores, stride).take_cols(keys));
            self.multiply(
                self.q.slice_rows(queries.clone()),
                &scratch.keys_t,
                [0, first_key],
                &mut scratch.words,
                target,
            );

            let mut sums = [0.0; STRIP_QUERIES];
            let mut encoded = vec![0.0; word.count(keys)];
            vectorized!(cpu, {
                for ((query, scores), sum) in queries.clone().zip(scores.chunks_exact_mut(stride)).zip(&mut sums) {
                    let seen = zero_around(&mut scores[..keys], self.seen(query, first_key));
                    self.hide_unselected(query, seen);
                    let max_score;
                    if word == Word::F32 {
                        (max_score, *sum) = exponentiate(seen, scale);
                    } else {
                        (max_score, *sum) = exponentiate_for_bf16(seen, scale);
                        // The row's words replace its scores while it is still in L1.
                        word.encode_along(cpu, &scores[..keys], &mut encoded);
                        scores[..encoded.len()].copy_from_slice(&encoded);
                    }
                    logsumexp.row(query)[0] = max_score + sum.ln();
                }
            });
            let weights = Matrix::dense(scores, stride).slice_cols(0..word.count(keys));
            self.gemm.multiply_packed_from(weights, &scratch.values, [first_key, 0], Target::overwrite(out.reborrow()));
            for (i, sum) in sums[..queries.len()].iter().enumerate() {
                let inverse_sum = sum.recip();
                out.row(i).iter_mut().for_each(|value| *value *= inverse_sum);
            }
        }
    }

    /// With `P = softmax(scale · Q Kᵀ)` and `O = P V`: `dV = Pᵀ dO`, and with
    /// `dS = scale · P ∘ (dO Vᵀ - rowsum(dO ∘ O))`: `dQ = dS K` and `dK = dSᵀ Q`.
    fn backward(
        &self,
        scratch: &mut Scratch,
        [out, logsumexp, d_out]: [&[f32]; 3],
        [mut dq, mut dk, mut dv]: [Block; 3],
    ) {
        let Gemm { cpu, word } = self.gemm;
        let scale = self.problem.shape.scale;
        let query_rows = |values, width| {
            head_of(values, self.problem.shape.heads, width, self.index).slice_rows(self.query_rows.clone())
        };
        let out = query_rows(out, self.problem.shape.head_dim);
        let d_out = query_rows(d_out, self.problem.shape.head_dim);
        let logsumexp = query_rows(logsumexp, 1);
        scratch.keys_t.pack(cpu, word, self.k.t());
        scratch.keys.pack(cpu, word, self.k);
        scratch.values.pack(cpu, word, self.v.t());
        for (queries, keys, stride) in self.strips() {
            let (first_key, keys) = (keys.start, keys.len());
            let q = self.q.slice_rows(queries.clone());
            let d_out_strip = d_out.slice_rows(queries.clone());
            let p = scratch.scores.take(q.rows() * stride);
            let ds = scratch.score_gradients.take(q.rows() * stride);
            let words = &mut scratch.words;
            self.multiply(
                q,
                &scratch.keys_t,
                [0, first_key],
                words,
                Target::overwrite(Block::new(p, stride).take_cols(keys)),
            );
            self.multiply(
                d_out_strip,
                &scratch.values,
                [0, first_key],
                words,
                Target::overwrite(Block::new(ds, stride).take_cols(keys)),
            );
            vectorized!(cpu, {
                for ((query, p), ds) in queries.clone().zip(p.chunks_exact_mut(stride)).zip(ds.chunks_exact_mut(stride))
                {
                    let seen = self.seen(query, first_key);
                    self.hide_unselected(query, &mut p[seen.clone()]);
                    let logsumexp = logsumexp.get(query, 0);
                    // dO is rounded as in dO Vᵀ: among similar values, dS is the small difference of the two.
                    let mean = sum_of(f32_row(&d_out, query), f32_row(&out, query), |d, o| word.rounded(d) * o);
                    for (p, ds) in
                        zero_around(&mut p[..keys], seen.clone()).iter_mut().zip(zero_around(&mut ds[..keys], seen))
                    {
                        *p = probability(p.mul_add(scale, -logsumexp));
                        *ds = flush_to_zero(*p * (*ds - mean) * scale);
                    }
                }
            });
            let [p, ds] = [&*p, &*ds].map(|values| Matrix::dense(values, stride).slice_cols(0..keys));
            self.multiply(ds, &scratch.keys, [first_key, 0], words, Target::add_to(dq.take_rows(q.rows())));
            scratch.strip.pack(cpu, word, d_out_strip);
            self.multiply(p.t(), &scratch.strip, [0, 0], words, Target::add_to(dv.rows_from(first_key)));
            scratch.strip.pack(cpu, word, q);
            self.multiply(ds.t(), &scratch.strip, [0, 0], words, Target::add_to(dk.rows_from(first_key)));
        }
    }
}

/// Zero for a value so small that its products would be subnormal, which costs some CPUs a hundred cycles each.
#[inline(always)]
fn flush_to_zero(value: f32) -> f32 {
    if value.abs() < 1e-30 { 0.0 } else { value }
}
