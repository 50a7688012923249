//! Computes the new weights, a band of rows at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, Range};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use vlft_kernels::format::nf4;
use vlft_kernels::{Cpu, Dtype, Elements, Grouping, Matrix};

use super::placement::{Order, Patch};
use super::plan::{Job, Rewrite};
use crate::Factors;
use crate::adapter::stored::Lora;
use crate::export::transposed;
use crate::tensors::file::TensorWriter;

/// The values in a band, unless its format or orientation needs more.
const BAND_VALUES: usize = 1 << 20;
/// The values of the bands that are in hand at once, on any number of cores. Each takes up to 20 bytes meanwhile.
const BATCH_VALUES: usize = 1 << 25;
/// The largest f16. No model's weight is near it.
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
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { update: self.update + other.update, kept: self.kept + other.kept, error: self.error + other.error }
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

/// Keeps the factors of the updates that the current batch needs.
pub(super) struct Rewriter<'a> {
    adapter: &'a Lora,
    factors: BTreeMap<usize, Factors>,
}

impl<'a> Rewriter<'a> {
    pub(super) fn new(adapter: &'a Lora) -> Self {
        Self { adapter, factors: BTreeMap::new() }
    }

    /// Also returns the number of bytes written.
    pub(super) fn write(&mut self, batch: &[Band], writer: &TensorWriter) -> Result<(Tally, usize)> {
        let needed: BTreeMap<_, _> =
            batch.iter().flat_map(Band::patches).map(|patch| (patch.update, patch.order)).collect();
        self.factors.retain(|update, _| needed.contains_key(update));
        let present: BTreeSet<_> = self.factors.keys().copied().collect();
        for (&update, &order) in needed.iter().filter(|(update, _)| !present.contains(update)) {
            self.factors.insert(update, self.load(update, order)?);
        }
        let results: Vec<_> = batch.par_iter().map(|band| self.write_band(band, writer)).collect::<Result<_>>()?;
        batch.chunk_by(|a, b| std::ptr::eq(a.job, b.job)).for_each(|bands| bands[0].job.weight.release());
        Ok(results.into_iter().fold(Default::default(), |sum, (tally, bytes)| (sum.0 + tally, sum.1 + bytes)))
    }

    /// With the scale in them, `a` for the weight's columns and `b` for its rows.
    fn load(&self, update: usize, order: Order) -> Result<Factors> {
        let update = &self.adapter.updates()[update];
        let Factors { a, mut b } = self.adapter.factors(update)?;
        b.iter_mut().for_each(|value| *value *= update.scale as f32);
        let channels = update.target.input_shape[0];
        Ok(match order {
            Order::Same => Factors { a, b },
            Order::InputsFirst => Factors { a: b, b: a },
            Order::ChannelsLast => Factors { a: transposed(&a, channels, update.target.inputs() / channels), b },
        })
    }

    fn write_band(&self, band: &Band, writer: &TensorWriter) -> Result<(Tally, usize)> {
        let weight = band.job.weight;
        let Rewrite { encoding, parts, .. } = band.rewrite;
        let [matrices, mut rows, mut cols] = weight.stack();
        let mut start = band.start(self.adapter)?;
        let mut update = self.update(band);
        if weight.is_transposed {
            start = transposed(&start, rows, cols);
            update = update.map(|update| transposed(&update, rows, cols));
            (rows, cols) = (cols, rows);
        }
        ensure!(
            update.iter().flatten().all(|value| value.abs() <= LARGEST_UPDATE),
            "the update of {} is beyond {LARGEST_UPDATE}, and would make the model give NaN or infinity; check the \
             adapter's scale",
            weight.name
        );
        let sum = |update: &Vec<f32>| start.iter().zip(update).map(|(start, update)| start + update).collect();
        let mut values: Vec<_> = update.as_ref().map_or_else(|| start.clone(), sum);
        let was_finite = is_finite(&values);
        let bytes = encoding.encode(&mut values, cols);
        // A clipping bound may be infinite, but no matrix.
        ensure!(
            weight.shape.len() < 2 || (was_finite && is_finite(&values)),
            "{} would hold NaN or infinity in {}; check the model's files and the adapter's scale",
            weight.name,
            encoding.name()
        );
        // The parts that the band lies in: how many matrices they hold and how high, and its place there.
        let (parts, [matrices, rows], [matrix, row]) = match band.rewrite.expert_rows {
            None => (&parts[..], [matrices, rows], [band.matrix, band.rows.start]),
            Some(height) => {
                let row = band.matrix * rows + band.rows.start;
                (&parts[row / height * bytes.len()..], [1, height], [0, row % height])
            }
        };
        for (index, (part, bytes)) in parts.iter().zip(&bytes).enumerate() {
            // The second part of FP8 has a row for each block of rows. Any other part has one for each row.
            let step = if index == 1 { encoding.row_step() } else { 1 };
            let size = part.bytes() / matrices;
            writer.write(&part.name, matrix * size + row / step * (size / rows.div_ceil(step)), bytes)?;
        }
        let tally = update.map(|update| tally(&start, &update, &values)).unwrap_or_default();
        Ok((tally, bytes.iter().map(Vec::len).sum()))
    }

    /// None, if the adapter leaves the band alone.
    fn update(&self, band: &Band) -> Option<Vec<f32>> {
        let [_, all_rows, cols] = band.job.weight.stack();
        let mut sum = None;
        for patch in band.patches() {
            let Factors { a, b } = &self.factors[&patch.update];
            let update = &self.adapter.updates()[patch.update];
            let (width, patch_rows) = match patch.order {
                Order::InputsFirst => (all_rows, 0..all_rows),
                _ => (update.target.outputs, patch.outputs.clone()),
            };
            let rows = band.rows.start.max(patch.first_row)..band.rows.end.min(patch.first_row + patch_rows.len());
            if rows.is_empty() {
                continue;
            }
            let ranks = patch.matrix * update.rank..(patch.matrix + 1) * update.rank;
            let first = patch_rows.start + rows.start - patch.first_row;
            let cpu = Cpu::fastest();
            let mut left = vec![0.0; rows.len() * update.rank];
            cpu.unpack(
                Matrix::dense(b, width).slice_rows(ranks.clone()).slice_cols(first..first + rows.len()).t(),
                &mut left,
            );
            let sum = sum.get_or_insert_with(|| vec![0.0; band.rows.len() * cols]);
            let out = &mut sum[(rows.start - band.rows.start) * cols..][..rows.len() * cols];
            cpu.matmul(&left, &[Matrix::dense(a, cols).slice_rows(ranks)], Grouping::default(), Dtype::F32, out);
        }
        sum
    }
}

impl Band<'_> {
    fn patches(&self) -> &[Patch] {
        self.job.changes.patches.get(&self.matrix).map_or(&[], Vec::as_slice)
    }

    /// The values that the update is added to.
    fn start(&self, adapter: &Lora) -> Result<Vec<f32>> {
        let weight = self.job.weight;
        let [matrices, rows, cols] = self.job.weight.stack();
        let band_rows = self.matrix * rows + self.rows.start..self.matrix * rows + self.rows.end;
        let first = band_rows.start * cols;
        let len = band_rows.len() * cols;
        if let Some(key) = &self.job.changes.replacement {
            return adapter.file.some_values(key, first..first + len);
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

fn tally(start: &[f32], update: &[f32], end: &[f32]) -> Tally {
    let terms = start.iter().zip(update).zip(end).map(|((&start, &update), &end)| {
        let update = f64::from(update);
        let change = f64::from(end - start);
        Tally { update: update * update, kept: change * update, error: (change - update) * (change - update) }
    });
    terms.fold(Tally::default(), Add::add)
}
