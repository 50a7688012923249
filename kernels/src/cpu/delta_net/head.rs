//! One head of one sequence: computes each chunk's queries, keys, values and gates, and backpropagates through them.

use std::ops::Range;

use super::chunk::{Chunk, Tokens};
use super::decays::Decays;
use super::small::Small;
use crate::cpu::activation::{Point, silu};
use crate::cpu::block::Block;
use crate::cpu::math::{add_products, add_scaled, dot, scale, sigmoid};
use crate::cpu::row;
use crate::{Cpu, Decay, DeltaHeads, DeltaInputs, DeltaNet};

pub(super) struct Head<'a> {
    pub(super) cpu: Cpu,
    pub(super) heads: DeltaHeads,
    pub(super) index: usize,
    /// Holds only this sequence's rows, and has the filters transposed to [taps, channels].
    pub(super) inputs: DeltaInputs<&'a [f32]>,
    /// The `taps - 1` rows of `qkv` that precede the sequence's rows.
    pub(super) recent: &'a [f32],
}

/// What the backward pass of SiLU and the L2 norm needs, for a chunk's queries, keys or values.
struct Prepared {
    silu_slopes: Small,
    /// Each row's length before normalization, and the target length. `None` for values, which are not normalized.
    lengths: Option<(Vec<f32>, f32)>,
}

impl Head<'_> {
    fn chunks(&self) -> Vec<Range<usize>> {
        let rows = self.inputs.qkv.len() / self.heads.channels();
        let len = Decays::chunk_tokens(self.heads.decay);
        (0..rows).step_by(len).map(|first| first..rows.min(first + len)).collect()
    }

    #[inline(always)]
    pub(super) fn forward(&self, state: &mut Small, mut out: Block) {
        for rows in self.chunks() {
            let tokens = self.tokens(&rows).0;
            let chunk = Chunk::new(self.cpu, &tokens, state);
            let result = chunk.output(state);
            rows.enumerate().for_each(|(i, at)| out.row(at).copy_from_slice(&result[i]));
            chunk.advance(state);
        }
    }

    /// Recomputes the state at each chunk's start, and then takes the chunks in reverse.
    #[inline(always)]
    pub(super) fn backward(&self, d_out: &[f32], d_qkv: [&mut Block; 3], [mut d_steps, mut d_strengths]: [Block; 2]) {
        let DeltaHeads { value_heads, key_dim, value_dim, .. } = self.heads;
        let chunks = self.chunks();
        let mut states = vec![Small::zeros(value_dim, key_dim)];
        for (number, rows) in chunks.iter().enumerate().take(chunks.len().saturating_sub(1)) {
            let mut state = states[number].clone();
            Chunk::new(self.cpu, &self.tokens(rows).0, &state).advance(&mut state);
            states.push(state);
        }
        let mut d_state = states[0].clone();
        let [dq, dk, dv] = d_qkv;
        for (rows, state) in chunks.into_iter().zip(states).rev() {
            let (tokens, prepared, decay_slopes) = self.tokens(&rows);
            let d_rows = rows.clone().map(|at| row(d_out, at * value_heads + self.index, value_dim));
            let d_out = Small { values: d_rows.collect::<Vec<_>>().concat(), cols: value_dim };
            let gradients = Chunk::new(self.cpu, &tokens, &state).backward(&state, &d_out, &mut d_state);
            for (i, at) in rows.clone().enumerate() {
                add_products(d_steps.row(at), &gradients.log_decays[i], &decay_slopes[i]);
                d_strengths.row(at)[0] += gradients.strengths[i] * tokens.strengths[i] * (1.0 - tokens.strengths[i]);
            }
            let parts =
                [(&tokens.q, gradients.q, &mut *dq), (&tokens.k, gradients.k, dk), (&tokens.v, gradients.v, dv)];
            for (((y, dy, dx), prepared), cols) in parts.into_iter().zip(prepared).zip(self.heads.columns(self.index)) {
                self.convolve_backward(&rows, &cols, &prepared.backward(y, dy), dx);
            }
        }
    }

    /// The log-decays, and their derivatives by the steps: [rows, decays] each.
    #[inline(always)]
    fn log_decays(&self, rows: &Range<usize>) -> [Small; 2] {
        let count = self.heads.decays();
        let rate = self.inputs.log_rates[self.index].exp();
        let biases = row(self.inputs.step_biases, self.index, count);
        let [mut values, mut slopes] = [(); 2].map(|()| Small::zeros(rows.len(), count));
        for (i, at) in rows.clone().enumerate() {
            let steps = row(self.inputs.steps, at * self.heads.value_heads + self.index, count);
            let Decay::ByChannel { lowest } = self.heads.decay else {
                let x = steps[0] + biases[0];
                values[i][0] = -rate * (x.max(0.0) + (-x.abs()).exp().ln_1p());
                slopes[i][0] = -rate * sigmoid(x);
                continue;
            };
            for (((value, slope), step), bias) in values[i].iter_mut().zip(&mut slopes[i]).zip(steps).zip(biases) {
                let share = sigmoid(rate * (step + bias));
                *value = lowest * share;
                *slope = lowest * rate * share * (1.0 - share);
            }
        }
        [values, slopes]
    }

    /// With what their backward pass needs, the last being the slopes of the log-decays.
    #[inline(always)]
    fn tokens(&self, rows: &Range<usize>) -> (Tokens, [Prepared; 3], Small) {
        let [q, k, v] = self.heads.columns(self.index);
        let (q, for_q) = Prepared::forward(self.convolve(rows, &q), Some(self.heads.query_length()));
        let (k, for_k) = Prepared::forward(self.convolve(rows, &k), Some(1.0));
        let (v, for_v) = Prepared::forward(self.convolve(rows, &v), None);
        let [log_decays, decay_slopes] = self.log_decays(rows);
        let strengths = rows.clone().map(|at| sigmoid(self.inputs.strengths[at * self.heads.value_heads + self.index]));
        (Tokens { q, k, v, log_decays, strengths: strengths.collect() }, [for_q, for_k, for_v], decay_slopes)
    }

    /// The convolution's weights for the input that lies `back` rows before the output row.
    #[inline(always)]
    fn filter(&self, back: usize, cols: &Range<usize>) -> &[f32] {
        &row(self.inputs.filters, self.heads.taps - 1 - back, self.heads.channels())[cols.clone()]
    }

    #[inline(always)]
    fn convolve(&self, rows: &Range<usize>, cols: &Range<usize>) -> Small {
        let mut sums = Small::zeros(rows.len(), cols.len());
        let channels = self.heads.channels();
        let taps = self.heads.taps;
        for (i, at) in rows.clone().enumerate() {
            for back in 0..taps {
                let x = match at.checked_sub(back) {
                    Some(earlier) => row(self.inputs.qkv, earlier, channels),
                    None => row(self.recent, taps - 1 + at - back, channels),
                };
                add_products(&mut sums[i], &x[cols.clone()], self.filter(back, cols));
            }
        }
        sums
    }

    #[inline(always)]
    fn convolve_backward(&self, rows: &Range<usize>, cols: &Range<usize>, d_sums: &Small, dx: &mut Block) {
        for (i, at) in rows.clone().enumerate() {
            for back in 0..self.heads.taps.min(at + 1) {
                add_products(dx.row(at - back), &d_sums[i], self.filter(back, cols));
            }
        }
    }
}

impl Prepared {
    /// Applies SiLU, and then scales each row to the `target` length.
    #[inline(always)]
    fn forward(mut x: Small, target: Option<f32>) -> (Small, Self) {
        let mut silu_slopes = Small::zeros(x.rows(), x.cols);
        let mut lengths = Vec::new();
        for (x, slope) in x.values.iter_mut().zip(&mut silu_slopes.values) {
            Point { value: *x, slope: *slope } = silu(*x);
        }
        if let Some(target) = target {
            for i in 0..x.rows() {
                lengths.push((dot(&x[i], &x[i]) + DeltaNet::EPSILON).sqrt());
                scale(&mut x[i], target / lengths[i]);
            }
        }
        (x, Self { silu_slopes, lengths: target.map(|target| (lengths, target)) })
    }

    /// For `y = target · x / length`: `dx = target / length · (dy - y (y · dy) / target²)`.
    #[inline(always)]
    fn backward(self, y: &Small, mut dy: Small) -> Small {
        if let Some((lengths, target)) = self.lengths {
            for (i, length) in lengths.into_iter().enumerate() {
                let projection = dot(&y[i], &dy[i]) / (target * target);
                add_scaled(&mut dy[i], -projection, &y[i]);
                scale(&mut dy[i], target / length);
            }
        }
        dy.times(&self.silu_slopes)
    }
}
