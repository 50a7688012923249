use super::{norm, norm_backward};
use crate::{Heads, Norm};

/// The heads' columns of `x`, as a matrix of their own.
fn packed(heads: Heads<&[f32]>, x: &[f32]) -> Vec<f32> {
    x.chunks(heads.width).flat_map(|row| row[heads.columns()].to_vec()).collect()
}

fn head_norm(heads: Heads<&[f32]>) -> Option<Norm<'_>> {
    heads.norm_weight.map(|weight| Norm { weight, bias: None, eps: heads.eps })
}

/// `direction` is 1, or -1 for the inverse.
fn rotated(heads: Heads<&[f32]>, direction: f32, x: &[f32]) -> Vec<f32> {
    let Some([cos, sin]) = heads.angles else { return x.to_vec() };
    let pairs = cos.len() / heads.rows;
    let half = pairs / heads.sections;
    let value = |at: usize| {
        let dim = at % heads.head_dim;
        let angle = at / heads.columns().len() * pairs + dim / (2 * half) * half + dim % half;
        match dim / half % 2 {
            _ if dim >= 2 * pairs => x[at],
            0 => x[at] * cos[angle] - x[at + half] * sin[angle] * direction,
            _ => x[at] * cos[angle] + x[at - half] * sin[angle] * direction,
        }
    };
    (0..x.len()).map(value).collect()
}

pub fn prepare_heads(heads: Heads<&[f32]>, x: &[f32], to: Option<&[u32]>, out: &mut [f32]) {
    let x = packed(heads, x);
    let mut normalized = x.clone();
    head_norm(heads).into_iter().for_each(|head_norm| norm(head_norm, &x, &mut normalized));
    for (row, values) in rotated(heads, 1.0, &normalized).chunks(heads.columns().len()).enumerate() {
        out[to.map_or(row, |to| to[row] as usize) * values.len()..][..values.len()].copy_from_slice(values);
    }
}

pub fn prepare_heads_backward(heads: Heads<&[f32]>, x: Option<&[f32]>, dy: &[f32], dx: &mut [f32]) {
    let mut gradient = rotated(heads, -1.0, dy);
    if let Some((head_norm, x)) = head_norm(heads).zip(x) {
        let d_normalized = std::mem::replace(&mut gradient, vec![0.0; dy.len()]);
        norm_backward(head_norm, &packed(heads, x), &d_normalized, &mut gradient);
    }
    for (dx, gradient) in dx.chunks_mut(heads.width).zip(gradient.chunks(heads.columns().len())) {
        dx[heads.columns()].iter_mut().zip(gradient).for_each(|(dx, gradient)| *dx += gradient);
    }
}
