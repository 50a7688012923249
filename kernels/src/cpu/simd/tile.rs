//! The innermost loops, written once for any vector type.
#![allow(unsafe_op_in_unsafe_fn)] // Each function here is one unsafe operation, whose conditions it states.

use super::{SQUARE, prefetch};

/// Six rows of four AVX-512 or NEON vectors of sums (two with AVX2) leave registers for a panel row and a broadcast.
pub(crate) const TILE_ROWS: usize = 6;

/// Prefetches that are spread out like this overlap with the arithmetic. In a burst they would stall it.
pub(crate) const PREFETCH_SPACING: usize = 2;

/// `out[i][j] (+)= sum over k of lhs[i][k * lhs_step] * panel[k][j]`, in 32-bit words: one `f32` or two bf16.
pub(crate) struct Tile<'a> {
    /// Each row is readable at `depth` words, `lhs_step` apart. Unused rows repeat a used one.
    pub(crate) lhs: [*const f32; TILE_ROWS],
    pub(crate) lhs_step: usize,
    /// Readable as [depth, panel width].
    pub(crate) panel: *const f32,
    pub(crate) depth: usize,
    /// The first `rows` are writable at `cols` values, at most the panel width.
    pub(crate) out: [*mut f32; TILE_ROWS],
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) accumulate: bool,
    /// Cache lines to prefetch meanwhile: at most one for every [`PREFETCH_SPACING`] words of the depth.
    pub(crate) ahead: &'a [*const u8],
}

/// A register of `LANES` words, at most [`SQUARE`].
///
/// Every method needs the CPU to have the type's instructions, and pointers to be valid for `LANES` words.
pub(super) trait Vector: Copy {
    const LANES: usize;
    const PANEL_WIDTH: usize;

    unsafe fn splat(word: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// Interleaves two vectors as `a0 b0 a1 b1 ...`, and returns the first and the second half.
    unsafe fn zip(self, other: Self) -> [Self; 2];
}

/// Implements the methods of [`Vector`] that are a single intrinsic.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($splat:ident, $load:ident, $store:ident, $add:ident) => {
        #[inline(always)]
        unsafe fn splat(word: f32) -> Self {
            $splat(word)
        }

        #[inline(always)]
        unsafe fn load(from: *const f32) -> Self {
            $load(from)
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32) {
            $store(to, self);
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            $add(self, other)
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;

/// Computes a tile that is `WIDE` vectors wide; `step(sums, lhs, panel)` is the multiply-add.
///
/// # Safety
/// As [`Tile`] and [`Vector`] state.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices are what keeps the sums in registers.
pub(super) unsafe fn multiply<V: Vector, const WIDE: usize>(tile: &Tile, step: impl Fn(V, V, V) -> V) {
    for out in tile.out {
        for line in 0..(WIDE * V::LANES).div_ceil(16) {
            prefetch(out.wrapping_add(16 * line));
        }
    }
    let mut sums = [[V::splat(0.0); WIDE]; TILE_ROWS];
    for (index, &line) in tile.ahead.iter().enumerate() {
        prefetch(line);
        for k in 0..PREFETCH_SPACING {
            add_products(&mut sums, tile, index * PREFETCH_SPACING + k, &step);
        }
    }
    for k in tile.ahead.len() * PREFETCH_SPACING..tile.depth {
        add_products(&mut sums, tile, k, &step);
    }
    if tile.rows == TILE_ROWS && tile.cols == WIDE * V::LANES {
        for i in 0..TILE_ROWS {
            for j in 0..WIDE {
                let out = tile.out[i].add(j * V::LANES);
                (if tile.accumulate { sums[i][j].add(V::load(out)) } else { sums[i][j] }).store(out);
            }
        }
        return;
    }
    let mut spilled = [[0.0; 4 * SQUARE]; TILE_ROWS];
    for i in 0..TILE_ROWS {
        for j in 0..WIDE {
            sums[i][j].store(spilled[i][j * V::LANES..].as_mut_ptr());
        }
    }
    for (&out, sums) in tile.out.iter().zip(&spilled).take(tile.rows) {
        for (col, &sum) in sums[..tile.cols].iter().enumerate() {
            out.add(col).write(if tile.accumulate { out.add(col).read() + sum } else { sum });
        }
    }
}

/// Adds the `k`-th term of every sum.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_products<V: Vector, const WIDE: usize>(
    sums: &mut [[V; WIDE]; TILE_ROWS],
    tile: &Tile,
    k: usize,
    step: &impl Fn(V, V, V) -> V,
) {
    let mut panel = [V::splat(0.0); WIDE];
    for j in 0..WIDE {
        panel[j] = V::load(tile.panel.add(k * V::PANEL_WIDTH + j * V::LANES));
    }
    for i in 0..TILE_ROWS {
        let lhs = V::splat(*tile.lhs[i].add(k * tile.lhs_step));
        for j in 0..WIDE {
            sums[i][j] = step(sums[i][j], lhs, panel[j]);
        }
    }
}

/// [`multiply`] for a panel of four vectors, skipping those that the tile's columns do not reach.
///
/// # Safety
/// As [`Tile`] and [`Vector`] state.
#[inline(always)]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) unsafe fn multiply_up_to_four<V: Vector>(tile: &Tile, step: impl Fn(V, V, V) -> V) {
    match tile.cols.div_ceil(V::LANES) {
        1 => multiply::<V, 1>(tile, step),
        2 => multiply::<V, 2>(tile, step),
        3 => multiply::<V, 3>(tile, step),
        _ => multiply::<V, 4>(tile, step),
    }
}

/// Transposes square by square. A perfect shuffle rotates the bits of an element's (row, column) index by one,
/// so `log2(LANES)` shuffles exchange row and column.
///
/// # Safety
/// As [`Vector`] states, with the lengths that [`super::Cpu::transpose`] asserts.
#[inline(always)]
pub(super) unsafe fn transpose<V: Vector, const LANES: usize>(from: &[f32], to: &mut [f32], stride: usize) {
    let length = from.len() / SQUARE;
    for first_col in (0..length).step_by(LANES) {
        for first_row in (0..SQUARE).step_by(LANES) {
            let mut rows = [V::splat(0.0); LANES];
            for (i, row) in rows.iter_mut().enumerate() {
                *row = V::load(from.as_ptr().add((first_row + i) * length + first_col));
            }
            for _ in 0..LANES.ilog2() {
                let before = rows;
                for i in 0..LANES / 2 {
                    [rows[2 * i], rows[2 * i + 1]] = before[i].zip(before[LANES / 2 + i]);
                }
            }
            for (i, row) in rows.iter().enumerate() {
                row.store(to.as_mut_ptr().add((first_col + i) * stride + first_row));
            }
        }
    }
}
