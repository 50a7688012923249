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

/// NaN stays NaN.
#[inline(always)]
fn clamp(x: f32, min: f32, max: f32) -> Point {
    let raised = if x < min { min } else { x };
    let value = if raised > max { max } else { raised };
    Point { value, slope: if value == x { 1.0 } else { 0.0 } }
}

#[inline(always)]
fn clamped_silu(x: f32, limit: f32) -> Point {
    let clamped = clamp(x, f32::NEG_INFINITY, limit);
    let Point { value, slope } = silu(clamped.value);
    Point { value, slope: slope * clamped.slope }
}

/// The largest magnitude that [`Activation::of_up`] leaves.
fn limit_of_up(activation: Activation) -> f32 {
    if let Activation::ClampedSilu(limit) = activation { limit } else { f32::INFINITY }
}

#[inline(always)]
pub(super) fn soft_cap(x: f32, cap: f32) -> Point {
    let tanh = 2.0 * sigmoid(x * (2.0 / cap)) - 1.0;
    Point { value: cap * tanh, slope: 1.0 - tanh * tanh }
}

/// Evaluates `$body`, compiled once for each activation. In it, `$function` is that activation.
macro_rules! specialized {
    ($activation:expr => $function:ident, $body:expr) => {
        match $activation {
            Activation::Silu => specialized!($function = |x| silu(x), $body),
            Activation::Gelu => specialized!($function = |x| gelu(x), $body),
            Activation::GeluTanh => specialized!($function = |x| gelu_tanh(x), $body),
            Activation::Sigmoid => specialized!($function = |x| logistic(x), $body),
            Activation::Clamp { min, max } => specialized!($function = |x| clamp(x, min, max), $body),
            Activation::SoftCap(cap) => specialized!($function = |x| soft_cap(x, cap), $body),
            Activation::ClampedSilu(limit) => specialized!($function = |x| clamped_silu(x, limit), $body),
        }
    };
    ($function:ident = |$x:ident| $point:expr, $body:expr) => {{
        let $function = inlined(
            #[inline(always)]
            move |$x| $point,
        );
        $body
    }};
}

/// A closure can have an attribute only as an argument.
#[inline(always)]
fn inlined<F: Fn(f32) -> Point>(function: F) -> F {
    function
}

#[inline(always)]
pub(super) fn activate_in_place(activation: Activation, values: &mut [f32]) {
    specialized!(activation => f, for x in values {
        *x = f(*x).value;
    });
}

/// Calls [`Cpu::map`] with a loop that is `specialized!`.
macro_rules! map {
    ($cpu:expr, $activation:expr => $function:ident, $x:expr, $out:expr, |$old:pat_param, $new:pat_param| $body:expr) => {
        specialized!($activation => $function, $cpu.map($x, $out, #[inline(always)] move |$old, $new| $body))
    };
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

    /// The experts' GLU: `out = activation(gate) ∘ up · weight`. A row of `gate_up` is `[gate, up]`, with one weight.
    pub fn weighted_glu(self, activation: Activation, gate_up: &[f32], weights: &[f32], out: &mut [f32]) {
        let width = out.len() / weights.len();
        let limit = limit_of_up(activation);
        for_each_row!(self, out, width, |i, out| {
            let (gate, up) = row(gate_up, i, 2 * width).split_at(width);
            let weight = weights[i];
            specialized!(activation => f, for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
                *out = f(gate).value * clamp(up, -limit, limit).value * weight;
            });
        });
    }

    pub fn weighted_glu_backward(
        self,
        activation: Activation,
        gate_up: &[f32],
        weights: &[f32],
        dy: &[f32],
        d_gate_up: &mut [f32],
        d_weights: &mut [f32],
    ) {
        let width = dy.len() / weights.len();
        let limit = limit_of_up(activation);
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
                    specialized!(activation => f, for j in 0..width {
                        let Point { value, slope } = f(gate[j]);
                        let up = clamp(up[j], -limit, limit);
                        d_gate[j] += dy[j] * weight * up.value * slope;
                        d_up[j] += dy[j] * weight * value * up.slope;
                        unweighted[j] = value * up.value;
                    });
                    *d_weight += dot(dy, unweighted);
                });
            },
        );
    }
}
