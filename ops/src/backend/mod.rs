//! What a device must be able to do. Each method is the kernel of the same name in `vlft_kernels`, on tensors.
//!
//! Tensors are contiguous, and may be a range of another's rows. Outputs are changed in place, and share no storage with
//! an input. Matmuls and backward kernels add to their output.

mod accumulator;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod meta;
mod operands;

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape};
use vlft_kernels::{
    Activation, Attention, AttentionHeads, Carried, Connections, DeltaInputs, DeltaNet, Dtype, Indexer, IndexerInputs,
    SelectedKeys,
};
use vlft_weights::Frozen;

use crate::{Profile, Tensor};

pub(crate) use accumulator::Accumulator;
pub(crate) use operands::{
    Addends, Direction, Grouping, HeadsBackward, HeadsForward, LoraDown, LoraOuter, Mask, Masked, Part, Product,
    Router, Routes, Update, WeightStorage,
};
pub use operands::{Norm, ParameterUpdate, RotaryEmbedding, Weight};

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    pub total: usize,
    /// Absent for unified memory, as the driver counts the page cache as used.
    pub free: Option<usize>,
    /// The most that this process's tensors and weights have taken.
    pub peak: usize,
}

pub(crate) trait Backend: Send + Sync {
    fn name(&self) -> String;
    fn is_gpu(&self) -> bool;
    fn is_meta(&self) -> bool {
        false
    }
    fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        Ok(None)
    }
    /// Returns the memory pool's free blocks to the system.
    fn trim(&self) -> Result<()> {
        Ok(())
    }
    fn start_profile(&self) {}
    fn finish_profile(&self) -> Result<Profile> {
        Ok(Profile::default())
    }
    /// The type in which to store activations that only matmuls in `dtype` and element-wise ops will read.
    fn compact_type(&self, dtype: Dtype) -> DType;
    /// Moves frozen weights to the device, to be multiplied in `dtype`.
    fn place(&self, frozen: Arc<Frozen>, dtype: Dtype) -> Result<Weight>;
    /// Whether packing more rows into a matmul by this weight is faster, and changes no bit of any row's result.
    fn can_pack(&self, _: &Weight, _: Dtype) -> bool {
        false
    }
    /// Moves a host tensor to the device, without waiting for it.
    fn upload(&self, tensor: Tensor) -> Result<Tensor>;
    fn upload_slice(&self, values: &[f32], shape: Shape) -> Result<Tensor> {
        self.upload(Tensor::on_host(values.to_vec(), shape)?)
    }

    /// The values of `f64` scalars, after one wait for the device.
    fn read_scalars(&self, scalars: &[&Tensor]) -> Result<Vec<f64>>;

    /// An uninitialized tensor. On a CPU it is always `f32` zeros.
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor>;
    fn zeros(&self, shape: Shape) -> Result<Tensor> {
        let out = self.empty(shape, DType::F32)?;
        self.clear(&out)?;
        Ok(out)
    }
    /// A new output, in `f32` or in the compact type.
    fn output(&self, shape: Shape, stored_as: DType) -> Result<Accumulator> {
        self.empty(shape, stored_as).map(Accumulator::blank)
    }
    /// An `f32` copy.
    fn copy(&self, x: &Tensor) -> Result<Tensor> {
        let out = self.output(x.shape().clone(), DType::F32)?;
        self.add_scaled(x, 1.0, &out)?;
        Ok(out.into_tensor())
    }
    /// The uninitialized outputs of [`Backend::route`].
    fn empty_routes(&self, router: &Router) -> Result<(Routes, Tensor)> {
        let [tokens, experts] = [&router.x, &router.matrix].map(|matrix| matrix.dims()[0]);
        let top_k = router.top_k;
        let routes = Routes {
            choices: self.empty((tokens, top_k).into(), DType::U32)?,
            weights: self.empty((tokens, top_k).into(), DType::F32)?,
            offsets: self.empty((experts + 1).into(), DType::U32)?,
            tokens: self.empty((tokens * top_k).into(), DType::U32)?,
            rows: self.empty((tokens * top_k).into(), DType::U32)?,
            logits: router.biases.as_ref().map(|_| self.empty((tokens, experts).into(), DType::F32)).transpose()?,
        };
        Ok((routes, self.empty((tokens * top_k, 1).into(), DType::F32)?))
    }

    /// Each part's output, in `f32` or in the compact type. The parts have one input.
    fn linear(&self, parts: &[Part], product: &Product, stored_as: DType) -> Result<Vec<Tensor>>;
    /// Adds every part to `dx`. `product` is that of the forward pass.
    fn linear_backward(&self, parts: &[Part], product: &Product, dx: &Accumulator) -> Result<()>;
    /// `activation(part)`, in the input's type. The part has no update.
    fn linear_activated(&self, part: Part, product: &Product, activation: Activation) -> Result<Tensor>;
    /// The part's output, `[gate, up]`, and its [`Backend::weighted_glu`].
    fn linear_glu(
        &self,
        part: Part,
        product: &Product,
        activation: Activation,
        weights: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let gate_up = self.linear(&[part], product, part.x.dtype)?.remove(0);
        let hidden = self.output((gate_up.dims()[0], gate_up.width() / 2).into(), gate_up.dtype)?;
        self.weighted_glu(activation, &gate_up, weights, &hidden)?;
        Ok([gate_up, hidden.into_tensor()])
    }
    /// The backward pass of a matmul, and of the [`Backend::weighted_glu`] before it. Returns `gate_up`'s gradient.
    fn linear_glu_backward(
        &self,
        part: Part,
        product: &Product,
        activation: Activation,
        [gate_up, weights]: [&Tensor; 2],
        d_weights: &Accumulator,
    ) -> Result<Tensor> {
        let d_hidden = self.output((gate_up.dims()[0], gate_up.width() / 2).into(), gate_up.dtype)?;
        self.linear_backward(&[part], product, &d_hidden)?;
        let d_gate_up = self.output(gate_up.shape().clone(), gate_up.dtype)?;
        self.weighted_glu_backward(activation, [gate_up, weights, &d_hidden], &d_gate_up, d_weights)?;
        Ok(d_gate_up.into_tensor())
    }
    /// Each job's result, in `f32`. They are multiplied in at least the product's type.
    fn lora_down(&self, jobs: &[LoraDown], product: &Product) -> Result<Vec<Tensor>>;
    fn lora_outer(&self, jobs: &[LoraOuter]) -> Result<()>;

    /// Returns the output, in the queries' type, and each query's logsumexp of its scores.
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
        problem: AttentionHeads,
        spans: &Tensor,
        selected: Option<&SelectedKeys>,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()>;
    fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<&Tensor>) -> Result<SelectedKeys>;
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
    fn prepare_heads(&self, jobs: &[HeadsForward]) -> Result<()>;
    /// Jobs may have the same `dx`, if together they cover its columns.
    fn prepare_heads_backward(&self, jobs: &[HeadsBackward]) -> Result<()>;

    /// `inputs` are the streams and their products.
    fn read_streams(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        outputs: [&Accumulator; 2],
    ) -> Result<()>;
    fn read_streams_backward(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        d_outputs: [&Tensor; 2],
        gradients: [&Accumulator; 2],
    ) -> Result<()>;
    fn write_streams(&self, inputs: [&Tensor; 3], out: &Accumulator) -> Result<()>;
    fn write_streams_backward(&self, inputs: [&Tensor; 3], d_out: &Tensor, gradients: [&Accumulator; 3]) -> Result<()>;

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()>;
    fn add_norm(&self, norm: &Norm, x: &Tensor, residual: &Tensor, scale: f32, out: &Accumulator) -> Result<()>;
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

    /// Writes the norm's output, and chooses each token's experts. Also returns each sorted row's weight,
    /// [tokens * top_k, 1].
    fn route(&self, router: &Router, normalized: &Accumulator) -> Result<(Routes, Tensor)>;
    /// `gradients` are those of the norm's output, which may be overwritten, and of the sorted rows' weights.
    fn route_backward(&self, router: &Router, routes: &Routes, gradients: [&Tensor; 2], dx: &Accumulator)
    -> Result<()>;
    fn weighted_glu(&self, activation: Activation, gate_up: &Tensor, weights: &Tensor, out: &Accumulator)
    -> Result<()>;
    /// `saved` is `gate_up`, `weights` and the output's gradient.
    fn weighted_glu_backward(
        &self,
        activation: Activation,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()>;

    /// Replaces the logits by their gradient. Returns each row's loss in `f64`.
    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], soft_cap: Option<f32>) -> Result<Tensor>;
    /// [2, rows]: each row's first column with the largest logit, and that column's log-probability.
    fn most_likely(&self, logits: &Tensor) -> Result<Tensor>;
    fn add_scaled(&self, x: &Tensor, scale: f32, out: &Accumulator) -> Result<()>;
    fn gather_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()>;
    /// `index` names no row twice.
    fn scatter_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()>;

    /// Sets the values to zero, in place.
    fn clear(&self, tensor: &Tensor) -> Result<()>;
    /// An `f64` scalar.
    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor>;
    /// `squares` and `max_norm` are those of [`vlft_kernels::Clipping`].
    fn adamw(&self, updates: &[ParameterUpdate], squares: &Tensor, max_norm: f64) -> Result<()>;
}
