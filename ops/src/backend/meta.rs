//! A back end that computes nothing. It allocates meta tensors as a real device would allocate real ones.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape};
use vlft_kernels::{
    Activation, Attention, AttentionHeads, Carried, Connections, DeltaInputs, DeltaNet, Dtype, Indexer, IndexerInputs,
    SelectedKeys,
};
use vlft_weights::Frozen;

use super::{
    Accumulator, Backend, Grouping, HeadsBackward, HeadsForward, LoraDown, LoraOuter, Masked, Norm, ParameterUpdate,
    Part, Product, Router, Routes, Weight,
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

    /// A GPU holds the experts' outputs until it sums them by token, and in `f32` a copy of their gathered inputs.
    /// A CPU holds the input rounded to bf16.
    fn matmul_workspace(&self, x: &Tensor, rows: &Grouping, dtype: Dtype, out: &Tensor) {
        let column_bytes = rows.multiplied_rows(x) * x.dtype.size_in_bytes();
        self.workspace(match self.is_gpu {
            true if rows.scatter => column_bytes * out.width(),
            true if rows.gather && dtype == Dtype::F32 => column_bytes * x.width(),
            false if dtype == Dtype::Bf16 => 2 * x.elem_count(),
            _ => 0,
        });
    }

    /// Dropout takes a masked copy of its matrix, except in a GPU's bf16 kernels.
    fn dropout_workspace(&self, Masked { x, mask }: &Masked) {
        self.workspace(if mask.is_some() && x.dtype == DType::F32 { 4 * x.elem_count() } else { 0 });
    }
}

/// The chunked delta rule keeps 67 floats for each token and head, and one for each decay.
fn chunk_scores_bytes(inputs: DeltaInputs<&Tensor>) -> usize {
    4 * (67 * inputs.strengths.elem_count() + inputs.steps.elem_count())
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

    fn is_gpu(&self) -> bool {
        self.is_gpu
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

    fn can_pack(&self, weight: &Weight, dtype: Dtype) -> bool {
        self.is_gpu && dtype == Dtype::Bf16 && weight.is_batch_invariant()
    }

    fn read_scalars(&self, scalars: &[&Tensor]) -> Result<Vec<f64>> {
        Ok(vec![0.0; scalars.iter().map(|scalar| scalar.elem_count()).sum()])
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        self.empty(tensor.shape().clone(), tensor.dtype)
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let allocation = self.usage.allocate(shape.elem_count() * dtype.size_in_bytes());
        Ok(Tensor::new(Storage::Meta(Arc::new(allocation)), shape, dtype))
    }

    fn linear(&self, parts: &[Part], product: &Product, stored_as: DType) -> Result<Vec<Tensor>> {
        let outputs = parts.iter().map(|part| {
            let [_, outputs, inputs] = part.weight.shape;
            self.usage.count_multiply_adds(product.rows.multiplied_rows(part.x) * outputs * inputs);
            let y = self.empty(part.output_shape(&product.rows), stored_as)?;
            self.matmul_workspace(part.x, &product.rows, product.dtype, &y);
            Ok(y)
        });
        outputs.collect()
    }

    fn linear_backward(&self, parts: &[Part], product: &Product, dx: &Accumulator) -> Result<()> {
        for Part { x: dy, addends, .. } in parts {
            self.matmul_workspace(dy, &product.rows.reversed(), product.dtype, dx);
            self.dropout_workspace(&Masked {
                x: (*dx).clone(),
                mask: addends.update.and_then(|update| update.mask.cloned()),
            });
        }
        Ok(())
    }

    fn linear_activated(&self, part: Part, product: &Product, _: Activation) -> Result<Tensor> {
        Ok(self.linear(&[part], product, part.x.dtype)?.remove(0))
    }

    fn lora_down(&self, jobs: &[LoraDown], product: &Product) -> Result<Vec<Tensor>> {
        jobs.iter().for_each(|job| self.dropout_workspace(job.wide));
        jobs.iter().map(|job| self.empty(product.rows.narrow_shape(&job.wide.x, job.factor), DType::F32)).collect()
    }

    fn lora_outer(&self, jobs: &[LoraOuter]) -> Result<()> {
        jobs.iter().for_each(|job| self.dropout_workspace(job.wide));
        Ok(())
    }

    fn attention(&self, problem: &Attention, [q, ..]: [&Tensor; 3], _: Dtype) -> Result<[Tensor; 2]> {
        // Two matmuls, of which a multiply-add is two FLOPs.
        self.usage.count_multiply_adds(problem.flops(2) / 2);
        Ok([
            self.empty(q.shape().clone(), q.dtype)?,
            self.empty((q.dims()[0], problem.shape.heads).into(), DType::F32)?,
        ])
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
        self.workspace(if self.is_gpu {
            0
        } else {
            2 * 4 * k.elem_count() * problem.shape.heads / problem.shape.kv_heads
        });
        Ok(())
    }

    fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<&Tensor>) -> Result<SelectedKeys> {
        self.usage.count_multiply_adds(inputs.q.elem_count() * problem.most_pools() / 2);
        // The bits, and the scores of a thousand queries.
        self.workspace(4 * (problem.queries() * problem.words() + problem.queries().min(1024) * problem.most_pools()));
        Ok(problem.selection(Vec::new()))
    }

    fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        _: Option<Carried<&Tensor, &Tensor>>,
        out: &Accumulator,
    ) -> Result<()> {
        // Each value of a state is read twice and written once for every token.
        self.usage.count_multiply_adds(3 * out.elem_count() * problem.heads.key_dim);
        // On a GPU, the convolution's `f32` output and the chunks' scores.
        self.workspace(if self.is_gpu { 4 * inputs.qkv.elem_count() + chunk_scores_bytes(inputs) } else { 0 });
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
        // with a key's size for each value head. Also the decays' gradient, and the chunks' scores.
        let keys = inputs.strengths.elem_count() * problem.heads.key_dim;
        self.workspace(if self.is_gpu {
            4 * (2 * inputs.qkv.elem_count() + 3 * (d_out.elem_count() + keys) + inputs.steps.elem_count())
                + chunk_scores_bytes(inputs)
        } else {
            0
        });
        Ok(())
    }

    fn route(&self, router: &Router, _: &Accumulator) -> Result<(Routes, Tensor)> {
        self.usage.count_multiply_adds(router.x.dims()[0] * router.matrix.elem_count());
        self.empty_routes(router)
    }

    fn most_likely(&self, logits: &Tensor) -> Result<Tensor> {
        self.empty((2, logits.dims()[0]).into(), DType::F32)
    }

    fn cross_entropy(&self, _: &Tensor, labels: &[u32], _: Option<f32>) -> Result<Tensor> {
        self.empty(labels.len().into(), DType::F64)
    }

    fn sum_of_squares(&self, _: &[Tensor]) -> Result<Tensor> {
        self.empty(().into(), DType::F64)
    }

    no_ops! {
        read_streams(&Connections<Tensor>, [&Tensor; 2], [&Accumulator; 2]);
        read_streams_backward(&Connections<Tensor>, [&Tensor; 2], [&Tensor; 2], [&Accumulator; 2]);
        write_streams([&Tensor; 3], &Accumulator);
        write_streams_backward([&Tensor; 3], &Tensor, [&Accumulator; 3]);
        cached_attention(AttentionHeads, &Tensor, Option<&SelectedKeys>, [&Tensor; 3], &Accumulator);
        prepare_heads(&[HeadsForward]);
        prepare_heads_backward(&[HeadsBackward]);
        norm(&Norm, &Tensor, &Accumulator);
        add_norm(&Norm, &Tensor, &Tensor, f32, &Accumulator);
        norm_backward(&Norm, &Tensor, &Tensor, &Accumulator);
        activate(Activation, &Tensor, &Accumulator);
        activate_backward(Activation, &Tensor, &Tensor, &Accumulator);
        glu(Activation, &Tensor, &Tensor, &Accumulator);
        glu_gate_backward(Activation, &Tensor, &Tensor, &Tensor, &Accumulator);
        route_backward(&Router, &Routes, [&Tensor; 2], &Accumulator);
        weighted_glu(Activation, &Tensor, &Tensor, &Accumulator);
        weighted_glu_backward(Activation, [&Tensor; 3], &Accumulator, &Accumulator);
        add_scaled(&Tensor, f32, &Accumulator);
        gather_rows(&Tensor, &Tensor, &Accumulator);
        scatter_rows(&Tensor, &Tensor, &Accumulator);
        clear(&Tensor);
        adamw(&[ParameterUpdate], &Tensor, f64);
    }
}
