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
        Self::with_gain(scope.at("weight").vector(size), eps)
    }

    pub(crate) fn with_gain(weight: Slot<Tensor>, eps: f32) -> Self {
        Self { weight, bias: None, eps }
    }

    /// An RMSNorm that has no tensor.
    pub(crate) fn without_gain(scope: &Scope, size: usize, eps: f32) -> Self {
        Self::with_gain(scope.ones(size), eps)
    }

    /// An RMSNorm that multiplies by `1 + weight`.
    pub(crate) fn zero_centred(scope: &Scope, size: usize, eps: f32) -> Self {
        Self::with_gain(scope.at("weight").declare(&[size], Role::Plain, Destination::OnePlusVector), eps)
    }

    pub(crate) fn layer(scope: &Scope, size: usize, eps: f32) -> Self {
        Self { bias: Some(scope.at("bias").vector(size)), ..Self::rms(scope, size, eps) }
    }

    pub(crate) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        tape.norm(x, self.loaded(false)?)
    }

    /// `scale · (residual + self(x))`
    pub(crate) fn add_to(&self, tape: &Tape, residual: &Var, x: Var, scale: f32) -> Result<Var> {
        tape.add_norm(residual, &x, self.loaded(false)?, scale)
    }

    /// The norm of each group of `size` values: a row, or a head within a row. With `keep_f32`, a GPU does not round
    /// the output to bf16.
    pub(crate) fn loaded(&self, keep_f32: bool) -> Result<ops::Norm> {
        let bias = self.bias.as_ref().map(Slot::loaded).transpose()?.cloned();
        Ok(ops::Norm { weight: self.weight.loaded()?.clone(), bias, eps: self.eps, keep_f32 })
    }
}
