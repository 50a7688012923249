//! Matrix products on all cores, plain or grouped over experts.

use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::gemm::{BLOCK_COLS, Gemm, Target, even_pieces};
use super::pack::Word;
use super::simd::TILE_ROWS;
use super::{Cpu, row};
use crate::{Dtype, Grouping, Matrix};

/// The fewest rows in a task. Each task unpacks the weights again, which is not worth it for fewer rows.
const FEWEST_ROWS: usize = 96;

impl Cpu {
    /// `out += x · matrices[g]`, each matrix taking the rows that `grouping` gives it.
    pub fn matmul(self, x: &[f32], matrices: &[Matrix], grouping: Grouping, dtype: Dtype, out: &mut [f32]) {
        let depth = matrices[0].rows();
        let width = matrices[0].cols();
        let gemm = Gemm { cpu: self, word: Word::new(self, dtype) };
        let encoded = self.encode_rows(gemm.word, x, depth);
        let lhs = Matrix::dense(encoded.as_deref().unwrap_or(x), gemm.word.count(depth)).gathered(grouping.gather);
        Self::count_flops(2 * lhs.rows() * depth * width);
        let groups = grouping.ranges(lhs.rows());
        assert_eq!(groups.len(), matrices.len());
        let groups: Vec<_> = groups.into_iter().zip(matrices).filter(|(rows, _)| !rows.is_empty()).collect();
        let mut out = Block::new(out, width);

        if let Some(scatter) = grouping.scatter {
            // Experts add to the same output rows. A task takes all experts for its columns, so their order is fixed.
            let strips = width.div_ceil(BLOCK_COLS).next_multiple_of(rayon::current_num_threads());
            return self.column_strips(out, strips).into_par_iter().for_each(|(cols, mut strip)| {
                for (rows, matrix) in &groups {
                    let target = Target { scatter: Some(&scatter[rows.clone()]), ..Target::add_to(strip.reborrow()) };
                    gemm.multiply(lhs.slice_rows(rows.clone()), matrix.slice_cols(cols.clone()), target);
                }
            });
        }

        assert_eq!(out.rows(), lhs.rows());
        let mut strips = width.div_ceil(BLOCK_COLS);
        let mut tasks = Vec::new();
        if groups.len() == 1 && lhs.rows() < 2 * FEWEST_ROWS {
            // The rows will not be cut, so the columns alone must keep every thread busy.
            strips = strips.next_multiple_of(rayon::current_num_threads());
        }
        for (rows, matrix) in &groups {
            for piece in even_pieces(rows.len(), row_pieces(rows.len(), strips * groups.len()), TILE_ROWS) {
                let lhs = lhs.slice_rows(rows.clone()).slice_rows(piece);
                let strips = self.column_strips(out.take_rows(lhs.rows()), strips);
                tasks.extend(strips.into_iter().map(|(cols, strip)| (lhs, matrix.slice_cols(cols), strip)));
            }
        }
        run(gemm, tasks);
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
            tasks.extend(strips.into_iter().map(|(cols, strip)| (lhs, rhs.slice_cols(cols), strip)));
        }
        run(Gemm { cpu: self, word: Word::F32 }, tasks);
    }

    fn column_strips(self, mut block: Block<'_>, strips: usize) -> Vec<(Range<usize>, Block<'_>)> {
        even_pieces(block.cols(), strips, self.panel_width())
            .map(|cols| (cols.clone(), block.take_cols(cols.len())))
            .collect()
    }

    /// The rows of `x` encoded as words. `None` for `f32`, which needs no encoding.
    fn encode_rows(self, word: Word, x: &[f32], depth: usize) -> Option<Vec<f32>> {
        (word != Word::F32).then(|| {
            let mut words = self.zeros(x.len() / depth * word.count(depth));
            for_each_row!(self, &mut words, word.count(depth), |i, out| word.encode_along(self, row(x, i, depth), out));
            words
        })
    }
}

fn run(gemm: Gemm, tasks: Vec<(Matrix, Matrix, Block)>) {
    tasks.into_par_iter().with_max_len(1).for_each(|(lhs, rhs, out)| gemm.multiply(lhs, rhs, Target::add_to(out)));
}

/// The fewest pieces into which to split `rows` so that no thread idles for long. Each piece makes `tasks` tasks.
fn row_pieces(rows: usize, tasks: usize) -> usize {
    let threads = rayon::current_num_threads();
    let most = (rows / FEWEST_ROWS).max(1);
    (1..most).find(|pieces| (pieces * tasks).is_multiple_of(threads) || pieces * tasks >= 8 * threads).unwrap_or(most)
}
