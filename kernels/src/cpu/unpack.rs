//! Decodes runs of stored values to `f32`: all that the matmul knows of formats.

use half::slice::HalfFloatSliceExt;

use super::Cpu;
use super::simd::{Runs, prefetch};
use crate::format::affine::Coding;
use crate::format::{Affine, Fp4, RUN, fp4, nf4, row_bytes};
use crate::{Elements, Matrix};

impl Cpu {
    /// Writes `matrix` to `out`, row-major, on the calling thread.
    pub fn unpack(self, matrix: Matrix, out: &mut [f32]) {
        assert_eq!(out.len(), matrix.rows() * matrix.cols());
        if matrix.transposed {
            return self.unpack_transposed(matrix, out);
        }
        self.vectorized(
            #[inline(always)]
            || {
                for (row, out) in out.chunks_exact_mut(matrix.cols()).enumerate() {
                    self.unpack_row(&matrix, row, out);
                }
            },
        );
    }

    /// Decodes the window's `row`-th stored row, whether or not the matrix is seen transposed.
    #[inline(always)]
    pub(super) fn unpack_row(self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        let (row, first_col) = (matrix.stored_row(row), matrix.origin[1]);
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
                let scales = &scales[row / block[0] * matrix.stride.div_ceil(block[1]) + first_col / block[1]..];
                unpack_fp8(self, &codes[run], scales, block[1] - first_col % block[1], block[1], out);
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
            Elements::Affine(ref affine) => self.unpack_affine(affine, matrix.stride, [row, first_col], out),
            Elements::Fp4(ref fp4) => self.unpack_fp4(fp4, matrix.stride, [row, first_col], out),
        }
    }

    /// This and the next are compiled once, and not into each caller for each instruction set.
    #[inline(never)]
    fn unpack_affine(self, affine: &Affine, cols: usize, [row, first_col]: [usize; 2], out: &mut [f32]) {
        let (&Affine { bits, group, coding, .. }, (codes, lines, groups)) = (affine, affine.row(cols, row));
        let plainly = |col| affine.value(cols, row, col);
        let has_loop = match groups {
            Some(_) => coding == Coding::ZeroPoint,
            None => group.is_multiple_of(RUN) || group >= cols,
        };
        if !has_loop {
            return (first_col..).zip(out).for_each(|(col, out)| *out = plainly(col));
        }
        let Some((col, out)) = whole_runs(first_col, out, plainly) else { return };
        let codes = &codes[col * bits / 8..];
        let runs = match groups {
            Some(groups) => Runs::Shuffled { bits, codes, lines, groups: &groups[col..] },
            None => {
                let (lines, first) = (&lines[col / group * coding.words()..], (group - col % group) / RUN);
                Runs::Lines { bits, codes, coding, lines, first, each: group / RUN }
            }
        };
        self.unpack_runs(runs, out);
    }

    #[inline(never)]
    fn unpack_fp4(self, fp4: &Fp4, cols: usize, [row, first_col]: [usize; 2], out: &mut [f32]) {
        let Some((col, out)) = whole_runs(first_col, out, |col| fp4.value(cols, row, col)) else { return };
        let ((codes, scales), factor) = (fp4.row(cols, row), fp4.factors[row]);
        self.unpack_runs(Runs::Fp4 { codes: &codes[col / 2..], scales: &scales[col / fp4::BLOCK..], factor }, out);
    }
}

/// Fills both ends of `out` with the `value` of each column. Returns the whole runs between, and their first column.
#[inline(always)]
fn whole_runs(first_col: usize, out: &mut [f32], value: impl Fn(usize) -> f32) -> Option<(usize, &mut [[f32; RUN]])> {
    let (head, rest) = out.split_at_mut((first_col.next_multiple_of(RUN) - first_col).min(out.len()));
    let (col, (runs, tail)) = (first_col + head.len(), rest.as_chunks_mut());
    for (first, end) in [(first_col, head), (col + runs.len() * RUN, tail)] {
        (first..).zip(end).for_each(|(col, out)| *out = value(col));
    }
    (!runs.is_empty()).then_some((col, runs))
}

/// The first scale covers `first_run` codes, and each later one `run`.
#[inline(always)]
fn unpack_fp8(cpu: Cpu, codes: &[u8], scales: &[f32], first_run: usize, run: usize, out: &mut [f32]) {
    let (mut start, mut end) = (0, first_run.min(out.len()));
    for &scale in scales {
        cpu.unpack_fp8(&codes[start..end], scale, &mut out[start..end]);
        (start, end) = (end, (end + run).min(out.len()));
        if start == end {
            return;
        }
    }
    panic!("an FP8 matrix has too few scales");
}

/// Starts to fetch a stored row of the window. Its runs are too short for the hardware to see them coming.
#[inline(always)]
pub(super) fn prefetch_row(matrix: &Matrix, row: usize) {
    if row >= matrix.extent[0] {
        return;
    }
    let (row, cols, col) = (matrix.stored_row(row), matrix.stride, matrix.origin[1]);
    let mut start = row * cols + col;
    let mut padded_rows = |bits: usize| start = row * row_bytes(bits, cols) * (if bits == 4 { 2 } else { 1 }) + col;
    let (bytes, bits): (*const u8, usize) = match matrix.elements {
        Elements::F32(values) => (values.as_ptr().cast(), 32),
        Elements::Bf16(values) => (values.as_ptr().cast(), 16),
        Elements::F16(values) => (values.as_ptr().cast(), 16),
        Elements::Fp8 { codes, .. } => (codes.as_ptr(), 8),
        Elements::Nf4 { codes, scales } => {
            prefetch(scales.as_ptr().wrapping_add((row * cols + col) / nf4::BLOCK));
            (codes.as_ptr(), 4)
        }
        Elements::Affine(Affine { bits, codes, group, coding, lines, .. }) => {
            // Nearly every group is a power of two, and a wrong guess costs less than a division.
            prefetch(lines.as_ptr().wrapping_add(((row * cols + col) >> group.trailing_zeros()) * coding.words()));
            padded_rows(bits);
            (codes.as_ptr(), bits)
        }
        Elements::Fp4(Fp4 { codes, scales, .. }) => {
            prefetch(scales.as_ptr().wrapping_add((row * cols + col) / fp4::BLOCK));
            padded_rows(4);
            (codes.as_ptr(), 4)
        }
    };
    for offset in (0..matrix.extent[1] * bits / 8 + 63).step_by(64) {
        prefetch(bytes.wrapping_add(start * bits / 8 + offset));
    }
}
