//! The delta rule for a chunk of tokens at once, as matrix products.
//!
//! Let `γ` be the running sum of the log-decays, `S` the state at the chunk's start, and `U = β ∘ W` what each token
//! writes. With `D[i, j] = exp(γ[i] - γ[j])`, let `P = D ∘ Q Kᵀ` for `j ≤ i`, and `A = D ∘ K Kᵀ` for `j < i`. Then
//!
//! ```text
//! W = V - (exp(γ) ∘ K) Sᵀ - A U, row by row
//! out = (exp(γ) ∘ Q) Sᵀ + P U
//! S ← exp(γ[last]) S + Uᵀ (exp(γ[last] - γ) ∘ K)
//! ```
//!
//! Queries and keys both *read* the state in the same way, so they are stacked: `X = [Q; K]`. With a decay
//! for each channel, `D` moves inside the sums of `Q Kᵀ` and `K Kᵀ`.

use super::decays::Decays;
use super::small::Small;
use crate::Cpu;
use crate::cpu::math::{add_products, add_scaled, dot, scale, sum};

/// A chunk's inputs in one head, or their gradients.
pub(super) struct Tokens {
    pub(super) q: Small,
    pub(super) k: Small,
    pub(super) v: Small,
    /// [tokens, decays]
    pub(super) log_decays: Small,
    pub(super) strengths: Vec<f32>,
}

pub(super) struct Chunk<'a> {
    cpu: Cpu,
    tokens: &'a Tokens,
    len: usize,
    decays: Decays,
    /// `X`
    readers: Small,
    /// `exp(γ) ∘ X`
    decayed_readers: Small,
    /// `[P; A]`
    scores: Small,
    w: Small,
    u: Small,
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub(super) fn new(cpu: Cpu, tokens: &'a Tokens, state: &Small) -> Self {
        let len = tokens.strengths.len();
        let decays = Decays::new(&tokens.log_decays);
        let readers = tokens.q.above(&tokens.k);
        let scores = decays.scores(cpu, &readers, &tokens.k);
        let decayed_readers = readers.clone().times(&decays.from_start);

        let recalled = Small::product(cpu, decayed_readers.part(len..2 * len), state.all().t());
        let mut w = tokens.v.clone();
        let mut u = Small::zeros(len, tokens.v.cols);
        add_scaled(&mut w.values, -1.0, &recalled.values);
        for i in 0..len {
            for j in 0..i {
                add_scaled(&mut w[i], -scores[len + i][j], &u[j]);
            }
            add_scaled(&mut u[i], tokens.strengths[i], &w[i]);
        }
        Self { cpu, tokens, len, decays, readers, decayed_readers, scores, w, u }
    }

    pub(super) fn output(&self, state: &Small) -> Small {
        let mut out = Small::product(self.cpu, self.decayed_readers.part(0..self.len), state.all().t());
        out.add_product(self.cpu, self.scores.part(0..self.len), self.u.all());
        out
    }

    /// Updates `state` from the chunk's start to its end.
    #[inline(always)]
    pub(super) fn advance(&self, state: &mut Small) {
        self.decays.apply(state);
        state.add_product(self.cpu, self.u.all().t(), self.tokens.k.clone().times(&self.decays.to_end).all());
    }

    /// Updates `d_state` from the chunk's end to its start. `Y = [d_out; -dW]` is the gradient of what `X` reads.
    #[inline(always)]
    pub(super) fn backward(&self, state: &Small, d_out: &Small, d_state: &mut Small) -> Tokens {
        let cpu = self.cpu;
        let len = self.len;
        let Tokens { k, strengths, .. } = self.tokens;
        let mut du = Small::product(cpu, self.scores.part(0..len).t(), d_out.all());
        du.add_product(cpu, k.clone().times(&self.decays.to_end).all(), d_state.all().t());
        let mut dw = Small::zeros(len, du.cols);
        let mut d_strengths = vec![0.0; len];
        for i in (0..len).rev() {
            for j in i + 1..len {
                add_scaled(&mut du[i], -self.scores[len + j][i], &dw[j]);
            }
            add_scaled(&mut dw[i], strengths[i], &du[i]);
            d_strengths[i] = dot(&du[i], &self.w[i]);
        }

        let mut y = d_out.above(&dw);
        scale(&mut y.values[dw.values.len()..], -1.0);
        let d_scores = Small::product(cpu, y.all(), self.u.all().t());
        let mut d_readers = Small::product(cpu, y.all(), state.all()).times(&self.decays.from_start);
        let mut d_writers = Small::product(cpu, self.u.all(), d_state.all()).times(&self.decays.to_end);
        self.decays.apply(d_state);
        let [as_readers, as_writers] = self.decays.scores_backward(cpu, &self.readers, k, d_scores.clone());
        let log_decays = match self.tokens.log_decays.cols {
            1 => self.head_decay_gradients(&d_scores, &d_readers, &d_writers, dot(&state.values, &d_state.values)),
            _ => self.channel_decay_gradients([state, d_state], [&d_readers, &d_writers], [&as_readers, &as_writers]),
        };

        add_scaled(&mut d_readers.values, 1.0, &as_readers.values);
        add_scaled(&mut d_writers.values, 1.0, &as_writers.values);
        d_state.add_product(cpu, y.all().t(), self.decayed_readers.all());
        add_scaled(&mut d_writers.values, 1.0, &d_readers.values.split_off(len * k.cols));
        Tokens { q: d_readers, k: d_writers, v: dw, log_decays, strengths: d_strengths }
    }

    /// The paths of [`Chunk::head_decay_gradients`], for each channel. Those between tokens that cross token `i` are
    /// the ones that are read at or after `i`, less the ones that are also written there.
    #[inline(always)]
    fn channel_decay_gradients(
        &self,
        [state, d_state]: [&Small; 2],
        [d_readers, d_writers]: [&Small; 2],
        [as_readers, as_writers]: [&Small; 2],
    ) -> Small {
        let k = &self.tokens.k;
        let mut out = Small::zeros(self.len, k.cols);
        let mut to_end = vec![0.0; k.cols];
        for line in 0..state.rows() {
            add_products(&mut to_end, &state[line], &d_state[line]);
        }
        for i in 0..self.len {
            out[i].copy_from_slice(&to_end);
            add_products(&mut to_end, &k[i], &d_writers[i]);
        }
        let [mut read, mut written] = [(); 2].map(|()| vec![0.0; k.cols]);
        for i in (0..self.len).rev() {
            for reader in [i, self.len + i] {
                add_products(&mut read, &self.readers[reader], &d_readers[reader]);
                add_products(&mut read, &self.readers[reader], &as_readers[reader]);
            }
            add_products(&mut written, &k[i], &as_writers[i]);
            add_scaled(&mut out[i], 1.0, &read);
            add_scaled(&mut out[i], -1.0, &written);
        }
        out
    }

    /// Token `i`'s decay scales every path from a write before `i` to a read at or after `i`. The initial state is
    /// a write, whose paths `d_readers` holds, and the final state as a read, whose paths `d_writers` holds.
    #[inline(always)]
    fn head_decay_gradients(&self, d_scores: &Small, d_readers: &Small, d_writers: &Small, start_to_end: f32) -> Small {
        let mut from_start = start_to_end;
        let mut from_token = vec![0.0; self.len];
        let mut out = vec![0.0; self.len];
        for (j, paths) in from_token.iter_mut().enumerate() {
            *paths = dot(&self.tokens.k[j], &d_writers[j]);
        }
        for (i, out) in out.iter_mut().enumerate().rev() {
            for reader in [i, self.len + i] {
                from_start += dot(&self.readers[reader], &d_readers[reader]);
                add_products(&mut from_token, &d_scores[reader], &self.scores[reader]);
            }
            *out = from_start + sum(&from_token[..i]);
        }
        Small { values: out, cols: 1 }
    }
}
