//! Tensors, as the CUDA kernels take them.

use candle_core::WithDType;
use vlft_kernels::cuda::{self as kernels, Sorted, View, ViewMut};

use crate::Tensor;
use crate::backend::{Accumulator, Grouping, Mask, Masked, Norm, Update};

/// The tensor's values, to be changed in place.
pub(super) fn change<T: WithDType>(tensor: &Tensor) -> ViewMut<'_, T> {
    tensor.on_device()
}

pub(super) fn read<T: WithDType>(tensor: &Tensor) -> View<'_, T> {
    change(tensor).into()
}

pub(super) fn add_to(sum: &Accumulator) -> ViewMut<'_> {
    if sum.take_blank() { change(sum).blank() } else { change(sum) }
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

pub(super) fn update(update: Update<'_>) -> kernels::Update<'_> {
    kernels::Update { narrow: read(update.narrow), factor: read(update.factor), dropout: update.mask.map(dropout) }
}
