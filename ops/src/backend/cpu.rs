//! Hands tensors' values to the CPU kernels.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Shape, Storage, WithDType};
use rayon::prelude::*;
use vlft_kernels as kernels;
use vlft_kernels::{
    Activation, Attention, AttentionGradients, AttentionInputs, CachedAttention, Carried, Cpu, DeltaInputs, DeltaNet,
    Dtype, Matrix,
};
use vlft_weights::Frozen;

use super::{
    Accumulator, Addends, Backend, Grouping, Mask, Masked, Norm, ParameterUpdate, Product, RotaryEmbedding, Routes,
    Update, Weight, WeightStorage,
};
use crate::Tensor;

/// A tensor's values, locked for reading.
struct Values<G, T> {
    storage: G,
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<G: Deref<Target = Storage>, T: WithDType> Deref for Values<G, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Storage::Cpu(storage) = &*self.storage else { unreachable!("the CPU back end makes only CPU tensors") };
        &storage.as_slice().expect("a kernel reads a tensor in the tensor's own type")[self.range.clone()]
    }
}

fn range(tensor: &Tensor) -> Range<usize> {
    tensor.offset..tensor.offset + tensor.elem_count()
}

fn read<T: WithDType>(tensor: &Tensor) -> impl Deref<Target = [T]> {
    Values { storage: tensor.host().storage_and_layout().0, range: range(tensor), element: PhantomData }
}

/// Runs `kernel` on the tensor's values. candle lends them mutably only to an in-place op.
fn write<R>(tensor: &Tensor, kernel: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
    struct Once<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<F: FnOnce(&mut [f32]) -> R, R> InplaceOp1 for Once<F, R> {
        fn name(&self) -> &'static str {
            "vlft"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            if let (CpuStorage::F32(values), Some(kernel)) = (storage, self.0.take()) {
                self.1.set(Some(kernel(values)));
            }
            Ok(())
        }
    }

    let op = Once(Cell::new(Some(|all: &mut [f32]| kernel(&mut all[range(tensor)]))), Cell::new(None));
    tensor.host().inplace_op1(&op)?;
    op.1.take().context("a kernel's output is not f32")
}

fn with_grouping<R>(grouping: &Grouping, kernel: impl FnOnce(kernels::Grouping) -> R) -> R {
    let Some(routes) = &grouping.routes else { return kernel(kernels::Grouping::default()) };
    let offsets: Vec<_> = read::<u32>(&routes.offsets).iter().map(|&offset| offset as usize).collect();
    let tokens = read::<u32>(&routes.tokens);
    let [gather, scatter] = [grouping.gather, grouping.scatter].map(|by_token| by_token.then_some(&*tokens));
    kernel(kernels::Grouping { offsets: Some(&offsets), gather, scatter })
}

fn with_norm<R>(norm: &Norm, kernel: impl FnOnce(kernels::Norm) -> R) -> R {
    let bias = norm.bias.as_ref().map(read);
    kernel(kernels::Norm { weight: &read(&norm.weight), bias: bias.as_deref(), eps: norm.eps })
}

fn on_host(weight: &Weight) -> Result<&Frozen> {
    let WeightStorage::Host(frozen) = &weight.storage else { bail!("the weights were not loaded on the CPU") };
    Ok(frozen)
}

/// `out += x · matrices`
fn multiply(cpu: Cpu, x: &Tensor, matrices: &[Matrix], rows: &Grouping, dtype: Dtype, out: &Tensor) -> Result<()> {
    with_grouping(rows, |rows| write(out, |out| cpu.matmul(&read(x), matrices, rows, dtype, out)))
}

/// A LoRA factor's matrices, [rank, width] each.
fn factors<'a>(values: &'a [f32], rows: &Grouping, width: usize) -> impl Iterator<Item = Matrix<'a>> + use<'a> {
    values.chunks(values.len() / rows.matrices()).map(move |matrix| Matrix::dense(matrix, width))
}

/// `out += mask ∘ x`
fn add_masked(cpu: Cpu, mask: &Mask, x: &Tensor, out: &Tensor) -> Result<()> {
    let keys = read::<i64>(&mask.row_keys);
    let row_keys = bytemuck::cast_slice(&keys);
    let dropout = kernels::Dropout { probability: mask.probability, module_key: mask.module_key, row_keys };
    write(out, |out| cpu.dropout(dropout, &read(x), out))
}

fn apply_mask(cpu: Cpu, Masked { x, mask }: &Masked) -> Result<Tensor> {
    let Some(mask) = mask else { return Ok(x.clone()) };
    let out = Backend::zeros(&cpu, x.shape().clone())?;
    add_masked(cpu, mask, x, &out)?;
    Ok(out)
}

fn add_update(cpu: Cpu, Update { narrow, factor, mask }: Update, rows: &Grouping, out: &Tensor) -> Result<()> {
    let values = read(factor);
    let matrices = Vec::from_iter(factors(&values, rows, factor.width()));
    let rows = Grouping { gather: false, ..rows.clone() };
    let Some(mask) = mask else { return multiply(cpu, narrow, &matrices, &rows, Dtype::F32, out) };
    let unmasked = Backend::zeros(&cpu, out.shape().clone())?;
    multiply(cpu, narrow, &matrices, &rows, Dtype::F32, &unmasked)?;
    add_masked(cpu, mask, &unmasked, out)
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("cpu ({}, {} threads)", Cpu::name(*self), rayon::current_num_threads())
    }

    fn compact_type(&self, _: Dtype) -> DType {
        DType::F32
    }

    fn place(&self, frozen: Arc<Frozen>, _: Dtype) -> Result<Weight> {
        frozen.populate();
        Ok(Weight { shape: frozen.shape(), storage: WeightStorage::Host(frozen) })
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    fn empty(&self, shape: Shape, _: DType) -> Result<Tensor> {
        Backend::zeros(self, shape)
    }

    fn zeros(&self, shape: Shape) -> Result<Tensor> {
        Tensor::on_host(Cpu::zeros(*self, shape.elem_count()), shape)
    }

    fn copy(&self, x: &Tensor) -> Result<Tensor> {
        let values: Vec<f32> = read(x).par_iter().with_min_len(1 << 15).copied().collect();
        Tensor::on_host(values, x.shape())
    }

    fn linear(&self, x: &Tensor, product: &Product, addends: Addends, _: DType) -> Result<Tensor> {
        let y = match addends.residual {
            Some(residual) => self.copy(residual)?,
            None => Backend::zeros(self, product.output_shape(x))?,
        };
        let matrices = Vec::from_iter(on_host(&product.weight)?.matrices().map(Matrix::t));
        multiply(*self, x, &matrices, &product.rows, product.dtype, &y)?;
        if let Some(bias) = addends.bias {
            write(&y, |y| self.add_bias(&read(bias), y))?;
        }
        if let Some(update) = addends.update {
            add_update(*self, update, &product.rows, &y)?;
        }
        Ok(y)
    }

    fn linear_backward(&self, dy: &Tensor, product: &Product, update: Option<Update>, dx: &Accumulator) -> Result<()> {
        let rows = product.rows.reversed();
        multiply(*self, dy, &Vec::from_iter(on_host(&product.weight)?.matrices()), &rows, product.dtype, dx)?;
        update.map_or(Ok(()), |update| add_update(*self, update, &rows, dx))
    }

    fn lora_down(&self, wide: &Masked, factor: &Tensor, scale: f32, rows: &Grouping, _: Dtype) -> Result<Tensor> {
        let values = read(factor);
        let matrices = Vec::from_iter(factors(&values, rows, factor.width()).map(Matrix::t));
        let narrow = Backend::zeros(self, rows.narrow_shape(&wide.x, factor))?;
        let rows = Grouping { scatter: false, ..rows.clone() };
        multiply(*self, &apply_mask(*self, wide)?, &matrices, &rows, Dtype::F32, &narrow)?;
        write(&narrow, |values| values.iter_mut().for_each(|value| *value *= scale))?;
        Ok(narrow)
    }

    fn lora_outer(&self, narrow: &Tensor, wide: &Masked, rows: &Grouping, out: &Accumulator) -> Result<()> {
        let wide = apply_mask(*self, wide)?;
        with_grouping(rows, |rows| {
            write(out, |out| self.outer_products(&read(narrow), narrow.width(), &read(&wide), rows, out))
        })
    }

    fn attention(&self, problem: &Attention, qkv: [&Tensor; 3], dtype: Dtype) -> Result<[Tensor; 2]> {
        let shape = qkv[0].shape().dims2()?;
        let [q, k, v] = qkv.map(read);
        let mut out = Cpu::zeros(*self, q.len());
        let mut logsumexp = vec![0.0; shape.0 * problem.heads];
        Cpu::attention(*self, problem, AttentionInputs { q: &q, k: &k, v: &v }, dtype, &mut out, &mut logsumexp);
        let logsumexp = Tensor::on_host(logsumexp, (shape.0, problem.heads))?;
        Ok([Tensor::on_host(out, shape)?, logsumexp])
    }

    fn attention_backward(
        &self,
        problem: &Attention,
        qkv: [&Tensor; 3],
        dtype: Dtype,
        saved: [&Tensor; 3],
        [dq, dk, dv]: [&Accumulator; 3],
    ) -> Result<()> {
        let [q, k, v] = qkv.map(read);
        let [out, logsumexp, d_out] = saved.map(read);
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        let kernel = |q: &mut [f32], k: &mut [f32], v: &mut [f32]| {
            let gradients = AttentionGradients { q, k, v };
            Cpu::attention_backward(*self, problem, inputs, dtype, [&out, &logsumexp, &d_out], gradients);
        };
        write(dq, |dq| write(dk, |dk| write(dv, |dv| kernel(dq, dk, dv))))??
    }

    fn cached_attention(
        &self,
        problem: CachedAttention,
        spans: &Tensor,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()> {
        let [q, k, v] = qkv.map(read);
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        write(out, |out| Cpu::cached_attention(*self, problem, &read(spans), inputs, out))
    }

    fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        carried: Option<Carried<&Tensor, &Tensor>>,
        out: &Accumulator,
    ) -> Result<()> {
        let inputs = inputs.map(|tensor| read(tensor));
        let kernel = |carried: Option<Carried<&[u32], &mut [f32]>>| {
            write(out, |out| Cpu::delta_net(*self, problem, inputs.map(Deref::deref), carried, out))
        };
        let Some(Carried { slots, recent, states }) = carried else { return kernel(None) };
        write(recent, |recent| write(states, |states| kernel(Some(Carried { slots: &read(slots), recent, states }))))??
    }

    fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&Tensor>,
        d_out: &Tensor,
        gradients: [&Accumulator; 3],
    ) -> Result<()> {
        let inputs = inputs.map(|tensor| read(tensor));
        let [d_qkv, d_steps, d_strengths] = gradients;
        let kernel = |gradients: [&mut [f32]; 3]| {
            Cpu::delta_net_backward(*self, problem, inputs.map(Deref::deref), &read(d_out), gradients);
        };
        write(d_qkv, |first| write(d_steps, |second| write(d_strengths, |third| kernel([first, second, third]))))??
    }

    fn rotate(&self, rotary: &RotaryEmbedding, inverse: bool, x: &Tensor, out: &Accumulator) -> Result<()> {
        let cos = read(&rotary.cos);
        let sin = read(&rotary.sin);
        let pairs = rotary.cos.width();
        let rotation = kernels::Rotation { cos: &cos, sin: &sin, pairs, head_dim: rotary.head_dim, inverse };
        write(out, |out| Cpu::rotate(*self, rotation, &read(x), out))
    }

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()> {
        with_norm(norm, |norm| write(out, |out| Cpu::norm(*self, norm, &read(x), out)))
    }

    fn norm_backward(&self, norm: &Norm, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()> {
        with_norm(norm, |norm| write(dx, |dx| Cpu::norm_backward(*self, norm, &read(x), &read(dy), dx)))
    }

    fn activate(&self, activation: Activation, x: &Tensor, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::activate(*self, activation, &read(x), out))
    }

    fn activate_backward(&self, activation: Activation, x: &Tensor, dy: &Tensor, dx: &Accumulator) -> Result<()> {
        write(dx, |dx| Cpu::activate_backward(*self, activation, &read(x), &read(dy), dx))
    }

    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::glu(*self, activation, &read(gate), &read(up), out))
    }

    fn glu_gate_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
        d_gate: &Accumulator,
    ) -> Result<()> {
        write(d_gate, |d_gate| Cpu::glu_gate_backward(*self, activation, &read(gate), &read(up), &read(dy), d_gate))
    }

    fn route(&self, logits: &Tensor, top_k: usize) -> Result<(Routes, Tensor)> {
        let (count, experts) = logits.shape().dims2()?;
        let (choices, weights) = Cpu::route(*self, &read(logits), experts, top_k);
        // A counting sort, which keeps each expert's tokens in order.
        let mut offsets = vec![0u32; experts + 1];
        choices.iter().for_each(|&expert| offsets[expert as usize + 1] += 1);
        (0..experts).for_each(|expert| offsets[expert + 1] += offsets[expert]);
        let mut next = offsets.clone();
        let mut tokens = vec![0u32; choices.len()];
        let mut rows = Vec::new();
        let mut sorted_weights = vec![0.0; weights.len()];
        for (choice, &expert) in choices.iter().enumerate() {
            let row = &mut next[expert as usize];
            tokens[*row as usize] = (choice / top_k) as u32;
            sorted_weights[*row as usize] = weights[choice];
            rows.push(*row);
            *row += 1;
        }
        let routes = Routes {
            choices: Tensor::on_host(choices, (count, top_k))?,
            weights: Tensor::on_host(weights, (count, top_k))?,
            offsets: Tensor::on_host(offsets, experts + 1)?,
            tokens: Tensor::on_host(tokens, count * top_k)?,
            rows: Tensor::on_host(rows, count * top_k)?,
        };
        Ok((routes, Tensor::on_host(sorted_weights, (count * top_k, 1))?))
    }

    fn route_backward(&self, routes: &Routes, d_sorted_weights: &Tensor, d_logits: &Accumulator) -> Result<()> {
        let d_sorted = read::<f32>(d_sorted_weights);
        let d_weights = Vec::from_iter(read::<u32>(&routes.rows).iter().map(|&row| d_sorted[row as usize]));
        let choices = read(&routes.choices);
        let weights = read(&routes.weights);
        let top_k = routes.choices.width();
        write(d_logits, |d_logits| Cpu::route_backward(*self, &choices, &weights, &d_weights, top_k, d_logits))
    }

    fn weighted_swiglu(&self, gate_up: &Tensor, weights: &Tensor, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::weighted_swiglu(*self, &read(gate_up), &read(weights), out))
    }

    fn weighted_swiglu_backward(
        &self,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()> {
        let [gate_up, weights, dy] = saved.map(read);
        write(d_gate_up, |d_gate_up| {
            write(d_weights, |dw| Cpu::weighted_swiglu_backward(*self, &gate_up, &weights, &dy, d_gate_up, dw))
        })?
    }

    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], earlier: Option<Tensor>) -> Result<Tensor> {
        let earlier = earlier.map_or(Ok(0.0), |loss| loss.to_scalar())?;
        Tensor::on_host(vec![earlier + write(logits, |logits| Cpu::cross_entropy(*self, logits, labels))?], ())
    }

    fn add_scaled(&self, x: &Tensor, scale: f32, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::add_scaled(*self, &read(x), scale, out))
    }

    fn gather_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::gather_rows(*self, &read(x), &read(index), x.width(), out))
    }

    fn scatter_rows(&self, x: &Tensor, index: &Tensor, out: &Accumulator) -> Result<()> {
        write(out, |out| Cpu::scatter_rows(*self, &read(x), &read(index), x.width(), out))
    }

    fn clear(&self, tensor: &Tensor) -> Result<()> {
        write(tensor, |values| values.fill(0.0))
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        let sums: Vec<_> = tensors.par_iter().map(|tensor| Cpu::sum_of_squares(*self, &read(tensor))).collect();
        Ok(sums.iter().sum())
    }

    fn adamw(&self, updates: &[ParameterUpdate]) -> Result<()> {
        updates.iter().try_for_each(|&ParameterUpdate { update, gradient, weights, moments: [first, second] }| {
            write(weights, |weights| {
                write(first, |m| write(second, |v| Cpu::adamw(*self, update, &read(gradient), weights, [m, v])))
            })??
        })
    }
}
