//! Assembles a [`Frozen`] stack from stored weights: from a single one, or from one or two for each expert.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use vlft_kernels::format::affine::Coding;
use vlft_kernels::format::{code, fp4, nf4, row_bytes};

use super::{Encoding, LogicalWeight, copy_rows};
use crate::Layout;
use crate::frozen::{ColumnGroups, Frozen, Values};
use crate::tensors::Bytes;

/// The rows that one task repacks. Where the source is transposed, that is a few cache lines of each stored row.
const STRIP: usize = 64;

/// One matrix of a stored weight, which becomes a band of consecutive rows in the stack.
struct Band<'a> {
    weight: &'a LogicalWeight,
    rows: Range<usize>,
}

/// The bands of a stack, in order. All have one shape.
struct Stack<'a> {
    bands: Vec<Band<'a>>,
    rows: usize,
    cols: usize,
}

/// `parts` are either single matrices, in the order of the result's rows, or stacks (gate and up) whose matrices
/// alternate in the result. `layout` must hold all their values exactly.
pub(crate) fn assemble(parts: &[LogicalWeight], shape: [usize; 3], layout: Layout) -> Result<Frozen> {
    let [count, rows, cols] = parts[0].stack();
    let band = |weight, at: usize| Band { weight, rows: at * rows..(at + 1) * rows };
    let bands = match shape[0] {
        // A convolution's three dimensions look like a stack's, but its parts follow one another whole.
        1 => parts.iter().flat_map(|weight| (0..count).map(move |at| band(weight, at))).collect(),
        _ => (0..count).flat_map(|at| parts.iter().map(move |weight| band(weight, at))).collect(),
    };
    let stack = Stack { bands, rows, cols };
    let is_plain = parts.iter().all(|part| matches!(part.encoding, Encoding::Plain) && part.format.layout == layout);
    let as_stored = |size: usize| match parts {
        [whole] => Ok(whole.tensors[0].bytes.aligned(size)),
        _ => stack.copied(cols * size, cols * size),
    };
    let (bytes, values) = match layout {
        Layout::F32 if is_plain => (as_stored(4)?, Values::F32),
        Layout::Bf16 if is_plain => (as_stored(2)?, Values::Bf16),
        Layout::F16 if is_plain => (as_stored(2)?, Values::F16),
        Layout::F32 => (stack.decoded(|value| value)?, Values::F32),
        Layout::Bf16 => (stack.decoded(half::bf16::from_f32)?, Values::Bf16),
        Layout::F16 => (stack.decoded(half::f16::from_f32)?, Values::F16),
        Layout::Fp8 { block } => (as_stored(1)?, Values::Fp8 { scales: stack.fp8_scales(block), block }),
        Layout::Nf4 => stack.nf4()?,
        Layout::Integers { bits, group, coding, .. } => {
            (stack.integer_codes(bits)?, stack.integer_scales(bits, group, coding)?)
        }
        Layout::Nvfp4 => (stack.copied(cols / 2, row_bytes(4, cols))?, stack.nvfp4_scales()),
    };
    if matches!(bytes, Bytes::Owned(..)) {
        parts.iter().for_each(LogicalWeight::release);
    }
    Ok(Frozen { shape, transposed: false, bytes, values })
}

impl Stack<'_> {
    /// `len` bytes for each band, which `fill` writes.
    fn by_band(&self, len: usize, fill: impl Fn(&Band, &mut [u8]) -> Result<()> + Sync) -> Result<Bytes> {
        Bytes::filled(self.bands.len() * len, |all| {
            all.par_chunks_mut(len.max(1)).zip(&self.bands).try_for_each(|(out, band)| {
                // The band's part of the tensor is read ahead in one go, and released once it is repacked.
                let source = &band.weight.tensors[0].bytes;
                let index = band.rows.start / self.rows;
                let size = source.len() / band.weight.stack()[0];
                source.populate(index * size..(index + 1) * size);
                fill(band, out)?;
                source.release(index * size..(index + 1) * size);
                Ok(())
            })
        })
    }

    /// Copies stored rows of `len` bytes into rows of `pitch` bytes.
    fn copied(&self, len: usize, pitch: usize) -> Result<Bytes> {
        self.by_band(self.rows * pitch, |band, out| {
            copy_rows(&band.weight.tensors[0], len, band.rows.clone(), out, pitch);
            Ok(())
        })
    }

    /// Decodes to floats. `narrow` must be exact for these values.
    fn decoded<T: bytemuck::Pod>(&self, narrow: fn(f32) -> T) -> Result<Bytes> {
        self.by_band(self.rows * self.cols * size_of::<T>(), |band, out| {
            let mut values = vec![0.0; self.rows * self.cols];
            band.weight.decode_rows(band.rows.clone(), &mut values)?;
            cast_slice_mut(out).iter_mut().zip(values).for_each(|(out, value)| *out = narrow(value));
            Ok(())
        })
    }

    fn fp8_scales(&self, block: [usize; 2]) -> Vec<f32> {
        let mut block_scales = Vec::new();
        for band in &self.bands {
            let Encoding::Fp8(scales) = &band.weight.encoding else { unreachable!("all bands share the layout") };
            for row in band.rows.clone().step_by(block[0]) {
                block_scales.extend((0..self.cols).step_by(block[1]).map(|col| scales.at(row, col)));
            }
        }
        block_scales
    }

    /// bitsandbytes packs neighbouring codes into a byte, the first in the high nibble. The kernels want the first half
    /// of a block in the low nibbles, and the second half in the high ones.
    fn nf4(&self) -> Result<(Bytes, Values)> {
        // A block may span two matrices of one tensor, so such a tensor is repacked as a single band.
        let is_one_tensor = self.bands.iter().all(|band| std::ptr::eq(band.weight, self.bands[0].weight));
        let whole = [Band { weight: self.bands[0].weight, rows: 0..self.bands.len() * self.rows }];
        let bands = if is_one_tensor { &whole[..] } else { &self.bands };
        let blocks = (bands[0].rows.len() * self.cols).div_ceil(nf4::BLOCK);
        let mut scales = vec![0.0; bands.len() * blocks];
        let codes = Bytes::filled(scales.len() * nf4::BLOCK_BYTES, |codes| {
            let outputs = codes.par_chunks_mut(blocks * nf4::BLOCK_BYTES).zip(scales.par_chunks_mut(blocks));
            outputs.zip(bands).try_for_each(|((codes, scales), band)| {
                let Encoding::Nf4(stored) = &band.weight.encoding else { unreachable!("all bands share the layout") };
                stored.check_levels()?;
                let first = band.rows.start * self.cols;
                let sources = band.weight.tensors[0].bytes()[first / 2..].par_chunks(nf4::BLOCK_BYTES);
                let blocks = codes.par_chunks_mut(nf4::BLOCK_BYTES).zip(scales).zip(sources).enumerate();
                blocks.with_min_len(1 << 10).for_each(|(block, ((codes, scale), source))| {
                    let mut padded = [0; nf4::BLOCK_BYTES];
                    padded[..source.len()].copy_from_slice(source);
                    let (low, high) = padded.split_at(nf4::BLOCK_BYTES / 2);
                    for ((pair, low), high) in codes.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
                        *pair = [low >> 4 | high & 0xf0, low & 15 | high << 4];
                    }
                    *scale = stored.at(first + block * nf4::BLOCK);
                });
                Ok(())
            })
        })?;
        Ok((codes, Values::Nf4 { scales }))
    }

    fn nvfp4_scales(&self) -> Values {
        let mut scales = Vec::with_capacity(self.bands.len() * self.rows * self.cols / fp4::BLOCK);
        let mut factors = Vec::new();
        for band in &self.bands {
            let Encoding::Nvfp4(stored) = &band.weight.encoding else { unreachable!("all bands share the layout") };
            band.rows.clone().for_each(|row| scales.extend(stored.of_row(row)));
            factors.extend(band.rows.clone().map(|row| stored.factor(row)));
        }
        Values::Nvfp4 { scales, factors }
    }

    /// The codes of a 4-bit band in an 8-bit stack are widened in place.
    fn integer_codes(&self, bits: usize) -> Result<Bytes> {
        let pitch = row_bytes(bits, self.cols);
        self.by_band(self.rows * pitch, |band, out| {
            let stored = band.weight.integers();
            out.par_chunks_mut(STRIP * pitch).enumerate().for_each(|(strip, out)| {
                let first = band.rows.start + strip * STRIP;
                stored.source.codes(first..first + out.len() / pitch, out, pitch);
                if stored.bits < bits {
                    for row in out.chunks_exact_mut(pitch) {
                        (0..self.cols).rev().for_each(|col| row[col] = code(row, stored.bits, col));
                    }
                }
            });
            Ok(())
        })
    }

    /// A band whose groups are larger than the stack's repeats each group's scale and offset.
    fn integer_scales(&self, bits: usize, group: usize, coding: Coding) -> Result<Values> {
        let row_words = self.cols.div_ceil(group) * coding.words();
        let mut lines = vec![0; self.bands.len() * self.rows * row_words];
        lines.par_chunks_mut(self.rows * row_words).zip(&self.bands).for_each(|(out, band)| {
            let stored = band.weight.integers();
            out.par_chunks_mut(row_words).zip(band.rows.clone()).with_min_len(STRIP).for_each(|(out, row)| {
                for (index, repeats) in out.chunks_mut(stored.group / group * coding.words()).enumerate() {
                    let line = stored.source.line(row, index);
                    repeats.chunks_exact_mut(coding.words()).for_each(|words| coding.encode(line, words));
                }
            });
        });

        // Most files that list each column's group list them in plain order, and the kernels then need no table.
        let mut groups = Vec::new();
        let mut is_shuffled = false;
        if self.bands.iter().any(|band| band.weight.integers().source.group_index().is_some()) {
            for band in &self.bands {
                let stored_group = band.weight.integers().group;
                for (col, index) in band.weight.groups_of_columns()?.into_iter().enumerate() {
                    is_shuffled |= index != col / stored_group;
                    groups.push(u16::try_from(index * (stored_group / group))?);
                }
            }
        }
        let shuffle = is_shuffled.then_some(ColumnGroups { groups, band_rows: self.rows });
        Ok(Values::Integers { bits, group, coding, lines, shuffle })
    }
}
