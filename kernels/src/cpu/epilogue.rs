//! What a matmul does to each row of its output as soon as that is complete, while it is still in L1.

use std::ops::Range;

use super::Cpu;
use super::activation::activate_in_place;
use super::pack::f32_row;
use super::rows::add;
use crate::{Activation, Matrix};

/// `activation(row + residual + bias)`, for a window of the output.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue<'a> {
    pub(super) residual: Option<Matrix<'a>>,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) activation: Option<Activation>,
}

impl Epilogue<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.residual.is_none() && self.bias.is_none() && self.activation.is_none()
    }

    pub(super) fn window(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let residual = self.residual.map(|residual| residual.slice_rows(rows).slice_cols(cols.clone()));
        Self { residual, bias: self.bias.map(|bias| &bias[cols]), ..self }
    }

    pub(super) fn apply(&self, cpu: Cpu, row: usize, values: &mut [f32]) {
        vectorized!(cpu, {
            if let Some(residual) = &self.residual {
                add(f32_row(residual, row), values);
            }
            if let Some(bias) = self.bias {
                add(bias, values);
            }
            if let Some(activation) = self.activation {
                activate_in_place(activation, values);
            }
        });
    }
}
