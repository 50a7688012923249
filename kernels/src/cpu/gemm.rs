//! One thread's matrix product: tiles over packed panels, in blocks that stay in its L2 cache.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use super::Cpu;
use super::few_rows::{self, FEW_ROWS};
use super::pack::{Panels, Word, f32_row, f32_values};
use super::simd::{PREFETCH_SPACING, TILE_ROWS, Tile};
use super::target::Target;
use super::unpack::for_each_cache_line;
use crate::Matrix;

/// The block of the right operand that is unpacked at a time is at most this many words by this many columns.
const BLOCK_DEPTH: usize = 384;
pub(super) const BLOCK_COLS: usize = 256;

/// The block that is being multiplied, and the addresses of the next block's cache lines.
type Scratch = (Panels, Vec<*const u8>);

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// `0..total` in `parts` or fewer nearly equal pieces, cut at multiples of `unit`.
pub(super) fn even_pieces(total: usize, parts: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let units = total.div_ceil(unit);
    let cut = move |part: usize| (units * part / parts * unit).min(total);
    (0..parts).map(move |part| cut(part)..cut(part + 1)).filter(|piece| !piece.is_empty())
}

#[derive(Clone, Copy)]
pub(super) struct Gemm {
    pub(super) cpu: Cpu,
    pub(super) word: Word,
}

impl Gemm {
    /// `lhs · rhs`. `lhs` is already encoded as [`Word`]s. `rhs` has about [`BLOCK_COLS`] columns, and is packed here.
    ///
    /// While a block of `rhs` is multiplied, the next is prefetched. After the last comes the first of `following`.
    pub(super) fn multiply(self, lhs: Matrix, rhs: Matrix, following: Option<Matrix>, mut target: Target) {
        assert_eq!(lhs.cols(), self.word.count(rhs.rows()));
        if lhs.rows() <= FEW_ROWS && !lhs.transposed {
            return few_rows::multiply(self.cpu, self.word, lhs, rhs, target);
        }
        let epilogue = std::mem::take(&mut target.epilogue);
        SCRATCH.with_borrow_mut(|(panels, ahead)| {
            let mut blocks = self.blocks(rhs).peekable();
            while let Some((words, block)) = blocks.next() {
                panels.pack(self.cpu, self.word, block);
                if blocks.peek().is_none() {
                    target.epilogue = epilogue;
                }
                ahead.clear();
                let next = blocks.peek().cloned().or_else(|| self.blocks(following?).next());
                if let Some((_, next)) = next {
                    (0..next.extent[0]).for_each(|row| for_each_cache_line(&next, row, |line| ahead.push(line)));
                }
                self.multiply_block(lhs.slice_cols(words), panels, [0, 0], 0..panels.cols, ahead, &mut target);
                target.accumulate = true;
            }
        });
    }

    /// The parts of `rhs` that are packed at a time, each with its range of words.
    fn blocks(self, rhs: Matrix<'_>) -> impl Iterator<Item = (Range<usize>, Matrix<'_>)> {
        let depth = self.word.count(rhs.rows());
        // Cuts at multiples of 64 fall between the blocks of quantized formats.
        even_pieces(depth, depth.div_ceil(BLOCK_DEPTH), 64).map(move |words| {
            let values = words.start * self.word.values()..(words.end * self.word.values()).min(rhs.rows());
            (words, rhs.slice_rows(values))
        })
    }

    /// `lhs · panels`, using only the first `lhs.cols()` rows of `panels`, and as many columns as the target has.
    pub(super) fn multiply_packed(self, lhs: Matrix, panels: &Panels, target: Target) {
        self.multiply_packed_from(lhs, panels, [0, 0], target);
    }

    /// [`Gemm::multiply_packed`] from a row and a column of the packed matrix on, which start a word and a panel.
    pub(super) fn multiply_packed_from(self, lhs: Matrix, panels: &Panels, [row, col]: [usize; 2], mut target: Target) {
        assert!(row.is_multiple_of(self.word.values()));
        let depth = lhs.cols();
        let width = target.block.cols();
        for words in even_pieces(depth, depth.div_ceil(BLOCK_DEPTH), 1) {
            for cols in even_pieces(width, width.div_ceil(BLOCK_COLS), self.cpu.panel_width()) {
                let origin = [self.word.count(row) + words.start, col];
                self.multiply_block(lhs.slice_cols(words.clone()), panels, origin, cols, &[], &mut target);
            }
            target.accumulate = true;
        }
    }

    /// A few rows of `lhs` stay in L1 while they are multiplied into the target's `cols`. The panels are read from
    /// `first_word` and `first_col` on. The last tiles prefetch the cache lines `ahead`.
    fn multiply_block(
        self,
        lhs: Matrix,
        panels: &Panels,
        [first_word, first_col]: [usize; 2],
        cols: Range<usize>,
        mut ahead: &[*const u8],
        target: &mut Target,
    ) {
        let rows = lhs.rows();
        let depth = lhs.cols();
        let width = self.cpu.panel_width();
        assert!(first_word + depth <= panels.depth && cols.end <= (panels.cols - first_col).min(target.block.cols()));
        assert!(first_col.is_multiple_of(width));
        assert!(cols.start.is_multiple_of(width) && !(lhs.transposed && lhs.gather.is_some()));
        let lhs_row = |row: usize| {
            if lhs.transposed {
                let start = lhs.origin[0] * lhs.stride + lhs.origin[1] + row;
                f32_values(&lhs)[start..=start + (depth - 1) * lhs.stride].as_ptr()
            } else {
                f32_row(&lhs, row).as_ptr()
            }
        };
        let stride = panels.stride(self.cpu);
        let words = &panels.words()[first_col / width * stride..];
        let lines_per_tile = depth / PREFETCH_SPACING;
        let mut tiles_left = rows.div_ceil(TILE_ROWS) * cols.len().div_ceil(width);
        for first in (0..rows).step_by(TILE_ROWS) {
            let tile_rows: [usize; TILE_ROWS] = std::array::from_fn(|i| (first + i).min(rows - 1));
            let out = tile_rows.map(|row| target.block.row_pointer(target.scatter.map_or(row, |to| to[row] as usize)));
            let mut tile = Tile {
                lhs: tile_rows.map(lhs_row),
                lhs_step: if lhs.transposed { lhs.stride } else { 1 },
                panel: words.as_ptr(),
                depth,
                out,
                rows: TILE_ROWS.min(rows - first),
                cols: 0,
                accumulate: target.accumulate,
                ahead: &[],
            };
            let mut panel = cols.start / width;
            while panel * width < cols.end {
                tile.panel = words[panel * stride + first_word * width..][..depth * width].as_ptr();
                tile.out = out.map(|row| row.wrapping_add(panel * width));
                tile.cols = width.min(cols.end - panel * width);
                tiles_left -= 1;
                let lines = ahead.len().saturating_sub(tiles_left * lines_per_tile).min(lines_per_tile);
                (tile.ahead, ahead) = ahead.split_at(lines);
                // SAFETY: the inputs were sliced to the lengths that the tile reads, and `cols` lies in the block.
                unsafe { self.cpu.multiply_tile(&tile, self.word == Word::Pair) };
                panel += 1;
            }
            if !target.epilogue.is_empty() {
                (first..first + tile.rows).for_each(|row| target.epilogue.apply(self.cpu, row, target.block.row(row)));
            }
        }
    }
}
