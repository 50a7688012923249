//! Matrix products, plain or grouped over experts, and the choice of a kernel for each.

use std::ops::Range;

use super::blas::{Operand, size_of_value};
use super::launch::{Either, Launch, Partly};
use super::modules::Tiling;
use super::weights::Format;
use super::{Buffer, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;
use crate::format::affine::Coding;

/// The fast kernels read stored rows in runs of this many values, or of a divisor of it.
const RUN: usize = 16;
/// A product is left to the few-rows kernels up to this many rows in all, or this many for each expert on average.
const FEW_ROWS: usize = 16;
const FEW_ROWS_AN_EXPERT: usize = 2;

/// The most weights that the conservative path unpacks at a time.
const UNPACKED_VALUES: usize = if cfg!(test) { 1 << 13 } else { 1 << 22 };

/// A product whose output has its rows in the product's order.
#[derive(Clone, Copy)]
struct Product<'a> {
    x: View<'a>,
    matrices: Matrices<'a>,
    grouping: Grouping<'a>,
    rows: usize,
    depth: usize,
    width: usize,
}

impl Product<'_> {
    /// A kernel with a block for each tile of the output.
    fn launch<'a>(&self, kernel: &'a str, tiling: Tiling) -> Launch<'a> {
        let Self { rows, depth, width, .. } = *self;
        let blocks = self.row_tiles(tiling).next_multiple_of(tiling.band) * width.div_ceil(tiling.cols);
        Launch::tiled(kernel, blocks, tiling).flops(2 * rows * depth * width).shape([rows, depth, width])
    }

    /// Enough tiles, however the offsets fall. Each has at least one row.
    fn row_tiles(&self, tiling: Tiling) -> usize {
        (self.rows.div_ceil(tiling.rows) + self.grouping.count() - 1).min(self.rows)
    }

    fn has_few_rows(&self) -> bool {
        self.rows <= FEW_ROWS.max(self.grouping.count() * FEW_ROWS_AN_EXPERT)
    }

    /// The tensor-core kernels write aligned pairs.
    fn suits_tensor_cores(&self, out: &ViewMut) -> bool {
        self.has_whole_runs() && self.width.is_multiple_of(2) && out.address.is_multiple_of(8)
    }

    /// The fast kernels fetch runs of values that are aligned and share a scale.
    fn has_whole_runs(&self) -> bool {
        let Matrices { format, shape: [_, _, cols], block, coding, data, extra, .. } = self.matrices;
        let in_one_block = block[1].is_multiple_of(RUN) || block[1] >= cols;
        let one_scale = match format {
            Format::Fp8 => in_one_block,
            // Shuffled columns look their scales up singly.
            Format::Int4 | Format::Int8 if extra.is_some() => coding == Coding::ZeroPoint,
            Format::Int4 | Format::Int8 => in_one_block && coding.words() == 1,
            _ => true,
        };
        one_scale && cols.is_multiple_of(RUN) && data.address.is_multiple_of(16)
    }
}

pub(super) fn tensor_core_kernel(format: Format, transposed: bool) -> String {
    format!("matmul_{}_{}", format.name(), if transposed { 't' } else { 'n' })
}

pub(super) fn few_rows_kernel(format: Format, transposed: bool) -> String {
    tensor_core_kernel(format, transposed).replace("matmul", "few_rows")
}

/// The kernel for a grouped `f32` product.
pub(super) fn low_rank_kernel(width: usize) -> &'static str {
    if width <= 32 { "low_rank_down" } else { "low_rank_up" }
}

impl Gpu {
    /// `out += x · matrices[g]`, each matrix taking the rows that `grouping` gives it.
    pub fn matmul(&self, x: View, matrices: Matrices, grouping: Grouping, dtype: Dtype, out: ViewMut) -> Result<()> {
        let [depth, width] = matrices.depth_and_width();
        assert_eq!(matrices.shape[0], grouping.count());
        let product = Product { x, matrices, grouping, rows: grouping.product_rows(x.rows(depth)), depth, width };
        let Some(sorted) = grouping.sorted.filter(|_| grouping.scatter) else {
            return self.multiply(product, dtype, out);
        };
        // Experts meet in the same output rows. Summing those in a pass of its own fixes the order.
        let mut unsummed = self.allocate_in(x.stored_as(), product.rows * width)?;
        self.multiply(product, dtype, unsummed.blank())?;
        self.combine_choices(unsummed.view(), sorted.rows, width, out)
    }

    /// A low-rank factor's gradient: `out[g] += narrow[rows of g]ᵀ · wide[rows of g]`.
    ///
    /// `narrow`: [product rows, rank]; `wide`: [any, width], which may be gathered; `out`: [groups, rank, width].
    /// Both are `f32`, and `narrow` may be rounded to the type of `wide`.
    pub fn outer_products(
        &self,
        narrow: View,
        rank: usize,
        wide: View,
        grouping: Grouping,
        out: ViewMut,
    ) -> Result<()> {
        let (rows, width) = (narrow.rows(rank), out.view().width(grouping.count() * rank));
        assert_eq!(rows, grouping.product_rows(wide.rows(width)));
        if grouping.sorted.is_some() && self.trusts("low_rank_outer") {
            let tiling = self.tiling("low_rank_outer")?;
            let blocks = grouping.count() * rank.div_ceil(tiling.rows) * width.div_ceil(tiling.cols);
            let launch = Launch::tiled("low_rank_outer", blocks, tiling);
            let launch = launch.flops(2 * rows * rank * width).shape([rank, rows, width]);
            let (groups, gather) = (grouping.groups(rows), grouping.gather_from(wide.rows(width)));
            return self.launch(launch, &[&narrow, &rank, &Either(wide), &width, &groups, &gather, &out]);
        }
        let gathered = self.gathered(wide, width, grouping)?;
        let dtype = wide.stored_as();
        let wide = Operand::new(gathered.as_ref().map_or(wide, Buffer::view), dtype, width);
        let narrow = self.for_cublas(narrow, rank, dtype)?;
        let (narrow, mut out) = (narrow.operand().transposed_if(true), out);
        for (group, rows) in self.ranges(grouping, rows)?.into_iter().enumerate() {
            let out = out.reborrow().slice(group * rank * width..(group + 1) * rank * width);
            if rows.is_empty() {
                self.cleared_if_blank(out)?;
            } else {
                let factors = [narrow, wide].map(|factor| factor.skip(rows.start, 0));
                self.gemm(factors, [rank, rows.len(), width], out, width)?;
            }
        }
        Ok(())
    }

    fn multiply(&self, product: Product, dtype: Dtype, out: ViewMut) -> Result<()> {
        assert_eq!(out.len, product.rows * product.width);
        let Matrices { format, transposed, .. } = product.matrices;
        let (grouped, kernel) = (product.grouping.sorted.is_some(), tensor_core_kernel(format, transposed));
        match dtype {
            _ if product.rows == 0 => Ok(()),
            // cuBLAS is at home here, and needs neither unpacking nor offsets.
            _ if format == Format::of(dtype) && !grouped => self.multiply_conservatively(product, dtype, out),
            Dtype::Bf16
                if product.has_few_rows()
                    && product.has_whole_runs()
                    && self.allows_few_rows()
                    && self.trusts(&few_rows_kernel(format, transposed)) =>
            {
                self.multiply_fast(&few_rows_kernel(format, transposed), product, out)
            }
            Dtype::Bf16 if product.suits_tensor_cores(&out) && self.trusts(&kernel) => {
                self.multiply_fast(&kernel, product, out)
            }
            Dtype::F32 if format == Format::F32 && self.trusts(low_rank_kernel(product.width)) => {
                self.multiply_low_rank(product, out)
            }
            _ => self.multiply_conservatively(product, dtype, out),
        }
    }

    /// With a tensor-core or a few-rows kernel, which take the same arguments.
    fn multiply_fast(&self, kernel: &str, product: Product, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, .. } = product;
        let tiling = self.tiling(kernel)?;
        let rounded = self.rows_in_bf16(x, depth, depth.next_multiple_of(tiling.depth))?;
        let (groups, gather) = (grouping.groups(rows), grouping.gather_from(x.rows(depth)));
        let matrices = Partly(matrices, [rows, grouping.count()]);
        let launch = product.launch(kernel, tiling);
        self.launch(launch, &[&rounded.view().bf16_bits(), &matrices, &groups, &gather, &Either(out)])
    }

    fn multiply_low_rank(&self, product: Product, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        let kernel = low_rank_kernel(width);
        let launch = product.launch(kernel, self.tiling(kernel)?);
        let (groups, gather) = (grouping.groups(rows), grouping.gather_from(x.rows(depth)));
        let (x, out) = (Either(x), Either(out));
        self.launch(launch, &[&x, &matrices.data, &depth, &width, &matrices.transposed, &groups, &gather, &out])
    }

    /// cuBLAS, a matrix at a time.
    fn multiply_conservatively(&self, product: Product, dtype: Dtype, mut out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        // An output is rounded once, and cuBLAS rounds only a product of bf16.
        if out.in_bf16 && (dtype == Dtype::F32 || matrices.format != Format::Bf16) {
            return self.through_f32([out], |[out]| self.multiply_conservatively(product, dtype, out));
        }
        let gathered = self.gathered(x, depth, grouping)?;
        let x = self.for_cublas(gathered.as_ref().map_or(x, Buffer::view), depth, dtype)?;
        let x = x.operand();
        for (index, rows) in self.ranges(grouping, rows)?.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let (x, out) = (x.skip(rows.start, 0), out.reborrow().slice(rows.start * width..rows.end * width));
            if matrices.format == Format::of(dtype) {
                let [_, stored_rows, cols] = matrices.shape;
                let matrix = Operand::new(matrices.data, dtype, cols).skip(index * stored_rows, 0);
                self.gemm([x, matrix.transposed_if(matrices.transposed)], [rows.len(), depth, width], out, width)?;
            } else {
                self.multiply_unpacking(x, matrices, index, dtype, out)?;
            }
        }
        Ok(())
    }

    /// `out += x · matrices[index]`, a bounded tile of stored rows at a time.
    fn multiply_unpacking(
        &self,
        x: Operand,
        matrices: Matrices,
        index: usize,
        dtype: Dtype,
        mut out: ViewMut,
    ) -> Result<()> {
        let ([count, stored_rows, cols], [depth, width]) = (matrices.shape, matrices.depth_and_width());
        let (rows, len) = (out.view().rows(width), out.len);
        let tile_rows = (UNPACKED_VALUES / cols / 8).max(1) * 8;
        let kernel = format!("unpack_{}", Format::of(dtype).name());
        for first in (0..stored_rows).step_by(tile_rows) {
            let taken = tile_rows.min(stored_rows - first);
            let mut tile = self.allocate::<u8>(taken * cols * size_of_value(dtype))?;
            let source = Partly(matrices, [taken, count * stored_rows]);
            self.launch(Launch::per_row(&kernel, taken, cols), &[&source, &index, &first, &taken, &tile.blank()])?;
            let tile = Operand::new(tile.view(), dtype, cols).transposed_if(matrices.transposed);
            if matrices.transposed {
                // The tile makes some of the output's columns.
                self.gemm([x, tile], [rows, depth, taken], out.reborrow().slice(first..len), width)?;
            } else {
                // The tile makes a part of every sum.
                self.gemm([x.skip(0, first), tile], [rows, taken, width], out.reborrow(), width)?;
                out.blank = false;
            }
        }
        Ok(())
    }

    /// A copy of the rows of `x` in the product's order, unless they already are in it.
    fn gathered(&self, x: View, width: usize, grouping: Grouping) -> Result<Option<Buffer>> {
        let Some(sorted) = grouping.sorted.filter(|_| grouping.gather) else { return Ok(None) };
        let mut copy = self.allocate_in(x.stored_as(), sorted.tokens.len * width)?;
        self.gather_rows(x, sorted.tokens, width, copy.blank())?;
        Ok(Some(copy))
    }

    /// Each matrix's share of a product's rows. With experts this waits for the device; a dry run deals them evenly.
    fn ranges(&self, grouping: Grouping, rows: usize) -> Result<Vec<Range<usize>>> {
        let count = grouping.count();
        let known = grouping.sorted.map(|sorted| self.download(sorted.offsets)).transpose()?;
        let known = known.filter(|_| self.device.is_some());
        let offset = |group: usize| known.as_ref().map_or(group * rows / count, |offsets| offsets[group] as usize);
        Ok((0..count).map(|group| offset(group)..offset(group + 1)).collect())
    }
}
