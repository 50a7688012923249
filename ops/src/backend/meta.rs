//! A back end that computes nothing. It allocates meta tensors as a real device would allocate real ones.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape};
use vlft_kernels::{Activation, Attention, CachedAttention, Carried, DeltaInputs, DeltaNet, Dtype};
use vlft_weights::Frozen;

use super::{
    Accumulator, Addends, Backend, Grouping, Masked, Norm, ParameterUpdate, Product, RotaryEmbedding, Routes, Update,
    Weight,
};
use crate::Tensor;
use crate::tensor::Storage;
use crate::usage::Usage;

pub(crate) struct Meta {
    /// A GPU stores activations in bf16, and its kernels need other workspaces than a CPU's.
    pub(crate) is_gpu: bool,
    pub(crate) usage: Arc<Usage>,
}

impl Meta {
    /// Counts memory that a kernel holds only while it runs.
    fn workspace(&self, bytes: usize) {
        drop(self.usage.allocate(bytes));
    }

    /// A GPU holds the experts' outputs until it sums them by token. A CPU holds the input rounded to bf16.
    fn matmul_workspace(&self, x: &Tensor, rows: &Grouping, dtype: Dtype, out: &Tensor) -> usize {
        match self.is_gpu {
            true if rows.scatter => rows.multiplied_rows(x) * out.width() * x.dtype.size_in_bytes(),
            false if dtype == Dtype::Bf16 => 2 * x.elem_count(),
            _ => 0,
        }
    }
}

/// Implements kernels that only write to tensors they are given.
macro_rules! no_ops {
    ($($kernel:ident($($argument:ty),*);)*) => {
        $(fn $kernel(&self, $(_: $argument),*) -> Result<()> { Ok(()) })*
    };
}

impl Backend for Meta {
    fn name(&self) -> String {
        "meta".into()
    }

    fn is_meta(&self) -> bool {
        true
    }

    fn compact_type(&self, dtype: Dtype) -> DType {
        if self.is_gpu && dtype == Dtype::Bf16 { DType::BF16 } else { DType::F32 }
    }

    fn place(&self, frozen: Arc<Frozen>, _: Dtype) -> Result<Weight> {
        Ok(Weight::meta(frozen.shape()))
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        self.empty(tensor.shape().clone(), tensor.dtype)
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let allocation = self.usage.allocate(shape.elem_count() * dtype.size_in_bytes());
        Ok(Tensor::new(Storage::Meta(Arc::new(allocation)), shape, dtype))
    }

    fn linear(&self, x: &Tensor, product: &Product, _: Addends, stored_as: DType) -> Result<Tensor> {
        let [_, outputs, inputs] = product.weight.shape;
        self.usage.count_multiply_adds(product.rows.multiplied_rows(x) * outputs * inputs);
        let y = self.empty(product.output_shape(x), stored_as)?;
        self.workspace(self.matmul_workspace(x, &product.rows, product.dtype, &y));
        Ok(y)
    }

    fn linear_backward(&self, dy: &Tensor, product: &Product, _: Option<Update>, dx: &Accumulator) -> Result<()> {
        self.workspace(self.matmul_workspace(dy, &product.rows.reversed(), product.dtype, dx));
        Ok(())
    }

    fn lora_down(&self, wide: &Masked, factor: &Tensor, _: f32, rows: &Grouping, _: Dtype) -> Result<Tensor> {
        self.empty(rows.narrow_shape(&wide.x, factor), DType::F32)
    }

    fn attention(&self, problem: &Attention, [q, ..]: [&Tensor; 3], _: Dtype) -> Result<[Tensor; 2]> {
        let scores: usize = problem.segments.iter().map(|segment| segment.queries * segment.keys).sum();
        // Two matmuls for each score. A causal mask skips about half of them.
        self.usage.count_multiply_adds(scores * q.width() * if problem.causal { 1 } else { 2 });
        Ok([self.empty(q.shape().clone(), q.dtype)?, self.empty((q.dims()[0], problem.heads).into(), DType::F32)?])
    }

    fn attention_backward(
        &self,
        problem: &Attention,
        [_, k, _]: [&Tensor; 3],
        _: Dtype,
        _: [&Tensor; 3],
        _: [&Accumulator; 3],
    ) -> Result<()> {
        // On a CPU, each query head has an `f32` copy of its keys' and values' gradients.
        self.workspace(if self.is_gpu { 0 } else { 2 * 4 * k.elem_count() * problem.heads / problem.kv_heads });
        Ok(())
    }

    fn delta_net(
        &self,
        _: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        _: Option<Carried<&Tensor, &Tensor>>,
        _: &Accumulator,
    ) -> Result<()> {
        // On a GPU, the convolution's `f32` output.
        self.workspace(if self.is_gpu { 4 * inputs.qkv.elem_count() } else { 0 });
        Ok(())
    }

    fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        d_out: &Tensor,
        _: [&Accumulator; 3],
    ) -> Result<()> {
        // On a GPU, in `f32`: the convolution's output and its gradient, three matrices like the output, and three
        // with a key's size for each value head.
        let keys = inputs.steps.elem_count() * problem.heads.key_dim;
        self.workspace(if self.is_gpu {
            4 * (2 * inputs.qkv.elem_count() + 3 * (d_out.elem_count() + keys))
        } else {
            0
        });
        Ok(())
    }

    fn route(&self, logits: &Tensor, top_k: usize) -> Result<(Routes, Tensor)> {
        self.empty_routes(logits, top_k)
    }

    fn cross_entropy(&self, _: &Tensor, _: &[u32], _: Option<Tensor>) -> Result<Tensor> {
        self.empty(().into(), DType::F64)
    }

    fn sum_of_squares(&self, _: &[Tensor]) -> Result<f64> {
        Ok(0.0)
    }

    no_ops! {
        lora_outer(&Tensor, &Masked, &Grouping, &Accumulator);
        cached_attention(CachedAttention, &Tensor, [&Tensor; 3], &Accumulator);
        rotate(&RotaryEmbedding, bool, &Tensor, &Accumulator);
        norm(&Norm, &Tensor, &Accumulator);
        norm_backward(&Norm, &Tensor, &Tensor, &Accumulator);
        activate(Activation, &Tensor, &Accumulator);
        activate_backward(Activation, &Tensor, &Tensor, &Accumulator);
        glu(Activation, &Tensor, &Tensor, &Accumulator);
        glu_gate_backward(Activation, &Tensor, &Tensor, &Tensor, &Accumulator);
        route_backward(&Routes, &Tensor, &Accumulator);
        weighted_swiglu(&Tensor, &Tensor, &Accumulator);
        weighted_swiglu_backward([&Tensor; 3], &Accumulator, &Accumulator);
        add_scaled(&Tensor, f32, &Accumulator);
        gather_rows(&Tensor, &Tensor, &Accumulator);
        scatter_rows(&Tensor, &Tensor, &Accumulator);
        clear(&Tensor);
        adamw(&[ParameterUpdate]);
    }
}
