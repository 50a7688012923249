//! Dense feed-forward layers.

use anyhow::Result;
use vlft_ops::{Activation, Tape, Var};

use super::{FeedForward, Linear, Norm};
use crate::registry::Scope;

/// `down(activation(gate(x)) ∘ up(x))`
pub(crate) struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl GatedMlp {
    pub(crate) fn new(scope: &Scope, hidden_size: usize, intermediate_size: usize, bias: bool) -> Self {
        Self {
            gate: Linear::new(&scope.at("gate_proj"), hidden_size, intermediate_size, bias),
            up: Linear::new(&scope.at("up_proj"), hidden_size, intermediate_size, bias),
            down: Linear::new(&scope.at("down_proj"), intermediate_size, hidden_size, bias),
            activation: Activation::Silu,
        }
    }

    pub(crate) fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// `residual + self(x)`
    pub(crate) fn forward(&self, tape: &Tape, x: Var, residual: Option<&Var>) -> Result<Var> {
        let [gate, up] = Linear::together(tape, &x, [&self.gate, &self.up])?;
        drop(x);
        self.down.add_to(tape, &tape.glu(self.activation, gate, up)?, residual)
    }

    /// `residual + weights ∘ self(x)`, with a weight for each row.
    pub(crate) fn weighted(&self, tape: &Tape, x: &Var, weights: Var, residual: Option<&Var>) -> Result<Var> {
        let gate_up = tape.concat_columns(Linear::together(tape, x, [&self.gate, &self.up])?.each_ref())?;
        self.down.add_to(tape, &tape.weighted_glu(self.activation, gate_up, weights)?, residual)
    }
}

impl FeedForward for GatedMlp {
    fn add_to(&self, tape: &Tape, x: &Var, norm: &Norm) -> Result<Var> {
        self.forward(tape, norm.forward(tape, x)?, Some(x))
    }
}

/// `second(activation(first(x)))`, with biases.
pub(crate) struct Mlp {
    first: Linear,
    second: Linear,
    activation: Activation,
}

impl Mlp {
    /// `sizes`: the input's, the hidden layer's and the output's.
    pub(crate) fn new(scope: &Scope, names: [&str; 2], sizes: [usize; 3], activation: Activation) -> Self {
        let [first, second] = [0, 1].map(|i| Linear::new(&scope.at(names[i]), sizes[i], sizes[i + 1], true));
        Self { first, second, activation }
    }

    /// `residual + self(x)`
    pub(crate) fn forward(&self, tape: &Tape, x: &Var, residual: Option<&Var>) -> Result<Var> {
        let hidden = tape.activated_linear(x, self.first.loaded()?, self.activation)?;
        self.second.add_to(tape, &hidden, residual)
    }
}

impl FeedForward for Mlp {
    fn add_to(&self, tape: &Tape, x: &Var, norm: &Norm) -> Result<Var> {
        self.forward(tape, &norm.forward(tape, x)?, Some(x))
    }
}
