//! A mixture of experts' routing, all on the device: choosing experts, sorting the choices, and summing their results.

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Gpu, Result, View, ViewMut};

/// All tokens' choices, in order of expert and then of token: what [`Gpu::sort_choices`] writes.
#[derive(Clone, Copy)]
pub struct Sorted<'a> {
    /// [experts + 1]: each expert's first sorted row.
    pub offsets: View<'a, u32>,
    /// [tokens * top_k]: each sorted row's token.
    pub tokens: View<'a, u32>,
    /// [tokens, top_k]: each choice's sorted row.
    pub rows: View<'a, u32>,
}

/// Assigns a product's rows to experts. The default is a plain product with one matrix.
#[derive(Clone, Copy, Default)]
pub struct Grouping<'a> {
    pub sorted: Option<Sorted<'a>>,
    /// The input has a row for each token, and not for each choice.
    pub gather: bool,
    /// The output has a row for each token: the sum over its choices.
    pub scatter: bool,
}

impl Grouping<'_> {
    pub(super) fn count(&self) -> usize {
        self.sorted.map_or(1, |sorted| sorted.offsets.len - 1)
    }

    pub(super) fn product_rows(&self, input_rows: usize) -> usize {
        let rows = self.sorted.map_or(input_rows, |sorted| sorted.tokens.len);
        assert!(self.gather || rows == input_rows);
        rows
    }

    /// An upper bound on the tiles of `height` rows that a product needs, whatever the experts' offsets are.
    pub(super) fn row_tiles(&self, rows: usize, height: usize) -> usize {
        (rows.div_ceil(height) + self.count() - 1).min(rows)
    }

    /// Encodes as `Groups` in `common.cuh`.
    pub(super) fn groups(&self, rows: usize) -> impl Argument {
        (self.sorted.map(|sorted| sorted.offsets), self.count(), rows)
    }

    /// Encodes as `Index` in `common.cuh`: the input row that each row of the product reads.
    pub(super) fn gather_from(&self, input_rows: usize) -> impl Argument {
        (self.sorted.filter(|_| self.gather).map(|sorted| sorted.tokens), input_rows)
    }
}

impl Gpu {
    /// Writes each token's `top_k` experts with the largest logits, in rising order, and the softmax over those logits.
    ///
    /// `logits`: [tokens, experts]; `choices` and `weights`: [tokens, top_k]. A tie goes to the lower expert.
    pub fn route(
        &self,
        logits: View,
        experts: usize,
        top_k: usize,
        choices: ViewMut<u32>,
        weights: ViewMut,
    ) -> Result<()> {
        let tokens = logits.rows(experts);
        assert!(top_k <= experts && choices.len == tokens * top_k && weights.len == choices.len);
        let launch = Launch::warp_per_row("route_forward", tokens);
        self.launch(launch, &[&logits, &tokens, &experts, &top_k, &choices.blank(), &weights.blank()])
    }

    /// The softmax's backward, added at the chosen logits. `d_sorted`: the gradient of each sorted row's weight.
    pub fn route_backward(
        &self,
        choices: View<u32>,
        weights: View,
        rows: View<u32>,
        d_sorted: View,
        top_k: usize,
        d_logits: ViewMut,
    ) -> Result<()> {
        assert_eq!([weights.len, rows.len, d_sorted.len], [choices.len; 3]);
        let tokens = choices.rows(top_k);
        let launch = Launch::warp_per_row("route_backward", tokens);
        let experts = d_logits.view().width(tokens);
        self.launch(launch, &[&choices, &weights, &(rows, rows.len), &d_sorted, &tokens, &experts, &top_k, &d_logits])
    }

    /// Writes the three fields of [`Sorted`], in its order, and each sorted row's weight.
    pub fn sort_choices(
        &self,
        choices: View<u32>,
        weights: View,
        top_k: usize,
        sorted: [ViewMut<u32>; 3],
        sorted_weights: ViewMut,
    ) -> Result<()> {
        let [offsets, tokens, rows] = sorted.map(ViewMut::blank);
        let sorted_weights = sorted_weights.blank();
        assert!(top_k > 0 && offsets.len > 1);
        assert_eq!([weights.len, tokens.len, rows.len, sorted_weights.len], [choices.len; 4]);
        let experts = offsets.len - 1;
        self.launch(
            Launch::new("sort_choices", experts, THREADS),
            &[&(choices, experts), &weights, &choices.len, &top_k, &offsets, &tokens, &rows, &sorted_weights],
        )
    }

    /// Adds to each token's row of `out` its row of `residual`, and the row of `product` for each of its choices.
    pub(super) fn combine_choices(
        &self,
        product: View,
        rows: View<u32>,
        residual: Option<View>,
        width: usize,
        out: ViewMut,
    ) -> Result<()> {
        assert!(residual.is_none_or(|residual| residual.len == out.len));
        let tokens = out.view().rows(width);
        let top_k = rows.width(tokens);
        let index = (rows, product.rows(width));
        let launch = Launch::per_row("combine_choices", tokens, width);
        self.launch(launch, &[&Either(product), &index, &residual, &tokens, &top_k, &width, &Either(out)])
    }
}
