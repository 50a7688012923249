//! Filling, adding, moving and masking rows.

use rayon::prelude::*;

use super::{Cpu, TASK_VALUES, row};
use crate::Dropout;

impl Cpu {
    /// Zeros, written by all cores.
    pub fn zeros(self, len: usize) -> Vec<f32> {
        (0..len).into_par_iter().with_min_len(TASK_VALUES).map(|_| 0.0).collect()
    }

    /// `out += scale · x`
    pub fn add_scaled(self, x: &[f32], scale: f32, out: &mut [f32]) {
        self.map(
            [x],
            out,
            #[inline(always)]
            move |out, [x]| out + scale * x,
        );
    }

    /// `out[i] += x[index[i]]`
    pub fn gather_rows(self, x: &[f32], index: &[u32], width: usize, out: &mut [f32]) {
        for_each_row!(self, out, width, |i, out| add(row(x, index[i] as usize, width), out));
    }

    /// `out[index[i]] += x[i]`, in order, since `index` may repeat.
    pub fn scatter_rows(self, x: &[f32], index: &[u32], width: usize, out: &mut [f32]) {
        for (x, &to) in x.chunks_exact(width).zip(index) {
            add(x, &mut out[to as usize * width..][..width]);
        }
    }

    /// `out += mask ∘ x`, which is also the backward pass.
    pub fn dropout(self, dropout: Dropout, x: &[f32], out: &mut [f32]) {
        let width = x.len() / dropout.row_keys.len();
        for_each_row!(self, out, width, |i, out| {
            // A local copy lets the compiler keep the fields in registers.
            let dropout @ Dropout { row_keys, .. } = dropout;
            let key = row_keys[i];
            for (col, (out, x)) in out.iter_mut().zip(row(x, i, width)).enumerate() {
                *out += dropout.factor(key, col) * x;
            }
        });
    }
}

#[inline(always)]
pub(super) fn add(x: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += x);
}
