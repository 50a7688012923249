//! Activations, plain and gated.

use super::launch::{Argument, Either, Launch};
use super::{Gpu, Result, View, ViewMut};
use crate::Activation;

/// As in `activation.cuh`.
impl Argument for Activation {
    fn encode(&self, words: &mut Vec<u64>) {
        let (kind, min, max) = match *self {
            Self::Silu => (0u32, 0.0, 0.0),
            Self::Gelu => (1, 0.0, 0.0),
            Self::GeluTanh => (2, 0.0, 0.0),
            Self::Sigmoid => (3, 0.0, 0.0),
            Self::Clamp { min, max } => (4, min, max),
            Self::SoftCap(cap) => (5, -cap, cap),
            Self::ClampedSilu(limit) => (6, -limit, limit),
        };
        (kind, min, max).encode(words);
    }
}

impl Gpu {
    pub fn activate(&self, activation: Activation, x: View, out: ViewMut) -> Result<()> {
        self.elementwise("activate_forward", activation, [x], out.blank())
    }

    pub fn activate_backward(&self, activation: Activation, x: View, dy: View, dx: ViewMut) -> Result<()> {
        self.elementwise("activate_backward", activation, [x, dy], dx)
    }

    /// `out += activation(gate) ∘ up`. With `dy` in place of `up`, this is the gradient of `up`.
    pub fn glu(&self, activation: Activation, gate: View, up: View, out: ViewMut) -> Result<()> {
        self.elementwise("glu_forward", activation, [gate, up], out)
    }

    pub fn glu_gate_backward(&self, kind: Activation, gate: View, up: View, dy: View, d_gate: ViewMut) -> Result<()> {
        self.elementwise("glu_gate_backward", kind, [gate, up, dy], d_gate)
    }

    /// Launches a kernel whose parameters are the activation, each of the `inputs`, their length and the output.
    fn elementwise<const N: usize>(
        &self,
        kernel: &str,
        kind: Activation,
        inputs: [View; N],
        out: ViewMut,
    ) -> Result<()> {
        assert!(inputs.iter().all(|input| input.len == out.len));
        let launch = Launch::per_value(kernel, out.len);
        let inputs = inputs.map(Either);
        let inputs = inputs.each_ref().map(|input| input as &dyn Argument);
        self.launch(launch, &[&[&kind as &dyn Argument][..], &inputs, &[&(out.len as u64), &Either(out)]].concat())
    }

    /// The experts' GLU: `out = activation(gate) ∘ up · weight`. A row of `gate_up` is `[gate, up]`, with one weight.
    pub fn weighted_glu(&self, kind: Activation, gate_up: View, weights: View, out: ViewMut) -> Result<()> {
        assert_eq!(gate_up.len, 2 * out.len);
        let rows = weights.len;
        let width = out.view().width(rows);
        let launch = Launch::per_row("weighted_glu_forward", rows, width);
        self.launch(launch, &[&kind, &Either(gate_up), &weights, &(rows as u64), &width, &Either(out.blank())])
    }

    pub fn weighted_glu_backward(
        &self,
        kind: Activation,
        gate_up: View,
        weights: View,
        dy: View,
        d_gate_up: ViewMut,
        d_weights: ViewMut,
    ) -> Result<()> {
        assert!(gate_up.len == 2 * dy.len && d_gate_up.len == gate_up.len && d_weights.len == weights.len);
        let rows = weights.len;
        let width = dy.width(rows);
        let launch = Launch::per_row("weighted_glu_backward", rows, width);
        self.launch(
            launch,
            &[
                &kind,
                &Either(gate_up),
                &weights,
                &Either(dy),
                &(rows as u64),
                &width,
                &Either(d_gate_up),
                &Either(d_weights),
            ],
        )
    }
}
