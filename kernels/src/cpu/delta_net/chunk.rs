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
//! Queries and keys both *read* the state in the same way, so they are stacked: `X = [Q; K]`.

use super::small::{Small, add_products, add_scaled, scale};
use crate::Cpu;
use crate::cpu::math::{dot, exp, sum};

/// A chunk's inputs in one head, or their gradients.
pub(super) struct Tokens {
    pub(super) q: Small,
    pub(super) k: Small,
    pub(super) v: Small,
    pub(super) log_decays: Vec<f32>,
    pub(super) strengths: Vec<f32>,
}

pub(super) struct Chunk<'a> {
    cpu: Cpu,
    tokens: &'a Tokens,
    len: usize,
    /// `exp(γ)` and `exp(γ[last] - γ)`.
    from_start: Vec<f32>,
    to_end: Vec<f32>,
    /// `[D; D]`, masked to `j ≤ i` for the queries and to `j < i` for the keys.
    decays: Small,
    /// `X`
    readers: Small,
    /// `exp(γ) ∘ X`
    decayed_readers: Small,
    /// `[P; A]`
    scores: Small,
    w: Small,
    u: Small,
}

/// `e^exponent`. A result below e^-30 becomes zero, which changes no sum and avoids subnormal products.
#[inline(always)]
fn decay_factor(exponent: f64) -> f32 {
    if exponent < -30.0 { 0.0 } else { exp(exponent as f32) }
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub(super) fn new(cpu: Cpu, tokens: &'a Tokens, state: &Small) -> Self {
        // γ is summed in `f64`, since it may reach thousands and only its differences count.
        let len = tokens.strengths.len();
        let mut sums = Vec::from_iter(tokens.log_decays.iter().map(|&decay| f64::from(decay)));
        (1..len).for_each(|i| sums[i] += sums[i - 1]);
        let mut decays = Small::zeros(2 * len, len);
        let mut from_start = vec![0.0; len];
        for i in 0..len {
            for (out, earlier) in decays[i].iter_mut().zip(&sums[..=i]) {
                *out = decay_factor(sums[i] - earlier);
            }
            decays.values.copy_within(i * len..i * len + i, (len + i) * len);
            from_start[i] = decay_factor(sums[i]);
        }
        let readers = tokens.q.above(&tokens.k);
        let to_end = decays[len - 1].to_vec();
        let scores = Small::product(cpu, readers.all(), tokens.k.all().t()).times(&decays);
        let decayed_readers = readers.clone().scaled(&from_start);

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
        Self { cpu, tokens, len, from_start, to_end, decays, readers, decayed_readers, scores, w, u }
    }

    pub(super) fn output(&self, state: &Small) -> Small {
        let mut out = Small::product(self.cpu, self.decayed_readers.part(0..self.len), state.all().t());
        out.add_product(self.cpu, self.scores.part(0..self.len), self.u.all());
        out
    }

    /// Updates `state` from the chunk's start to its end.
    #[inline(always)]
    pub(super) fn advance(&self, state: &mut Small) {
        scale(&mut state.values, self.from_start[self.len - 1]);
        state.add_product(self.cpu, self.u.all().t(), self.tokens.k.clone().scaled(&self.to_end).all());
    }

    /// Updates `d_state` from the chunk's end to its start. `Y = [d_out; -dW]` is the gradient of what `X` reads.
    #[inline(always)]
    pub(super) fn backward(&self, state: &Small, d_out: &Small, d_state: &mut Small) -> Tokens {
        let cpu = self.cpu;
        let len = self.len;
        let Tokens { k, strengths, .. } = self.tokens;
        let mut du = Small::product(cpu, self.scores.part(0..len).t(), d_out.all());
        du.add_product(cpu, k.clone().scaled(&self.to_end).all(), d_state.all().t());
        let mut dw = Small::zeros(len, du.cols);
        let mut d_strengths = vec![0.0; len];
        for i in (0..len).rev() {
            for j in i + 1..len {
                add_scaled(&mut du[i], -self.scores[len + j][i], &dw[j]);
            }
            add_scaled(&mut dw[i], strengths[i], &du[i]);
            d_strengths[i] = dot(&du[i], &self.w[i]);
        }

        let y = d_out.above(&dw.clone().scaled(&[-1.0]));
        let d_scores = Small::product(cpu, y.all(), self.u.all().t());
        let mut d_readers = Small::product(cpu, y.all(), state.all()).scaled(&self.from_start);
        let mut d_writers = Small::product(cpu, self.u.all(), d_state.all()).scaled(&self.to_end);
        scale(&mut d_state.values, self.from_start[len - 1]);
        let start_to_end = dot(&state.values, &d_state.values);
        let log_decays = self.log_decay_gradients(&d_scores, &d_readers, &d_writers, start_to_end);

        let d_products = d_scores.times(&self.decays);
        d_readers.add_product(cpu, d_products.all(), k.all());
        d_writers.add_product(cpu, d_products.all().t(), self.readers.all());
        d_state.add_product(cpu, y.all().t(), self.decayed_readers.all());
        add_scaled(&mut d_writers.values, 1.0, &d_readers.values.split_off(len * k.cols));
        Tokens { q: d_readers, k: d_writers, v: dw, log_decays, strengths: d_strengths }
    }

    /// Token `i`'s decay scales every path from a write before `i` to a read at or after `i`. The initial state is
    /// a write, whose paths `d_readers` holds, and the final state as a read, whose paths `d_writers` holds.
    #[inline(always)]
    fn log_decay_gradients(
        &self,
        d_scores: &Small,
        d_readers: &Small,
        d_writers: &Small,
        start_to_end: f32,
    ) -> Vec<f32> {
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
        out
    }
}
