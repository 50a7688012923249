//! Activations, plain and gated.

use super::launch::{Argument, Either, Launch};
use super::{Gpu, Result, View, ViewMut};
use crate::Activation;

/// As in `activation.cuh`.
impl Argument for Activation {
    fn encode(&self, words: &mut Vec<u64>) {
        words.push(match self {
            Self::Silu => 0,
            Self::Gelu => 1,
            Self::GeluTanh => 2,
            Self::Sigmoid => 3,
        });
    }
}

/// The length that all of them have.
fn common_length(inputs: &[View], out: &ViewMut) -> u64 {
    assert!(inputs.iter().all(|input| input.len == out.len));
    out.len as u64
}

impl Gpu {
    pub fn activate(&self, activation: Activation, x: View, out: ViewMut) -> Result<()> {
        let len = common_length(&[x], &out);
        self.launch(
            Launch::per_value("activate_forward", x.len),
            &[&activation, &Either(x), &len, &Either(out.blank())],
        )
    }

    pub fn activate_backward(&self, activation: Activation, x: View, dy: View, dx: ViewMut) -> Result<()> {
        let len = common_length(&[x, dy], &dx);
        self.launch(
            Launch::per_value("activate_backward", x.len),
            &[&activation, &Either(x), &Either(dy), &len, &Either(dx)],
        )
    }

    /// `out += activation(gate) ∘ up`. With `dy` in place of `up`, this is the gradient of `up`.
    pub fn glu(&self, activation: Activation, gate: View, up: View, out: ViewMut) -> Result<()> {
        let len = common_length(&[gate, up], &out);
        self.launch(
            Launch::per_value("glu_forward", gate.len),
            &[&activation, &Either(gate), &Either(up), &len, &Either(out)],
        )
    }

    pub fn glu_gate_backward(
        &self,
        activation: Activation,
        gate: View,
        up: View,
        dy: View,
        d_gate: ViewMut,
    ) -> Result<()> {
        let len = common_length(&[gate, up, dy], &d_gate);
        self.launch(
            Launch::per_value("glu_gate_backward", gate.len),
            &[&activation, &Either(gate), &Either(up), &Either(dy), &len, &Either(d_gate)],
        )
    }

    /// The experts' form: each row of `gate_up` is the gate and then `up`, and has its routing weight.
    pub fn weighted_swiglu(&self, gate_up: View, weights: View, out: ViewMut) -> Result<()> {
        assert_eq!(gate_up.len, 2 * out.len);
        let rows = weights.len;
        let width = out.view().width(weights.len);
        let launch = Launch::per_row("weighted_swiglu_forward", rows, width);
        self.launch(launch, &[&Either(gate_up), &weights, &(rows as u64), &width, &Either(out.blank())])
    }

    pub fn weighted_swiglu_backward(
        &self,
        gate_up: View,
        weights: View,
        dy: View,
        d_gate_up: ViewMut,
        d_weights: ViewMut,
    ) -> Result<()> {
        assert!(gate_up.len == 2 * dy.len && d_gate_up.len == gate_up.len && d_weights.len == weights.len);
        let rows = weights.len;
        let width = dy.width(weights.len);
        let launch = Launch::per_row("weighted_swiglu_backward", rows, width);
        self.launch(
            launch,
            &[&Either(gate_up), &weights, &Either(dy), &(rows as u64), &width, &Either(d_gate_up), &Either(d_weights)],
        )
    }
}
