//! A borrowed matrix in any run-time format.

use std::ops::Range;

use half::{bf16, f16};

use crate::format::{Affine, Fp4, fp8, nf4};

/// Row-major values in one of the layouts that the matmul unpacks.
#[derive(Clone, Copy)]
pub enum Elements<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    /// e4m3 codes, each multiplied by the scale of its `block[0]` by `block[1]` tile.
    Fp8 {
        codes: &'a [u8],
        scales: &'a [f32],
        block: [usize; 2],
    },
    /// See [`nf4`].
    Nf4 {
        codes: &'a [u8],
        scales: &'a [f32],
    },
    Affine(Affine<'a>),
    Fp4(Fp4<'a>),
}

/// A rectangular window on a stored matrix, which may be viewed transposed.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) elements: Elements<'a>,
    /// Elements in a whole stored row.
    pub(crate) stride: usize,
    /// The window's first stored row and column.
    pub(crate) origin: [usize; 2],
    /// The window's stored rows and columns.
    pub(crate) extent: [usize; 2],
    pub(crate) transposed: bool,
    /// The indices of the stored rows that the window takes, unless it takes consecutive rows.
    pub(crate) gather: Option<&'a [u32]>,
}

impl<'a> Matrix<'a> {
    pub fn new(elements: Elements<'a>, rows: usize, cols: usize) -> Self {
        Self { elements, stride: cols, origin: [0, 0], extent: [rows, cols], transposed: false, gather: None }
    }

    pub fn dense(values: &'a [f32], cols: usize) -> Self {
        Self::new(Elements::F32(values), values.len() / cols, cols)
    }

    /// The transpose, without a copy.
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn rows(&self) -> usize {
        self.extent[usize::from(self.transposed)]
    }

    pub fn cols(&self) -> usize {
        self.extent[usize::from(!self.transposed)]
    }

    pub fn slice_rows(mut self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows());
        let axis = usize::from(self.transposed);
        self.origin[axis] += rows.start;
        self.extent[axis] = rows.len();
        self
    }

    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        self.t().slice_rows(cols).t()
    }

    /// Selects the rows that `index` lists. The matrix must be neither sliced by rows nor transposed.
    pub(crate) fn gathered(self, index: Option<&'a [u32]>) -> Self {
        assert!(!self.transposed && self.origin[0] == 0 && self.gather.is_none());
        Self { gather: index, extent: [index.map_or(self.extent[0], <[u32]>::len), self.extent[1]], ..self }
    }

    /// Where the window's `row`-th stored row lies in `elements`.
    #[inline(always)]
    pub(crate) fn stored_row(&self, row: usize) -> usize {
        let row = self.origin[0] + row;
        self.gather.map_or(row, |index| index[row] as usize)
    }

    /// Decodes one value without any optimization. This function defines what each format means.
    pub fn get(&self, row: usize, col: usize) -> f32 {
        let (row, col) = if self.transposed { (col, row) } else { (row, col) };
        self.stored_value(self.stored_row(row), self.origin[1] + col)
    }

    /// [`Matrix::get`] by the row and column in `elements`, ignoring the window.
    pub(crate) fn stored_value(&self, row: usize, col: usize) -> f32 {
        let at = row * self.stride + col;
        match self.elements {
            Elements::F32(values) => values[at],
            Elements::Bf16(values) => values[at].to_f32(),
            Elements::F16(values) => values[at].to_f32(),
            Elements::Fp8 { codes, scales, block } => {
                fp8::value(codes[at]) * scales[row / block[0] * self.stride.div_ceil(block[1]) + col / block[1]]
            }
            Elements::Nf4 { codes, scales } => nf4::value(codes, scales, at),
            Elements::Affine(affine) => affine.value(self.stride, row, col),
            Elements::Fp4(fp4) => fp4.value(self.stride, row, col),
        }
    }
}
