//! What a device must be able to do. Each method is the kernel of the same name in `vlft_kernels`, on tensors.
//!
//! Tensors are contiguous, and may be a run of another's rows. Outputs are changed in place, and share no storage with
//! an input. Matmuls and backward kernels add to their output.

mod accumulator;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape};
use vlft_kernels::{Activation, AdamW, Attention, CachedAttention, Carried, DeltaInputs, DeltaNet, Dtype};
use vlft_weights::Frozen;

use crate::{Norm, Profile, RotaryEmbedding, Tensor};

pub(crate) use accumulator::Accumulator;

/// A frozen stack of matrices, where a back end can multiply by it.
#[derive(Clone)]
pub struct Weight {
    /// [matrices, outputs, inputs]
    pub(crate) shape: [usize; 3],
    place: Place,
}

#[derive(Clone)]
enum Place {
    Host(Arc<Frozen>),
    /// With whether each matrix is stored as [inputs, outputs].
    #[cfg(feature = "cuda")]
    Device(Arc<vlft_kernels::cuda::Weights>, bool),
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    pub total: usize,
    /// Absent where the memory is the CPU's too: only the system knows how much of that is free.
    pub free: Option<usize>,
    /// The most that this process's tensors and weights have taken.
    pub peak: usize,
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

/// Deals a product's rows out to experts. The default is a plain product with one matrix.
#[derive(Clone, Default)]
pub struct Grouping {
    pub(crate) routes: Option<Arc<Routes>>,
    /// The input has a row for each token, and not for each choice.
    pub(crate) gather: bool,
    /// The output has a row for each token: the sum over its choices.
    pub(crate) scatter: bool,
}

/// Zeroes values by a hash of the module's key, the row's key and the column.
#[derive(Clone)]
pub(crate) struct Mask {
    pub(crate) probability: f32,
    pub(crate) module_key: u64,
    /// `i64` [rows]
    pub(crate) row_keys: Tensor,
}

/// Rows, of which dropout may take some values.
#[derive(Clone)]
pub(crate) struct Masked {
    pub(crate) x: Tensor,
    pub(crate) mask: Option<Mask>,
}

/// `mask ∘ (narrow · factor)`
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// [product rows, rank]
    pub(crate) narrow: &'a Tensor,
    /// [matrices * rank, width]
    pub(crate) factor: &'a Tensor,
    pub(crate) mask: Option<&'a Mask>,
}

/// What is added to a product.
#[derive(Clone, Copy, Default)]
pub(crate) struct Addends<'a> {
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) update: Option<Update<'a>>,
}

/// A frozen stack, the rows that each of its matrices takes, and the type in which they are multiplied.
#[derive(Clone)]
pub(crate) struct Product {
    pub(crate) weight: Weight,
    pub(crate) rows: Grouping,
    pub(crate) dtype: Dtype,
}

/// A parameter's next step.
pub struct ParameterUpdate<'a> {
    pub update: AdamW,
    pub gradient: &'a Tensor,
    pub weights: &'a Tensor,
    pub moments: &'a [Tensor; 2],
}

pub(crate) trait Backend: Send + Sync {
    fn name(&self) -> String;
    /// Absent for a CPU.
    fn gpu_memory(&self) -> Result<Option<GpuMemory>>;
    /// The type in which this device multiplies fastest.
    fn fastest_dtype(&self) -> Dtype;
    /// Gives back the memory that the device keeps for later tensors.
    fn trim(&self) -> Result<()> {
        Ok(())
    }
    fn start_profile(&self) {}
    fn finish_profile(&self) -> Result<Profile> {
        Ok(Profile::default())
    }
    /// The type in which to store activations that only matmuls in `dtype` and element-wise ops will read.
    fn compact_type(&self, dtype: Dtype) -> DType;
    /// `dtype` is the type in which it will be multiplied.
    fn place(&self, frozen: Arc<Frozen>, dtype: Dtype) -> Result<Weight>;
    /// Brings a tensor from the host, without waiting for the device.
    fn upload(&self, tensor: Tensor) -> Result<Tensor>;
    /// The same for values that stay the caller's.
    fn upload_borrowed(&self, values: &[f32], shape: &Shape) -> Result<Tensor>;
    fn zeros(&self, shape: &Shape) -> Result<Tensor>;
    /// An empty sum, in `f32` or in the compact type.
    fn output(&self, shape: &Shape, stored_as: DType) -> Result<Accumulator>;
    /// In `f32`.
    fn copy(&self, x: &Tensor) -> Result<Tensor>;

    /// `x Wᵀ + addends`, in `f32` or in the compact type.
    fn linear(&self, x: &Tensor, product: &Product, addends: Addends, stored_as: DType) -> Result<Tensor>;
    /// `dx += dy W + update`
    fn linear_backward(&self, dy: &Tensor, product: &Product, update: Option<Update>, dx: &Accumulator) -> Result<()>;
    /// `scale · wide · factorᵀ`, in `dtype` or more exactly, with the product's rows. `factor`: [matrices * rank,
    /// width]
    fn lora_down(&self, wide: &Masked, factor: &Tensor, scale: f32, rows: &Grouping, dtype: Dtype) -> Result<Tensor>;
    /// A factor's gradient: `out += narrowᵀ · wide`, for each matrix's rows.
    fn lora_outer(&self, narrow: &Tensor, wide: &Masked, rows: &Grouping, out: &Accumulator) -> Result<()>;

    /// Returns the output, stored as the queries are, and the softmax's log-denominators.
    fn attention(&self, problem: &Attention, qkv: [&Tensor; 3], dtype: Dtype) -> Result<[Tensor; 2]>;
    /// `saved` is what `attention` returned, and then the output's gradient.
    fn attention_backward(
        &self,
        problem: &Attention,
        qkv: [&Tensor; 3],
        dtype: Dtype,
        saved: [&Tensor; 3],
        gradients: [&Accumulator; 3],
    ) -> Result<()>;
    fn cached_attention(
        &self,
        problem: CachedAttention,
        spans: &Tensor,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()>;
    fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        carried: Option<Carried<&Tensor, &Tensor>>,
        out: &Accumulator,
    ) -> Result<()>;
    fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        d_out: &Tensor,
        gradients: [&Accumulator; 3],
    ) -> Result<()>;
    fn rotate(&self, angles: &RotaryEmbedding, inverse: bool, x: &Tensor, out: &Accumulator) -> Result<()>;

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()>;
    fn norm_backward(&self, norm: &Norm, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()>;
    fn activate(&self, activation: Activation, x: &Tensor, out: &Accumulator) -> Result<()>;
    fn activate_backward(&self, activation: Activation, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()>;
    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor, out: &Accumulator) -> Result<()>;
    fn glu_gate_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
        d_gate: &Accumulator,
    ) -> Result<()>;

    /// Also returns each sorted row's weight, [tokens * top_k, 1].
    fn route(&self, logits: &Tensor, top_k: usize) -> Result<(Routes, Tensor)>;
    fn route_backward(&self, routes: &Routes, d_sorted_weights: &Tensor, d_logits: &Accumulator) -> Result<()>;
    fn weighted_swiglu(&self, gate_up: &Tensor, weights: &Tensor, out: &Accumulator) -> Result<()>;
    /// `saved` is `gate_up`, `weights` and the output's gradient.
    fn weighted_swiglu_backward(
        &self,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()>;

    /// Replaces the logits by their gradient. Returns the summed loss added to `earlier`, as an `f64` scalar that stays
    /// on the device until it is read.
    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], earlier: Option<Tensor>) -> Result<Tensor>;
    fn add_scaled(&self, x: &Tensor, scale: f32, out: &Accumulator) -> Result<()>;
    fn gather_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()>;
    /// `index` names no row twice.
    fn scatter_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()>;

    /// Sets the values to zero, in place.
    fn clear(&self, tensor: &Tensor) -> Result<()>;
    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64>;
    fn adamw(&self, updates: &[ParameterUpdate]) -> Result<()>;
}

impl Product {
    /// Of `x Wᵀ`.
    pub(crate) fn output_shape(&self, x: &Tensor) -> Shape {
        (self.rows.output_rows(x.dims()[0]), self.weight.shape[1]).into()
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

    /// Of what is as narrow as a LoRA factor's rank, for an input that has `rows`.
    pub(crate) fn narrow_shape(&self, rows: usize, factor: &Tensor) -> Shape {
        let rows = self.routes.as_ref().map_or(rows, |routes| routes.tokens.elem_count());
        (rows, factor.dims()[0] / self.matrices()).into()
    }

    /// The output's rows, for an input that has `rows`.
    fn output_rows(&self, rows: usize) -> usize {
        match &self.routes {
            None => rows,
            Some(routes) if self.scatter => routes.choices.dims()[0],
            Some(routes) => routes.tokens.elem_count(),
        }
    }
}
