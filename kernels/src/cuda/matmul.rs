//! Matrix products, plain or grouped over experts, and the choice of a kernel for each.

use super::epilogue::Epilogue;
use super::launch::{Batch, Either, Launch, Partly};
use super::{Addends, Gpu, Grouping, Matrices, Result, View, ViewMut};
use crate::Dtype;
use crate::format::Format;

/// A product is left to the few-rows kernels up to this many rows in all, or this many for each expert on average.
const FEW_ROWS: usize = 16;
const FEW_ROWS_PER_EXPERT: usize = 2;
/// As in `product.cuh`.
const MOST_PARTS: usize = 3;

/// `addends + x · matrices[g]`
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub x: View<'a>,
    pub matrices: Matrices<'a>,
    /// Experts have no bias.
    pub addends: Addends<'a>,
}

impl Part<'_> {
    /// The product's rows, depth and width.
    pub(super) fn shape(&self, grouping: Grouping) -> [usize; 3] {
        let [depth, width] = self.matrices.depth_and_width();
        assert_eq!(self.matrices.shape[0], grouping.count());
        [grouping.product_rows(self.x.rows(depth)), depth, width]
    }
}

/// A fast kernel, by its name.
pub(super) enum Kernel {
    TensorCores(String),
    FewRows(String),
}

impl Kernel {
    pub(super) fn name(&self) -> &str {
        let (Self::TensorCores(name) | Self::FewRows(name)) = self;
        name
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
        self.linear(Part { x, matrices, addends: Addends::default() }, grouping, dtype, out)
    }

    /// [`Gpu::matmul`], with addends.
    pub fn linear(&self, part: Part, grouping: Grouping, dtype: Dtype, out: ViewMut) -> Result<()> {
        let Some(sorted) = grouping.sorted.filter(|_| grouping.scatter) else {
            return self.multiply(part, grouping, dtype, out);
        };
        let Addends { residual, bias, update } = part.addends;
        assert!(bias.is_none() && update.is_none_or(|update| update.dropout.is_none()));
        // A token's experts add to the same output row. A separate pass sums them, so that their order is fixed.
        let [rows, _, width] = part.shape(grouping);
        let mut unsummed = self.allocate_in(part.x.stored_as(), rows * width)?;
        self.multiply(
            Part { addends: Addends { residual: None, bias, update }, ..part },
            grouping,
            dtype,
            unsummed.blank(),
        )?;
        self.combine_choices(unsummed.view(), Some(sorted.rows), residual, width, out)
    }

    /// Whether a row's product with these batch-invariant matrices really does not depend on the other rows.
    pub fn is_batch_invariant(&self, matrices: Matrices, dtype: Dtype) -> bool {
        let is_even = matrices.depth_and_width()[1].is_multiple_of(2);
        let is_trusted = self.trusts(&tensor_core_kernel(matrices.format, matrices.transposed));
        matrices.is_batch_invariant && dtype == Dtype::Bf16 && matrices.has_whole_runs() && is_even && is_trusted
    }

    /// A product whose output has its rows in the product's order.
    fn multiply(&self, mut part: Part, grouping: Grouping, dtype: Dtype, mut out: ViewMut) -> Result<()> {
        let Part { matrices, addends, .. } = part;
        let [rows, _, width] = part.shape(grouping);
        assert_eq!(out.len, rows * width);
        if rows == 0 {
            return Ok(());
        }
        // With addends, a fast kernel saves cuBLAS's extra pass over the output.
        if !(matrices.is_for_cublas(dtype) && addends.is_empty())
            && let Some(kernel) = self.fast_kernel(&[part], grouping, dtype, &[out.view()])
        {
            return self.multiply_fast(&kernel, &[part], grouping, vec![out], Epilogue::None);
        }

        // A small update would be lost if it were added to a bias or a product that has been rounded to bf16.
        let late_bias = part.addends.bias.take_if(|_| out.in_bf16 && addends.update.is_some());
        self.add_addends(part.addends, grouping, width, dtype, &mut out)?;
        self.multiply_conservatively(part, grouping, dtype, out.next_term())?;
        late_bias.map_or(Ok(()), |bias| self.add_bias(Some(bias), None, width, out))
    }

    /// The fast kernel that can take all `parts` in one launch, if there is one.
    pub(super) fn fast_kernel(
        &self,
        parts: &[Part],
        grouping: Grouping,
        dtype: Dtype,
        outs: &[View],
    ) -> Option<Kernel> {
        let Matrices { format, transposed, is_batch_invariant, .. } = parts[0].matrices;
        let suits = |Part { matrices, .. }: &Part| {
            matrices.format == format && matrices.transposed == transposed && matrices.has_whole_runs()
        };
        if dtype != Dtype::Bf16 || parts.len() > MOST_PARTS || !parts.iter().all(suits) {
            return None;
        }
        let has_few_rows = parts[0].shape(grouping)[0] <= FEW_ROWS.max(grouping.count() * FEW_ROWS_PER_EXPERT);
        let few_rows = few_rows_kernel(format, transposed);
        if has_few_rows && !is_batch_invariant && !self.paths().tiles_only && self.trusts(&few_rows) {
            return Some(Kernel::FewRows(few_rows));
        }
        // The tensor-core kernels read and write aligned pairs.
        let terms = parts.iter().flat_map(|part| [part.addends.residual, part.addends.bias]).flatten();
        let has_pairs = parts.iter().all(|part| part.shape(grouping)[2].is_multiple_of(2))
            && terms.map(|term| term.address).chain(outs.iter().map(|out| out.address)).all(|at| at.is_multiple_of(8));
        let kernel = tensor_core_kernel(format, transposed);
        (has_pairs && self.trusts(&kernel)).then_some(Kernel::TensorCores(kernel))
    }

    /// There is an output for each part. Only a tensor-core kernel takes an epilogue, or one output for the parts' sum.
    pub(super) fn multiply_fast(
        &self,
        kernel: &Kernel,
        parts: &[Part],
        grouping: Grouping,
        outs: Vec<ViewMut>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let name = kernel.name();
        let tiling = self.tiling(name)?;
        let shapes = Vec::from_iter(parts.iter().map(|part| part.shape(grouping)));
        let [rows, depth, _] = shapes[0];
        assert!(shapes.iter().all(|shape| shape[0] == rows));
        let terms = parts.len() / outs.len();
        let widths = shapes[..outs.len()].iter().map(|shape| shape[2]);
        let column_tiles: usize = widths.clone().map(|width| epilogue.span(width).div_ceil(tiling.cols)).sum();
        let row_tiles = grouping.row_tiles(rows, tiling.rows).next_multiple_of(tiling.band);
        let mut launch = Launch::tiled(name, row_tiles * column_tiles, tiling).shape([rows, depth, widths.sum()]);

        let rounded = parts.iter().zip(&shapes);
        let rounded = rounded
            .map(|(part, &[_, depth, _])| self.rows_in_bf16(part.x, depth, depth.next_multiple_of(tiling.depth)));
        let rounded = rounded.collect::<Result<Vec<_>>>()?;
        let mut outs = outs.into_iter();
        let mut jobs = Vec::new();
        for ((part, x), &[_, depth, width]) in parts.iter().zip(&rounded).zip(&shapes) {
            launch = launch.flops(2 * rows * depth * width + part.addends.flops(grouping.count(), rows));
            let matrices = Partly { argument: part.matrices, part: rows, whole: grouping.count() };
            let addends = part.addends.argument(grouping.count(), [rows, width]);
            jobs.push((x.view().bf16_bits(), matrices, addends, outs.next().map(Either)));
        }
        let batch = Batch::<_, MOST_PARTS>::new(jobs, rounded.iter().map(|x| x.view()));
        let groups = grouping.groups(rows);
        let gather = grouping.gather_from(parts[0].x.rows(depth));
        match kernel {
            Kernel::TensorCores(_) => {
                self.launch(launch, &[&batch, &terms, &column_tiles, &groups, &gather, &epilogue])
            }
            Kernel::FewRows(_) => self.launch(launch, &[&batch, &column_tiles, &groups, &gather]),
        }
    }
}
