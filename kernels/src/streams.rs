//! The parameters of hyper-connections: several residual streams, which each sublayer reads, writes and mixes.
//!
//! A row of `x` is a token's streams, side by side. Its `products` with a frozen matrix, divided by the row's root mean
//! square, scaled and shifted, are the logits of the token's *stream weights*:
//!
//! ```text
//! read = sigmoid(logits[..4]) + ε      write = 2 sigmoid(logits[4..8])      M = sinkhorn(softmax(logits[8..]) + ε)
//! input = Σᵢ readᵢ xᵢ                  x'ⱼ = writeⱼ · sublayer(input) + Σᵢ Mᵢⱼ xᵢ
//! ```
//!
//! The softmax is over each row of `M`. Sinkhorn's steps divide by each column's sum + ε, and then in turn by each row's
//! and each column's.

pub const STREAMS: usize = 4;
/// A token's `read`, `write` and `M`, the last row by row.
pub const STREAM_WEIGHTS: usize = 2 * STREAMS + STREAMS * STREAMS;
/// As in `streams.cu`.
pub const MOST_SINKHORN_ITERATIONS: usize = 32;

/// `V` is a slice of values, on the host or on a GPU.
#[derive(Clone, Copy)]
pub struct Connections<V> {
    /// The factors on the logits of `read`, `write` and `M`: [3].
    pub scales: V,
    /// [STREAM_WEIGHTS]
    pub biases: V,
    pub norm_eps: f32,
    pub eps: f32,
    /// How often the columns are normalized.
    pub iterations: usize,
}

impl<V> Connections<V> {
    pub fn map<'a, W>(&'a self, convert: impl Fn(&'a V) -> W) -> Connections<W> {
        let Self { ref scales, ref biases, norm_eps, eps, iterations } = *self;
        Connections { scales: convert(scales), biases: convert(biases), norm_eps, eps, iterations }
    }
}

impl Connections<&[f32]> {
    /// The factor on the logit of a token's `index`-th weight.
    pub(crate) fn scale(&self, index: usize) -> f32 {
        self.scales[(index / STREAMS).min(2)]
    }
}
