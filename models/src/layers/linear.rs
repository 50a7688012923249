//! A frozen matrix, or a stack of them, that can take a LoRA update.

use anyhow::Result;
use vlft_ops::{self as ops, Tape, Tensor, Var, Weight};
use vlft_weights::{Role, Target};

use crate::registry::{Destination, Place, Purpose, Scope, Slot, UpdateSlot};

pub(crate) struct Linear {
    weight: Slot<Weight>,
    bias: Option<Slot<Tensor>>,
    update: UpdateSlot,
    in_f32: bool,
}

impl Linear {
    pub(crate) fn new(scope: &Scope, inputs: usize, outputs: usize, bias: bool) -> Self {
        Self::over_patches(scope, &[inputs], outputs, bias)
    }

    /// A convolution whose stride is its kernel: a matmul on rows that are patches of `input_shape`.
    pub(crate) fn over_patches(scope: &Scope, input_shape: &[usize], outputs: usize, bias: bool) -> Self {
        let role = if scope.place != Place::Vision { Role::Projection } else { Role::Plain };
        Self::in_role(scope, input_shape, outputs, bias, role, Purpose::Projection)
    }

    /// A matrix of the decoder that `model.quantize` leaves as it is.
    pub(crate) fn unquantized(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self::in_role(scope, &[inputs], outputs, false, Role::Plain, Purpose::Projection)
    }

    /// For a gate with few outputs, which are sensitive to rounding. It is never quantized, and multiplies in `f32`.
    pub(crate) fn in_f32(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self { in_f32: true, ..Self::unquantized(scope, inputs, outputs) }
    }

    /// The logit of an expert's weight, as [`Linear::in_f32`].
    pub(crate) fn router(scope: &Scope, inputs: usize) -> Self {
        Self { in_f32: true, ..Self::in_role(scope, &[inputs], 1, false, Role::Plain, Purpose::Router) }
    }

    pub(crate) fn of_indexer(scope: &Scope, inputs: usize, outputs: usize, role: Role) -> Self {
        Self::in_role(scope, &[inputs], outputs, false, role, Purpose::Indexer)
    }

    fn in_role(scope: &Scope, input_shape: &[usize], outputs: usize, bias: bool, role: Role, purpose: Purpose) -> Self {
        let target = Target { name: scope.name.clone(), experts: None, outputs, input_shape: input_shape.to_vec() };
        Self {
            weight: scope.at("weight").declare(&[&[outputs], input_shape].concat(), role, Destination::Matrix),
            bias: bias.then(|| scope.at("bias").vector(outputs)),
            update: scope.adaptable(target, purpose),
            in_f32: false,
        }
    }

    /// One matrix for each expert, in one tensor whose name has no `.weight`.
    pub(crate) fn stack(scope: &Scope, experts: usize, inputs: usize, outputs: usize) -> Self {
        let target = Target { name: scope.name.clone(), experts: Some(experts), outputs, input_shape: vec![inputs] };
        let weight = scope.declare(&[experts, outputs, inputs], Role::Experts, Destination::Matrix);
        Self { weight, bias: None, update: scope.adaptable(target, Purpose::Projection), in_f32: false }
    }

    pub(crate) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.add_to(tape, x, None)
    }

    /// `residual + self(x)`
    pub(crate) fn add_to(&self, tape: &Tape, x: &Var, residual: Option<&Var>) -> Result<Var> {
        tape.linear(x, ops::Linear { residual, ..self.loaded()? })
    }

    /// Several layers on one input, as one matmul.
    pub(crate) fn together<const N: usize>(tape: &Tape, x: &Var, layers: [&Self; N]) -> Result<[Var; N]> {
        let loaded = layers.into_iter().map(Self::loaded).collect::<Result<Vec<_>>>()?;
        tape.linears(x, std::array::from_fn(|index| loaded[index]))
    }

    pub(crate) fn loaded(&self) -> Result<ops::Linear<'_>> {
        let bias = self.bias.as_ref().map(Slot::loaded).transpose()?;
        Ok(ops::Linear {
            bias,
            low_rank: self.update.get(),
            in_f32: self.in_f32,
            ..ops::Linear::new(self.weight.loaded()?)
        })
    }
}
