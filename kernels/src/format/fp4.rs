//! NVFP4: e2m1 codes, an e4m3 scale for each block of 16 values in a row, and a tensor-wide factor in `f32`.

use super::{code, fp8, row_bytes};

pub const BLOCK: usize = 16;

pub const LEVELS: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Rows are a whole number of blocks long.
#[derive(Clone, Copy)]
pub struct Fp4<'a> {
    /// Rows of [`row_bytes`].
    pub codes: &'a [u8],
    /// [rows, blocks]
    pub scales: &'a [u8],
    /// One for each row, since a stack of experts joins tensors whose factors differ.
    pub factors: &'a [f32],
}

impl<'a> Fp4<'a> {
    /// The codes and scales of one row, where rows have `cols` columns.
    #[inline(always)]
    pub(crate) fn row(&self, cols: usize, row: usize) -> (&'a [u8], &'a [u8]) {
        let bytes = row_bytes(4, cols);
        let blocks = cols / BLOCK;
        (&self.codes[row * bytes..][..bytes], &self.scales[row * blocks..][..blocks])
    }

    pub(crate) fn value(&self, cols: usize, row: usize, col: usize) -> f32 {
        let (codes, scales) = self.row(cols, row);
        LEVELS[usize::from(code(codes, 4, col))] * (fp8::value(scales[col / BLOCK]) * self.factors[row])
    }
}
