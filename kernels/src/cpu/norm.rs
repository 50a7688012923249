//! RMSNorm and LayerNorm.

use super::math::{sum, sum_of};
use super::{Cpu, row};
use crate::Norm;

/// A row's mean, taken as zero for RMSNorm, and the reciprocal of the row's standard deviation around that mean.
#[inline(always)]
fn statistics(norm: &Norm, x: &[f32]) -> (f32, f32) {
    let count = x.len() as f32;
    let mean = if norm.bias.is_some() { sum(x) / count } else { 0.0 };
    (mean, (sum_of(x, x, |x, _| (x - mean) * (x - mean)) / count + norm.eps).sqrt().recip())
}

#[inline(always)]
fn normalize(norm: &Norm, x: &[f32], out: &mut [f32]) {
    let (mean, scale) = statistics(norm, x);
    for ((out, x), weight) in out.iter_mut().zip(x).zip(norm.weight) {
        *out = (x - mean) * scale * weight;
    }
    for (out, bias) in out.iter_mut().zip(norm.bias.unwrap_or_default()) {
        *out += bias;
    }
}

impl Cpu {
    pub fn norm(self, norm: Norm, x: &[f32], out: &mut [f32]) {
        for_each_row!(self, out, norm.weight.len(), |i, out| normalize(&norm, row(x, i, out.len()), out));
    }

    /// `out = scale · (residual + norm(x))`
    pub fn add_norm(self, norm: Norm, x: &[f32], residual: &[f32], scale: f32, out: &mut [f32]) {
        let width = norm.weight.len();
        for_each_row!(self, out, width, |i, out| {
            normalize(&norm, row(x, i, width), out);
            for (out, residual) in out.iter_mut().zip(row(residual, i, width)) {
                *out = scale * (residual + *out);
            }
        });
    }

    /// With `n` the normalized row and `g = weight ∘ dy`: `dx += scale · (g - mean(g) - n · mean(g ∘ n))`.
    /// RMSNorm has no `mean(g)`. Weight and bias are frozen.
    pub fn norm_backward(self, norm: Norm, x: &[f32], dy: &[f32], dx: &mut [f32]) {
        let width = norm.weight.len();
        for_each_row!(self, dx, width, |i, dx| {
            let x = row(x, i, width);
            let dy = row(dy, i, width);
            let (mean, scale) = statistics(&norm, x);
            let mut g_sum = 0.0;
            let mut g_dot_x = 0.0;
            let mut g = [0.0; 256];
            for ((x, dy), weight) in x.chunks(g.len()).zip(dy.chunks(g.len())).zip(norm.weight.chunks(g.len())) {
                let g = &mut g[..x.len()];
                g.iter_mut().zip(dy).zip(weight).for_each(|((g, dy), weight)| *g = dy * weight);
                g_sum += if norm.bias.is_some() { sum(g) } else { 0.0 };
                g_dot_x += sum_of(g, x, |g, x| g * (x - mean));
            }
            let g_mean = g_sum / width as f32;
            let slope = g_dot_x * scale * scale / width as f32;
            for (((dx, x), dy), weight) in dx.iter_mut().zip(x).zip(dy).zip(norm.weight) {
                *dx += scale * (dy * weight - g_mean - (x - mean) * slope);
            }
        });
    }
}
