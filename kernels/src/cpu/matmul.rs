//! Matrix products on all cores, plain or grouped over experts.
#![allow(unsafe_code)]

use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::epilogue::Epilogue;
use super::gemm::{BLOCK_COLS, Gemm, even_pieces};
use super::pack::Word;
use super::simd::TILE_ROWS;
use super::target::Target;
use super::{Cpu, TASK_VALUES, row};
use crate::{Dtype, Grouping, Matrix, Projection};

/// The fewest rows in a task. Each task unpacks the weights again, which is not worth it for fewer rows.
const FEWEST_ROWS: usize = 96;

/// One thread's share of a product.
struct Task<'a> {
    lhs: Matrix<'a>,
    rhs: Matrix<'a>,
    target: Target<'a>,
}

impl Cpu {
    /// `out += x · matrices[g]`, each matrix taking the rows that `grouping` gives it.
    pub fn matmul(self, x: &[f32], matrices: &[Matrix], grouping: Grouping, dtype: Dtype, out: &mut [f32]) {
        self.with_encoded_rows(x, matrices[0].rows(), grouping, dtype, |gemm, lhs| {
            let out = Block::new(out, matrices[0].cols());
            match grouping.scatter {
                Some(scatter) => self.scatter(gemm, lhs, &groups(lhs, matrices, grouping), scatter, out),
                None => run(gemm, self.tasks(lhs, &groups(lhs, matrices, grouping), Target::add_to(out))),
            }
        });
    }

    /// Each projection of `x`, in the product's row order: `grouping` does not scatter. `x` is rounded once for all of
    /// them, and each output is written once.
    pub fn project(self, x: &[f32], projections: &[Projection], grouping: Grouping, dtype: Dtype) -> Vec<Vec<f32>> {
        assert!(grouping.scatter.is_none());
        self.with_encoded_rows(x, projections[0].matrices[0].rows(), grouping, dtype, |gemm, lhs| {
            let outputs = projections.iter().map(|&Projection { matrices, residual, bias, activation }| {
                let width = matrices[0].cols();
                let epilogue =
                    Epilogue { residual: residual.map(|values| Matrix::dense(values, width)), bias, activation };
                let groups = groups(lhs, matrices, grouping);
                let fill =
                    |out: Block| run(gemm, self.tasks(lhs, &groups, Target { epilogue, ..Target::overwrite(out) }));
                // SAFETY: the tasks cover the output, and each overwrites its part before it reads any of it.
                unsafe { Block::uninitialized(lhs.rows(), width, fill) }
            });
            outputs.collect()
        })
    }

    /// Experts add to the same output rows. A thread takes all experts for its columns, so their order is fixed.
    fn scatter(self, gemm: Gemm, lhs: Matrix, groups: &[(Range<usize>, Matrix)], scatter: &[u32], out: Block) {
        let strips = out.cols().div_ceil(BLOCK_COLS).next_multiple_of(rayon::current_num_threads());
        self.column_strips(out, strips).into_par_iter().for_each(|(cols, mut strip)| {
            for (index, (rows, matrix)) in groups.iter().enumerate() {
                let target = Target { scatter: Some(&scatter[rows.clone()]), ..Target::add_to(strip.reborrow()) };
                let following = groups.get(index + 1).map(|(_, matrix)| matrix.slice_cols(cols.clone()));
                gemm.multiply(lhs.slice_rows(rows.clone()), matrix.slice_cols(cols.clone()), following, target);
            }
        });
    }

    /// Divides a product into tasks that cover its whole `target`.
    fn tasks<'a>(self, lhs: Matrix<'a>, groups: &[(Range<usize>, Matrix<'a>)], target: Target<'a>) -> Vec<Task<'a>> {
        let Target { block: mut out, accumulate, epilogue, .. } = target;
        assert!(out.rows() == lhs.rows() && lhs.cols() > 0);
        let mut strips = out.cols().div_ceil(BLOCK_COLS);
        if groups.len() == 1 && lhs.rows() < 2 * FEWEST_ROWS {
            // The rows will not be cut, so the columns alone must keep every thread busy.
            strips = strips.next_multiple_of(rayon::current_num_threads());
        }
        let mut tasks = Vec::new();
        for (rows, matrix) in groups {
            for piece in even_pieces(rows.len(), row_pieces(rows.len(), strips * groups.len()), TILE_ROWS) {
                let rows = rows.start + piece.start..rows.start + piece.end;
                for (cols, block) in self.column_strips(out.take_rows(rows.len()), strips) {
                    let epilogue = epilogue.window(rows.clone(), cols.clone());
                    let target = Target { block, scatter: None, accumulate, epilogue };
                    tasks.push(Task { lhs: lhs.slice_rows(rows.clone()), rhs: matrix.slice_cols(cols), target });
                }
            }
        }
        assert_eq!(out.rows(), 0);
        tasks
    }

    /// A low-rank factor's gradient: `out[g] += narrow[rows of g]ᵀ · wide[rows of g]`, in `f32`.
    ///
    /// `narrow`: [product rows, rank]; `wide`: [any, width], read through `grouping.gather`;
    /// `out`: [groups, rank, width].
    pub fn outer_products(self, narrow: &[f32], rank: usize, wide: &[f32], grouping: Grouping, out: &mut [f32]) {
        let narrow = Matrix::dense(narrow, rank);
        let groups = grouping.ranges(narrow.rows());
        let width = out.len() / (groups.len() * rank);
        Self::count_flops(2 * narrow.rows() * rank * width);
        let wide = Matrix::dense(wide, width).gathered(grouping.gather);
        let strips = width.div_ceil(BLOCK_COLS).next_multiple_of(rayon::current_num_threads().div_ceil(groups.len()));
        let mut out = Block::new(out, width);
        let mut tasks = Vec::new();
        for rows in groups {
            let lhs = narrow.slice_rows(rows.clone()).t();
            let rhs = wide.slice_rows(rows);
            let strips = self.column_strips(out.take_rows(rank), strips);
            tasks.extend(strips.into_iter().map(|(cols, strip)| Task {
                lhs,
                rhs: rhs.slice_cols(cols),
                target: Target::add_to(strip),
            }));
        }
        run(Gemm { cpu: self, word: Word::F32 }, tasks);
    }

    fn column_strips(self, mut block: Block<'_>, strips: usize) -> Vec<(Range<usize>, Block<'_>)> {
        even_pieces(block.cols(), strips, self.panel_width())
            .map(|cols| (cols.clone(), block.take_cols(cols.len())))
            .collect()
    }

    /// Calls `product` with the rows that `grouping` gathers from `x`, encoded as words. `f32` needs no encoding.
    fn with_encoded_rows<R>(
        self,
        x: &[f32],
        depth: usize,
        grouping: Grouping,
        dtype: Dtype,
        product: impl FnOnce(Gemm, Matrix) -> R,
    ) -> R {
        let word = Word::new(self, dtype);
        let words = word.count(depth);
        let encoded = (word != Word::F32).then(|| {
            self.new_rows(
                x.len() / depth,
                words,
                #[inline(always)]
                |i, out| word.encode_along(self, row(x, i, depth), out),
            )
        });
        product(
            Gemm { cpu: self, word },
            Matrix::dense(encoded.as_deref().unwrap_or(x), words).gathered(grouping.gather),
        )
    }

    /// A new matrix that `kernel` fills. Each row is cleared only just before, when that costs no trip to memory.
    fn new_rows(self, rows: usize, width: usize, kernel: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let zeros = vec![0.0; width];
        let task_rows = (TASK_VALUES / width).max(1);
        let fill = |mut out: Block| {
            let tasks = Vec::from_iter(
                (0..rows).step_by(task_rows).map(|first| (first, out.take_rows(task_rows.min(rows - first)))),
            );
            tasks.into_par_iter().for_each(|(first, mut out)| {
                vectorized!(self, {
                    for row in 0..out.rows() {
                        out.write_row(row, &zeros);
                        kernel(first + row, out.row(row));
                    }
                });
            });
        };
        // SAFETY: every row is written first.
        unsafe { Block::uninitialized(rows, width, fill) }
    }
}

/// Each matrix that has rows, with those rows.
fn groups<'a>(lhs: Matrix, matrices: &[Matrix<'a>], grouping: Grouping) -> Vec<(Range<usize>, Matrix<'a>)> {
    let ranges = grouping.ranges(lhs.rows());
    assert_eq!(ranges.len(), matrices.len());
    Cpu::count_flops(2 * lhs.rows() * matrices[0].rows() * matrices[0].cols());
    ranges.into_iter().zip(matrices.iter().copied()).filter(|(rows, _)| !rows.is_empty()).collect()
}

fn run(gemm: Gemm, tasks: Vec<Task>) {
    // A thread mostly takes consecutive tasks.
    let following = Vec::from_iter(tasks.iter().skip(1).map(|task| Some(task.rhs)).chain([None]));
    let tasks = tasks.into_par_iter().zip(following).with_max_len(1);
    tasks.for_each(|(Task { lhs, rhs, target }, following)| gemm.multiply(lhs, rhs, following, target));
}

/// The fewest pieces into which to split `rows` so that no thread idles for long. Each piece makes `tasks` tasks.
fn row_pieces(rows: usize, tasks: usize) -> usize {
    let threads = rayon::current_num_threads();
    let most = (rows / FEWEST_ROWS).max(1);
    (1..most).find(|pieces| (pieces * tasks).is_multiple_of(threads) || pieces * tasks >= 8 * threads).unwrap_or(most)
}
