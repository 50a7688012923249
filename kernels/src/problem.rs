//! The parameters of each operation, which the reference, the CPU and a GPU share.

use std::ops::Range;

use crate::Matrix;

/// Assigns a product's rows to several matrices (the experts). The default is a plain product with one matrix.
#[derive(Clone, Copy, Default)]
pub struct Grouping<'a> {
    /// Matrix `g` multiplies the product's rows `offsets[g]..offsets[g + 1]`.
    pub offsets: Option<&'a [usize]>,
    /// The input row that each row of the product reads.
    pub gather: Option<&'a [u32]>,
    /// The output row that each row of the product is added to.
    pub scatter: Option<&'a [u32]>,
}

impl Grouping<'_> {
    /// The grouping that carries gradients from the output back to the input.
    pub fn reversed(self) -> Self {
        Self { gather: self.scatter, scatter: self.gather, ..self }
    }

    /// The rows that each matrix multiplies, in a product of `rows` rows.
    pub(crate) fn ranges(&self, rows: usize) -> Vec<Range<usize>> {
        self.offsets.unwrap_or(&[0, rows]).windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}

/// `activation(residual + x · matrices[g] + bias)`, for an `x` that several projections may share.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub matrices: &'a [Matrix<'a>],
    /// Shaped like the output.
    pub residual: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
}

/// Normalizes each run of `weight.len()` values: LayerNorm where there is a bias, RMSNorm where there is none.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Sigmoid,
    /// As in PyTorch, the slope is 1 at the bounds themselves.
    Clamp {
        min: f32,
        max: f32,
    },
    /// `cap · tanh(x / cap)`
    SoftCap(f32),
    /// `silu(min(x, limit))`. A weighted GLU also clamps `up` to [`Activation::of_up`].
    ClampedSilu(f32),
}

impl Activation {
    pub const IDENTITY: Self = Self::Clamp { min: f32::NEG_INFINITY, max: f32::INFINITY };

    /// What a GLU with this gate applies to its other input, if anything.
    pub fn of_up(self) -> Option<Self> {
        let Self::ClampedSilu(limit) = self else { return None };
        Some(Self::Clamp { min: -limit, max: limit })
    }
}

/// Attention heads in a matrix's rows, and what is applied to each before the scores: RMSNorm, and then RoPE.
///
/// `V` is a slice of values, on the host or on a GPU.
#[derive(Clone, Copy)]
pub struct Heads<V> {
    /// The matrix is [rows, width], and the heads lie side by side from `first_col` on.
    pub rows: usize,
    pub width: usize,
    pub first_col: usize,
    pub count: usize,
    pub head_dim: usize,
    /// RMSNorm's weight, [head_dim].
    pub norm_weight: Option<V>,
    pub eps: f32,
    /// RoPE's cosines and sines, [rows, pairs]. Dimensions past `2 * pairs` stay as they are.
    pub angles: Option<[V; 2]>,
    /// The angles and the rotated dimensions are cut into this many equal sections. Within a section of `n` angles, the
    /// `i`-th rotates the pair `(i, n + i)`.
    pub sections: usize,
}

impl<V> Heads<V> {
    /// The columns of the matrix that the heads take.
    pub fn columns(&self) -> Range<usize> {
        self.first_col..self.first_col + self.count * self.head_dim
    }

    pub fn map<'a, W>(&'a self, convert: impl Fn(&'a V) -> W) -> Heads<W> {
        let Self { rows, width, first_col, count, head_dim, eps, sections, .. } = *self;
        let norm_weight = self.norm_weight.as_ref().map(&convert);
        let angles = self.angles.as_ref().map(|angles| angles.each_ref().map(&convert));
        Heads { rows, width, first_col, count, head_dim, norm_weight, eps, angles, sections }
    }
}

/// Dropout whose mask is a hash of the module's key, the row's key and the column, so that it can be recomputed.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    pub probability: f32,
    pub module_key: u64,
    pub row_keys: &'a [u64],
}

impl Dropout<'_> {
    /// What one value is multiplied by: zero, or `1 / (1 - probability)`.
    #[inline(always)]
    pub(crate) fn factor(&self, row_key: u64, col: usize) -> f32 {
        #[inline(always)]
        fn scramble(mut bits: u32) -> u32 {
            bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
            bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
            bits ^ bits >> 16
        }
        let key = row_key ^ self.module_key;
        let hash = scramble(scramble(key as u32 ^ col as u32) ^ (key >> 32) as u32);
        let (threshold, kept) = Self::threshold_and_scale(self.probability);
        if hash < threshold { 0.0 } else { kept }
    }

    /// A value whose hash is below the threshold is dropped, and the others are multiplied by the scale.
    #[inline(always)]
    pub(crate) fn threshold_and_scale(probability: f32) -> (u32, f32) {
        ((f64::from(probability) * 2f64.powi(32)) as u32, (1.0 - probability).recip())
    }
}

/// One AdamW update, with PyTorch's betas and epsilon.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub learning_rate: f64,
    pub weight_decay: f64,
    /// Counted from 1.
    pub step: usize,
}

/// Gradient clipping by the global norm, as in PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct Clipping {
    /// The sum of the squares of all gradients.
    pub squares: f64,
    /// Zero for no clipping.
    pub max_norm: f64,
}

impl Clipping {
    /// The factor on every gradient. None if the norm is not finite, in which case nothing is updated.
    pub(crate) fn scale(self) -> Option<f32> {
        let norm = self.squares.sqrt();
        let scale = if self.max_norm > 0.0 { (self.max_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        norm.is_finite().then_some(scale as f32)
    }
}

impl AdamW {
    pub(crate) const BETAS: [f64; 2] = [0.9, 0.999];
    pub(crate) const EPSILON: f64 = 1e-8;

    /// `1 - beta^step` for both moments.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        Self::BETAS.map(|beta| 1.0 - beta.powf(self.step as f64))
    }
}
