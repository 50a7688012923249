//! Picking, joining, splitting and placing rows.

use std::collections::hash_map::Entry;

use anyhow::Result;

use crate::backend::Accumulator;
use crate::{RowIndex, Tape, Var};

impl Tape {
    pub fn select_rows(&self, x: &Var, index: &RowIndex) -> Result<Var> {
        let rows = index.device.clone();
        let y = self.engine().output_as(&x.value, (index.host.len(), x.width()))?;
        self.backend().gather_rows(&x.value, &rows, &y)?;
        let row_keys = x.keys_of(self.engine(), index.host.iter().map(|&row| row as usize))?;
        Ok(Var { row_keys, ..self.record_unary(y, x, move |backend, dy, dx| backend.scatter_rows(dy, &rows, dx)) })
    }

    /// Cuts `x` into consecutive matrices with these numbers of rows.
    pub fn split_rows(&self, x: &Var, counts: &[usize]) -> Result<Vec<Var>> {
        if counts.len() == 1 {
            return Ok(vec![x.clone()]);
        }
        let mut rows = 0..x.rows();
        counts
            .iter()
            .map(|&count| self.select_rows(x, &RowIndex::new(self.engine(), rows.by_ref().take(count))?))
            .collect()
    }

    /// Joins every `count` consecutive rows into one, without a copy.
    pub fn join_rows(&self, x: &Var, count: usize) -> Result<Var> {
        let row_keys = x.keys_of(self.engine(), (0..x.rows()).step_by(count))?;
        Ok(Var { row_keys, ..x.reshaped(x.width() * count)? })
    }

    /// `scale` times the sum of every `count` consecutive rows.
    pub fn pool_rows(&self, x: &Var, count: usize, scale: f32) -> Result<Var> {
        let indices = (0..count).map(|first| Ok(self.every_nth_row(first, count, x.rows())?.device));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        let sums = self.engine().output_as(&x.value, (x.rows() / count, x.width()))?;
        indices.iter().try_for_each(|index| self.backend().gather_rows(&x.value, index, &sums))?;
        let y = self.engine().output_like(&sums)?;
        self.backend().add_scaled(&sums, scale, &y)?;
        let y = self.record_unary(y, x, move |backend, dy, dx| {
            let scaled = backend.output(dy.shape().clone(), dy.dtype)?;
            backend.add_scaled(dy, scale, &scaled)?;
            indices.iter().try_for_each(|index| backend.scatter_rows(&scaled, index, dx))
        });
        Ok(Var { row_keys: x.keys_of(self.engine(), (0..x.rows()).step_by(count))?, ..y })
    }

    /// Cuts every row into pieces of `piece` columns. Piece `i` goes to matrix `i % N`.
    pub fn split<const N: usize>(&self, x: &Var, piece: usize) -> Result<[Var; N]> {
        let parts = self.split_into(x, piece, N)?;
        Ok(std::array::from_fn(|part| parts[part].clone()))
    }

    /// [`Tape::split`] into `count` matrices.
    pub fn split_into(&self, x: &Var, piece: usize, count: usize) -> Result<Vec<Var>> {
        let pieces = x.reshaped(piece)?;
        let part = |first| {
            let part = self.select_rows(&pieces, &self.every_nth_row(first, count, pieces.rows())?)?;
            Ok(Var { row_keys: x.row_keys.clone(), ..part.reshaped(x.width() / count)? })
        };
        (0..count).map(part).collect()
    }

    /// Concatenates matrices of one shape along their columns.
    pub fn concat_columns<const N: usize>(&self, parts: [&Var; N]) -> Result<Var> {
        let rows = parts[0].rows();
        let width = parts[0].width();
        let mut d_parts = Vec::new();
        let y = self.engine().output_as(&parts[0].value, (N * rows, width))?;
        for (number, part) in parts.iter().enumerate() {
            let index = self.every_nth_row(number, N, N * rows)?.device;
            self.backend().scatter_rows(&part.value, &index, &y)?;
            d_parts.extend(part.gradient.clone().map(|gradient| (index, gradient)));
        }
        Ok(self.record(y.reshape((rows, N * width))?, parts[0], !d_parts.is_empty(), move |engine, dy| {
            let dy = dy.reshape((N * rows, width))?;
            d_parts.iter().try_for_each(|(index, dx)| engine.backend.gather_rows(&dy, index, &dx.sum(engine)?))
        }))
    }

    /// The rows `(first..end).step_by(step)`. Every layer asks for the same index, so the tape uploads it once.
    fn every_nth_row(&self, first: usize, step: usize, end: usize) -> Result<RowIndex> {
        Ok(match self.strided_rows.borrow_mut().entry([first, step, end]) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(RowIndex::new(self.engine(), (first..end).step_by(step))?).clone(),
        })
    }

    /// `x`, with each of the `parts` added to the rows from its start on.
    pub fn add_rows(&self, x: &Var, starts: &[usize], parts: &[Var]) -> Result<Var> {
        if parts.is_empty() {
            return Ok(x.clone());
        }
        let y = self.backend().copy(&x.value)?;
        let dx = x.gradient.clone();
        let mut d_parts = Vec::new();
        for (&first, part) in starts.iter().zip(parts) {
            self.backend().add_scaled(&part.value, 1.0, &Accumulator::onto(y.rows(first, part.rows())?))?;
            d_parts.extend(part.gradient.clone().map(|gradient| (first, part.rows(), gradient)));
        }
        Ok(self.record(y, x, dx.is_some() || !d_parts.is_empty(), move |engine, dy| {
            for (first, rows, gradient) in d_parts {
                engine.backend.add_scaled(&dy.rows(first, rows)?, 1.0, &gradient.sum(engine)?)?;
            }
            dx.map_or(Ok(()), |dx| dx.add(engine, dy))
        }))
    }
}
