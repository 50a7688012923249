//! One weight, and the stored tensors that make it up.

mod assemble;
mod encoding;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vlft_kernels::format::{code, fp4, fp8, nf4, row_bytes};

use crate::layout::as_matrices;
use crate::{Format, Frozen, Layout, StoredTensor};
pub(crate) use assemble::assemble;
pub(crate) use encoding::{Encoding, Fp8Scales, Integers, Nf4Scales, Nf4State, Nvfp4Scales, copy_rows};

/// A weight, whatever format it is stored in. It is cheap to clone, and reads values only on request.
#[derive(Clone)]
pub struct LogicalWeight {
    /// The name that the weight would have unquantized: `q_proj.weight` for `q_proj.qweight`.
    pub name: String,
    /// The shape that transformers would store it in, unquantized. A convolution's channels come before its kernel.
    pub shape: Vec<usize>,
    pub format: Format,
    /// The floats or codes, followed by any scales and other parts.
    pub tensors: Arc<[StoredTensor]>,
    pub(crate) encoding: Encoding,
}

/// An integer weight's codes, with the bits of a code and the columns in a group.
struct IntegerCodes<'a> {
    source: &'a dyn Integers,
    bits: usize,
    group: usize,
}

impl LogicalWeight {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// On disk, scales included.
    pub fn stored_bytes(&self) -> usize {
        self.tensors.iter().map(StoredTensor::size).sum()
    }

    /// [matrices, rows, cols]. A convolution's kernel counts as columns, and a vector is one row.
    pub fn stack(&self) -> [usize; 3] {
        as_matrices(&self.shape, true)
    }

    /// The whole weight, in its run-time layout.
    pub fn frozen(&self) -> Result<Frozen> {
        assemble(std::slice::from_ref(self), self.stack(), self.format.layout)
    }

    /// Writes the exact values of `rows`, which are numbered on through the matrices of [`LogicalWeight::stack`].
    pub fn decode_rows(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let [count, height, cols] = self.stack();
        ensure!(rows.end <= count * height && out.len() == rows.len() * cols, "{} has no rows {rows:?}", self.name);
        if out.is_empty() {
            return Ok(());
        }
        self.decode(rows, cols, out).with_context(|| format!("cannot decode {}", self.name))
    }

    fn decode(&self, rows: Range<usize>, cols: usize, out: &mut [f32]) -> Result<()> {
        let stored = &self.tensors[0];
        let first = rows.start * cols;
        let bytes = stored.bytes();
        let each_row = |out| rows.clone().zip(<[f32]>::chunks_exact_mut(out, cols));
        match &self.encoding {
            Encoding::Plain => stored.read_floats(first, out),
            Encoding::ChannelsLast => {
                let channels = self.shape[1];
                let kernel = cols / channels;
                for (row, out) in each_row(out) {
                    for (col, out) in out.iter_mut().enumerate() {
                        *out = stored.float(row * cols + col % kernel * channels + col / kernel);
                    }
                }
            }
            Encoding::Fp8(scales) => {
                for (row, out) in each_row(out) {
                    let blocks = out.chunks_mut(scales.block[1]).zip(bytes[row * cols..].chunks(scales.block[1]));
                    for (block, (out, codes)) in blocks.enumerate() {
                        let scale = scales.at(row, block * scales.block[1]);
                        out.iter_mut().zip(codes).for_each(|(out, &code)| *out = fp8::value(code) * scale);
                    }
                }
            }
            Encoding::Nf4(scales) => {
                scales.check_levels()?;
                let mut scale = scales.at(first);
                for (at, out) in (first..).zip(out) {
                    if at.is_multiple_of(nf4::BLOCK) {
                        scale = scales.at(at);
                    }
                    // The first code is in the high nibble.
                    *out = nf4::LEVELS[usize::from(code(bytes, 4, at ^ 1))] * scale;
                }
            }
            Encoding::Nvfp4(scales) => {
                for (row, out) in each_row(out) {
                    let factor = scales.factor(row);
                    let codes = &bytes[row * cols / 2..];
                    for (block, (out, &scale)) in out.chunks_mut(fp4::BLOCK).zip(scales.of_row(row)).enumerate() {
                        let scale = fp8::value(scale) * factor;
                        for (col, out) in (block * fp4::BLOCK..).zip(out) {
                            *out = fp4::LEVELS[usize::from(code(codes, 4, col))] * scale;
                        }
                    }
                }
            }
            Encoding::Integers(integers) => {
                let IntegerCodes { bits, group, .. } = self.integers();
                let pitch = row_bytes(bits, cols);
                let groups = self.groups_of_columns()?;
                let mut codes = vec![0; rows.len() * pitch];
                integers.codes(rows.clone(), &mut codes, pitch);
                for ((row, out), codes) in each_row(out).zip(codes.chunks_exact(pitch)) {
                    let lines: Vec<_> = (0..cols.div_ceil(group)).map(|group| integers.line(row, group)).collect();
                    for (col, (out, &group)) in out.iter_mut().zip(&groups).enumerate() {
                        *out = lines[group].at(code(codes, bits, col).into());
                    }
                }
            }
        }
        Ok(())
    }

    fn integers(&self) -> IntegerCodes<'_> {
        match (&self.encoding, self.format.layout) {
            (Encoding::Integers(source), Layout::Integers { bits, group, .. }) => {
                IntegerCodes { source: &**source, bits, group }
            }
            _ => unreachable!("{} is not stored as integers", self.name),
        }
    }

    /// The group of each column of integer codes.
    fn groups_of_columns(&self) -> Result<Vec<usize>> {
        let IntegerCodes { source, group, .. } = self.integers();
        let cols = self.stack()[2];
        // compressed-tensors fills the index with -1 if it has not reordered the columns.
        let Some(index) = source.group_index().filter(|index| (0..cols).any(|col| index.integer(col) != -1)) else {
            return Ok((0..cols).map(|col| col / group).collect());
        };
        let checked =
            |col| usize::try_from(index.integer(col)).ok().filter(|&group_number| group_number < cols.div_ceil(group));
        let groups: Option<_> = (0..cols).map(checked).collect();
        groups.with_context(|| format!("{} names a group that has no scale; download the model again", index.name))
    }

    /// Takes the weight out of resident memory, until it is read again.
    pub fn release(&self) {
        self.tensors.iter().for_each(|tensor| tensor.bytes.release(0..tensor.bytes.len()));
    }
}
