//! RMSNorm and LayerNorm.

use anyhow::Result;
use vlft_ops::{self as ops, Tape, Tensor, Var};
use vlft_weights::Role;

use crate::registry::{Destination, Scope, Slot};

/// Builds a norm from its scope, its size and its epsilon.
pub(crate) type NewNorm = fn(&Scope, usize, f32) -> Norm;

pub(crate) struct Norm {
    weight: Slot<Tensor>,
    bias: Option<Slot<Tensor>>,
    eps: f32,
}

impl Norm {
    pub(crate) fn rms(scope: &Scope, size: usize, eps: f32) -> Self {
        Self { weight: scope.at("weight").vector(size), bias: None, eps }
    }

    /// An RMSNorm that multiplies by `1 + weight`.
    pub(crate) fn zero_centred(scope: &Scope, size: usize, eps: f32) -> Self {
        Self { weight: scope.at("weight").declare(&[size], Role::Plain, Destination::OnePlusVector), bias: None, eps }
    }

    pub(crate) fn layer(scope: &Scope, size: usize, eps: f32) -> Self {
        Self { bias: Some(scope.at("bias").vector(size)), ..Self::rms(scope, size, eps) }
    }

    pub(crate) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        tape.norm(x, self.loaded(false)?)
    }

    /// The norm of each group of `size` values: a row, or a head within a row. With `keep_f32`, a GPU does not round
    /// the output to bf16.
    pub(crate) fn loaded(&self, keep_f32: bool) -> Result<ops::Norm> {
        let bias = self.bias.as_ref().map(Slot::loaded).transpose()?.cloned();
        Ok(ops::Norm { weight: self.weight.loaded()?.clone(), bias, eps: self.eps, keep_f32 })
    }
}
