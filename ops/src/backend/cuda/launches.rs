//! Hands tensors to the CUDA kernels. On the fast path only `read_scalars`, `select_keys`, and the self-test of a
//! shape that is new, wait for the device.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{CpuStorage, DType, Shape, Storage};
use vlft_kernels::cuda::{self as kernels, Matrices, Memory, Parameter};
use vlft_kernels::{
    Activation, Attention, AttentionHeads, Carried, Connections, DeltaInputs, DeltaNet, Dtype, Indexer, IndexerInputs,
    SelectedKeys,
};
use vlft_weights::Frozen;

use super::views::{self, add_to, change, grouping, read};
use super::{Cuda, lock};
use crate::backend::{
    Accumulator, Addends, Backend, GpuMemory, HeadsBackward, HeadsForward, LoraDown, LoraOuter, Norm, ParameterUpdate,
    Part, Product, Router, Routes, Weight, WeightStorage,
};
use crate::{KernelTime, Profile, Tensor, tensor};

impl Backend for Cuda {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn is_gpu(&self) -> bool {
        true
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
        Ok(Weight::new(shape, WeightStorage::Cuda { weights: Arc::new(weights), transposed }))
    }

    fn can_pack(&self, weight: &Weight, dtype: Dtype) -> bool {
        views::matrices(weight).is_ok_and(|matrices| self.gpu.is_batch_invariant(matrices.t(), dtype))
    }

    fn read_scalars(&self, scalars: &[&Tensor]) -> Result<Vec<f64>> {
        Ok(self.gpu.download_all(&Vec::from_iter(scalars.iter().map(|scalar| read(scalar))))?)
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

    fn linear(&self, parts: &[Part], product: &Product, stored_as: DType) -> Result<Vec<Tensor>> {
        // The kernel adds only `f32` residuals, and a vision tower's first one may be a matmul's bf16 output.
        if let [part @ Part { addends: addends @ Addends { residual: Some(residual), .. }, .. }] = *parts
            && residual.dtype != DType::F32
        {
            let addends = Addends { residual: Some(&self.copy(residual)?), ..addends };
            return self.linear(&[Part { addends, ..part }], product, stored_as);
        }
        let outputs = parts.iter().map(|part| self.empty(part.output_shape(&product.rows), stored_as));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let parts = parts.iter().copied().map(views::forward_part).collect::<Result<Vec<_>>>()?;
        let blanks = outputs.iter().map(|y| change(y).blank()).collect();
        self.gpu.linears(&parts, grouping(&product.rows), product.dtype, blanks)?;
        Ok(outputs)
    }

    fn linear_backward(&self, parts: &[Part], product: &Product, dx: &Accumulator) -> Result<()> {
        let parts = parts.iter().copied().map(views::backward_part).collect::<Result<Vec<_>>>()?;
        Ok(self.gpu.sum_of_linears(&parts, grouping(&product.rows.reversed()), product.dtype, add_to(dx))?)
    }

    fn linear_activated(&self, part: Part, product: &Product, activation: Activation) -> Result<Tensor> {
        let y = self.empty(part.output_shape(&product.rows), part.x.dtype)?;
        self.gpu.linear_activated(views::forward_part(part)?, product.dtype, activation, change(&y))?;
        Ok(y)
    }

    fn linear_glu(
        &self,
        part: Part,
        product: &Product,
        activation: Activation,
        weights: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let (rows, width) = part.output_shape(&product.rows).dims2()?;
        let gate_up = self.empty((rows, width).into(), part.x.dtype)?;
        let hidden = self.empty((rows, width / 2).into(), part.x.dtype)?;
        let outputs = [&gate_up, &hidden].map(change);
        self.gpu.linear_glu(
            views::forward_part(part)?,
            grouping(&product.rows),
            product.dtype,
            activation,
            read(weights),
            outputs,
        )?;
        Ok([gate_up, hidden])
    }

    fn linear_glu_backward(
        &self,
        part: Part,
        product: &Product,
        activation: Activation,
        saved: [&Tensor; 2],
        d_weights: &Accumulator,
    ) -> Result<Tensor> {
        let d_gate_up = self.empty(saved[0].shape().clone(), saved[0].dtype)?;
        let part = views::backward_part(part)?;
        let rows = product.rows.reversed();
        let gradients = [change(&d_gate_up), add_to(d_weights)];
        self.gpu.linear_glu_backward(part, grouping(&rows), product.dtype, activation, saved.map(read), gradients)?;
        Ok(d_gate_up)
    }

    fn lora_down(&self, jobs: &[LoraDown], Product { rows, dtype }: &Product) -> Result<Vec<Tensor>> {
        let results = jobs.iter().map(|job| self.empty(rows.narrow_shape(&job.wide.x, job.factor), DType::F32));
        let results = results.collect::<Result<Vec<_>>>()?;
        let jobs = jobs.iter().zip(&results).map(|(&LoraDown { wide, factor, scale }, narrow)| kernels::LoraDown {
            wide: views::masked(wide),
            factor: Matrices::dense(read(factor), rows.matrices(), factor.width()),
            scale,
            out: change(narrow).blank(),
        });
        self.gpu.lora_down(jobs.collect(), grouping(rows), *dtype)?;
        Ok(results)
    }

    fn lora_outer(&self, jobs: &[LoraOuter]) -> Result<()> {
        let jobs = jobs.iter().map(|LoraOuter { narrow, wide, rows, out }| kernels::LoraOuter {
            narrow: read(narrow),
            rank: narrow.width(),
            wide: views::masked(wide),
            grouping: grouping(rows),
            out: add_to(out),
        });
        Ok(self.gpu.lora_outer(jobs.collect())?)
    }

    fn attention(&self, problem: &Attention, qkv: [&Tensor; 3], dtype: Dtype) -> Result<[Tensor; 2]> {
        let AttentionHeads { heads, kv_heads, head_dim, .. } = problem.shape;
        let mask = (problem.mask.causal, problem.mask.window, problem.mask.selected.is_some());
        let shape = format!("{heads} on {kv_heads} heads of {head_dim} in {dtype:?}, {mask:?}");
        self.test_once(shape, || self.gpu.test_attention(problem, dtype))?;
        let out = self.empty(qkv[0].shape().clone(), qkv[0].dtype)?;
        let logsumexp = self.empty((out.dims()[0], problem.shape.heads).into(), DType::F32)?;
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
        problem: AttentionHeads,
        spans: &Tensor,
        selected: Option<&SelectedKeys>,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()> {
        Ok(self.gpu.cached_attention(problem, read(spans), selected, qkv.map(read), add_to(out))?)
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
            advances: carried.advances,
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

    fn prepare_heads(&self, jobs: &[HeadsForward]) -> Result<()> {
        let jobs = jobs.iter().map(|&HeadsForward { heads, x, to, out }| kernels::HeadsForward {
            heads: heads.map(read),
            x: read(x),
            to: to.map(read),
            out: change(out),
        });
        Ok(self.gpu.prepare_heads(jobs.collect())?)
    }

    fn prepare_heads_backward(&self, jobs: &[HeadsBackward]) -> Result<()> {
        // A blank `dx` is blank for every job that shares it.
        let arguments = jobs.iter().map(|&HeadsBackward { heads, x, dy, dx }| kernels::HeadsBackward {
            heads: heads.map(read),
            x: x.map(read),
            dy: read(dy),
            dx: if dx.blank.get() { change(dx).blank() } else { change(dx) },
        });
        self.gpu.prepare_heads_backward(arguments.collect())?;
        jobs.iter().for_each(|job| job.dx.blank.set(false));
        Ok(())
    }

    fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<&Tensor>) -> Result<SelectedKeys> {
        Ok(self.gpu.select_keys(problem, inputs.map(|tensor| read(tensor)))?)
    }

    fn read_streams(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        outputs: [&Accumulator; 2],
    ) -> Result<()> {
        let [x, products] = inputs.map(read);
        Ok(self.gpu.read_streams(connections.map(read), x, products, outputs.map(add_to))?)
    }

    fn read_streams_backward(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        d_outputs: [&Tensor; 2],
        gradients: [&Accumulator; 2],
    ) -> Result<()> {
        let [inputs, d_outputs] = [inputs, d_outputs].map(|pair| pair.map(read));
        Ok(self.gpu.read_streams_backward(connections.map(read), inputs, d_outputs, gradients.map(add_to))?)
    }

    fn write_streams(&self, inputs: [&Tensor; 3], out: &Accumulator) -> Result<()> {
        Ok(self.gpu.write_streams(inputs.map(read), add_to(out))?)
    }

    fn write_streams_backward(&self, inputs: [&Tensor; 3], d_out: &Tensor, gradients: [&Accumulator; 3]) -> Result<()> {
        Ok(self.gpu.write_streams_backward(inputs.map(read), read(d_out), gradients.map(add_to))?)
    }

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.norm(views::norm(norm), read(x), add_to(out))?)
    }

    fn add_norm(&self, norm: &Norm, x: &Tensor, residual: &Tensor, scale: f32, out: &Accumulator) -> Result<()> {
        Ok(self.gpu.add_norm(views::norm(norm), read(x), read(residual), scale, add_to(out))?)
    }

    fn norm_backward(&self, norm: &Norm, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()> {
        Ok(self.gpu.norm_backward(views::norm(norm), read(x), read(dy), add_to(dx), dx.rounded.as_ref().map(change))?)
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

    fn route(&self, router: &Router, normalized: &Accumulator) -> Result<(Routes, Tensor)> {
        let (routes, sorted_weights) = self.empty_routes(router)?;
        let top_k = router.top_k;
        let logits = routes.logits.as_ref().map(change);
        self.gpu.route(
            views::router(router),
            add_to(normalized),
            logits,
            change(&routes.choices),
            change(&routes.weights),
        )?;
        let sorted = [&routes.offsets, &routes.tokens, &routes.rows].map(change);
        self.gpu.sort_choices(read(&routes.choices), read(&routes.weights), top_k, sorted, change(&sorted_weights))?;
        lock(&self.profiled_offsets).iter_mut().for_each(|all| all.push(routes.offsets.clone()));
        Ok((routes, sorted_weights))
    }

    fn route_backward(
        &self,
        router: &Router,
        routes: &Routes,
        [dy, d_sorted]: [&Tensor; 2],
        dx: &Accumulator,
    ) -> Result<()> {
        let lists = [&routes.choices, &routes.rows].map(read);
        let values = [&routes.weights, d_sorted, dy].map(read);
        Ok(self.gpu.route_backward(
            views::router(router),
            routes.logits.as_ref().map(read),
            lists,
            values,
            add_to(dx),
            dx.rounded.as_ref().map(change),
        )?)
    }

    fn weighted_glu(
        &self,
        activation: Activation,
        gate_up: &Tensor,
        weights: &Tensor,
        out: &Accumulator,
    ) -> Result<()> {
        Ok(self.gpu.weighted_glu(activation, read(gate_up), read(weights), add_to(out))?)
    }

    fn weighted_glu_backward(
        &self,
        activation: Activation,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()> {
        let [gate_up, weights, dy] = saved.map(read);
        Ok(self.gpu.weighted_glu_backward(activation, gate_up, weights, dy, add_to(d_gate_up), add_to(d_weights))?)
    }

    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], soft_cap: Option<f32>) -> Result<Tensor> {
        let losses = self.empty(labels.len().into(), DType::F64)?;
        self.gpu.cross_entropy(change(logits), self.gpu.upload(labels)?.view(), soft_cap, change(&losses).blank())?;
        Ok(losses)
    }

    fn most_likely(&self, logits: &Tensor) -> Result<Tensor> {
        let out = self.empty((2, logits.dims()[0]).into(), DType::F32)?;
        self.gpu.most_likely(read(logits), change(&out.rows(0, 1)?), change(&out.rows(1, 1)?))?;
        Ok(out)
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

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let total = self.empty(().into(), DType::F64)?;
        self.gpu.sum_of_squares(&Vec::from_iter(tensors.iter().map(read)), change(&total).blank())?;
        Ok(total)
    }

    fn adamw(&self, updates: &[ParameterUpdate], squares: &Tensor, max_norm: f64) -> Result<()> {
        let parameters = updates.iter().map(|parameter| Parameter {
            update: parameter.update,
            gradient: read(parameter.gradient),
            weights: change(parameter.weights),
            moments: parameter.moments.each_ref().map(change),
        });
        Ok(self.gpu.adamw(parameters.collect(), read(squares), max_norm)?)
    }
}
