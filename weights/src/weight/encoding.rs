//! How a stored weight's codes become values. Here, rows are numbered on through all the matrices of a stack.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_kernels::format::affine::Line;
use vlft_kernels::format::nf4;

use crate::StoredTensor;

/// What a weight's first tensor holds, with everything else that decoding it needs.
#[derive(Clone)]
pub(crate) enum Encoding {
    Plain,
    /// A convolution's floats in MLX's order, with the channels after the kernel.
    ChannelsLast,
    Fp8(Arc<Fp8Scales>),
    Nf4(Arc<Nf4Scales>),
    Nvfp4(Arc<Nvfp4Scales>),
    Integers(Arc<dyn Integers>),
}

/// Unsigned codes, with a scale and an offset for each group of columns in each row.
pub(crate) trait Integers: Send + Sync {
    /// Writes the codes of `rows`, low bits first, into `out`, which is zeroed and has `pitch` bytes for each row.
    fn codes(&self, rows: Range<usize>, out: &mut [u8], pitch: usize);

    /// The linear map from a code to its value.
    fn line(&self, row: usize, group: usize) -> Line;

    /// The tensor that gives each column's group, if the file has one.
    fn group_index(&self) -> Option<&StoredTensor> {
        None
    }
}

/// Copies `rows` of a tensor that needs no repacking. A row has `len` bytes in the tensor, and `pitch` in `out`.
pub(crate) fn copy_rows(tensor: &StoredTensor, len: usize, rows: Range<usize>, out: &mut [u8], pitch: usize) {
    let stored = tensor.bytes()[rows.start * len..rows.end * len].chunks_exact(len);
    out.chunks_exact_mut(pitch).zip(stored).for_each(|(out, row)| out[..len].copy_from_slice(row));
}

pub(crate) struct Fp8Scales {
    pub(crate) values: StoredTensor,
    /// The [rows, columns] that share a scale.
    pub(crate) block: [usize; 2],
    pub(crate) matrix_shape: [usize; 2],
}

impl Fp8Scales {
    pub(super) fn at(&self, row: usize, col: usize) -> f32 {
        let [rows, cols] = self.matrix_shape;
        let [height, width] = self.block;
        let block_row = row / rows * rows.div_ceil(height) + row % rows / height;
        // One scale may serve a whole stack.
        self.values.float((block_row * cols.div_ceil(width) + col / width).min(self.values.elements() - 1))
    }
}

/// bitsandbytes' `quant_state`, which it stores as JSON in the bytes of a tensor.
#[derive(Deserialize)]
pub(crate) struct Nf4State {
    pub(crate) shape: Vec<usize>,
    pub(crate) blocksize: usize,
    #[serde(default)]
    pub(crate) nested_blocksize: usize,
    #[serde(default)]
    pub(crate) nested_offset: f32,
}

pub(crate) struct Nf4Scales {
    pub(crate) state: Nf4State,
    pub(crate) levels: StoredTensor,
    pub(crate) absmax: StoredTensor,
    /// With double quantization `absmax` holds 8-bit codes, and these are their levels and their scales.
    pub(crate) nested: Option<[StoredTensor; 2]>,
}

impl Nf4Scales {
    /// The kernels have NF4's levels built in, so the file's must be the same.
    pub(super) fn check_levels(&self) -> Result<()> {
        let is_nf4 = nf4::LEVELS.iter().enumerate().all(|(at, &level)| self.levels.float(at) == level);
        ensure!(is_nf4, "{} does not hold NF4's levels; download the model again", self.levels.name);
        Ok(())
    }

    pub(super) fn at(&self, element: usize) -> f32 {
        let block = element / self.state.blocksize;
        let Some([levels, scales]) = &self.nested else { return self.absmax.float(block) };
        let level = levels.float(self.absmax.bytes()[block].into());
        level * scales.float(block / self.state.nested_blocksize) + self.state.nested_offset
    }
}

pub(crate) struct Nvfp4Scales {
    /// In e4m3, one for each 16 values.
    pub(crate) block_scales: StoredTensor,
    /// One for each matrix, or one for all.
    pub(crate) global: StoredTensor,
    /// compressed-tensors divides by its global scale, where ModelOpt multiplies.
    pub(crate) divides: bool,
    pub(crate) matrix_rows: usize,
}

impl Nvfp4Scales {
    pub(super) fn of_row(&self, row: usize) -> &[u8] {
        let blocks = self.block_scales.shape[self.block_scales.shape.len() - 1];
        &self.block_scales.bytes()[row * blocks..][..blocks]
    }

    /// What all the block scales of a row are multiplied by.
    pub(super) fn factor(&self, row: usize) -> f32 {
        let global = self.global.float((row / self.matrix_rows).min(self.global.elements() - 1));
        if self.divides { global.recip() } else { global }
    }
}
