//! Products with a few rows of `x`, as in generation, where packing the weights would take longer than multiplying.
//!
//! Each stored row of the weights is unpacked once, into L1, and multiplied by every row of `x` there.

use std::cell::RefCell;

use super::Cpu;
use super::math::{dot, sum_of};
use super::pack::{Buffer, PREFETCH_ROWS, Word, f32_row};
use super::rows::add;
use super::target::Target;
use super::unpack::prefetch_row;
use crate::Matrix;

/// Up to this many rows, plain loops cost less than packing and a tile that is mostly empty.
pub(super) const FEW_ROWS: usize = 4;

thread_local!(static SCRATCH: RefCell<[Buffer; 3]> = RefCell::default());

/// `lhs · rhs`
pub(super) fn multiply(cpu: Cpu, word: Word, lhs: Matrix, rhs: Matrix, mut target: Target) {
    SCRATCH.with_borrow_mut(|[values, words, sums]| {
        let values = values.take(rhs.extent[1]);
        let sums = sums.take(lhs.rows() * rhs.cols());
        vectorized!(cpu, {
            if rhs.transposed {
                dot_with_rows(cpu, word, [&lhs, &rhs], values, words.take(lhs.cols()), sums);
            } else {
                sum_of_rows(cpu, word, [&lhs, &rhs], values, sums);
            }
        });
        for (row, sums) in sums.chunks_exact_mut(rhs.cols()).enumerate() {
            let to = target.scatter.map_or(row, |to| to[row] as usize);
            if target.accumulate {
                add(target.block.row(to), sums);
            }
            target.epilogue.apply(cpu, row, sums);
            target.block.write_row(to, sums);
        }
    });
}

/// For `x Wᵀ`: a stored row gives one column of the output.
#[inline(always)]
fn dot_with_rows(
    cpu: Cpu,
    word: Word,
    [lhs, rhs]: [&Matrix; 2],
    values: &mut [f32],
    words: &mut [f32],
    sums: &mut [f32],
) {
    for col in 0..rhs.cols() {
        prefetch_row(rhs, col + PREFETCH_ROWS);
        word.encode_stored_row(cpu, rhs, col, values, words);
        for row in 0..lhs.rows() {
            let x = f32_row(lhs, row);
            sums[row * rhs.cols() + col] =
                if word == Word::Pair { sum_of(x, words, dot_of_pairs) } else { dot(x, words) };
        }
    }
}

/// For `x W`: a stored row gives one term of every output.
#[inline(always)]
fn sum_of_rows(cpu: Cpu, word: Word, [lhs, rhs]: [&Matrix; 2], values: &mut [f32], sums: &mut [f32]) {
    sums.fill(0.0);
    for k in 0..rhs.rows() {
        // The rows are short and quickly done, so the prefetch must be further ahead than in packing.
        prefetch_row(rhs, k + 4 * PREFETCH_ROWS);
        cpu.unpack_row(rhs, k, values);
        if word != Word::F32 {
            values.iter_mut().for_each(|value| *value = Word::Rounded.rounded(*value));
        }
        for (row, sums) in sums.chunks_exact_mut(values.len()).enumerate() {
            let x = f32_row(lhs, row);
            let factor = if word == Word::Pair { halves(x[k / 2])[k % 2] } else { x[k] };
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum = factor.mul_add(*value, *sum));
        }
    }
}

/// The two bf16 values of a [`Word::Pair`].
#[inline(always)]
fn halves(word: f32) -> [f32; 2] {
    [f32::from_bits(word.to_bits() << 16), f32::from_bits(word.to_bits() & !0xffff)]
}

#[inline(always)]
fn dot_of_pairs(a: f32, b: f32) -> f32 {
    let [a, b] = [halves(a), halves(b)];
    a[0] * b[0] + a[1] * b[1]
}
