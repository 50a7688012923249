//! Hands tensors to the CUDA kernels. On the fast path only `sum_of_squares`, and the self-test of a shape that is
//! new, wait for the device.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{CpuStorage, DType, Shape, Storage};
use vlft_kernels::cuda::{self as kernels, Matrices, Memory, Parameter, Rotation};
use vlft_kernels::{Activation, Attention, CachedAttention, Carried, DeltaInputs, DeltaNet, Dtype};
use vlft_weights::Frozen;

use super::views::{self, add_to, change, grouping, read};
use super::{Cuda, lock};
use crate::backend::{
    Accumulator, Addends, Backend, GpuMemory, Grouping, Masked, Norm, ParameterUpdate, Product, RotaryEmbedding,
    Routes, Update, Weight, WeightStorage,
};
use crate::{KernelTime, Profile, Tensor, tensor};

/// The weight's matrices, each as [outputs, inputs].
fn matrices(weight: &Weight) -> Result<Matrices<'_>> {
    let WeightStorage::Cuda { weights, transposed } = &weight.storage else {
        bail!("the weights were not loaded on the GPU")
    };
    Ok(if *transposed { weights.matrices().t() } else { weights.matrices() })
}

impl Backend for Cuda {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn gpu_memory(&self) -> Result<Option<GpuMemory>> {
        let describe =
            |Memory { is_unified, total, free, peak }| GpuMemory { total, free: (!is_unified).then_some(free), peak };
        Ok(self.gpu.memory()?.map(describe))
    }

    fn trim(&self) -> Result<()> {
        Ok(self.gpu.trim()?)
    }

    fn start_profile(&self) {
        *lock(&self.profiled_offsets) = Some(Vec::new());
        self.gpu.start_profile();
    }

    fn finish_profile(&self) -> Result<Profile> {
        let kernels = self.gpu.finish_profile()?.into_iter().map(|time| KernelTime {
            kernel: time.kernel,
            shape: time.shape,
            launches: time.cost.launches,
            seconds: time.seconds,
            flops: time.cost.flops,
            bytes: time.cost.bytes,
        });
        let routings = lock(&self.profiled_offsets).take().unwrap_or_default();
        let expert_rows = routings.iter().map(|offsets| {
            Ok(self.gpu.download(read::<u32>(offsets))?.windows(2).map(|pair| pair[1] - pair[0]).collect())
        });
        Ok(Profile { kernels: kernels.collect(), expert_rows: expert_rows.collect::<Result<_>>()? })
    }

    fn compact_type(&self, dtype: Dtype) -> DType {
        if dtype == Dtype::Bf16 { DType::BF16 } else { DType::F32 }
    }

    fn place(&self, frozen: Arc<Frozen>, dtype: Dtype) -> Result<Weight> {
        let shape @ [count, outputs, inputs] = frozen.shape();
        let transposed = frozen.is_transposed();
        let stored = if transposed { [count, inputs, outputs] } else { shape };
        let weights = self.gpu.place_read(frozen.elements(), stored, |offset, out| frozen.read_stored(offset, out))?;
        self.test_once(format!("{} in {dtype:?}", weights.layout()), || {
            let as_stored = frozen.matrices().map(|matrix| if transposed { matrix.t() } else { matrix });
            self.gpu.test_weights(weights.matrices(), &Vec::from_iter(as_stored), dtype)
        })?;
        Ok(Weight { shape, storage: WeightStorage::Cuda { weights: Arc::new(weights), transposed } })
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        let out = self.empty(tensor.shape().clone(), tensor.dtype)?;
        match &*tensor.host().storage_and_layout().0 {
            Storage::Cpu(CpuStorage::F32(values)) => self.gpu.write(values, change(&out))?,
            Storage::Cpu(CpuStorage::U32(values)) => self.gpu.write(values, change(&out))?,
            Storage::Cpu(CpuStorage::I64(values)) => self.gpu.write(values, change(&out))?,
            _ => bail!("no kernel takes {:?} from the host", tensor.dtype),
        }
        Ok(out)
    }

    fn upload_slice(&self, values: &[f32], shape: Shape) -> Result<Tensor> {
        let out = self.empty(shape, DType::F32)?;
        self.gpu.write(values, change(&out))?;
        Ok(out)
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let buffer = self.gpu.allocate(shape.elem_count() * dtype.size_in_bytes())?;
        Ok(Tensor::new(tensor::Storage::Cuda(self.gpu.clone(), Arc::new(buffer)), shape, dtype))
    }

    fn linear(&self, x: &Tensor, product: &Product, addends: Addends, stored_as: DType) -> Result<Tensor> {
        let y = self.empty(product.output_shape(x), stored_as)?;
        let Addends { residual, bias, update } = addends;
        // The kernel adds only `f32` residuals, and a vision tower's first one may be a matmul's bf16 output.
        let widened =
            residual.filter(|residual| residual.dtype != DType::F32).map(|residual| self.copy(residual)).transpose()?;
        let residual = widened.as_ref().or(residual);
        let addends =
            kernels::Addends { residual: residual.map(read), bias: bias.map(read), update: update.map(views::update) };
        let matrices = matrices(&product.weight)?.t();
        let rows = grouping(&product.rows);
        self.gpu.linear(read(x), matrices, rows, product.dtype, addends, change(&y).blank())?;
        Ok(y)
    }

    fn linear_backward(&self, dy: &Tensor, product: &Product, update: Option<Update>, dx: &Accumulator) -> Result<()> {
        let addends = kernels::Addends { update: update.map(views::update), ..Default::default() };
        let matrices = matrices(&product.weight)?;
        let rows = product.rows.reversed();
        Ok(self.gpu.linear(read(dy), matrices, grouping(&rows), product.dtype, addends, add_to(dx))?)
    }

    fn lora_down(&self, wide: &Masked, factor: &Tensor, scale: f32, rows: &Grouping, dtype: Dtype) -> Result<Tensor> {
        let narrow = self.empty(rows.narrow_shape(&wide.x, factor), DType::F32)?;
        let factors = Matrices::dense(read(factor), rows.matrices(), factor.width());
        self.gpu.lora_down(views::masked(wide), factors, scale, grouping(rows), dtype, change(&narrow).blank())?;
        Ok(narrow)
    }

    fn lora_outer(&self, narrow: &Tensor, wide: &Masked, rows: &Grouping, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.lora_outer(read(narrow), narrow.width(), views::masked(wide), grouping(rows), add_to(out))?)
    }

    fn attention(&self, problem: &Attention, qkv: [&Tensor; 3], dtype: Dtype) -> Result<[Tensor; 2]> {
        let Attention { heads, kv_heads, head_dim, causal, .. } = problem;
        let shape = format!("{heads} on {kv_heads} heads of {head_dim} in {dtype:?}, causal: {causal}");
        self.test_once(shape, || self.gpu.test_attention(problem, dtype))?;
        let out = self.empty(qkv[0].shape().clone(), qkv[0].dtype)?;
        let logsumexp = self.empty((out.dims()[0], problem.heads).into(), DType::F32)?;
        self.gpu.attention(problem, qkv.map(read), dtype, change(&out), change(&logsumexp))?;
        Ok([out, logsumexp])
    }

    fn attention_backward(
        &self,
        problem: &Attention,
        qkv: [&Tensor; 3],
        dtype: Dtype,
        saved: [&Tensor; 3],
        gradients: [&Accumulator; 3],
    ) -> Result<()> {
        Ok(self.gpu.attention_backward(problem, qkv.map(read), dtype, saved.map(read), gradients.map(add_to))?)
    }

    fn cached_attention(
        &self,
        problem: CachedAttention,
        spans: &Tensor,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()> {
        Ok(self.gpu.cached_attention(problem, read(spans), qkv.map(read), add_to(out))?)
    }

    fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        carried: Option<Carried<&Tensor, &Tensor>>,
        out: &Accumulator,
    ) -> Result<()> {
        let carried = carried.map(|carried| Carried {
            slots: read(carried.slots),
            recent: change(carried.recent),
            states: change(carried.states),
        });
        Ok(self.gpu.delta_net(problem, inputs.map(|tensor| read(tensor)), carried, add_to(out))?)
    }

    fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        d_out: &Tensor,
        gradients: [&Accumulator; 3],
    ) -> Result<()> {
        Ok(self.gpu.delta_net_backward(
            problem,
            inputs.map(|tensor| read(tensor)),
            read(d_out),
            gradients.map(add_to),
        )?)
    }

    fn rotate(&self, rotary: &RotaryEmbedding, inverse: bool, x: &Tensor, out: &Accumulator) -> Result<()> {
        let cos = read(&rotary.cos);
        let sin = read(&rotary.sin);
        let pairs = rotary.cos.width();
        Ok(self.gpu.rotate(Rotation { cos, sin, pairs, head_dim: rotary.head_dim, inverse }, read(x), add_to(out))?)
    }

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.norm(views::norm(norm), read(x), add_to(out))?)
    }

    fn norm_backward(&self, norm: &Norm, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()> {
        Ok(self.gpu.norm_backward(views::norm(norm), read(x), read(dy), add_to(dx))?)
    }

    fn activate(&self, activation: Activation, x: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.activate(activation, read(x), add_to(out))?)
    }

    fn activate_backward(&self, activation: Activation, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()> {
        Ok(self.gpu.activate_backward(activation, read(x), read(dy), add_to(dx))?)
    }

    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.glu(activation, read(gate), read(up), add_to(out))?)
    }

    fn glu_gate_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
        d_gate: &Accumulator,
    ) -> Result<()> {
        Ok(self.gpu.glu_gate_backward(activation, read(gate), read(up), read(dy), add_to(d_gate))?)
    }

    fn route(&self, logits: &Tensor, top_k: usize) -> Result<(Routes, Tensor)> {
        let (routes, sorted_weights) = self.empty_routes(logits, top_k)?;
        self.gpu.route(read(logits), logits.width(), top_k, change(&routes.choices), change(&routes.weights))?;
        let sorted = [&routes.offsets, &routes.tokens, &routes.rows].map(change);
        self.gpu.sort_choices(read(&routes.choices), read(&routes.weights), top_k, sorted, change(&sorted_weights))?;
        lock(&self.profiled_offsets).iter_mut().for_each(|all| all.push(routes.offsets.clone()));
        Ok((routes, sorted_weights))
    }

    fn route_backward(&self, routes: &Routes, d_sorted_weights: &Tensor, d_logits: &Accumulator) -> Result<()> {
        let choices = read(&routes.choices);
        let weights = read(&routes.weights);
        let top_k = routes.choices.width();
        Ok(self.gpu.route_backward(
            choices,
            weights,
            read(&routes.rows),
            read(d_sorted_weights),
            top_k,
            add_to(d_logits),
        )?)
    }

    fn weighted_swiglu(&self, gate_up: &Tensor, weights: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.weighted_swiglu(read(gate_up), read(weights), add_to(out))?)
    }

    fn weighted_swiglu_backward(
        &self,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()> {
        let [gate_up, weights, dy] = saved.map(read);
        Ok(self.gpu.weighted_swiglu_backward(gate_up, weights, dy, add_to(d_gate_up), add_to(d_weights))?)
    }

    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], earlier: Option<Tensor>) -> Result<Tensor> {
        let labels = self.gpu.upload(labels)?;
        let is_first = earlier.is_none();
        let loss = earlier.map_or_else(|| self.empty(().into(), DType::F64), Ok)?;
        let total = if is_first { change(&loss).blank() } else { change(&loss) };
        self.gpu.cross_entropy(change(logits), labels.view(), total)?;
        Ok(loss)
    }

    fn add_scaled(&self, x: &Tensor, scale: f32, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.add_scaled(read(x), scale, add_to(out))?)
    }

    fn gather_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.gather_rows(read(x), read(index), x.width(), add_to(out))?)
    }

    fn scatter_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.scatter_rows(read(x), read(index), x.width(), add_to(out))?)
    }

    fn clear(&self, tensor: &Tensor) -> Result<()> {
        Ok(self.gpu.clear::<f32>(change(tensor))?)
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        let mut total = self.gpu.allocate(1)?;
        self.gpu.sum_of_squares(&Vec::from_iter(tensors.iter().map(read)), total.blank())?;
        Ok(self.gpu.download(total.view())?[0])
    }

    fn adamw(&self, updates: &[ParameterUpdate]) -> Result<()> {
        let parameters = updates.iter().map(|parameter| Parameter {
            update: parameter.update,
            gradient: read(parameter.gradient),
            weights: change(parameter.weights),
            moments: parameter.moments.each_ref().map(change),
        });
        Ok(self.gpu.adamw(parameters.collect())?)
    }
}
