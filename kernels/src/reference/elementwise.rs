use std::f64::consts::PI;

use crate::{Activation, AdamW, Clipping, Dropout, Norm};

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// A row scaled to unit variance, and the factor that scaled it.
fn normalized(norm: Norm, x: &[f32]) -> (Vec<f64>, f64) {
    let values = || x.iter().map(|&x| f64::from(x));
    let centre = if norm.bias.is_some() { mean(values()) } else { 0.0 };
    let scale = (mean(values().map(|x| (x - centre).powi(2))) + f64::from(norm.eps)).powf(-0.5);
    (values().map(|x| (x - centre) * scale).collect(), scale)
}

pub fn norm(norm: Norm, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(norm.weight.len()).zip(out.chunks_mut(norm.weight.len())) {
        for (i, value) in normalized(norm, x).0.into_iter().enumerate() {
            out[i] = value as f32 * norm.weight[i] + norm.bias.map_or(0.0, |bias| bias[i]);
        }
    }
}

pub fn add_norm(of_x: Norm, x: &[f32], residual: &[f32], scale: f32, out: &mut [f32]) {
    norm(of_x, x, out);
    out.iter_mut().zip(residual).for_each(|(out, residual)| *out = scale * (residual + *out));
}

pub fn norm_backward(norm: Norm, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    let width = norm.weight.len();
    for ((x, dy), dx) in x.chunks(width).zip(dy.chunks(width)).zip(dx.chunks_mut(width)) {
        let (n, scale) = normalized(norm, x);
        let g = |i: usize| f64::from(dy[i] * norm.weight[i]);
        let shift = if norm.bias.is_some() { mean((0..width).map(g)) } else { 0.0 };
        let projection = mean((0..width).map(|i| g(i) * n[i]));
        (0..width).for_each(|i| dx[i] += (scale * (g(i) - shift - n[i] * projection)) as f32);
    }
}

pub(super) fn value(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        Activation::GeluTanh => x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        Activation::Clamp { min, max } => x.max(min.into()).min(max.into()),
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
        Activation::ClampedSilu(limit) => value(Activation::Silu, x.min(limit.into())),
    }
}

/// The derivative by a central difference, whose error in `f64` is far below the precision of `f32`.
pub(super) fn slope(activation: Activation, x: f64) -> f64 {
    // A difference would straddle the kinks.
    match activation {
        Activation::Clamp { .. } => f64::from(value(activation, x) == x),
        Activation::ClampedSilu(limit) => f64::from(x <= limit.into()) * slope(Activation::Silu, x),
        _ => (value(activation, x + 1e-5) - value(activation, x - 1e-5)) / 2e-5,
    }
}

pub fn activate(activation: Activation, x: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(x).for_each(|(out, &x)| *out = value(activation, x.into()) as f32);
}

pub fn activate_backward(activation: Activation, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    (0..x.len()).for_each(|i| dx[i] += dy[i] * slope(activation, x[i].into()) as f32);
}

pub fn glu(activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    (0..gate.len()).for_each(|i| out[i] += value(activation, gate[i].into()) as f32 * up[i]);
}

pub fn glu_gate_backward(activation: Activation, gate: &[f32], up: &[f32], dy: &[f32], d_gate: &mut [f32]) {
    (0..gate.len()).for_each(|i| d_gate[i] += dy[i] * slope(activation, gate[i].into()) as f32 * up[i]);
}

pub fn weighted_glu(activation: Activation, gate_up: &[f32], weights: &[f32], out: &mut [f32]) {
    let width = out.len() / weights.len();
    for (at, out) in out.iter_mut().enumerate() {
        let gate = at / width * 2 * width + at % width;
        let up = value(activation.of_up().unwrap_or(Activation::IDENTITY), gate_up[gate + width].into());
        *out = value(activation, gate_up[gate].into()) as f32 * up as f32 * weights[at / width];
    }
}

pub fn weighted_glu_backward(
    activation: Activation,
    gate_up: &[f32],
    weights: &[f32],
    dy: &[f32],
    d_gate_up: &mut [f32],
    d_weights: &mut [f32],
) {
    let width = dy.len() / weights.len();
    let mut sums = vec![0.0; weights.len()];
    for (at, dy) in dy.iter().enumerate() {
        let row = at / width;
        let gate = at / width * 2 * width + at % width;
        let x = f64::from(gate_up[gate]);
        let of_up = activation.of_up().unwrap_or(Activation::IDENTITY);
        let [up, up_slope] = [value, slope].map(|function| function(of_up, gate_up[gate + width].into()) as f32);
        d_gate_up[gate] += dy * weights[row] * up * slope(activation, x) as f32;
        d_gate_up[gate + width] += dy * weights[row] * value(activation, x) as f32 * up_slope;
        sums[row] += f64::from(*dy) * f64::from(up) * value(activation, x);
    }
    d_weights.iter_mut().zip(sums).for_each(|(d_weight, sum)| *d_weight += sum as f32);
}

pub fn dropout(dropout: Dropout, x: &[f32], out: &mut [f32]) {
    let width = x.len() / dropout.row_keys.len();
    (0..x.len()).for_each(|at| out[at] += x[at] * dropout.factor(dropout.row_keys[at / width], at % width));
}

pub fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}

pub fn adamw(
    update: AdamW,
    clipping: Clipping,
    gradient: &[f32],
    weights: &mut [f32],
    [first, second]: [&mut [f32]; 2],
) {
    let Some(gradient_scale) = clipping.scale() else { return };
    let [beta1, beta2] = AdamW::BETAS;
    let corrections = update.bias_corrections();
    for i in 0..gradient.len() {
        let gradient = f64::from(gradient[i] * gradient_scale);
        let m = beta1 * f64::from(first[i]) + (1.0 - beta1) * gradient;
        let v = beta2 * f64::from(second[i]) + (1.0 - beta2) * gradient * gradient;
        let direction = m / corrections[0] / ((v / corrections[1]).sqrt() + AdamW::EPSILON);
        let weight = f64::from(weights[i]);
        weights[i] = (weight - update.learning_rate * (direction + update.weight_decay * weight)) as f32;
        (first[i], second[i]) = (m as f32, v as f32);
    }
}
