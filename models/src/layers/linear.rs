//! A frozen matrix, or a stack of them, that can take a LoRA update.

use anyhow::Result;
use vlft_ops::{self as ops, Grouping, LowRank, Tape, Tensor, Var, Weight};
use vlft_weights::{Role, Target};

use crate::registry::{Destination, Place, Scope, Slot};

pub(crate) struct Linear {
    weight: Slot<Weight>,
    bias: Option<Slot<Tensor>>,
    update: Slot<LowRank>,
    in_f32: bool,
}

impl Linear {
    pub(crate) fn new(scope: &Scope, inputs: usize, outputs: usize, bias: bool) -> Self {
        Self::over_patches(scope, &[inputs], outputs, bias)
    }

    /// A convolution whose stride is its kernel: a matmul on rows that are patches of `input_shape`.
    pub(crate) fn over_patches(scope: &Scope, input_shape: &[usize], outputs: usize, bias: bool) -> Self {
        let role = if scope.place != Place::Vision { Role::Projection } else { Role::Plain };
        Self::in_role(scope, input_shape, outputs, bias, role)
    }

    /// For a gate with few outputs, which are sensitive to rounding. It is never quantized, and multiplies in `f32`.
    pub(crate) fn in_f32(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self { in_f32: true, ..Self::in_role(scope, &[inputs], outputs, false, Role::Plain) }
    }

    fn in_role(scope: &Scope, input_shape: &[usize], outputs: usize, bias: bool, role: Role) -> Self {
        let target = Target { name: scope.name.clone(), experts: None, outputs, input_shape: input_shape.to_vec() };
        Self {
            weight: scope.at("weight").declare(&[&[outputs], input_shape].concat(), role, Destination::Matrix),
            bias: bias.then(|| scope.at("bias").vector(outputs)),
            update: scope.adaptable(target),
            in_f32: false,
        }
    }

    /// One matrix for each expert, in one tensor whose name has no `.weight`.
    pub(crate) fn stack(scope: &Scope, experts: usize, inputs: usize, outputs: usize) -> Self {
        let target = Target { name: scope.name.clone(), experts: Some(experts), outputs, input_shape: vec![inputs] };
        let weight = scope.declare(&[experts, outputs, inputs], Role::Experts, Destination::Matrix);
        Self { weight, bias: None, update: scope.adaptable(target), in_f32: false }
    }

    pub(crate) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.grouped(tape, x, None, Grouping::default())
    }

    /// `residual + self(x)`
    pub(crate) fn add_to(&self, tape: &Tape, x: &Var, residual: Option<&Var>) -> Result<Var> {
        self.grouped(tape, x, residual, Grouping::default())
    }

    pub(crate) fn grouped(&self, tape: &Tape, x: &Var, residual: Option<&Var>, grouping: Grouping) -> Result<Var> {
        let weight = self.weight.loaded()?;
        let bias = self.bias.as_ref().map(Slot::loaded).transpose()?;
        tape.linear(
            x,
            ops::Linear { weight, bias, low_rank: self.update.get(), residual, grouping, in_f32: self.in_f32 },
        )
    }
}
