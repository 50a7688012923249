//! LoRA's products, and the terms that are added to a frozen product.
//!
//! A LoRA `factor` is `f32`, [groups * rank, width]. `narrow` is [product rows, rank], and `wide` is [any, width].

use super::blas::Operand;
use super::launch::{Argument, Either, Launch, WARP};
use super::{Buffer, Dropout, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;

/// `lora_outer` gets one warp for this many of a group's rows, up to the most warps that its block may have.
const OUTER_ROWS_PER_WARP: usize = 32;

/// An input, and the dropout to apply as it is read.
#[derive(Clone, Copy)]
pub struct Masked<'a> {
    pub x: View<'a>,
    pub dropout: Option<Dropout<'a>>,
}

/// `dropout(narrow · factor)`. Experts have no dropout.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub narrow: View<'a>,
    pub factor: View<'a>,
    pub dropout: Option<Dropout<'a>>,
}

/// What [`Gpu::linear`] adds to its product. All are `f32`.
#[derive(Clone, Copy, Default)]
pub struct Addends<'a> {
    pub residual: Option<View<'a>>,
    pub bias: Option<View<'a>>,
    pub update: Option<Update<'a>>,
}

impl Masked<'_> {
    /// Whether the fast kernels can take the input, which they read as aligned runs of 16 bytes of bf16.
    fn has_whole_runs(&self, width: usize) -> bool {
        self.x.in_bf16 && width.is_multiple_of(8) && self.x.address.is_multiple_of(16)
    }

    fn rows(&self, width: usize) -> usize {
        let rows = self.x.rows(width);
        assert!(self.dropout.is_none_or(|dropout| dropout.row_keys.len == rows));
        rows
    }
}

impl Addends<'_> {
    /// Encodes as `Addends` in `accumulator.cuh`, for an output of this shape.
    pub(super) fn argument(&self, groups: usize, [rows, width]: [usize; 2]) -> impl Argument {
        let Self { residual, bias, update } = *self;
        let rank = update.map_or(0, |update| update.factor.rows(groups * width));
        let dropout = update.and_then(|update| update.dropout);
        let narrow = update.map(|update| update.narrow);
        assert!(residual.is_none_or(|view| view.len == rows * width) && bias.is_none_or(|view| view.len == width));
        assert!(
            narrow.is_none_or(|view| view.len == rows * rank)
                && dropout.is_none_or(|dropout| dropout.row_keys.len == rows)
        );
        ([residual, bias, narrow, update.map(|update| update.factor)], rank, dropout)
    }

    pub(super) fn flops(&self, groups: usize, rows: usize) -> usize {
        self.update.map_or(0, |update| 2 * rows * update.factor.len / groups)
    }

    /// The tensor-core kernels read and write aligned pairs.
    pub(super) fn have_aligned_pairs(&self, width: usize, out: &ViewMut) -> bool {
        let mut addresses = [self.residual, self.bias, Some(out.view())].into_iter().flatten().map(|view| view.address);
        width.is_multiple_of(2) && addresses.all(|address| address.is_multiple_of(8))
    }
}

impl Gpu {
    /// `out += scale · wide · factor[g]ᵀ`, in the product's row order.
    pub fn lora_down(
        &self,
        wide: Masked,
        factor: Matrices,
        scale: f32,
        grouping: Grouping,
        dtype: Dtype,
        out: ViewMut,
    ) -> Result<()> {
        let [groups, rank, width] = factor.shape;
        let inputs = wide.rows(width);
        let grouping = Grouping { scatter: false, ..grouping };
        let rows = grouping.product_rows(inputs);
        assert!(groups == grouping.count() && factor.data.len == 4 * groups * rank * width && out.len == rows * rank);
        let is_aligned = wide.has_whole_runs(width) && factor.data.address.is_multiple_of(16);
        if dtype == Dtype::Bf16 && is_aligned && self.trusts("lora_down") {
            let tiling = self.tiling("lora_down")?;
            let blocks = grouping.row_tiles(rows, tiling.rows) * rank.div_ceil(tiling.cols);
            let launch = Launch::tiled("lora_down", blocks, tiling).product([rows, width, rank]);
            let x = wide.x.bf16_bits();
            let groups = grouping.groups(rows);
            let gather = grouping.gather_from(inputs);
            let dropout = wide.dropout;
            return self.launch(launch, &[&x, &dropout, &factor.data, &rank, &width, &scale, &groups, &gather, &out]);
        }
        let masked = self.masked(wide)?;
        let mut product = self.allocate(out.len)?;
        self.matmul(masked.as_ref().map_or(wide.x, Buffer::view), factor.t(), grouping, dtype, product.blank())?;
        self.add_scaled(product.view(), scale, out)
    }

    /// A factor's gradient: `out[g] += narrow[rows of g]ᵀ · wide[rows of g]`. `narrow` is rounded to the type of
    /// `wide`.
    pub fn lora_outer(
        &self,
        narrow: View,
        rank: usize,
        wide: Masked,
        grouping: Grouping,
        mut out: ViewMut,
    ) -> Result<()> {
        let rows = narrow.rows(rank);
        let width = out.view().width(grouping.count() * rank);
        let inputs = wide.rows(width);
        assert_eq!(rows, grouping.product_rows(inputs));
        if wide.has_whole_runs(width) && self.trusts("lora_outer") {
            let tiling = self.tiling("lora_outer")?;
            let blocks = grouping.count() * rank.div_ceil(tiling.rows) * width.div_ceil(tiling.cols);
            let warps = rows.div_ceil(grouping.count() * OUTER_ROWS_PER_WARP).clamp(1, tiling.threads / WARP);
            let launch = Launch::new("lora_outer", blocks, warps * WARP).product([rank, rows, width]);
            let x = wide.x.bf16_bits();
            let groups = grouping.groups(rows);
            let gather = grouping.gather_from(inputs);
            return self.launch(launch, &[&narrow, &rank, &x, &wide.dropout, &width, &groups, &gather, &out]);
        }
        let masked = self.masked(wide)?;
        let wide = masked.as_ref().map_or(wide.x, Buffer::view);
        let gathered = self.gathered(wide, width, grouping)?;
        let dtype = wide.stored_as();
        let wide = Operand::new(gathered.as_ref().map_or(wide, Buffer::view), dtype, width);
        let narrow = self.for_cublas(narrow, rank, dtype)?;
        let narrow = narrow.operand().transposed_if(true);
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

    /// `out += addends`, for a product whose kernel cannot add them itself. `out` has the product's rows.
    pub(crate) fn add_addends(
        &self,
        addends: Addends,
        grouping: Grouping,
        width: usize,
        dtype: Dtype,
        out: &mut ViewMut,
    ) -> Result<()> {
        let rows = out.view().rows(width);
        let grouping = Grouping { sorted: grouping.sorted, ..Grouping::default() };
        let is_fast = dtype == Dtype::Bf16 && addends.have_aligned_pairs(width, out) && self.trusts("lora_up");
        if addends.update.is_some() && is_fast {
            let tiling = self.tiling("lora_up")?;
            let blocks = grouping.row_tiles(rows, tiling.rows) * width.div_ceil(tiling.cols);
            let launch = Launch::tiled("lora_up", blocks, tiling).shape([rows, width, 0]);
            let launch = launch.flops(addends.flops(grouping.count(), rows));
            let addends = addends.argument(grouping.count(), [rows, width]);
            return self.launch(launch, &[&addends, &width, &grouping.groups(rows), &Either(out.next_term())]);
        }
        if addends.residual.is_some() || addends.bias.is_some() {
            self.add_bias(addends.bias, addends.residual, width, out.next_term())?;
        }
        let Some(Update { narrow, factor, dropout }) = addends.update else { return Ok(()) };
        let factor = Matrices::dense(factor, grouping.count(), width);
        let Some(dropout) = dropout else { return self.matmul(narrow, factor, grouping, dtype, out.next_term()) };
        let mut unmasked = self.allocate(out.len)?;
        self.matmul(narrow, factor, grouping, dtype, unmasked.blank())?;
        self.dropout(dropout, unmasked.view(), out.next_term())
    }

    /// A copy with the dropout applied, if there is any.
    fn masked(&self, Masked { x, dropout }: Masked) -> Result<Option<Buffer>> {
        let Some(dropout) = dropout else { return Ok(None) };
        let mut copy = self.allocate_in(x.stored_as(), x.len)?;
        self.dropout(dropout, x, copy.blank())?;
        Ok(Some(copy))
    }
}
