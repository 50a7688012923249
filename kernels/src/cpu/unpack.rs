//! Decodes stored rows to `f32`. No other part of the CPU's matmul knows the weight formats.

use half::slice::HalfFloatSliceExt;

use super::Cpu;
use super::simd::{Runs, SQUARE, prefetch};
use crate::format::affine::Coding;
use crate::format::{Affine, Fp4, RUN, divided, fp4, nf4, row_bytes};
use crate::{Elements, Matrix};

impl Cpu {
    /// Writes `matrix` to `out`, row-major, on the calling thread.
    pub fn unpack(self, matrix: Matrix, out: &mut [f32]) {
        assert_eq!(out.len(), matrix.rows() * matrix.cols());
        if matrix.transposed {
            return self.unpack_transposed(matrix, out);
        }
        vectorized!(self, {
            for (row, out) in out.chunks_exact_mut(matrix.cols()).enumerate() {
                self.unpack_row(&matrix, row, out);
            }
        });
    }

    /// Unpacks a strip of stored rows at a time, and writes them as columns.
    fn unpack_transposed(self, matrix: Matrix, out: &mut [f32]) {
        let rows = matrix.rows();
        let cols = matrix.cols();
        let mut strip = vec![0.0; SQUARE * rows];
        vectorized!(self, {
            for first in (0..cols).step_by(SQUARE) {
                for (col, values) in (first..cols).zip(strip.chunks_exact_mut(rows)) {
                    // These rows may be as short as one cache line.
                    prefetch_row(&matrix, col + 2 * SQUARE);
                    self.unpack_row(&matrix, col, values);
                }
                if rows.is_multiple_of(SQUARE) && first + SQUARE <= cols {
                    self.transpose(&strip, &mut out[first..], cols);
                } else {
                    for (col, values) in (first..cols).zip(strip.chunks_exact(rows)) {
                        out[col..].iter_mut().step_by(cols).zip(values).for_each(|(out, &value)| *out = value);
                    }
                }
            }
        });
    }

    /// Decodes the window's `row`-th stored row, whether or not the matrix is seen transposed.
    #[inline(always)]
    pub(super) fn unpack_row(self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        let row = matrix.stored_row(row);
        let first_col = matrix.origin[1];
        let start = row * matrix.stride + first_col;
        let run = start..start + out.len();
        match matrix.elements {
            Elements::F32(values) => out.copy_from_slice(&values[run]),
            Elements::F16(values) => values[run].convert_to_f32_slice(out),
            Elements::Bf16(values) => {
                for (out, value) in out.iter_mut().zip(&values[run]) {
                    *out = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
            Elements::Fp8 { codes, scales, block } => {
                let scales_per_row = divided(matrix.stride - 1, block[1]) + 1;
                let first = divided(first_col, block[1]);
                let scales = &scales[divided(row, block[0]) * scales_per_row + first..];
                unpack_fp8(self, &codes[run], scales, (first + 1) * block[1] - first_col, block[1], out);
            }
            Elements::Nf4 { codes, scales } => {
                let (head, rest) = out.split_at_mut((start.next_multiple_of(nf4::BLOCK) - start).min(out.len()));
                let (body, tail) = rest.split_at_mut(rest.len() / nf4::BLOCK * nf4::BLOCK);
                let first_block = start.div_ceil(nf4::BLOCK);
                self.unpack_nf4(&codes[first_block * nf4::BLOCK_BYTES..], &scales[first_block..], body);
                for (first, partial) in [(start, head), (run.end - tail.len(), tail)] {
                    for (at, out) in (first..).zip(partial) {
                        *out = nf4::value(codes, scales, at);
                    }
                }
            }
            Elements::Affine(_) | Elements::Fp4(_) => match (runs_from(matrix, row, first_col), out.as_chunks_mut()) {
                (Some(runs), (whole, [])) => self.unpack_runs(runs, whole),
                _ => self.unpack_ragged(matrix, row, first_col, out),
            },
        }
    }

    /// Decodes a grouped layout's whole runs with the vector loop, and the values before and after them one by one.
    #[inline(never)]
    fn unpack_ragged(self, matrix: &Matrix, row: usize, first_col: usize, out: &mut [f32]) {
        let (head, rest) = out.split_at_mut((first_col.next_multiple_of(RUN) - first_col).min(out.len()));
        let col = first_col + head.len();
        let mut done = 0;
        if let Some(runs) = runs_from(matrix, row, col) {
            self.unpack_runs(runs, rest.as_chunks_mut().0);
            done = rest.len() / RUN * RUN;
        }
        for (first, single) in [(first_col, head), (col + done, &mut rest[done..])] {
            (first..).zip(single).for_each(|(col, out)| *out = matrix.stored_value(row, col));
        }
    }
}

/// A stored row from `col` on, if a run starts at `col` and the layout has a vector loop.
#[inline(always)]
fn runs_from<'a>(matrix: &Matrix<'a>, row: usize, col: usize) -> Option<Runs<'a>> {
    let cols = matrix.stride;
    match matrix.elements {
        _ if !col.is_multiple_of(RUN) || col >= cols => None,
        Elements::Affine(ref affine @ Affine { bits, group, coding, .. }) => {
            let (codes, lines, groups) = affine.row(cols, row);
            let codes = &codes[col * bits / 8..];
            if let Some(groups) = groups {
                let lines = &lines[..affine.groups(cols)];
                let groups = &groups[col..];
                return (coding == Coding::ZeroPoint).then_some(Runs::Shuffled { bits, codes, lines, groups });
            }
            let shift = match group {
                RUN.. if group.is_power_of_two() => (group / RUN).trailing_zeros(),
                // The whole row is one group, and no row has 2^24 runs.
                _ if group >= cols => 24,
                _ => return None,
            };
            let lines = &lines[((col / RUN) >> shift) * coding.words()..];
            let skipped = col / RUN % (1 << shift);
            Some(Runs::Lines { bits, codes, coding, lines, skipped, shift })
        }
        Elements::Fp4(ref fp4) => {
            let (codes, scales) = fp4.row(cols, row);
            Some(Runs::Fp4 { codes: &codes[col / 2..], scales: &scales[col / fp4::BLOCK..], factor: fp4.factors[row] })
        }
        _ => None,
    }
}

/// The first scale applies to `first_run` codes, and each later scale to `run` codes.
#[inline(always)]
fn unpack_fp8(cpu: Cpu, codes: &[u8], scales: &[f32], first_run: usize, run: usize, out: &mut [f32]) {
    let mut start = 0;
    let mut end = first_run.min(out.len());
    for &scale in scales {
        cpu.unpack_fp8(&codes[start..end], scale, &mut out[start..end]);
        (start, end) = (end, (end + run).min(out.len()));
        if start == end {
            return;
        }
    }
    panic!("an FP8 matrix has too few scales");
}

/// Prefetches a stored row of the window. The window's rows are too short for the hardware prefetcher to follow.
#[inline(always)]
pub(super) fn prefetch_row(matrix: &Matrix, row: usize) {
    if row < matrix.extent[0] {
        for_each_cache_line(matrix, row, prefetch);
    }
}

/// Calls `visit` with an address in each cache line that a stored row of the window needs.
#[inline(always)]
pub(super) fn for_each_cache_line(matrix: &Matrix, row: usize, mut visit: impl FnMut(*const u8)) {
    let row = matrix.stored_row(row);
    let cols = matrix.stride;
    let col = matrix.origin[1];
    let at = row * cols + col;
    let in_padded_rows = |bits: usize| row * row_bytes(bits, cols) + col * bits / 8;
    let (bytes, start, bits): (*const u8, _, _) = match matrix.elements {
        Elements::F32(values) => (values.as_ptr().cast(), 4 * at, 32),
        Elements::Bf16(values) => (values.as_ptr().cast(), 2 * at, 16),
        Elements::F16(values) => (values.as_ptr().cast(), 2 * at, 16),
        Elements::Fp8 { codes, .. } => (codes.as_ptr(), at, 8),
        Elements::Nf4 { codes, scales } => {
            visit(scales.as_ptr().wrapping_add(at / nf4::BLOCK).cast());
            (codes.as_ptr(), at / 2, 4)
        }
        Elements::Affine(Affine { bits, codes, group, coding, lines, .. }) => {
            let first = lines.as_ptr().wrapping_add(divided(at, group) * coding.words());
            // Lines are decoded 16 at a time, which may span two cache lines.
            [first, first.wrapping_add(15)].into_iter().for_each(|line| visit(line.cast()));
            (codes.as_ptr(), in_padded_rows(bits), bits)
        }
        Elements::Fp4(Fp4 { codes, scales, .. }) => {
            visit(scales.as_ptr().wrapping_add(at / fp4::BLOCK));
            (codes.as_ptr(), in_padded_rows(4), 4)
        }
    };
    for offset in (0..matrix.extent[1] * bits / 8 + 63).step_by(64) {
        visit(bytes.wrapping_add(start + offset));
    }
}
