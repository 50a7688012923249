//! Brings a matmul's operands into the form that a tile reads. Both are encoded as 32-bit words, and the right operand
//! is laid out in *panels*: strips of a few columns, each contiguous in memory.
//!
//! This is where quantized weights are unpacked, one cache-sized block at a time.

use super::Cpu;
use super::math::round_to_bf16;
use super::simd::SQUARE;
use super::unpack::prefetch_row;
use crate::{Dtype, Elements, Matrix};

/// While a row is unpacked, the row this far ahead is prefetched.
pub(super) const PREFETCH_ROWS: usize = 6;

/// What one word holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Word {
    F32,
    /// A value rounded to bf16 and stored as `f32`, which gives bf16's results on a CPU without bf16 instructions.
    Rounded,
    /// Two bf16 values that are neighbours along the summed dimension.
    Pair,
}

impl Word {
    pub(super) fn new(cpu: Cpu, dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::Bf16 if cpu.has_bf16() => Self::Pair,
            Dtype::Bf16 => Self::Rounded,
        }
    }

    pub(super) fn values(self) -> usize {
        if self == Self::Pair { 2 } else { 1 }
    }

    /// `value`, rounded as a product with this kind of word rounds it.
    #[inline(always)]
    pub(super) fn rounded(self, value: f32) -> f32 {
        if self == Self::F32 { value } else { f32::from_bits(round_to_bf16(value)) }
    }

    /// The words that hold `values` values.
    pub(super) fn count(self, values: usize) -> usize {
        values.div_ceil(self.values())
    }

    /// Encodes a row that runs along the summed dimension.
    #[inline(always)]
    pub(super) fn encode_along(self, cpu: Cpu, values: &[f32], out: &mut [f32]) {
        if self != Self::Pair {
            return self.encode_across(cpu, values, values, out);
        }
        let done = cpu.round_to_pairs(values, None, out);
        let (pairs, odd) = values[2 * done..].as_chunks::<2>();
        let out = &mut out[done..];
        for (out, &[low, high]) in out.iter_mut().zip(pairs) {
            *out = pair(low, high);
        }
        if let [last] = *odd {
            out[pairs.len()] = pair(last, 0.0);
        }
    }

    /// [`Word::encode_along`] for a stored row of `matrix`. `values` is scratch space for the decoded row.
    #[inline(always)]
    pub(super) fn encode_stored_row(self, cpu: Cpu, matrix: &Matrix, row: usize, values: &mut [f32], out: &mut [f32]) {
        match (self, matrix.elements) {
            (Self::F32, _) => cpu.unpack_row(matrix, row, out),
            // Two stored values already are a word.
            (Self::Pair, Elements::Bf16(stored)) if values.len() == 2 * out.len() => {
                let start = matrix.stored_row(row) * matrix.stride + matrix.origin[1];
                bytemuck::cast_slice_mut(out).copy_from_slice(&stored[start..][..values.len()]);
            }
            _ => {
                cpu.unpack_row(matrix, row, values);
                self.encode_along(cpu, values, out);
            }
        }
    }

    /// Encodes a row that runs across the summed dimension; a pair takes its second value from `next`.
    #[inline(always)]
    fn encode_across(self, cpu: Cpu, values: &[f32], next: &[f32], out: &mut [f32]) {
        let done = if self == Self::Pair { cpu.round_to_pairs(values, Some(next), out) } else { 0 };
        let columns = out[done..].iter_mut().zip(&values[done..]).zip(&next[done..]);
        match self {
            Self::F32 => columns.for_each(|((out, &value), _)| *out = value),
            Self::Rounded => columns.for_each(|((out, &value), _)| *out = f32::from_bits(round_to_bf16(value))),
            Self::Pair => columns.for_each(|((out, &low), &high)| *out = pair(low, high)),
        }
    }
}

#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(round_to_bf16(low) >> 16 | round_to_bf16(high))
}

/// Scratch space that starts on a cache line, and only grows.
#[derive(Default)]
pub(super) struct Buffer(Vec<f32>);

impl Buffer {
    fn padding(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>()
    }

    /// Borrows `len` values, which hold whatever their last use left in them.
    pub(super) fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + 16 {
            self.0 = vec![0.0; len + 16];
        }
        let padding = self.padding();
        &mut self.0[padding..][..len]
    }
}

/// A right operand as [panel, word, column of the panel]. Columns past the matrix's last are padding.
#[derive(Default)]
pub(super) struct Panels {
    words: Buffer,
    staging: Buffer,
    pub(super) depth: usize,
    pub(super) cols: usize,
}

impl Panels {
    pub(super) fn words(&self) -> &[f32] {
        &self.words.0[self.words.padding()..]
    }

    /// Words from one panel to the next. Transposing writes whole squares, so the depth is padded.
    pub(super) fn stride(&self, cpu: Cpu) -> usize {
        self.depth.next_multiple_of(SQUARE) * cpu.panel_width()
    }

    pub(super) fn pack(&mut self, cpu: Cpu, word: Word, matrix: Matrix) {
        self.depth = word.count(matrix.rows());
        self.cols = matrix.cols();
        vectorized!(cpu, {
            if matrix.transposed { self.pack_columns(cpu, word, &matrix) } else { self.pack_rows(cpu, word, &matrix) }
        });
    }

    /// For an untransposed matrix: splits each stored row among the panels.
    #[inline(always)]
    fn pack_rows(&mut self, cpu: Cpu, word: Word, matrix: &Matrix) {
        let width = cpu.panel_width();
        let stride = self.stride(cpu);
        let padded = self.cols.next_multiple_of(width);
        let words = self.words.take(padded / width * stride);
        let (first, second) = self.staging.take(2 * padded).split_at_mut(padded);
        first[self.cols..].fill(0.0);
        second.fill(0.0);
        for k in 0..self.depth {
            let rows = [&mut *first, &mut *second].into_iter().take(word.values());
            for (row, values) in (k * word.values()..).zip(rows) {
                prefetch_row(matrix, row + PREFETCH_ROWS);
                if row < matrix.rows() {
                    cpu.unpack_row(matrix, row, &mut values[..self.cols])
                } else {
                    values.fill(0.0)
                }
            }
            for (panel, words) in words.chunks_exact_mut(stride).enumerate() {
                let cols = panel * width..(panel + 1) * width;
                word.encode_across(cpu, &first[cols.clone()], &second[cols], &mut words[k * width..][..width]);
            }
        }
    }

    /// For a transposed matrix, whose stored rows are the panels' columns: unpacks a strip of rows, and transposes it.
    #[inline(always)]
    fn pack_columns(&mut self, cpu: Cpu, word: Word, matrix: &Matrix) {
        let width = cpu.panel_width();
        let stride = self.stride(cpu);
        let length = self.depth.next_multiple_of(SQUARE);
        let words = self.words.take(self.cols.div_ceil(width) * stride);
        let (strip, values) = self.staging.take(SQUARE * length + matrix.rows()).split_at_mut(SQUARE * length);
        for first in (0..self.cols).step_by(SQUARE) {
            for (col, out) in (first..).zip(strip.chunks_exact_mut(length)) {
                prefetch_row(matrix, col + PREFETCH_ROWS);
                if col >= self.cols {
                    out.fill(0.0);
                } else {
                    word.encode_stored_row(cpu, matrix, col, values, &mut out[..self.depth]);
                }
            }
            cpu.transpose(strip, &mut words[first / width * stride + first % width..], width);
        }
    }
}

/// A left operand as a matrix of words. `f32` words are read in place; others are encoded into `buffer`.
pub(super) fn left_words<'a>(cpu: Cpu, word: Word, matrix: Matrix<'a>, buffer: &'a mut Buffer) -> Matrix<'a> {
    if word == Word::F32 {
        return matrix;
    }
    let [rows, cols] = matrix.extent;
    let (word_rows, word_cols) = if matrix.transposed { (word.count(rows), cols) } else { (rows, word.count(cols)) };
    // An odd number of cache lines per row spreads a column over the cache's sets.
    let stride = (word_cols.div_ceil(16) | 1) * 16;
    let (words, zeros) = buffer.take(word_rows * stride + cols).split_at_mut(word_rows * stride);
    zeros.fill(0.0);
    let stored = |row| if row < rows { f32_row(&matrix, row) } else { &*zeros };
    vectorized!(cpu, {
        for (i, out) in words.chunks_exact_mut(stride).enumerate() {
            if matrix.transposed {
                word.encode_across(cpu, stored(i * word.values()), stored(i * word.values() + 1), out);
            } else {
                word.encode_along(cpu, stored(i), out);
            }
        }
    });
    Matrix { transposed: matrix.transposed, ..Matrix::dense(words, stride).slice_cols(0..word_cols) }
}

/// The stored values of a matrix of activations.
#[inline(always)]
pub(super) fn f32_values<'a>(matrix: &Matrix<'a>) -> &'a [f32] {
    let Elements::F32(values) = matrix.elements else {
        unreachable!("only right operands are stored in other formats")
    };
    values
}

#[inline(always)]
pub(super) fn f32_row<'a>(matrix: &Matrix<'a>, row: usize) -> &'a [f32] {
    &f32_values(matrix)[matrix.stored_row(row) * matrix.stride + matrix.origin[1]..][..matrix.extent[1]]
}
