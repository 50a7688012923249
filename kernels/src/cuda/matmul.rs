//! Matrix products, plain or grouped over experts, and the choice of a kernel for each.

use std::ops::Range;

use super::blas::{Operand, size_of_value};
use super::launch::{Either, Launch, Partly, THREADS};
use super::weights::Format;
use super::{Buffer, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;
use crate::format::affine::Coding;

// As in `matmul.cu` and `weight_stream.cuh`.
const BLOCK: usize = 128;
const SIDE: usize = 128;
const STEP: usize = 32;
const BAND: usize = 8;
const RUN: usize = 16;
/// Threads in a block of `low_rank.cu`.
const LOW_RANK_THREADS: usize = 128;

// As in `few_rows.cu`.
const FEW_ROWS: usize = 4;
const FEW_ROWS_RUN: usize = 8;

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
    fn flops(&self) -> usize {
        2 * self.rows * self.depth * self.width
    }

    /// Enough tiles of `rows` rows, however the offsets fall.
    fn row_tiles(&self, rows: usize) -> usize {
        self.rows.div_ceil(rows) + self.grouping.count() - 1
    }

    /// Four pieces of rows at most, or among experts half of one each.
    fn has_few_rows(&self) -> bool {
        self.rows <= (4 * FEW_ROWS).max(self.grouping.count() * FEW_ROWS / 2)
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

/// The kernel for a grouped `f32` product, and the rows and columns of its tile.
pub(super) fn low_rank_kernel(width: usize) -> (&'static str, [usize; 2]) {
    if width <= 32 { ("low_rank_down", [128, 16]) } else { ("low_rank_up", [32, 64]) }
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
            let blocks = grouping.count() * rank.div_ceil(16) * width.div_ceil(128);
            let launch = Launch::new("low_rank_outer", blocks, LOW_RANK_THREADS).flops(2 * rows * rank * width);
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
                    && !self.tiles_only
                    && self.trusts(&few_rows_kernel(format, transposed)) =>
            {
                self.multiply_few_rows(product, out)
            }
            Dtype::Bf16 if product.suits_tensor_cores(&out) && self.trusts(&kernel) => {
                self.multiply_on_tensor_cores(&kernel, product, out)
            }
            Dtype::F32 if format == Format::F32 && self.trusts(low_rank_kernel(product.width).0) => {
                self.multiply_low_rank(product, out)
            }
            _ => self.multiply_conservatively(product, dtype, out),
        }
    }

    fn multiply_on_tensor_cores(&self, kernel: &str, product: Product, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        let rounded = self.rows_in_bf16(x, depth, depth.next_multiple_of(STEP))?;
        // Bytes for each value of a step's tile: three stages of x in bf16, and then the weights' buffers.
        let bytes = 3 * 2
            + match matrices.format {
                Format::Bf16 => 3 * 2,
                Format::Fp8 | Format::Nf4 | Format::Int4 | Format::Int8 | Format::Fp4 => 2 * (2 + 1),
                Format::F16 => 2 * (2 + 2),
                Format::F32 => 2 * (2 + 4),
            };
        let blocks = product.row_tiles(SIDE).next_multiple_of(BAND) * width.div_ceil(SIDE);
        let launch = Launch::new(kernel, blocks, BLOCK).shared_bytes(bytes * SIDE * STEP).flops(product.flops());
        let (groups, gather) = (grouping.groups(rows), grouping.gather_from(x.rows(depth)));
        let matrices = Partly(matrices, [rows, grouping.count()]);
        self.launch(launch, &[&rounded.view().bf16_bits(), &matrices, &groups, &gather, &Either(out)])
    }

    fn multiply_few_rows(&self, product: Product, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        let (kernel, rounded) = (
            few_rows_kernel(matrices.format, matrices.transposed),
            self.rows_in_bf16(x, depth, depth.next_multiple_of(FEW_ROWS_RUN))?,
        );
        let blocks = product.row_tiles(FEW_ROWS).min(rows) * width.div_ceil(if matrices.transposed { 8 } else { 64 });
        let launch = Launch::new(&kernel, blocks, THREADS).flops(product.flops());
        let (groups, gather) = (grouping.groups(rows), grouping.gather_from(x.rows(depth)));
        let matrices = Partly(matrices, [rows, grouping.count()]);
        self.launch(launch, &[&rounded.view().bf16_bits(), &matrices, &groups, &gather, &Either(out)])
    }

    fn multiply_low_rank(&self, product: Product, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        let (kernel, [tile_rows, tile_cols]) = low_rank_kernel(width);
        let blocks = product.row_tiles(tile_rows) * width.div_ceil(tile_cols);
        let launch = Launch::new(kernel, blocks, LOW_RANK_THREADS).flops(product.flops());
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
