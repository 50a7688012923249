//! How a case's rows are assigned to its matrices.

use crate::Grouping;
use crate::cuda::{self, Gpu, Result, Sorted};
use crate::self_test::samples::Routing;
use crate::self_test::upload::OnGpu;

#[derive(Clone, Copy)]
pub(super) enum Layout<'a> {
    /// This many rows, and one matrix.
    Plain(usize),
    /// Experts, whose input has a row for each token and whose output has a row for each choice.
    Gathering(&'a Routing),
    /// Experts, whose input has a row for each choice and whose output has a row for each token.
    Scattering(&'a Routing),
}

impl<'a> Layout<'a> {
    pub(super) fn matrices(self) -> usize {
        self.on_host().offsets.map_or(1, |offsets| offsets.len() - 1)
    }

    pub(super) fn product_rows(self) -> usize {
        match self {
            Self::Plain(rows) => rows,
            Self::Gathering(routing) | Self::Scattering(routing) => routing.rows.len(),
        }
    }

    pub(super) fn input_rows(self) -> usize {
        if let Self::Gathering(routing) = self { routing.token_count } else { self.product_rows() }
    }

    pub(super) fn output_rows(self) -> usize {
        if let Self::Scattering(routing) = self { routing.token_count } else { self.product_rows() }
    }

    pub(super) fn describe(self, depth: usize, width: usize) -> String {
        let experts = if let Self::Plain(_) = self { String::new() } else { format!(", {} experts", self.matrices()) };
        format!("{} x {depth} x {width}{experts}", self.product_rows())
    }

    pub(super) fn on_host(self) -> Grouping<'a> {
        let (Self::Gathering(routing) | Self::Scattering(routing)) = self else { return Grouping::default() };
        let gathering = Grouping { offsets: Some(&routing.offsets), gather: Some(&routing.tokens), scatter: None };
        if let Self::Gathering(_) = self { gathering } else { gathering.reversed() }
    }

    pub(super) fn on(self, gpu: &Gpu) -> Result<cuda::Grouping<'a>> {
        let (Self::Gathering(routing) | Self::Scattering(routing)) = self else { return Ok(Default::default()) };
        let Routing { gpu_offsets, tokens, rows, .. } = routing;
        let sorted = Sorted { offsets: gpu_offsets.on(gpu)?, tokens: tokens.on(gpu)?, rows: rows.on(gpu)? };
        let gather = matches!(self, Self::Gathering(_));
        Ok(cuda::Grouping { sorted: Some(sorted), gather, scatter: !gather })
    }
}

/// The tolerance of a sum of products. Both sides round their inputs alike, so only the sums differ. Tensor cores
/// truncate theirs, which may lose the last bit of an `f32` with every term.
pub(super) fn sum_tolerance(terms: usize) -> f64 {
    2e-6 + terms as f64 * f64::from(f32::EPSILON) / 2.0
}
