//! Rotary position embedding.

use super::{Cpu, row};
use crate::Rotation;

impl Cpu {
    /// Rotates `x`, and adds the result to `out`.
    pub fn rotate(self, rotation: Rotation, x: &[f32], out: &mut [f32]) {
        let Rotation { pairs, head_dim, .. } = rotation;
        let width = x.len() / (rotation.cos.len() / pairs);
        let direction = if rotation.inverse { -1.0 } else { 1.0 };
        for_each_row!(self, out, width, |i, out| {
            let cos = row(rotation.cos, i, pairs);
            let sin = row(rotation.sin, i, pairs);
            for (out, x) in out.chunks_exact_mut(head_dim).zip(row(x, i, width).chunks_exact(head_dim)) {
                let (rotated, unrotated) = out.split_at_mut(2 * pairs);
                let (first, second) = rotated.split_at_mut(pairs);
                let a = row(x, 0, pairs);
                let b = row(x, 1, pairs);
                let second = &mut second[..pairs];
                for j in 0..pairs {
                    first[j] += a[j] * cos[j] - b[j] * sin[j] * direction;
                    second[j] += b[j] * cos[j] + a[j] * sin[j] * direction;
                }
                unrotated.iter_mut().zip(&x[2 * pairs..]).for_each(|(out, x)| *out += x);
            }
        });
    }
}
