//! Activations, plain and gated.

use rayon::prelude::*;

use super::math::{dot, exp, normal_cdf, sigmoid};
use super::{Cpu, row};
use crate::Activation;

/// GELU's tanh form is `x · sigmoid(x (A + B x²))`, since `(1 + tanh z) / 2 = sigmoid(2 z)`.
const GELU_A: f32 = 1.595_769_2;
const GELU_B: f32 = GELU_A * 0.044_715;

/// An activation's value and derivative at one input. The compiler drops whichever is not used.
pub(super) struct Point {
    pub(super) value: f32,
    pub(super) slope: f32,
}

#[inline(always)]
pub(super) fn silu(x: f32) -> Point {
    let gate = sigmoid(x);
    Point { value: x * gate, slope: gate * (1.0 + x * (1.0 - gate)) }
}

#[inline(always)]
fn logistic(x: f32) -> Point {
    let value = sigmoid(x);
    Point { value, slope: value * (1.0 - value) }
}

#[inline(always)]
fn gelu(x: f32) -> Point {
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let gate = normal_cdf(x);
    Point { value: x * gate, slope: gate + x * DENSITY_AT_ZERO * exp(-0.5 * x * x) }
}

#[inline(always)]
fn gelu_tanh(x: f32) -> Point {
    let gate = sigmoid(x * (x * x).mul_add(GELU_B, GELU_A));
    Point { value: x * gate, slope: gate * (1.0 + x * (1.0 - gate) * (x * x).mul_add(3.0 * GELU_B, GELU_A)) }
}

#[inline(always)]
pub(super) fn activate_in_place(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Silu => each(values, silu),
        Activation::Gelu => each(values, gelu),
        Activation::GeluTanh => each(values, gelu_tanh),
        Activation::Sigmoid => each(values, logistic),
    }
}

#[inline(always)]
fn each(values: &mut [f32], function: fn(f32) -> Point) {
    for x in values {
        *x = function(*x).value;
    }
}

/// Calls [`Cpu::map`] with a loop that is compiled for each activation. In `$body`, `$function` is that activation.
macro_rules! map {
    ($cpu:expr, $activation:expr => $function:ident, $($rest:tt)+) => {
        match $activation {
            Activation::Silu => map!($cpu, $function = silu, $($rest)+),
            Activation::Gelu => map!($cpu, $function = gelu, $($rest)+),
            Activation::GeluTanh => map!($cpu, $function = gelu_tanh, $($rest)+),
            Activation::Sigmoid => map!($cpu, $function = logistic, $($rest)+),
        }
    };
    ($cpu:expr, $function:ident = $activation:ident, $x:expr, $out:expr, |$old:pat_param, $new:pat_param| $body:expr) => {{
        let $function = $activation;
        $cpu.map(
            $x,
            $out,
            #[inline(always)]
            |$old, $new| $body,
        )
    }};
}

impl Cpu {
    pub fn activate(self, activation: Activation, x: &[f32], out: &mut [f32]) {
        map!(self, activation => f, [x], out, |_, [x]| f(x).value);
    }

    pub fn activate_backward(self, activation: Activation, x: &[f32], dy: &[f32], dx: &mut [f32]) {
        map!(self, activation => f, [x, dy], dx, |dx, [x, dy]| dx + dy * f(x).slope);
    }

    /// A gated linear unit: `out += activation(gate) ∘ up`. With `dy` in place of `up`, this is the gradient of `up`.
    pub fn glu(self, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
        map!(self, activation => f, [gate, up], out, |out, [gate, up]| out + f(gate).value * up);
    }

    pub fn glu_gate_backward(self, activation: Activation, gate: &[f32], up: &[f32], dy: &[f32], d_gate: &mut [f32]) {
        map!(self, activation => f, [gate, up, dy], d_gate, |d_gate, [gate, up, dy]| d_gate + dy * up * f(gate).slope);
    }

    /// The experts' SwiGLU: `out = silu(gate) ∘ up · weight`. A row of `gate_up` is `[gate, up]`, and has one weight.
    pub fn weighted_swiglu(self, gate_up: &[f32], weights: &[f32], out: &mut [f32]) {
        let width = out.len() / weights.len();
        for_each_row!(self, out, width, |i, out| {
            let (gate, up) = row(gate_up, i, 2 * width).split_at(width);
            let weight = weights[i];
            for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
                *out = silu(gate).value * up * weight;
            }
        });
    }

    pub fn weighted_swiglu_backward(
        self,
        gate_up: &[f32],
        weights: &[f32],
        dy: &[f32],
        d_gate_up: &mut [f32],
        d_weights: &mut [f32],
    ) {
        let width = dy.len() / weights.len();
        d_gate_up.par_chunks_mut(2 * width).zip(d_weights).enumerate().with_min_len(16).for_each_init(
            || vec![0.0; width],
            |unweighted, (i, (d_gate_up, d_weight))| {
                vectorized!(self, {
                    let (gate, up) = row(gate_up, i, 2 * width).split_at(width);
                    let dy = row(dy, i, width);
                    let (d_gate, d_up) = d_gate_up.split_at_mut(width);
                    let up = &up[..width];
                    let d_up = &mut d_up[..width];
                    let unweighted = &mut unweighted[..width];
                    let weight = weights[i];
                    for j in 0..width {
                        let Point { value, slope } = silu(gate[j]);
                        d_gate[j] += dy[j] * weight * up[j] * slope;
                        d_up[j] += dy[j] * weight * value;
                        unweighted[j] = value * up[j];
                    }
                    *d_weight += dot(dy, unweighted);
                });
            },
        );
    }
}
