//! The parameters of Gated DeltaNet: linear attention, in which each head has a state matrix in place of a KV cache.
//!
//! A row of `qkv` holds the queries, keys and values of all heads. The rows pass through a depthwise causal
//! convolution and SiLU. Keys are then normalized to length 1, and queries to length `1 / sqrt(key_dim)`. With a
//! token's [`Decay`] `α` and strength `β = sigmoid(strength)`, a head's state `S`, [value_dim, key_dim], takes these steps:
//!
//! ```text
//! S ← S α      w = v - S k      S ← S + β w kᵀ      out = S q
//! ```

use std::ops::Range;

/// Packed sequences. Neither the convolution nor a state reaches from one sequence into the next.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    pub heads: DeltaHeads,
    pub lengths: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    /// Consecutive value heads share one head of queries and keys.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The convolution's kernel size, in rows.
    pub taps: usize,
    pub decay: Decay,
}

/// How `ln α` follows from `rate = exp(log_rate)` and `x = step + step_bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// `-rate · softplus(x)`, for a whole head.
    ByHead,
    /// `lowest · sigmoid(rate · x)`, for each of a state's columns. `lowest` is within [`Decay::LOWEST`] and zero.
    ByChannel { lowest: f32 },
}

impl Decay {
    /// The chunked kernels divide by the decay over half of 16 tokens, and multiply two such factors.
    pub const LOWEST: f32 = -5.0;
}

/// `V` is a slice of values, on the host or on a GPU.
#[derive(Clone, Copy)]
pub struct DeltaInputs<V> {
    /// [rows, channels]
    pub qkv: V,
    /// [rows, value_heads * decays]
    pub steps: V,
    /// [rows, value_heads]
    pub strengths: V,
    /// [channels, taps], with the oldest row's weight first.
    pub filters: V,
    /// [value_heads]
    pub log_rates: V,
    /// [value_heads * decays]
    pub step_biases: V,
}

/// The state that generation carries from one call to the next. In a call without one, sequences start from zeros.
pub struct Carried<I, M> {
    /// Each sequence's slot. No two sequences have the same slot.
    pub slots: I,
    /// [slots, taps - 1, channels]: the latest rows of `qkv`.
    pub recent: M,
    /// [slots, value_heads, value_dim, key_dim]
    pub states: M,
    /// Whether the call stores its last rows and states. If not, it only starts from the stored ones.
    pub advances: bool,
}

impl DeltaNet {
    /// Added to the squared length of a query or a key.
    pub(crate) const EPSILON: f32 = 1e-6;

    pub fn rows(&self) -> usize {
        self.lengths.iter().sum()
    }

    pub(crate) fn sequences(&self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length)..*next))
    }
}

impl DeltaHeads {
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.outputs()
    }

    pub fn outputs(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// How many decays a token has in each head.
    pub fn decays(self) -> usize {
        if self.decay == Decay::ByHead { 1 } else { self.key_dim }
    }

    /// The length of one slot of [`Carried::recent`], and of one slot of [`Carried::states`].
    pub fn carried(self) -> [usize; 2] {
        [self.recent_len(), self.states_len()]
    }

    pub(crate) fn recent_len(self) -> usize {
        (self.taps - 1) * self.channels()
    }

    pub(crate) fn states_len(self) -> usize {
        self.outputs() * self.key_dim
    }

    /// How many value heads share a key head.
    pub(crate) fn sharing(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The channels of a value head's query, key and value.
    pub(crate) fn columns(self, head: usize) -> [Range<usize>; 3] {
        let query = head / self.sharing() * self.key_dim;
        let keys = self.key_heads * self.key_dim;
        let parts =
            [(query, self.key_dim), (keys + query, self.key_dim), (2 * keys + head * self.value_dim, self.value_dim)];
        parts.map(|(first, count)| first..first + count)
    }

    pub(crate) fn query_length(self) -> f32 {
        (self.key_dim as f32).sqrt().recip()
    }
}

impl<V> DeltaInputs<V> {
    pub fn map<'a, W>(&'a self, convert: impl Fn(&'a V) -> W) -> DeltaInputs<W> {
        DeltaInputs {
            qkv: convert(&self.qkv),
            steps: convert(&self.steps),
            strengths: convert(&self.strengths),
            filters: convert(&self.filters),
            log_rates: convert(&self.log_rates),
            step_biases: convert(&self.step_biases),
        }
    }
}
