//! Between attention's projections and its scores: takes heads out of a matrix's rows, with RMSNorm and RoPE on each.

use super::math::dot;
use super::{Cpu, row};
use crate::Heads;

impl Cpu {
    /// Writes row `i`'s heads to row `i` of `out`, or to row `to[i]`.
    pub fn prepare_heads(self, heads: Heads<&[f32]>, x: &[f32], to: Option<&[u32]>, out: &mut [f32]) {
        let width = heads.columns().len();
        let Some(to) = to else { return for_each_row!(self, out, width, |i, out| forward(heads, i, x, out)) };
        vectorized!(self, {
            for (i, &to) in to.iter().enumerate() {
                forward(heads, i, x, &mut out[to as usize * width..][..width]);
            }
        });
    }

    /// Adds to the heads' columns of `dx`. Only a norm needs `x`.
    ///
    /// With `g = weight ∘` the unrotated `dy`, and `n` the normalized head: `dx += scale · (g - n · mean(g ∘ n))`.
    pub fn prepare_heads_backward(self, heads: Heads<&[f32]>, x: Option<&[f32]>, dy: &[f32], dx: &mut [f32]) {
        let head_dim = heads.head_dim;
        for_each_row!(self, dx, heads.width, |i, dx| {
            let mut gradient = row(dy, i, heads.columns().len()).to_vec();
            rotate(heads, i, -1.0, &mut gradient);
            if let Some((weight, x)) = heads.norm_weight.zip(x) {
                let x = &row(x, i, heads.width)[heads.columns()];
                for (g, x) in gradient.chunks_exact_mut(head_dim).zip(x.chunks_exact(head_dim)) {
                    g.iter_mut().zip(weight).for_each(|(g, weight)| *g *= weight);
                    let scale = unit_scale(x, heads.eps);
                    let slope = dot(g, x) * scale * scale / head_dim as f32;
                    g.iter_mut().zip(x).for_each(|(g, x)| *g = scale * (*g - x * slope));
                }
            }
            dx[heads.columns()].iter_mut().zip(gradient).for_each(|(dx, gradient)| *dx += gradient);
        });
    }
}

/// The factor that gives a head unit variance.
#[inline(always)]
fn unit_scale(head: &[f32], eps: f32) -> f32 {
    (dot(head, head) / head.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
fn forward(heads: Heads<&[f32]>, i: usize, x: &[f32], out: &mut [f32]) {
    out.copy_from_slice(&row(x, i, heads.width)[heads.columns()]);
    if let Some(weight) = heads.norm_weight {
        for head in out.chunks_exact_mut(heads.head_dim) {
            let scale = unit_scale(head, heads.eps);
            head.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
        }
    }
    rotate(heads, i, 1.0, out);
}

/// Rotates the heads of row `i` in place. `direction` is 1, or -1 for the inverse.
#[inline(always)]
fn rotate(heads: Heads<&[f32]>, i: usize, direction: f32, values: &mut [f32]) {
    let Some([cos, sin]) = heads.angles else { return };
    let pairs = cos.len() / heads.rows;
    let half = pairs / heads.sections;
    for section in 0..heads.sections {
        let angles = [cos, sin].map(|table| row(table, i * heads.sections + section, half));
        for head in values.chunks_exact_mut(heads.head_dim) {
            rotate_pairs(angles, direction, &mut head[2 * section * half..][..2 * half]);
        }
    }
}

#[inline(always)]
fn rotate_pairs([cos, sin]: [&[f32]; 2], direction: f32, values: &mut [f32]) {
    let (first, second) = values.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin * direction, *b * cos + *a * sin * direction);
    }
}
