//! What the kernels take beside plain tensors: frozen weights, expert routing, dropout masks and the like.

use std::sync::Arc;

use candle_core::Shape;
use vlft_kernels::{AdamW, Dtype};
use vlft_weights::Frozen;

use crate::Tensor;

/// A frozen matrix, or one for each expert, in its stored format and on the device that multiplies by it.
#[derive(Clone)]
pub struct Weight {
    /// [matrices, outputs, inputs]
    pub(crate) shape: [usize; 3],
    pub(super) storage: WeightStorage,
}

#[derive(Clone)]
pub(super) enum WeightStorage {
    Host(Arc<Frozen>),
    /// `transposed`: each matrix is stored as [inputs, outputs].
    #[cfg(feature = "cuda")]
    Cuda {
        weights: Arc<vlft_kernels::cuda::Weights>,
        transposed: bool,
    },
    Meta,
}

/// Normalizes each group of as many values as `weight` has: LayerNorm if there is a bias, and RMSNorm if not.
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub eps: f32,
    /// Keeps the output in the input's type, for an `f32` matmul. Otherwise it is stored in the compute type.
    pub keep_f32: bool,
}

/// RoPE's table for one pass: in every head of a row, the pair `(i, pairs + i)` is rotated by the row's `i`-th angle.
#[derive(Clone)]
pub struct RotaryEmbedding {
    /// [rows, pairs]
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
    pub(crate) head_dim: usize,
}

/// Every token's choice of experts. A *sorted row* is one choice, in order of expert and then of token.
pub(crate) struct Routes {
    /// `u32` [tokens, top_k]
    pub(crate) choices: Tensor,
    /// [tokens, top_k]
    pub(crate) weights: Tensor,
    /// `u32` [experts + 1]: each expert's first sorted row.
    pub(crate) offsets: Tensor,
    /// `u32` [tokens * top_k]: each sorted row's token.
    pub(crate) tokens: Tensor,
    /// `u32` [tokens * top_k]: each choice's sorted row.
    pub(crate) rows: Tensor,
}

/// Assigns a matmul's rows to experts. The default is a plain matmul with one matrix.
#[derive(Clone, Default)]
pub struct Grouping {
    pub(crate) routes: Option<Arc<Routes>>,
    /// The input has a row for each token, and not for each choice.
    pub(crate) gather: bool,
    /// The output has a row for each token: the sum over its choices.
    pub(crate) scatter: bool,
}

/// A dropout mask. It is never stored: a hash of the module's key, the row's key and the column decides each value.
#[derive(Clone)]
pub(crate) struct Mask {
    pub(crate) probability: f32,
    pub(crate) module_key: u64,
    /// `i64` [rows]
    pub(crate) row_keys: Tensor,
}

/// A matrix, and the dropout to apply as it is read.
#[derive(Clone)]
pub(crate) struct Masked {
    pub(crate) x: Tensor,
    pub(crate) mask: Option<Mask>,
}

/// LoRA's second matmul: `mask ∘ (narrow · factor)`
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// [rows, rank], with sorted rows for experts.
    pub(crate) narrow: &'a Tensor,
    /// [matrices * rank, width]
    pub(crate) factor: &'a Tensor,
    pub(crate) mask: Option<&'a Mask>,
}

/// What a matmul's epilogue adds to its output.
#[derive(Clone, Copy, Default)]
pub(crate) struct Addends<'a> {
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) update: Option<Update<'a>>,
}

/// A matmul by frozen weights: the rows that each matrix takes, and the type in which they are multiplied.
#[derive(Clone)]
pub(crate) struct Product {
    pub(crate) weight: Weight,
    pub(crate) rows: Grouping,
    pub(crate) dtype: Dtype,
}

/// One AdamW step of one parameter.
pub struct ParameterUpdate<'a> {
    pub update: AdamW,
    pub gradient: &'a Tensor,
    pub weights: &'a Tensor,
    pub moments: &'a [Tensor; 2],
}

impl Weight {
    /// Only a shape, [matrices, outputs, inputs], for [`crate::Engine::meta`].
    pub fn meta(shape: [usize; 3]) -> Self {
        Self { shape, storage: WeightStorage::Meta }
    }
}

impl Product {
    /// The shape of `x Wᵀ`.
    pub(crate) fn output_shape(&self, x: &Tensor) -> Shape {
        let rows = match &self.rows.routes {
            Some(routes) if self.rows.scatter => routes.choices.dims()[0],
            _ => self.rows.multiplied_rows(x),
        };
        (rows, self.weight.shape[1]).into()
    }
}

impl Grouping {
    /// The grouping that carries gradients from the output back to the input.
    pub(crate) fn reversed(&self) -> Self {
        Self { routes: self.routes.clone(), gather: self.scatter, scatter: self.gather }
    }

    pub(crate) fn matrices(&self) -> usize {
        self.routes.as_ref().map_or(1, |routes| routes.offsets.elem_count() - 1)
    }

    /// The rows of `x`; or for experts, the sorted rows.
    pub(crate) fn multiplied_rows(&self, x: &Tensor) -> usize {
        self.routes.as_ref().map_or(x.dims()[0], |routes| routes.tokens.elem_count())
    }

    /// The shape of `x · factorᵀ`: [rows, rank].
    pub(crate) fn narrow_shape(&self, x: &Tensor, factor: &Tensor) -> Shape {
        (self.multiplied_rows(x), factor.dims()[0] / self.matrices()).into()
    }
}
