//! Matrix products through cuBLAS, on weights that are unpacked a tile at a time. This path takes any shape.

use std::ops::Range;

use super::blas::{Operand, size_of_value};
use super::launch::{Launch, Partly};
use super::{Buffer, Gpu, Grouping, Matrices, Part, Result, View, ViewMut};
use crate::Dtype;
use crate::format::Format;

/// The most weights that are unpacked at a time.
const UNPACKED_VALUES: usize = if cfg!(test) { 1 << 13 } else { 1 << 22 };

impl Gpu {
    /// Calls cuBLAS once for each matrix.
    pub(super) fn multiply_conservatively(
        &self,
        part: Part,
        grouping: Grouping,
        dtype: Dtype,
        mut out: ViewMut,
    ) -> Result<()> {
        let Part { x, matrices, .. } = part;
        let [rows, depth, width] = part.shape(grouping);
        // cuBLAS writes bf16 only from bf16 factors, and a sum over several unpacked tiles must be rounded only once.
        if out.in_bf16 && (dtype == Dtype::F32 || matrices.format != Format::Bf16) {
            return self.through_f32([out], |[out]| self.multiply_conservatively(part, grouping, dtype, out));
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
