//! Matrix products, plain or grouped over experts, and the choice of a kernel for each.

use std::ops::Range;

use super::blas::{Operand, size_of_value};
use super::launch::{Either, Launch, Partly, Tiling};
use super::{Addends, Buffer, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;
use crate::format::Format;
use crate::format::affine::Coding;

/// The fast kernels read stored rows in runs of this many values, or of a divisor of it.
const RUN: usize = 16;
/// A product is left to the few-rows kernels up to this many rows in all, or this many for each expert on average.
const FEW_ROWS: usize = 16;
const FEW_ROWS_PER_EXPERT: usize = 2;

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
        let row_tiles = self.grouping.row_tiles(rows, tiling.rows).next_multiple_of(tiling.band);
        Launch::tiled(kernel, row_tiles * width.div_ceil(tiling.cols), tiling).product([rows, depth, width])
    }

    fn has_few_rows(&self) -> bool {
        self.rows <= FEW_ROWS.max(self.grouping.count() * FEW_ROWS_PER_EXPERT)
    }

    /// Whether the fast kernels can take the weights, which they read in aligned runs that share a scale.
    fn has_whole_runs(&self) -> bool {
        let Matrices { format, shape: [_, _, cols], block, coding, data, extra, .. } = self.matrices;
        let in_one_block = block[1].is_multiple_of(RUN) || block[1] >= cols;
        let one_scale = match format {
            Format::Fp8 => in_one_block,
            // With shuffled columns, the kernels look up a scale for each value.
            Format::Int4 | Format::Int8 if extra.is_some() => coding == Coding::ZeroPoint,
            Format::Int4 | Format::Int8 => in_one_block && coding.words() == 1,
            _ => true,
        };
        one_scale && cols.is_multiple_of(RUN) && data.address.is_multiple_of(16)
    }
}

pub(crate) fn tensor_core_kernel(format: Format, transposed: bool) -> String {
    format!("matmul_{}_{}", format.name(), if transposed { 't' } else { 'n' })
}

pub(crate) fn few_rows_kernel(format: Format, transposed: bool) -> String {
    tensor_core_kernel(format, transposed).replace("matmul", "few_rows")
}

impl Gpu {
    /// `out += x · matrices[g]`, each matrix taking the rows that `grouping` gives it.
    pub fn matmul(&self, x: View, matrices: Matrices, grouping: Grouping, dtype: Dtype, out: ViewMut) -> Result<()> {
        self.linear(x, matrices, grouping, dtype, Addends::default(), out)
    }

    /// [`Gpu::matmul`], which also adds the `addends`. Experts have no bias.
    pub fn linear(
        &self,
        x: View,
        matrices: Matrices,
        grouping: Grouping,
        dtype: Dtype,
        addends: Addends,
        out: ViewMut,
    ) -> Result<()> {
        let [depth, width] = matrices.depth_and_width();
        assert_eq!(matrices.shape[0], grouping.count());
        let product = Product { x, matrices, grouping, rows: grouping.product_rows(x.rows(depth)), depth, width };
        let Some(sorted) = grouping.sorted.filter(|_| grouping.scatter) else {
            return self.multiply(product, dtype, addends, out);
        };
        assert!(addends.bias.is_none() && addends.update.is_none_or(|update| update.dropout.is_none()));
        // A token's experts add to the same output row. A separate pass sums them, so that their order is fixed.
        let mut unsummed = self.allocate_in(x.stored_as(), product.rows * width)?;
        self.multiply(product, dtype, Addends { residual: None, ..addends }, unsummed.blank())?;
        self.combine_choices(unsummed.view(), sorted.rows, addends.residual, width, out)
    }

    fn multiply(&self, product: Product, dtype: Dtype, mut addends: Addends, mut out: ViewMut) -> Result<()> {
        let Product { matrices: Matrices { format, transposed, .. }, grouping, rows, width, .. } = product;
        assert_eq!(out.len, rows * width);
        if rows == 0 {
            return Ok(());
        }
        // A single matrix that needs no unpacking is left to cuBLAS.
        let is_for_cublas = format == Format::of(dtype) && grouping.sorted.is_none();
        let is_fast = dtype == Dtype::Bf16 && !is_for_cublas && product.has_whole_runs();
        let has_few_rows = is_fast && product.has_few_rows() && !self.paths().tiles_only;
        let few_rows = Some(few_rows_kernel(format, transposed)).filter(|kernel| has_few_rows && self.trusts(kernel));
        let kernel = tensor_core_kernel(format, transposed);
        if is_fast && few_rows.is_none() && addends.have_aligned_pairs(width, &out) && self.trusts(&kernel) {
            return self.multiply_fast(&kernel, product, Some(addends), out);
        }

        // A small update would be lost if it were added to a bias or a product that has been rounded to bf16.
        let late_bias = addends.bias.take_if(|_| out.in_bf16 && addends.update.is_some());
        self.add_addends(addends, grouping, width, dtype, &mut out)?;
        match few_rows {
            Some(kernel) => self.multiply_fast(&kernel, product, None, out.next_term())?,
            None => self.multiply_conservatively(product, dtype, out.next_term())?,
        }
        late_bias.map_or(Ok(()), |bias| self.add_bias(Some(bias), None, width, out))
    }

    /// Launches a tensor-core kernel, which takes `addends`, or a few-rows kernel, which takes `None`.
    fn multiply_fast(&self, kernel: &str, product: Product, addends: Option<Addends>, out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        let tiling = self.tiling(kernel)?;
        let rounded = self.rows_in_bf16(x, depth, depth.next_multiple_of(tiling.depth))?;
        let groups = grouping.groups(rows);
        let gather = grouping.gather_from(x.rows(depth));
        let x = rounded.view().bf16_bits();
        let matrices = Partly { argument: matrices, part: rows, whole: grouping.count() };
        let launch = product.launch(kernel, tiling);
        let out = Either(out);
        let Some(addends) = addends else { return self.launch(launch, &[&x, &matrices, &groups, &gather, &out]) };
        let launch = launch.flops(addends.flops(grouping.count(), rows));
        let addends = addends.argument(grouping.count(), [rows, width]);
        self.launch(launch, &[&x, &matrices, &groups, &gather, &addends, &out])
    }

    /// Calls cuBLAS once for each matrix.
    fn multiply_conservatively(&self, product: Product, dtype: Dtype, mut out: ViewMut) -> Result<()> {
        let Product { x, matrices, grouping, rows, depth, width } = product;
        // cuBLAS writes bf16 only from bf16 factors, and a sum over several unpacked tiles must be rounded only once.
        if out.in_bf16 && (dtype == Dtype::F32 || matrices.format != Format::Bf16) {
            return self.through_f32([out], |[out]| self.multiply_conservatively(product, dtype, out));
        }
        let gathered = self.gathered(x, depth, grouping)?;
        let x = self.for_cublas(gathered.as_ref().map_or(x, Buffer::view), depth, dtype)?;
        let x = x.operand();
        for (index, rows) in self.ranges(grouping, rows)?.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let x = x.skip(rows.start, 0);
            let out = out.reborrow().slice(rows.start * width..rows.end * width);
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
        let [count, stored_rows, cols] = matrices.shape;
        let [depth, width] = matrices.depth_and_width();
        let rows = out.view().rows(width);
        let len = out.len;
        let tile_rows = (UNPACKED_VALUES / cols / 8).max(1) * 8;
        let kernel = format!("unpack_{}", Format::of(dtype).name());
        for first in (0..stored_rows).step_by(tile_rows) {
            let taken = tile_rows.min(stored_rows - first);
            let mut tile = self.allocate::<u8>(taken * cols * size_of_value(dtype))?;
            let source = Partly { argument: matrices, part: taken, whole: count * stored_rows };
            self.launch(Launch::per_row(&kernel, taken, cols), &[&source, &index, &first, &taken, &tile.blank()])?;
            let tile = Operand::new(tile.view(), dtype, cols).transposed_if(matrices.transposed);
            if matrices.transposed {
                // The tile's stored rows give some of the output's columns.
                self.gemm([x, tile], [rows, depth, taken], out.reborrow().slice(first..len), width)?;
            } else {
                // The tile's stored rows give some of the terms of every output.
                self.gemm([x.skip(0, first), tile], [rows, taken, width], out.next_term(), width)?;
            }
        }
        Ok(())
    }

    /// A copy of the rows of `x` in the product's order. `None` if the grouping does not gather.
    pub(super) fn gathered(&self, x: View, width: usize, grouping: Grouping) -> Result<Option<Buffer>> {
        let Some(sorted) = grouping.sorted.filter(|_| grouping.gather) else { return Ok(None) };
        let mut copy = self.allocate_in(x.stored_as(), sorted.tokens.len * width)?;
        self.gather_rows(x, sorted.tokens, width, copy.blank())?;
        Ok(Some(copy))
    }

    /// The rows that each matrix multiplies. For experts this waits for the device; a dry run splits the rows evenly.
    pub(super) fn ranges(&self, grouping: Grouping, rows: usize) -> Result<Vec<Range<usize>>> {
        let count = grouping.count();
        let downloaded = grouping.sorted.map(|sorted| self.download(sorted.offsets)).transpose()?;
        let downloaded = downloaded.filter(|_| self.device.is_some());
        let offset = |group: usize| downloaded.as_ref().map_or(group * rows / count, |offsets| offsets[group] as usize);
        Ok((0..count).map(|group| offset(group)..offset(group + 1)).collect())
    }
}
