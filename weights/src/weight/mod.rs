//! One weight, and the stored tensors that make it up.

pub(crate) mod assemble;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vlft_kernels::format::{code, fp4, fp8, nf4, row_bytes};

use crate::formats::Encoding;
use crate::{Format, Frozen, Layout, StoredTensor};

/// It is cheap to clone, and reads no values until it is asked for some.
#[derive(Clone)]
pub struct LogicalWeight {
    /// What the files would call it if it were not quantized: `q_proj.weight` for `q_proj.qweight`.
    pub name: String,
    /// The shape that it would then have in transformers' files. A convolution's channels come before its kernel.
    pub shape: Vec<usize>,
    pub format: Format,
    /// The values or codes come first.
    pub tensors: Arc<[StoredTensor]>,
    pub(crate) encoding: Encoding,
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
        stack(&self.shape)
    }

    /// All of it, in its run-time layout.
    pub fn frozen(&self) -> Result<Frozen> {
        assemble::frozen(std::slice::from_ref(self), self.stack(), self.format.layout)
    }

    /// Writes the exact values of `rows`, which count on through the matrices of [`LogicalWeight::stack`].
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
            Encoding::Plain => stored.read_reals(first, out),
            Encoding::ChannelsLast => {
                let channels = self.shape[1];
                let kernel = cols / self.shape[1];
                for (row, out) in each_row(out) {
                    for (col, out) in out.iter_mut().enumerate() {
                        *out = stored.real(row * cols + col % kernel * channels + col / kernel);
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
                let Layout::Integers { bits, group, .. } = self.format.layout else { unreachable!("it has codes") };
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

    /// The group of each column of integer codes.
    pub(crate) fn groups_of_columns(&self) -> Result<Vec<usize>> {
        let (Encoding::Integers(integers), Layout::Integers { group, .. }) = (&self.encoding, self.format.layout)
        else {
            unreachable!("only integers are in groups")
        };
        let cols = self.stack()[2];
        // compressed-tensors fills the tensor with -1 where it has not reordered.
        let Some(index) = integers.group_index().filter(|index| (0..cols).any(|col| index.integer(col) != -1)) else {
            return Ok((0..cols).map(|col| col / group).collect());
        };
        let checked =
            |col| usize::try_from(index.integer(col)).ok().filter(|&group_number| group_number < cols.div_ceil(group));
        let groups: Option<_> = (0..cols).map(checked).collect();
        groups.with_context(|| format!("{} names a group that has no scale; download the model again", index.name))
    }

    /// Takes what has been read of the shards out of resident memory, until it is touched again.
    pub fn release(&self) {
        self.tensors.iter().for_each(|tensor| tensor.bytes.release(0..tensor.bytes.len()));
    }
}

pub(crate) fn stack(shape: &[usize]) -> [usize; 3] {
    match *shape {
        [count, rows, cols] => [count, rows, cols],
        [rows, _, ..] => [1, rows, shape[1..].iter().product()],
        _ => [1, 1, shape.iter().product()],
    }
}
