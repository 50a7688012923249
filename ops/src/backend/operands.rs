//! What the kernels take beside plain tensors: frozen weights, expert routing, dropout masks and the like.

use std::sync::Arc;

use candle_core::Shape;
use vlft_kernels::{AdamW, Dtype, Heads};
use vlft_weights::Frozen;

use super::Accumulator;
use crate::Tensor;

/// A frozen matrix, or one for each expert, in its stored format and on the device that multiplies by it.
#[derive(Clone)]
pub struct Weight {
    /// [matrices, outputs, inputs]
    pub(crate) shape: [usize; 3],
    pub(crate) storage: WeightStorage,
    is_batch_invariant: bool,
}

#[derive(Clone)]
pub(crate) enum WeightStorage {
    Host(Arc<Frozen>),
    /// `transposed`: each matrix is stored as [inputs, outputs].
    #[cfg(feature = "cuda")]
    Cuda {
        weights: Arc<vlft_kernels::cuda::Weights>,
        transposed: bool,
    },
    /// Not on the device until [`Weight::resident`] reads it.
    Streamed(Arc<dyn Fn(usize, Direction) -> anyhow::Result<Weight> + Send + Sync>),
    Meta,
}

/// Where a pass goes after the last layer: back to the first, or through the layers in reverse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    BothWays,
}

/// Normalizes each group of as many values as `weight` has: LayerNorm if there is a bias, and RMSNorm if not.
#[derive(Clone)]
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub eps: f32,
    /// Keeps the output in the input's type, for an `f32` matmul. Otherwise it is stored in the compute type.
    pub keep_f32: bool,
}

/// RoPE's table for one pass: each row's angles, which rotate every head of that row. See [`Heads`].
#[derive(Clone)]
pub struct RotaryEmbedding {
    /// [rows, pairs]
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
    pub(crate) sections: usize,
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
    /// [tokens, experts], of a router with biases.
    pub(crate) logits: Option<Tensor>,
}

/// Assigns a matmul's rows to experts. The default is a plain matmul with one matrix.
#[derive(Clone, Default)]
pub(crate) struct Grouping {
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

/// How a matmul is done: the rows that each matrix takes, and the type in which they are multiplied.
#[derive(Clone)]
pub(crate) struct Product {
    pub(crate) rows: Grouping,
    pub(crate) dtype: Dtype,
}

/// `x Wᵀ + addends`; or in the backward pass, `x W + addends`, where `x` is the output's gradient.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub(crate) x: &'a Tensor,
    pub(crate) weight: &'a Weight,
    pub(crate) addends: Addends<'a>,
}

/// LoRA's first matmul: `scale · wide · factorᵀ`
pub(crate) struct LoraDown<'a> {
    pub(crate) wide: &'a Masked,
    /// [matrices * rank, width]
    pub(crate) factor: &'a Tensor,
    pub(crate) scale: f32,
}

/// A LoRA factor's gradient: `out += narrowᵀ · wide`, for each matrix's rows.
pub(crate) struct LoraOuter<'a> {
    pub(crate) narrow: &'a Tensor,
    pub(crate) wide: &'a Masked,
    pub(crate) rows: &'a Grouping,
    pub(crate) out: Accumulator,
}

/// Writes the prepared `heads` of each row of `x` to the same row of `out`, or to the row that `to` names.
pub(crate) struct HeadsForward<'a> {
    pub(crate) heads: &'a Heads<Tensor>,
    pub(crate) x: &'a Tensor,
    pub(crate) to: Option<&'a Tensor>,
    pub(crate) out: &'a Tensor,
}

/// Adds to the heads' columns of `dx`. Only a norm needs `x`.
pub(crate) struct HeadsBackward<'a> {
    pub(crate) heads: &'a Heads<Tensor>,
    pub(crate) x: Option<&'a Tensor>,
    pub(crate) dy: &'a Tensor,
    pub(crate) dx: &'a Accumulator,
}

/// A router behind its norm: the logits are `norm(x) · matrixᵀ`, in `f32`.
pub(crate) struct Router {
    pub(crate) norm: Norm,
    pub(crate) x: Tensor,
    /// [experts, width]
    pub(crate) matrix: Tensor,
    /// [experts], for a router that takes sigmoids.
    pub(crate) biases: Option<Tensor>,
    pub(crate) top_k: usize,
}

/// One AdamW step of one parameter.
pub struct ParameterUpdate<'a> {
    pub update: AdamW,
    pub gradient: &'a Tensor,
    pub weights: &'a Tensor,
    pub moments: &'a [Tensor; 2],
}

impl Weight {
    pub(crate) fn new(shape: [usize; 3], storage: WeightStorage) -> Self {
        Self { shape, storage, is_batch_invariant: false }
    }

    /// The weight on the device, for a matmul of this many `rows`.
    pub(crate) fn resident(&self, rows: usize, direction: Direction) -> anyhow::Result<Self> {
        match &self.storage {
            WeightStorage::Streamed(read) => read(rows, direction),
            _ => Ok(self.clone()),
        }
    }

    /// Only a shape, [matrices, outputs, inputs], for [`crate::Engine::meta`].
    pub fn meta(shape: [usize; 3]) -> Self {
        Self::new(shape, WeightStorage::Meta)
    }

    /// Asks that no row's product depend on which other rows are multiplied with it. [`crate::Engine::can_pack`] says
    /// whether the device can promise that.
    pub fn batch_invariant(self) -> Self {
        Self { is_batch_invariant: true, ..self }
    }

    pub(super) fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant
    }
}

impl Part<'_> {
    /// The shape of `x Wᵀ`.
    pub(crate) fn output_shape(&self, rows: &Grouping) -> Shape {
        let count = match &rows.routes {
            Some(routes) if rows.scatter => routes.choices.dims()[0],
            _ => rows.multiplied_rows(self.x),
        };
        (count, self.weight.shape[1]).into()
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
