//! LoRA's products, and the terms that are added to a frozen product.
//!
//! A LoRA `factor` is `f32`, [groups * rank, width]. `narrow` is [product rows, rank], and `wide` is [any, width].

use super::blas::Operand;
use super::launch::{Argument, Batch, Launch, WARP};
use super::{Buffer, Dropout, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;

/// `lora_outer` gets one warp for this many of a group's rows, up to the most warps that its block may have.
const OUTER_ROWS_PER_WARP: usize = 32;
/// As in `lora.cu`: the most jobs in one launch.
const MOST_DOWN_JOBS: usize = 3;
const MOST_OUTER_JOBS: usize = 6;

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

/// `out += scale · wide · factor[g]ᵀ`, in the product's row order.
pub struct LoraDown<'a> {
    pub wide: Masked<'a>,
    pub factor: Matrices<'a>,
    pub scale: f32,
    pub out: ViewMut<'a>,
}

/// A factor's gradient: `out[g] += narrow[rows of g]ᵀ · wide[rows of g]`. `narrow` is rounded to the type of `wide`.
pub struct LoraOuter<'a> {
    pub narrow: View<'a>,
    pub rank: usize,
    pub wide: Masked<'a>,
    /// The jobs of one call have the same groups, but may differ in whether they gather.
    pub grouping: Grouping<'a>,
    pub out: ViewMut<'a>,
}

impl LoraOuter<'_> {
    /// The product's rows, and the width of `wide`.
    fn shape(&self) -> [usize; 2] {
        let rows = self.narrow.rows(self.rank);
        let width = self.out.view().width(self.grouping.count() * self.rank);
        assert_eq!(rows, self.grouping.product_rows(self.wide.rows(width)));
        [rows, width]
    }
}

impl Masked<'_> {
    /// Encodes as `Wide` in `lora.cu`.
    fn argument(self, width: usize, grouping: Grouping) -> impl Argument {
        (self.x.bf16_bits(), self.dropout, grouping.gather_from(self.rows(width)), width)
    }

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
    /// Encodes as `Addends` in `product.cuh`, for an output of this shape.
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

    pub(super) fn is_empty(&self) -> bool {
        self.residual.is_none() && self.bias.is_none() && self.update.is_none()
    }
}

impl Gpu {
    pub fn lora_down(&self, jobs: Vec<LoraDown>, grouping: Grouping, dtype: Dtype) -> Result<()> {
        let grouping = Grouping { scatter: false, ..grouping };
        let rows = grouping.product_rows(jobs[0].wide.rows(jobs[0].factor.shape[2]));
        let mut is_fast = dtype == Dtype::Bf16 && jobs.len() <= MOST_DOWN_JOBS && self.trusts("lora_down");
        for LoraDown { wide, factor, out, .. } in &jobs {
            let [groups, rank, width] = factor.shape;
            assert!(groups == grouping.count() && factor.data.len == 4 * groups * rank * width);
            assert!(grouping.product_rows(wide.rows(width)) == rows && out.len == rows * rank);
            is_fast &= wide.has_whole_runs(width) && factor.data.address.is_multiple_of(16);
        }
        if !is_fast {
            return jobs.into_iter().try_for_each(|LoraDown { wide, factor, scale, out }| {
                let masked = self.masked(wide)?;
                let mut product = self.allocate(out.len)?;
                self.matmul(
                    masked.as_ref().map_or(wide.x, Buffer::view),
                    factor.t(),
                    grouping,
                    dtype,
                    product.blank(),
                )?;
                self.add_scaled(product.view(), scale, out)
            });
        }
        let tiling = self.tiling("lora_down")?;
        let largest_rank = jobs.iter().map(|job| job.factor.shape[1]).max().unwrap_or(0);
        let blocks = jobs.len() * grouping.row_tiles(rows, tiling.rows) * largest_rank.div_ceil(tiling.cols);
        let widths = jobs.iter().map(|job| job.factor.shape[2]).sum();
        let launch = Launch::tiled("lora_down", blocks, tiling).product([rows, widths, largest_rank]);
        let inputs = Vec::from_iter(jobs.iter().map(|job| job.wide.x));
        let arguments = jobs.into_iter().map(|LoraDown { wide, factor, scale, out }| {
            (wide.argument(factor.shape[2], grouping), (factor.data, factor.shape[1], scale), out)
        });
        self.launch(launch, &[&Batch::<_, MOST_DOWN_JOBS>::new(arguments.collect(), inputs), &grouping.groups(rows)])
    }

    pub fn lora_outer(&self, jobs: Vec<LoraOuter>) -> Result<()> {
        let grouping = jobs[0].grouping;
        let [rows, _] = jobs[0].shape();
        assert!(jobs.iter().all(|job| job.shape()[0] == rows && job.grouping.count() == grouping.count()));
        let is_aligned = jobs.iter().all(|job| job.wide.has_whole_runs(job.shape()[1]));
        if !(is_aligned && jobs.len() <= MOST_OUTER_JOBS && self.trusts("lora_outer")) {
            return jobs.into_iter().try_for_each(|job| self.lora_outer_conservatively(job));
        }
        let tiling = self.tiling("lora_outer")?;
        let tiles = jobs.iter().map(|job| job.rank.div_ceil(tiling.rows) * job.shape()[1].div_ceil(tiling.cols));
        let blocks = jobs.len() * grouping.count() * tiles.max().unwrap_or(0);
        let warps = rows.div_ceil(grouping.count() * OUTER_ROWS_PER_WARP).clamp(1, tiling.threads / WARP);
        let widths = jobs.iter().map(|job| job.shape()[1]).sum();
        let launch = Launch::new("lora_outer", blocks, warps * WARP).product([jobs[0].rank, rows, widths]);
        let inputs = Vec::from_iter(jobs.iter().map(|job| job.wide.x));
        let arguments = jobs
            .into_iter()
            .map(|job| (job.wide.argument(job.shape()[1], job.grouping), job.narrow, job.rank, job.out));
        self.launch(launch, &[&Batch::<_, MOST_OUTER_JOBS>::new(arguments.collect(), inputs), &grouping.groups(rows)])
    }

    fn lora_outer_conservatively(&self, job: LoraOuter) -> Result<()> {
        let [rows, width] = job.shape();
        let LoraOuter { narrow, rank, wide, grouping, mut out } = job;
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
    pub(super) fn add_addends(
        &self,
        addends: Addends,
        grouping: Grouping,
        width: usize,
        dtype: Dtype,
        out: &mut ViewMut,
    ) -> Result<()> {
        let grouping = Grouping { sorted: grouping.sorted, ..Grouping::default() };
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
