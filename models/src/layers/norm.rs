//! RMSNorm and LayerNorm.

use anyhow::Result;
use vlft_ops::{self as ops, Tape, Tensor, Var};
use vlft_weights::Role;

use crate::registry::{Destination, Scope, Slot};

/// Builds a norm from its scope, its width and its epsilon.
pub(crate) type NewNorm = fn(&Scope, usize, f32) -> Norm;

pub(crate) struct Norm {
    gain: Slot<Tensor>,
    bias: Option<Slot<Tensor>>,
    eps: f32,
    pub(crate) width: usize,
}

impl Norm {
    pub(crate) fn rms(scope: &Scope, width: usize, eps: f32) -> Self {
        Self { gain: scope.at("weight").vector(width), bias: None, eps, width }
    }

    /// Its gain is stored less one.
    pub(crate) fn zero_centred(scope: &Scope, width: usize, eps: f32) -> Self {
        Self {
            gain: scope.at("weight").declare(&[width], Role::Plain, Destination::GainLessOne),
            bias: None,
            eps,
            width,
        }
    }

    pub(crate) fn layer(scope: &Scope, width: usize, eps: f32) -> Self {
        Self { bias: Some(scope.at("bias").vector(width)), ..Self::rms(scope, width, eps) }
    }

    /// Normalizes each run of `width` values: a row, or a head within it.
    pub(crate) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.forward_for(tape, x, false)
    }

    /// For a layer that may want an `exact` input.
    pub(crate) fn forward_for(&self, tape: &Tape, x: &Var, exact: bool) -> Result<Var> {
        let bias = self.bias.as_ref().map(Slot::loaded).transpose()?.cloned();
        tape.norm(x, ops::Norm { gain: self.gain.loaded()?.clone(), bias, eps: self.eps, exact })
    }
}
