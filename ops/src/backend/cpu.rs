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
    Activation, Attention, AttentionGradients, AttentionHeads, AttentionInputs, Carried, Clipping, Connections, Cpu,
    DeltaInputs, DeltaNet, Dtype, Indexer, IndexerInputs, Matrix, Projection, SelectedKeys,
};
use vlft_weights::Frozen;

use super::{
    Accumulator, Backend, Grouping, HeadsBackward, HeadsForward, LoraDown, LoraOuter, Mask, Masked, Norm,
    ParameterUpdate, Part, Product, Router, Routes, Update, Weight, WeightStorage,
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

fn write_both([first, second]: [&Accumulator; 2], kernel: impl FnOnce([&mut [f32]; 2])) -> Result<()> {
    write(first, |first| write(second, |second| kernel([first, second])))?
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

/// The parts without their updates.
fn project(cpu: Cpu, parts: &[Part], product: &Product, activation: Option<Activation>) -> Result<Vec<Tensor>> {
    let mut locked = Vec::new();
    for Part { weight, addends, .. } in parts {
        let matrices = Vec::from_iter(on_host(weight)?.matrices().map(Matrix::t));
        locked.push((matrices, addends.residual.map(read), addends.bias.map(read)));
    }
    let projections = locked.iter().map(|(matrices, residual, bias)| Projection {
        matrices,
        residual: residual.as_deref(),
        bias: bias.as_deref(),
        activation,
    });
    let projections = Vec::from_iter(projections);
    let outputs =
        with_grouping(&product.rows, |rows| cpu.project(&read(parts[0].x), &projections, rows, product.dtype));
    outputs
        .into_iter()
        .zip(parts)
        .map(|(values, part)| Tensor::on_host(values, part.output_shape(&product.rows)))
        .collect()
}

/// A part that scatters, without its update.
fn sum_of_experts(cpu: Cpu, part: &Part, product: &Product) -> Result<Tensor> {
    let y = match part.addends.residual {
        Some(residual) => cpu.copy(residual)?,
        None => Backend::zeros(&cpu, part.output_shape(&product.rows))?,
    };
    let matrices = Vec::from_iter(on_host(part.weight)?.matrices().map(Matrix::t));
    multiply(cpu, part.x, &matrices, &product.rows, product.dtype, &y)?;
    Ok(y)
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

    fn is_gpu(&self) -> bool {
        false
    }

    fn compact_type(&self, _: Dtype) -> DType {
        DType::F32
    }

    fn place(&self, frozen: Arc<Frozen>, _: Dtype) -> Result<Weight> {
        Ok(Weight::new(frozen.shape(), WeightStorage::Host(frozen)))
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    fn read_scalars(&self, scalars: &[&Tensor]) -> Result<Vec<f64>> {
        Ok(scalars.iter().flat_map(|scalar| read::<f64>(scalar).to_vec()).collect())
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

    fn linear(&self, parts: &[Part], product: &Product, _: DType) -> Result<Vec<Tensor>> {
        let outputs = match product.rows.scatter {
            true => parts.iter().map(|part| sum_of_experts(*self, part, product)).collect::<Result<_>>()?,
            false => project(*self, parts, product, None)?,
        };
        for (part, y) in parts.iter().zip(&outputs) {
            part.addends.update.map_or(Ok(()), |update| add_update(*self, update, &product.rows, y))?;
        }
        Ok(outputs)
    }

    fn linear_backward(&self, parts: &[Part], product: &Product, dx: &Accumulator) -> Result<()> {
        let rows = product.rows.reversed();
        parts.iter().try_for_each(|Part { x: dy, weight, addends }| {
            multiply(*self, dy, &Vec::from_iter(on_host(weight)?.matrices()), &rows, product.dtype, dx)?;
            addends.update.map_or(Ok(()), |update| add_update(*self, update, &rows, dx))
        })
    }

    fn linear_activated(&self, part: Part, product: &Product, activation: Activation) -> Result<Tensor> {
        assert!(part.addends.update.is_none());
        Ok(project(*self, &[part], product, Some(activation))?.remove(0))
    }

    fn lora_down(&self, jobs: &[LoraDown], product: &Product) -> Result<Vec<Tensor>> {
        let rows = Grouping { scatter: false, ..product.rows.clone() };
        let results = jobs.iter().map(|&LoraDown { wide, factor, scale }| {
            let values = read(factor);
            let matrices = Vec::from_iter(factors(&values, &rows, factor.width()).map(Matrix::t));
            let narrow = Backend::zeros(self, rows.narrow_shape(&wide.x, factor))?;
            multiply(*self, &apply_mask(*self, wide)?, &matrices, &rows, Dtype::F32, &narrow)?;
            write(&narrow, |values| values.iter_mut().for_each(|value| *value *= scale))?;
            Ok(narrow)
        });
        results.collect()
    }

    fn lora_outer(&self, jobs: &[LoraOuter]) -> Result<()> {
        jobs.iter().try_for_each(|LoraOuter { narrow, wide, rows, out }| {
            let wide = apply_mask(*self, wide)?;
            with_grouping(rows, |rows| {
                write(out, |out| self.outer_products(&read(narrow), narrow.width(), &read(&wide), rows, out))
            })
        })
    }

    fn attention(&self, problem: &Attention, qkv: [&Tensor; 3], dtype: Dtype) -> Result<[Tensor; 2]> {
        let shape = qkv[0].shape().dims2()?;
        let [q, k, v] = qkv.map(read);
        let mut out = Cpu::zeros(*self, q.len());
        let mut logsumexp = vec![0.0; shape.0 * problem.shape.heads];
        Cpu::attention(*self, problem, AttentionInputs { q: &q, k: &k, v: &v }, dtype, &mut out, &mut logsumexp);
        let logsumexp = Tensor::on_host(logsumexp, (shape.0, problem.shape.heads))?;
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
        problem: AttentionHeads,
        spans: &Tensor,
        selected: Option<&SelectedKeys>,
        qkv: [&Tensor; 3],
        out: &Accumulator,
    ) -> Result<()> {
        let [q, k, v] = qkv.map(read);
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        write(out, |out| Cpu::cached_attention(*self, problem, &read(spans), selected, inputs, out))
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
        let Some(Carried { slots, recent, states, advances }) = carried else { return kernel(None) };
        let slots = &*read(slots);
        write(recent, |recent| write(states, |states| kernel(Some(Carried { slots, recent, states, advances }))))??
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

    fn prepare_heads(&self, jobs: &[HeadsForward]) -> Result<()> {
        jobs.iter().try_for_each(|HeadsForward { heads, x, to, out }| {
            let heads = heads.map(read);
            let to = to.map(read);
            write(out, |out| Cpu::prepare_heads(*self, heads.map(Deref::deref), &read(x), to.as_deref(), out))
        })
    }

    fn prepare_heads_backward(&self, jobs: &[HeadsBackward]) -> Result<()> {
        jobs.iter().try_for_each(|HeadsBackward { heads, x, dy, dx }| {
            let heads = heads.map(read);
            let x = x.map(read);
            write(dx, |dx| Cpu::prepare_heads_backward(*self, heads.map(Deref::deref), x.as_deref(), &read(dy), dx))
        })
    }

    fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<&Tensor>) -> Result<SelectedKeys> {
        Ok(Cpu::select_keys(*self, problem, inputs.map(|tensor| read(tensor)).map(Deref::deref)))
    }

    fn read_streams(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        outputs: [&Accumulator; 2],
    ) -> Result<()> {
        let connections = connections.map(read);
        let [x, products] = inputs.map(read);
        write_both(outputs, |outputs| Cpu::read_streams(*self, connections.map(Deref::deref), &x, &products, outputs))
    }

    fn read_streams_backward(
        &self,
        connections: &Connections<Tensor>,
        inputs: [&Tensor; 2],
        d_outputs: [&Tensor; 2],
        gradients: [&Accumulator; 2],
    ) -> Result<()> {
        let connections = connections.map(read);
        let [[x, products], [d_input, d_weights]] = [inputs, d_outputs].map(|pair| pair.map(read));
        write_both(gradients, |gradients| {
            Cpu::read_streams_backward(
                *self,
                connections.map(Deref::deref),
                [&x, &products],
                [&d_input, &d_weights],
                gradients,
            )
        })
    }

    fn write_streams(&self, inputs: [&Tensor; 3], out: &Accumulator) -> Result<()> {
        let [x, y, weights] = inputs.map(read);
        write(out, |out| Cpu::write_streams(*self, [&x, &y, &weights], out))
    }

    fn write_streams_backward(&self, inputs: [&Tensor; 3], d_out: &Tensor, gradients: [&Accumulator; 3]) -> Result<()> {
        let [x, y, weights] = inputs.map(read);
        let [dx, dy, d_weights] = gradients;
        write(dx, |dx| {
            write_both([dy, d_weights], |[dy, d_weights]| {
                Cpu::write_streams_backward(*self, [&x, &y, &weights], &read(d_out), [dx, dy, d_weights])
            })
        })?
    }

    fn norm(&self, norm: &Norm, x: &Tensor, out: &Accumulator) -> Result<()> {
        with_norm(norm, |norm| write(out, |out| Cpu::norm(*self, norm, &read(x), out)))
    }

    fn add_norm(&self, norm: &Norm, x: &Tensor, residual: &Tensor, scale: f32, out: &Accumulator) -> Result<()> {
        with_norm(norm, |norm| write(out, |out| Cpu::add_norm(*self, norm, &read(x), &read(residual), scale, out)))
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

    fn route(&self, router: &Router, normalized: &Accumulator) -> Result<(Routes, Tensor)> {
        let Router { ref norm, ref x, ref matrix, ref biases, top_k } = *router;
        let [count, experts] = [x, matrix].map(|matrix| matrix.dims()[0]);
        Backend::norm(self, norm, x, normalized)?;
        let logits = Backend::zeros(self, (count, experts).into())?;
        multiply(
            *self,
            normalized,
            &[Matrix::dense(&read(matrix), x.width()).t()],
            &Grouping::default(),
            Dtype::F32,
            &logits,
        )?;
        let (choices, weights) = match biases {
            Some(biases) => self.route_by_sigmoid(&read(&logits), &read(biases), top_k),
            None => Cpu::route(*self, &read(&logits), experts, top_k),
        };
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
            logits: biases.is_some().then_some(logits),
        };
        Ok((routes, Tensor::on_host(sorted_weights, (count * top_k, 1))?))
    }

    fn route_backward(
        &self,
        router: &Router,
        routes: &Routes,
        [dy, d_sorted]: [&Tensor; 2],
        dx: &Accumulator,
    ) -> Result<()> {
        let Router { ref norm, ref x, ref matrix, top_k, .. } = *router;
        let d_sorted = read::<f32>(d_sorted);
        let d_weights = Vec::from_iter(read::<u32>(&routes.rows).iter().map(|&row| d_sorted[row as usize]));
        let choices = read(&routes.choices);
        let weights = read(&routes.weights);
        let d_logits = Backend::zeros(self, (x.dims()[0], matrix.dims()[0]).into())?;
        let logits = routes.logits.as_ref().map(read);
        write(&d_logits, |d_logits| {
            Cpu::route_backward(*self, &choices, &weights, &d_weights, top_k, logits.as_deref(), d_logits)
        })?;
        multiply(*self, &d_logits, &[Matrix::dense(&read(matrix), x.width())], &Grouping::default(), Dtype::F32, dy)?;
        Backend::norm_backward(self, norm, x, dy, dx)
    }

    fn weighted_glu(
        &self,
        activation: Activation,
        gate_up: &Tensor,
        weights: &Tensor,
        out: &Accumulator,
    ) -> Result<()> {
        write(out, |out| Cpu::weighted_glu(*self, activation, &read(gate_up), &read(weights), out))
    }

    fn weighted_glu_backward(
        &self,
        activation: Activation,
        saved: [&Tensor; 3],
        d_gate_up: &Accumulator,
        d_weights: &Accumulator,
    ) -> Result<()> {
        let [gate_up, weights, dy] = saved.map(read);
        write(d_gate_up, |d_gate_up| {
            write(d_weights, |dw| Cpu::weighted_glu_backward(*self, activation, &gate_up, &weights, &dy, d_gate_up, dw))
        })?
    }

    fn cross_entropy(&self, logits: &Tensor, labels: &[u32], soft_cap: Option<f32>) -> Result<Tensor> {
        Tensor::on_host(write(logits, |logits| Cpu::cross_entropy(*self, logits, labels, soft_cap))?, labels.len())
    }

    fn most_likely(&self, logits: &Tensor) -> Result<Tensor> {
        let rows = logits.dims()[0];
        let mut out = vec![0.0; 2 * rows];
        let (columns, logprobs) = out.split_at_mut(rows);
        Cpu::most_likely(*self, &read(logits), columns, logprobs);
        Tensor::on_host(out, (2, rows))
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

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let sums: Vec<_> = tensors.par_iter().map(|tensor| Cpu::sum_of_squares(*self, &read(tensor))).collect();
        Tensor::on_host(vec![sums.iter().sum::<f64>()], ())
    }

    fn adamw(&self, updates: &[ParameterUpdate], squares: &Tensor, max_norm: f64) -> Result<()> {
        let clipping = Clipping { squares: read(squares)[0], max_norm };
        updates.iter().try_for_each(|&ParameterUpdate { update, gradient, weights, moments: [first, second] }| {
            write(weights, |weights| {
                write(first, |m| {
                    write(second, |v| Cpu::adamw(*self, update, clipping, &read(gradient), weights, [m, v]))
                })
            })??
        })
    }
}
