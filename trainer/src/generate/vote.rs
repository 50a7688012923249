//! A vote between several views of a question's images, token by token.
//!
//! Each view is a sequence of its own, and all get the same tokens. The output head is linear, so the mean of its inputs
//! gives the mean of the views' logits: a geometric mean of their probabilities, for one product with the head.

use anyhow::Result;
use vlft_data::{Sequence, Variant};
use vlft_ops::{Engine, Var};

/// The prompt itself, and then its other views.
pub(super) fn views_of(prompt: &Sequence, count: usize) -> impl Iterator<Item = Sequence> {
    let variants = [Variant::Original].into_iter().chain((1..).map(Variant::View));
    variants.take(count).map(|variant| prompt.clone().with_variant(variant))
}

/// The rows of `parts` are [request, view, token], and `shapes` has each request's numbers of views and of tokens. Those
/// of the result are [request, token].
pub(super) fn mean_over_views(engine: &Engine, parts: &[Var], shapes: &[[usize; 2]]) -> Result<Var> {
    if parts.len() == 1 && shapes.iter().all(|&[views, _]| views == 1) {
        return Ok(parts[0].clone());
    }
    let width = parts[0].width();
    let values = parts.iter().map(Var::to_vec).collect::<Result<Vec<_>>>()?.concat();
    let mut rest = &values[..];
    let mut means = Vec::new();
    for &[views, tokens] in shapes {
        let length = tokens * width;
        let own = rest.split_off(..views * length).unwrap_or_default();
        means.extend((0..length).map(|at| own[at..].iter().step_by(length).sum::<f32>() / views as f32));
    }
    Ok(Var::constant(engine.tensor_from(&means, (means.len() / width, width))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_requests_views_are_averaged_token_by_token_across_passes() {
        let engine = Engine::cpu();
        let part = |values: &[f32]| Var::constant(engine.tensor_from(values, (values.len() / 2, 2)).unwrap());
        let parts = [part(&[7.0, 8.0, 1.0, 2.0, 3.0, 4.0]), part(&[5.0, 0.0, -3.0, 10.0])];
        let means = mean_over_views(&engine, &parts, &[[1, 1], [2, 2]]).unwrap();
        assert_eq!(means.to_vec().unwrap(), [7.0, 8.0, 3.0, 1.0, 0.0, 7.0]);
    }
}
