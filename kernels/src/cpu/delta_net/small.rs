//! A matrix that one thread owns, and that fits in its cache.

use std::ops::{Index, IndexMut, Range};

use crate::cpu::block::Block;
use crate::cpu::gemm::Gemm;
use crate::cpu::math::scale;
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

    /// The elementwise product. `factors` may have one column for all, and its rows repeat if there are too few.
    #[inline(always)]
    pub(super) fn times(mut self, factors: &Self) -> Self {
        for (row, factors) in self.values.chunks_exact_mut(self.cols).zip(factors.values.chunks(factors.cols).cycle()) {
            multiply(row, factors);
        }
        self
    }
}

/// `values ∘= factors`, or all by the only factor.
#[inline(always)]
pub(super) fn multiply(values: &mut [f32], factors: &[f32]) {
    match *factors {
        [factor] => scale(values, factor),
        _ => {
            for (value, factor) in values.iter_mut().zip(factors) {
                *value *= factor;
            }
        }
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
