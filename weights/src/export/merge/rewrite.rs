//! Computes the new weights, a band of rows at a time.

use std::collections::BTreeMap;
use std::ops::{Add, Range};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use vlft_kernels::format::nf4;
use vlft_kernels::{Cpu, Dtype, Elements, Grouping, Matrix};

use super::placement::{AxisOrder, Patch};
use super::plan::{Job, Rewrite};
use crate::Factors;
use crate::adapter::stored::Lora;
use crate::frozen::transposed;
use crate::tensors::TensorWriter;

/// The number of values in a band, unless FP8's blocks or a transposed stack need more.
const BAND_VALUES: usize = 1 << 20;
/// The number of values in a batch of bands, which are computed in parallel. Each value takes up to 20 bytes meanwhile.
const BATCH_VALUES: usize = 1 << 25;
/// The largest f16. No model has a weight near it, so a larger update means a wrong scale.
const LARGEST_UPDATE: f32 = 65504.0;

/// Rows of one matrix of a weight, as [outputs, inputs].
pub(super) struct Band<'a> {
    job: &'a Job<'a>,
    rewrite: &'a Rewrite,
    matrix: usize,
    rows: Range<usize>,
}

/// Sums over the adapted values, of the update `d` and of the change `c` that is left after rounding.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// `Σ d²`
    pub(super) update: f64,
    /// `Σ c d`
    pub(super) kept: f64,
    /// `Σ (c - d)²`
    pub(super) error: f64,
    /// Written, adapted or not.
    pub(super) bytes: usize,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let Self { update, kept, error, bytes } = other;
        Self {
            update: self.update + update,
            kept: self.kept + kept,
            error: self.error + error,
            bytes: self.bytes + bytes,
        }
    }
}

/// The bands of all rewritten weights, in batches that fit in memory.
pub(super) fn batches<'a>(jobs: &'a [Job]) -> Vec<Vec<Band<'a>>> {
    let mut batches = Vec::<Vec<_>>::new();
    let mut values = 0;
    for (job, rewrite) in jobs.iter().filter_map(|job| Some((job, job.rewrite.as_ref()?))) {
        let [matrices, rows, cols] = job.weight.stack();
        let step = (BAND_VALUES / cols).max(1).next_multiple_of(rewrite.encoding.row_step());
        let step = if job.weight.is_transposed { rows } else { step };
        let height = rewrite.expert_rows.unwrap_or(rows);
        let cut =
            move |top: usize| (top..top + height).step_by(step).map(move |row| row..(row + step).min(top + height));
        let of_matrix = |matrix| (0..rows).step_by(height).flat_map(cut).map(move |rows| (matrix, rows));
        for (matrix, rows) in (0..matrices).flat_map(of_matrix) {
            let band = Band { job, rewrite, matrix, rows };
            values += band.rows.len() * cols;
            match batches.last_mut().filter(|_| values <= BATCH_VALUES) {
                Some(batch) => batch.push(band),
                None => {
                    values = band.rows.len() * cols;
                    batches.push(vec![band]);
                }
            }
        }
    }
    batches
}

/// Writes batches, and keeps in memory only the factors that the current batch needs.
pub(super) struct Rewriter<'a> {
    adapter: &'a Lora,
    factors: BTreeMap<usize, Factors>,
}

impl<'a> Rewriter<'a> {
    pub(super) fn new(adapter: &'a Lora) -> Self {
        Self { adapter, factors: BTreeMap::new() }
    }

    pub(super) fn write(&mut self, batch: &[Band], writer: &TensorWriter) -> Result<Tally> {
        let needed: BTreeMap<_, _> =
            batch.iter().flat_map(Band::patches).map(|patch| (patch.update, patch.order)).collect();
        self.factors.retain(|update, _| needed.contains_key(update));
        for (update, order) in needed {
            if !self.factors.contains_key(&update) {
                self.factors.insert(update, self.load(update, order)?);
            }
        }
        let tallies: Vec<_> = batch.par_iter().map(|band| self.write_band(band, writer)).collect::<Result<_>>()?;
        batch.chunk_by(|a, b| std::ptr::eq(a.job, b.job)).for_each(|bands| bands[0].job.weight.release());
        Ok(tallies.into_iter().fold(Tally::default(), Add::add))
    }

    /// An update's factors with the scale multiplied in, arranged so that `a` spans the weight's columns and `b` its
    /// rows.
    fn load(&self, update: usize, order: AxisOrder) -> Result<Factors> {
        let update = &self.adapter.updates()[update];
        let Factors { a, mut b } = self.adapter.factors(update)?;
        b.iter_mut().for_each(|value| *value *= update.scale as f32);
        let channels = update.target.input_shape[0];
        Ok(match order {
            AxisOrder::Same => Factors { a, b },
            AxisOrder::InputsFirst => Factors { a: b, b: a },
            AxisOrder::ChannelsLast => Factors { a: transposed(&a, channels, update.target.inputs() / channels), b },
        })
    }

    fn write_band(&self, band: &Band, writer: &TensorWriter) -> Result<Tally> {
        let weight = band.job.weight;
        let Rewrite { encoding, parts, .. } = band.rewrite;
        let [matrices, mut rows, mut cols] = weight.stack();
        let mut base = band.base_values(self.adapter)?;
        let mut update = self.update(band);
        if weight.is_transposed {
            base = transposed(&base, rows, cols);
            update = update.map(|update| transposed(&update, rows, cols));
            std::mem::swap(&mut rows, &mut cols);
        }
        ensure!(
            update.iter().flatten().all(|value| value.abs() <= LARGEST_UPDATE),
            "the update of {} is beyond {LARGEST_UPDATE}, and would make the model give NaN or infinity; check the \
             adapter's scale",
            weight.name
        );
        let sum = |update: &Vec<f32>| base.iter().zip(update).map(|(base, update)| base + update).collect();
        let mut values: Vec<_> = update.as_ref().map_or_else(|| base.clone(), sum);
        let was_finite = is_finite(&values);
        let bytes = encoding.encode(&mut values, cols);
        // A scalar or a vector, such as a clipping bound, may be infinite. A matrix may not.
        ensure!(
            weight.shape.len() < 2 || (was_finite && is_finite(&values)),
            "{} would hold NaN or infinity in {}; check the model's files and the adapter's scale",
            weight.name,
            encoding.name()
        );
        // The tensors that the band goes to, their [matrices, rows], and the [matrix, row] at which it starts in them.
        let (parts, [matrices, rows], [matrix, row]) = match band.rewrite.expert_rows {
            None => (&parts[..], [matrices, rows], [band.matrix, band.rows.start]),
            Some(height) => {
                let row = band.matrix * rows + band.rows.start;
                (&parts[row / height * bytes.len()..], [1, height], [0, row % height])
            }
        };
        for (index, (part, bytes)) in parts.iter().zip(&bytes).enumerate() {
            // FP8's scales, its second tensor, have a row for each block of rows. Every other tensor has one for each
            // row.
            let step = if index == 1 { encoding.row_step() } else { 1 };
            let size = part.bytes() / matrices;
            writer.write(&part.name, matrix * size + row / step * (size / rows.div_ceil(step)), bytes)?;
        }
        let tally = update.map(|update| tally(&base, &update, &values)).unwrap_or_default();
        Ok(Tally { bytes: bytes.iter().map(Vec::len).sum(), ..tally })
    }

    /// The band's rows of `scale · B A`. None if the adapter does not change the band.
    fn update(&self, band: &Band) -> Option<Vec<f32>> {
        let [_, all_rows, cols] = band.job.weight.stack();
        let mut sum = None;
        for patch in band.patches() {
            let Factors { a, b } = &self.factors[&patch.update];
            let update = &self.adapter.updates()[patch.update];
            let (width, patch_rows) = match patch.order {
                AxisOrder::InputsFirst => (all_rows, 0..all_rows),
                _ => (update.target.outputs, patch.outputs.clone()),
            };
            let rows = band.rows.start.max(patch.first_row)..band.rows.end.min(patch.first_row + patch_rows.len());
            if rows.is_empty() {
                continue;
            }
            let ranks = patch.matrix * update.rank..(patch.matrix + 1) * update.rank;
            let first = patch_rows.start + rows.start - patch.first_row;
            let cpu = Cpu::fastest();
            let b_transposed = Matrix::dense(b, width).slice_rows(ranks.clone()).slice_cols(first..first + rows.len());
            let mut b_rows = vec![0.0; rows.len() * update.rank];
            cpu.unpack(b_transposed.t(), &mut b_rows);
            let sum = sum.get_or_insert_with(|| vec![0.0; band.rows.len() * cols]);
            let out = &mut sum[(rows.start - band.rows.start) * cols..][..rows.len() * cols];
            cpu.matmul(&b_rows, &[Matrix::dense(a, cols).slice_rows(ranks)], Grouping::default(), Dtype::F32, out);
        }
        sum
    }
}

impl Band<'_> {
    fn patches(&self) -> &[Patch] {
        self.job.changes.patches.get(&self.matrix).map_or(&[], Vec::as_slice)
    }

    /// The values that the update is added to.
    fn base_values(&self, adapter: &Lora) -> Result<Vec<f32>> {
        let weight = self.job.weight;
        let [matrices, rows, cols] = weight.stack();
        let band_rows = self.matrix * rows + self.rows.start..self.matrix * rows + self.rows.end;
        let first = band_rows.start * cols;
        let len = band_rows.len() * cols;
        if let Some(key) = &self.job.changes.replacement {
            return adapter.file.values_in(key, first..first + len);
        }
        if !self.rewrite.through_nf4 {
            return weight.rows(band_rows);
        }
        // NF4's blocks run across the ends of rows and of matrices, so the band's first and last may reach beyond it.
        let blocks =
            first / nf4::BLOCK * nf4::BLOCK..(first + len).next_multiple_of(nf4::BLOCK).min(matrices * rows * cols);
        let mut values = weight.rows(blocks.start / cols..blocks.end.div_ceil(cols))?;
        round_to_nf4(&mut values[blocks.start % cols..][..blocks.len()]);
        values.drain(..first - blocks.start / cols * cols);
        values.truncate(len);
        Ok(values)
    }
}

fn round_to_nf4(values: &mut [f32]) {
    let cpu = Cpu::fastest();
    let mut scales = vec![0.0; values.len().div_ceil(nf4::BLOCK)];
    let mut codes = vec![0; scales.len() * nf4::BLOCK_BYTES];
    cpu.quantize_nf4(values, &mut codes, &mut scales);
    cpu.unpack(Matrix::new(Elements::Nf4 { codes: &codes, scales: &scales }, 1, values.len()), values);
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

fn tally(base: &[f32], update: &[f32], merged: &[f32]) -> Tally {
    let terms = base.iter().zip(update).zip(merged).map(|((&base, &update), &merged)| {
        let update = f64::from(update);
        let change = f64::from(merged - base);
        Tally { update: update * update, kept: change * update, error: (change - update) * (change - update), bytes: 0 }
    });
    terms.fold(Tally::default(), Add::add)
}
