//! Makes a run-time stack out of stored weights: one as it lies in the file, or one or two for each expert.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use vlft_kernels::format::affine::Coding;
use vlft_kernels::format::{code, fp4, nf4, row_bytes};

use crate::formats::{Encoding, copy_rows};
use crate::frozen::{Frozen, Values};
use crate::tensors::Bytes;
use crate::{Layout, LogicalWeight};

/// Rows that a task repacks: for a transposed source, a few cache lines of each of its rows.
const STRIP: usize = 64;

/// One matrix of a stored weight.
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

/// `parts` are matrices in the order of the result's rows, or stacks whose matrices alternate in it. `layout` holds
/// them all exactly.
pub(crate) fn frozen(parts: &[LogicalWeight], shape: [usize; 3], layout: Layout) -> Result<Frozen> {
    let [count, rows, cols] = parts[0].stack();
    let bands =
        (0..count).flat_map(|at| parts.iter().map(move |weight| Band { weight, rows: at * rows..(at + 1) * rows }));
    let stack = Stack { bands: bands.collect(), rows, cols };
    let is_plain = parts.iter().all(|part| matches!(part.encoding, Encoding::Plain) && part.format.layout == layout);
    let as_stored = |size: usize| match parts {
        [whole] => Ok(whole.tensors[0].bytes.aligned(size)),
        _ => stack.copied(cols * size, cols * size),
    };
    let values = match layout {
        Layout::F32 if is_plain => Values::F32(as_stored(4)?),
        Layout::Bf16 if is_plain => Values::Bf16(as_stored(2)?),
        Layout::F16 if is_plain => Values::F16(as_stored(2)?),
        Layout::F32 => Values::F32(stack.decoded(|value| value)?),
        Layout::Bf16 => Values::Bf16(stack.decoded(half::bf16::from_f32)?),
        Layout::F16 => Values::F16(stack.decoded(half::f16::from_f32)?),
        Layout::Fp8 { block } => Values::Fp8 { codes: as_stored(1)?, scales: stack.fp8_scales(block), block },
        Layout::Nf4 => stack.nf4()?,
        Layout::Integers { bits, group, coding, .. } => stack.integers(bits, group, coding)?,
        Layout::Nvfp4 => stack.nvfp4()?,
    };
    let frozen = Frozen { shape, transposed: false, values };
    if !matches!(frozen.stored_bytes(), Bytes::Mapped(..)) {
        parts.iter().for_each(LogicalWeight::release);
    }
    Ok(frozen)
}

impl Stack<'_> {
    /// `len` bytes for each band, which `fill` writes.
    fn by_band(&self, len: usize, fill: impl Fn(&Band, &mut [u8]) -> Result<()> + Sync) -> Result<Bytes> {
        Bytes::filled(self.bands.len() * len, |all| {
            all.par_chunks_mut(len.max(1)).zip(&self.bands).try_for_each(|(out, band)| {
                // The band's share of its tensor is read at the disk's speed, and is resident only meanwhile.
                let source = &band.weight.tensors[0].bytes;
                let count = band.weight.stack()[0];
                let index = band.rows.start / self.rows;
                let size = source.len() / count;
                source.populate(index * size..(index + 1) * size);
                fill(band, out)?;
                source.release(index * size..(index + 1) * size);
                Ok(())
            })
        })
    }

    /// Rows of `len` bytes, `pitch` apart.
    fn copied(&self, len: usize, pitch: usize) -> Result<Bytes> {
        self.by_band(self.rows * pitch, |band, out| {
            copy_rows(&band.weight.tensors[0], len, band.rows.clone(), out, pitch);
            Ok(())
        })
    }

    /// `narrow` loses nothing.
    fn decoded<T: bytemuck::Pod>(&self, narrow: fn(f32) -> T) -> Result<Bytes> {
        self.by_band(self.rows * self.cols * size_of::<T>(), |band, out| {
            let mut values = vec![0.0; self.rows * self.cols];
            band.weight.decode_rows(band.rows.clone(), &mut values)?;
            cast_slice_mut(out).iter_mut().zip(values).for_each(|(out, value)| *out = narrow(value));
            Ok(())
        })
    }

    fn fp8_scales(&self, block: [usize; 2]) -> Vec<f32> {
        let mut all = Vec::new();
        for band in &self.bands {
            let Encoding::Fp8(scales) = &band.weight.encoding else { unreachable!("the layout is every band's") };
            for row in band.rows.clone().step_by(block[0]) {
                all.extend((0..self.cols).step_by(block[1]).map(|col| scales.at(row, col)));
            }
        }
        all
    }

    /// bitsandbytes puts neighbours in a byte, the first in the high nibble.
    fn nf4(&self) -> Result<Values> {
        // Blocks run on through the matrices of one tensor.
        let is_one = self.bands.iter().all(|band| std::ptr::eq(band.weight, self.bands[0].weight));
        let whole = [Band { weight: self.bands[0].weight, rows: 0..self.bands.len() * self.rows }];
        let bands = if is_one { &whole[..] } else { &self.bands };
        let blocks = (bands[0].rows.len() * self.cols).div_ceil(nf4::BLOCK);
        let mut scales = vec![0.0; bands.len() * blocks];
        let codes = Bytes::filled(scales.len() * nf4::BLOCK_BYTES, |codes| {
            let outputs = codes.par_chunks_mut(blocks * nf4::BLOCK_BYTES).zip(scales.par_chunks_mut(blocks));
            outputs.zip(bands).try_for_each(|((codes, scales), band)| {
                let Encoding::Nf4(stored) = &band.weight.encoding else { unreachable!("the layout is every band's") };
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
        Ok(Values::Nf4 { codes, scales })
    }

    fn nvfp4(&self) -> Result<Values> {
        let mut scales = Vec::new();
        let mut factors = Vec::new();
        scales.reserve_exact(self.bands.len() * self.rows * self.cols / fp4::BLOCK);
        for band in &self.bands {
            let Encoding::Nvfp4(stored) = &band.weight.encoding else { unreachable!("the layout is every band's") };
            band.rows.clone().for_each(|row| scales.extend(stored.of_row(row)));
            factors.extend(band.rows.clone().map(|row| stored.factor(row)));
        }
        Ok(Values::Nvfp4 { codes: self.copied(self.cols / 2, row_bytes(4, self.cols))?, scales, factors })
    }

    /// A band with fewer bits is widened, and one with larger groups repeats its lines.
    fn integers(&self, bits: usize, group: usize, coding: Coding) -> Result<Values> {
        let pitch = row_bytes(bits, self.cols);
        let words = self.cols.div_ceil(group) * coding.words();
        let integers_of = |band: &Band| match (&band.weight.encoding, band.weight.format.layout) {
            (Encoding::Integers(integers), Layout::Integers { bits, group, .. }) => (integers.clone(), bits, group),
            _ => unreachable!("the layout is every band's"),
        };
        let codes = self.by_band(self.rows * pitch, |band, out| {
            let (integers, own_bits, _) = integers_of(band);
            out.par_chunks_mut(STRIP * pitch).enumerate().for_each(|(strip, out)| {
                let first = band.rows.start + strip * STRIP;
                integers.codes(first..first + out.len() / pitch, out, pitch);
                if own_bits < bits {
                    for row in out.chunks_exact_mut(pitch) {
                        (0..self.cols).rev().for_each(|col| row[col] = code(row, own_bits, col));
                    }
                }
            });
            Ok(())
        })?;
        let mut lines = vec![0; self.bands.len() * self.rows * words];
        lines.par_chunks_mut(self.rows * words).zip(&self.bands).for_each(|(out, band)| {
            let (integers, _, own_group) = integers_of(band);
            out.par_chunks_mut(words).zip(band.rows.clone()).with_min_len(STRIP).for_each(|(out, row)| {
                for (index, repeats) in out.chunks_mut(own_group / group * coding.words()).enumerate() {
                    let line = integers.line(row, index);
                    repeats.chunks_exact_mut(coding.words()).for_each(|words| coding.encode(line, words));
                }
            });
        });

        // Most files that give each column's group give the plain order, which needs no table.
        let mut groups = Vec::new();
        let mut is_shuffled = false;
        if self.bands.iter().any(|band| integers_of(band).0.group_index().is_some()) {
            for band in &self.bands {
                let own_group = integers_of(band).2;
                let own_groups = band.weight.groups_of_columns()?;
                is_shuffled |=
                    own_groups.chunks(own_group).zip(0..).any(|(run, at)| run.iter().any(|&group| group != at));
                for index in own_groups {
                    groups.push(u16::try_from(index * (own_group / group))?);
                }
            }
        }
        Ok(Values::Integers { bits, codes, group, coding, lines, shuffle: is_shuffled.then_some((groups, self.rows)) })
    }
}
