//! Tensors, as the CUDA kernels take them.

use anyhow::{Result, bail};
use candle_core::WithDType;
use vlft_kernels::cuda::{self as kernels, Matrices, Sorted, View, ViewMut};

use crate::Tensor;
use crate::backend::{Accumulator, Grouping, Mask, Masked, Norm, Part, Router, Update, Weight, WeightStorage};

/// The tensor's values, to be changed in place.
pub(super) fn change<T: WithDType>(tensor: &Tensor) -> ViewMut<'_, T> {
    tensor.on_device()
}

pub(super) fn read<T: WithDType>(tensor: &Tensor) -> View<'_, T> {
    change(tensor).into()
}

pub(super) fn add_to(sum: &Accumulator) -> ViewMut<'_> {
    if sum.blank.take() { change(sum).blank() } else { change(sum) }
}

pub(super) fn grouping(grouping: &Grouping) -> kernels::Grouping<'_> {
    let sorted = grouping.routes.as_ref().map(|routes| Sorted {
        offsets: read(&routes.offsets),
        tokens: read(&routes.tokens),
        rows: read(&routes.rows),
    });
    kernels::Grouping { sorted, gather: grouping.gather, scatter: grouping.scatter }
}

pub(super) fn norm(norm: &Norm) -> kernels::Norm<'_> {
    kernels::Norm { weight: read(&norm.weight), bias: norm.bias.as_ref().map(read), eps: norm.eps }
}

fn dropout(mask: &Mask) -> kernels::Dropout<'_> {
    let row_keys = read::<i64>(&mask.row_keys).cast_unsigned();
    kernels::Dropout { probability: mask.probability, module_key: mask.module_key, row_keys }
}

pub(super) fn masked(masked: &Masked) -> kernels::Masked<'_> {
    kernels::Masked { x: read(&masked.x), dropout: masked.mask.as_ref().map(dropout) }
}

fn update(update: Update<'_>) -> kernels::Update<'_> {
    kernels::Update { narrow: read(update.narrow), factor: read(update.factor), dropout: update.mask.map(dropout) }
}

/// The weight's matrices, each as [outputs, inputs].
pub(super) fn matrices(weight: &Weight) -> Result<Matrices<'_>> {
    let WeightStorage::Cuda { weights, transposed } = &weight.storage else {
        bail!("the weights were not loaded on the GPU")
    };
    let matrices = weights.matrices().batch_invariant(weight.is_batch_invariant());
    Ok(if *transposed { matrices.t() } else { matrices })
}

pub(super) fn backward_part(Part { x, weight, addends }: Part<'_>) -> Result<kernels::Part<'_>> {
    let [residual, bias] = [addends.residual, addends.bias].map(|term| term.map(read));
    let addends = kernels::Addends { residual, bias, update: addends.update.map(update) };
    Ok(kernels::Part { x: read(x), matrices: matrices(weight)?, addends })
}

pub(super) fn forward_part(part: Part<'_>) -> Result<kernels::Part<'_>> {
    backward_part(part).map(|part| kernels::Part { matrices: part.matrices.t(), ..part })
}

pub(super) fn router(router: &Router) -> kernels::Router<'_> {
    kernels::Router {
        norm: norm(&router.norm),
        x: read(&router.x),
        matrix: read(&router.matrix),
        top_k: router.top_k,
        biases: router.biases.as_ref().map(read),
    }
}
