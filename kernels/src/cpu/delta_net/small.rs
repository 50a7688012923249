//! A matrix that one thread owns, and that fits in its cache.

use std::ops::{Index, IndexMut, Range};

use crate::cpu::block::Block;
use crate::cpu::gemm::Gemm;
use crate::cpu::pack::Word;
use crate::cpu::target::Target;
use crate::{Cpu, Dtype, Matrix};

#[derive(Clone)]
pub(super) struct Small {
    pub(super) values: Vec<f32>,
    pub(super) cols: usize,
}

impl Small {
    pub(super) fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![0.0; rows * cols], cols }
    }

    pub(super) fn product(cpu: Cpu, lhs: Matrix, rhs: Matrix) -> Self {
        let mut out = Self::zeros(lhs.rows(), rhs.cols());
        out.add_product(cpu, lhs, rhs);
        out
    }

    /// `self += lhs · rhs`, always in `f32`.
    pub(super) fn add_product(&mut self, cpu: Cpu, lhs: Matrix, rhs: Matrix) {
        Cpu::count_flops(2 * lhs.rows() * lhs.cols() * rhs.cols());
        let target = Target::add_to(Block::new(&mut self.values, self.cols));
        Gemm { cpu, word: Word::new(cpu, Dtype::F32) }.multiply(lhs, rhs, None, target);
    }

    pub(super) fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    pub(super) fn all(&self) -> Matrix<'_> {
        Matrix::dense(&self.values, self.cols)
    }

    pub(super) fn part(&self, rows: Range<usize>) -> Matrix<'_> {
        self.all().slice_rows(rows)
    }

    pub(super) fn above(&self, below: &Self) -> Self {
        Self { values: [&self.values[..], &below.values].concat(), cols: self.cols }
    }

    /// Multiplies each row by its factor. The factors repeat if there are too few.
    #[inline(always)]
    pub(super) fn scaled(mut self, factors: &[f32]) -> Self {
        for (row, &factor) in self.values.chunks_exact_mut(self.cols).zip(factors.iter().cycle()) {
            scale(row, factor);
        }
        self
    }

    /// The elementwise product.
    #[inline(always)]
    pub(super) fn times(mut self, other: &Self) -> Self {
        for (value, factor) in self.values.iter_mut().zip(&other.values) {
            *value *= factor;
        }
        self
    }
}

impl Index<usize> for Small {
    type Output = [f32];

    #[inline(always)]
    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }
}

impl IndexMut<usize> for Small {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }
}

#[inline(always)]
pub(super) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// `out += factor · x`
#[inline(always)]
pub(super) fn add_scaled(out: &mut [f32], factor: f32, x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = x.mul_add(factor, *out);
    }
}

/// `out += a ∘ b`
#[inline(always)]
pub(super) fn add_products(out: &mut [f32], a: &[f32], b: &[f32]) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = a.mul_add(*b, *out);
    }
}
