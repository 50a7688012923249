//! `x Wᵀ` for a few rows of `x`, as in generation, where transposing `W` into panels takes longer than the product.

use std::cell::RefCell;

use super::Cpu;
use super::block::Block;
use super::math::{dot, sum_of};
use super::pack::{Buffer, Word, f32_row};
use crate::Matrix;

/// Up to this many rows, plain dot products cost less than the transposition and a tile that is mostly empty.
pub(super) const FEW_ROWS: usize = 4;

thread_local!(static ROWS: RefCell<[Buffer; 2]> = RefCell::default());

/// `out += lhs · rhs`. Each stored row of `rhs` is unpacked once, into L1, and multiplied by every row of `lhs` there.
pub(super) fn add_product(cpu: Cpu, word: Word, lhs: Matrix, rhs: Matrix, mut out: Block, scatter: Option<&[u32]>) {
    assert!(rhs.transposed && !lhs.transposed);
    ROWS.with_borrow_mut(|[values, words]| {
        let values = values.take(rhs.rows());
        let words = words.take(lhs.cols());
        vectorized!(cpu, {
            for col in 0..rhs.cols() {
                cpu.unpack_row(&rhs, col, values);
                if word != Word::F32 {
                    word.encode_along(cpu, values, words);
                }
                let weights = if word == Word::F32 { &*values } else { &*words };
                for row in 0..lhs.rows() {
                    let x = f32_row(&lhs, row);
                    let sum = if word == Word::Pair { sum_of(x, weights, dot_of_pairs) } else { dot(x, weights) };
                    out.row(scatter.map_or(row, |to| to[row] as usize))[col] += sum;
                }
            }
        });
    });
}

#[inline(always)]
fn dot_of_pairs(a: f32, b: f32) -> f32 {
    let a = a.to_bits();
    let b = b.to_bits();
    f32::from_bits(a << 16) * f32::from_bits(b << 16) + f32::from_bits(a & !0xffff) * f32::from_bits(b & !0xffff)
}
