//! A block's linear layers. The tower's lie inside a wrapper, which may clamp their input and their output.

use anyhow::Result;
use vlft_ops::{Activation, Tape, Var};

use crate::layers::Linear;
use crate::registry::{Scope, Slot};

#[derive(Clone, Copy)]
pub(super) enum ProjectionKind {
    Plain { has_bias: bool },
    Wrapped { is_clamped: bool },
}

pub(super) struct Projection {
    linear: Linear,
    /// The input's and the output's.
    clamps: Option<[Clamp; 2]>,
}

/// The lower and the upper bound.
struct Clamp([Slot<f32>; 2]);

impl Clamp {
    fn new(scope: &Scope, side: &str) -> Self {
        Self(["min", "max"].map(|end| scope.at(format!("{side}_{end}")).scalar(&[])))
    }

    fn loaded(&self) -> Result<Activation> {
        Ok(Activation::Clamp { min: *self.0[0].loaded()?, max: *self.0[1].loaded()? })
    }
}

impl Projection {
    pub(super) fn new(scope: &Scope, inputs: usize, outputs: usize, kind: ProjectionKind) -> Self {
        match kind {
            ProjectionKind::Plain { has_bias } => {
                Self { linear: Linear::new(scope, inputs, outputs, has_bias), clamps: None }
            }
            ProjectionKind::Wrapped { is_clamped } => Self {
                linear: Linear::new(&scope.at("linear"), inputs, outputs, false),
                clamps: is_clamped.then(|| ["input", "output"].map(|side| Clamp::new(scope, side))),
            },
        }
    }

    pub(super) fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        let Some([input, output]) = &self.clamps else { return self.linear.forward(tape, x) };
        tape.activated_linear(&tape.activate(x, input.loaded()?)?, self.linear.loaded()?, output.loaded()?)
    }

    /// Several layers on one input: as one matmul, unless each clamps that input.
    pub(super) fn together<const N: usize>(tape: &Tape, x: &Var, layers: [&Self; N]) -> Result<[Var; N]> {
        if layers.iter().all(|layer| layer.clamps.is_none()) {
            return Linear::together(tape, x, layers.map(|layer| &layer.linear));
        }
        let outputs = layers.iter().map(|layer| layer.forward(tape, x)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| outputs[index].clone()))
    }
}
