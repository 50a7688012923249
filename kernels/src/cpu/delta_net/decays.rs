//! The decays between a chunk's tokens. `γ` is the running sum of the log-decays, in a column for each decay.

use super::small::{Small, multiply};
use crate::cpu::math::{add_scaled, exp};
use crate::{Cpu, Decay};

pub(super) struct Decays {
    /// `exp(γ)`
    pub(super) from_start: Small,
    /// `exp(γ[last] - γ)`
    pub(super) to_end: Small,
    /// For the stacked queries and keys, masked to `j ≤ i` and to `j < i`: `exp(γ[i] - γ[j])` if a head has one decay,
    /// and else one.
    pairs: Small,
    /// A channel's decay from token `j` to token `i` is the product of these: `exp(γ[i] - γ[middle])` for the token
    /// that reads, and its reciprocal for the one that writes.
    by_channel: Option<[Small; 2]>,
}

/// A decay below this becomes zero, which changes no sum and avoids subnormal products.
const NEGLIGIBLE: f32 = 1e-13;

#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < NEGLIGIBLE { 0.0 } else { decay }
}

impl Decays {
    /// Longer chunks spend more time on scores, and shorter ones on packing the state. See also [`Decay::LOWEST`].
    pub(super) fn chunk_tokens(decay: Decay) -> usize {
        if decay == Decay::ByHead { 64 } else { 16 }
    }

    #[inline(always)]
    pub(super) fn new(log_decays: &Small) -> Self {
        if log_decays.cols == 1 { Self::by_head(&log_decays.values) } else { Self::by_channel(log_decays) }
    }

    #[inline(always)]
    fn by_head(log_decays: &[f32]) -> Self {
        // γ is summed in `f64`, since it may reach thousands and only its differences count.
        let len = log_decays.len();
        let mut sums = Vec::from_iter(log_decays.iter().map(|&decay| f64::from(decay)));
        (1..len).for_each(|i| sums[i] += sums[i - 1]);
        let mut pairs = Small::zeros(2 * len, len);
        let mut from_start = Small::zeros(len, 1);
        for i in 0..len {
            for (out, earlier) in pairs[i].iter_mut().zip(&sums[..=i]) {
                *out = flushed(exp((sums[i] - earlier) as f32));
            }
            pairs.values.copy_within(i * len..i * len + i, (len + i) * len);
            from_start.values[i] = flushed(exp(sums[i] as f32));
        }
        Self { from_start, to_end: Small { values: pairs[len - 1].to_vec(), cols: 1 }, pairs, by_channel: None }
    }

    #[inline(always)]
    fn by_channel(log_decays: &Small) -> Self {
        let len = log_decays.rows();
        let mut sums = log_decays.clone();
        let mut pairs = Small::zeros(2 * len, len);
        let mut sum = vec![0.0; sums.cols];
        for i in 0..len {
            add_scaled(&mut sum, 1.0, &log_decays[i]);
            sums[i].copy_from_slice(&sum);
            pairs[i][..=i].fill(1.0);
            pairs[len + i][..i].fill(1.0);
        }
        let [mut from_start, mut to_end, mut reading, mut writing] = [(); 4].map(|()| Small::zeros(len, sums.cols));
        for i in 0..len {
            let [own, middle, last] = [&sums[i], &sums[(len - 1) / 2], &sums[len - 1]];
            let [from_start, to_end, reading, writing] =
                [&mut from_start[i], &mut to_end[i], &mut reading[i], &mut writing[i]];
            for channel in 0..own.len() {
                from_start[channel] = flushed(exp(own[channel]));
                to_end[channel] = flushed(exp(last[channel] - own[channel]));
                reading[channel] = exp(own[channel] - middle[channel]);
                writing[channel] = reading[channel].recip();
            }
        }
        Self { from_start, to_end, pairs, by_channel: Some([reading, writing]) }
    }

    /// Decays a state, or its gradient, over the whole chunk.
    #[inline(always)]
    pub(super) fn apply(&self, state: &mut Small) {
        for row in state.values.chunks_exact_mut(state.cols) {
            multiply(row, &self.from_start[self.from_start.rows() - 1]);
        }
    }

    /// `x` with the factors of the tokens that read (0) or write (1).
    #[inline(always)]
    fn on_side(&self, side: usize, x: Small) -> Small {
        match &self.by_channel {
            Some(factors) => x.times(&factors[side]),
            None => x,
        }
    }

    /// The decayed product of each of the `readers` with each key that it sees.
    #[inline(always)]
    pub(super) fn scores(&self, cpu: Cpu, readers: &Small, k: &Small) -> Small {
        let [readers, k] = [self.on_side(0, readers.clone()), self.on_side(1, k.clone())];
        Small::product(cpu, readers.all(), k.all().t()).times(&self.pairs)
    }

    /// The gradients of both inputs of [`Decays::scores`].
    #[inline(always)]
    pub(super) fn scores_backward(&self, cpu: Cpu, readers: &Small, k: &Small, d_scores: Small) -> [Small; 2] {
        let [readers, k] = [self.on_side(0, readers.clone()), self.on_side(1, k.clone())];
        let d_products = d_scores.times(&self.pairs);
        [
            self.on_side(0, Small::product(cpu, d_products.all(), k.all())),
            self.on_side(1, Small::product(cpu, d_products.all().t(), readers.all())),
        ]
    }
}
