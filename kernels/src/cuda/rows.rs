//! Adding, moving, masking and normalizing rows.

use super::launch::{Argument, Either, Launch, Partly};
use super::{Gpu, Result, View, ViewMut};

/// [`crate::Norm`] on the device.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: View<'a>,
    pub bias: Option<View<'a>>,
    pub eps: f32,
}

/// [`crate::Dropout`] on the device, with the same mask.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    pub probability: f32,
    pub module_key: u64,
    pub row_keys: View<'a, u64>,
}

impl Argument for Norm<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        assert!(self.bias.is_none_or(|bias| bias.len == self.weight.len));
        (self.weight, self.bias, self.weight.len, self.eps).encode(words);
    }
}

impl Argument for Option<Dropout<'_>> {
    fn encode(&self, words: &mut Vec<u64>) {
        let (threshold, scale) = crate::Dropout::threshold_and_scale(self.map_or(0.0, |dropout| dropout.probability));
        (self.map(|dropout| dropout.row_keys), self.map_or(0, |dropout| dropout.module_key), threshold, scale)
            .encode(words);
    }
}

impl Gpu {
    /// `out += scale · x`
    pub fn add_scaled(&self, x: View, scale: f32, out: ViewMut) -> Result<()> {
        assert_eq!(x.len, out.len);
        self.launch(Launch::per_value("add_scaled", x.len), &[&Either(x), &scale, &(x.len as u64), &Either(out)])
    }

    /// Adds `residual` to `out`, and `bias` to every row of `out`.
    pub(crate) fn add_bias(
        &self,
        bias: Option<View>,
        residual: Option<View>,
        width: usize,
        out: ViewMut,
    ) -> Result<()> {
        assert!(bias.is_none_or(|bias| bias.len == width) && residual.is_none_or(|residual| residual.len == out.len));
        let rows = out.view().rows(width);
        self.launch(Launch::per_row("add_bias", rows, width), &[&bias, &residual, &(rows as u64), &width, &Either(out)])
    }

    /// `out[i] += x[index[i]]`
    pub fn gather_rows(&self, x: View, index: View<u32>, width: usize, out: ViewMut) -> Result<()> {
        assert_eq!(out.len, index.len * width);
        let rows = index.len;
        let bound = x.rows(width);
        let x = Partly { argument: Either(x), part: rows, whole: bound };
        self.launch(
            Launch::per_row("gather_rows", rows, width),
            &[&x, &(index, bound), &(rows as u64), &width, &Either(out)],
        )
    }

    /// `out[index[i]] += x[i]`. Unlike on the CPU, `index` must name no row twice.
    pub fn scatter_rows(&self, x: View, index: View<u32>, width: usize, out: ViewMut) -> Result<()> {
        assert_eq!(x.len, index.len * width);
        let rows = index.len;
        let bound = out.view().rows(width);
        let out = Partly { argument: Either(self.cleared_if_blank(out)?), part: rows, whole: bound };
        self.launch(
            Launch::per_row("scatter_rows", rows, width),
            &[&Either(x), &(index, bound), &(rows as u64), &width, &out],
        )
    }

    /// `out += mask ∘ x`, which is also the backward pass.
    pub(crate) fn dropout(&self, dropout: Dropout, x: View, out: ViewMut) -> Result<()> {
        assert_eq!(x.len, out.len);
        let rows = dropout.row_keys.len;
        let width = x.width(rows);
        let launch = Launch::per_row("dropout", rows, width);
        self.launch(launch, &[&Either(x), &Some(dropout), &(rows as u64), &width, &Either(out)])
    }

    pub fn norm(&self, norm: Norm, x: View, out: ViewMut) -> Result<()> {
        assert_eq!(x.len, out.len);
        let rows = x.rows(norm.weight.len);
        self.launch(
            Launch::per_row("norm_forward", rows, norm.weight.len),
            &[&norm, &Either(x), &(rows as u64), &Either(out.blank())],
        )
    }

    /// `out = scale · (residual + norm(x))`
    pub fn add_norm(&self, norm: Norm, x: View, residual: View, scale: f32, out: ViewMut) -> Result<()> {
        assert_eq!([x.len, residual.len], [out.len; 2]);
        let rows = x.rows(norm.weight.len);
        self.launch(
            Launch::per_row("norm_add", rows, norm.weight.len),
            &[&norm, &Either(x), &Either(residual), &scale, &(rows as u64), &Either(out.blank())],
        )
    }

    /// `rounded` gets a copy of the new `dx`.
    pub fn norm_backward(&self, norm: Norm, x: View, dy: View, dx: ViewMut, rounded: Option<ViewMut>) -> Result<()> {
        assert!(dy.len == x.len && dx.len == x.len && rounded.iter().all(|rounded| rounded.len == x.len));
        let rows = x.rows(norm.weight.len);
        let rounded = rounded.map(|rounded| Either(rounded.blank()));
        self.launch(
            Launch::per_row("norm_backward", rows, norm.weight.len),
            &[&norm, &Either(x), &Either(dy), &(rows as u64), &Either(dx), &rounded],
        )
    }
}
