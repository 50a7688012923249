//! A mixture of experts' routing, all on the device: choosing experts, sorting the choices, and summing their results.

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Gpu, Norm, Result, View, ViewMut};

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
    pub(super) fn gather_from(self, input_rows: usize) -> impl Argument {
        (self.sorted.filter(|_| self.gather).map(|sorted| sorted.tokens), input_rows)
    }
}

/// A router behind its norm: the logits are `norm(x) · matrixᵀ`, in `f32`.
#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub norm: Norm<'a>,
    /// [tokens, width]
    pub x: View<'a>,
    /// [experts, width]
    pub matrix: View<'a>,
    pub top_k: usize,
    /// [experts], for a router as in [`crate::Cpu::route_by_sigmoid`].
    pub biases: Option<View<'a>>,
}

impl Router<'_> {
    /// The tokens, the width and the experts.
    fn shape(&self) -> [usize; 3] {
        let width = self.norm.weight.len;
        [self.x.rows(width), width, self.matrix.rows(width)]
    }
}

/// Encodes as `Router` in `routing.cu`.
impl Argument for Router<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let [tokens, _, experts] = self.shape();
        (self.norm, Either(self.x), self.matrix, [tokens, experts, self.top_k]).encode(words);
        assert!(self.biases.is_none_or(|biases| biases.len == experts));
        self.biases.encode(words);
    }

    fn traffic(&self) -> usize {
        self.x.traffic() + self.matrix.traffic()
    }
}

impl Gpu {
    /// Writes the norm's output, each token's `top_k` experts with the largest logits in rising order, and the softmax
    /// over those logits. `choices` and `weights`: [tokens, top_k]. A tie goes to the lower expert.
    /// A router with biases also writes its `logits`, [tokens, experts].
    pub fn route(
        &self,
        router: Router,
        normalized: ViewMut,
        logits: Option<ViewMut>,
        choices: ViewMut<u32>,
        weights: ViewMut,
    ) -> Result<()> {
        let shape @ [tokens, _, experts] = router.shape();
        assert!(router.top_k <= experts && normalized.len == router.x.len);
        assert_eq!([choices.len, weights.len], [tokens * router.top_k; 2]);
        assert_eq!(logits.as_ref().map(|logits| logits.len), router.biases.map(|_| tokens * experts));
        let logits = logits.map(|logits| Either(logits.blank()));
        let mut ranked = self.allocate::<f32>(tokens * experts)?;
        let launch = Launch::warp_per_row("route_forward", tokens).product(shape);
        self.launch(
            launch,
            &[&router, &Either(normalized.blank()), &logits, &ranked.blank(), &choices.blank(), &weights.blank()],
        )
    }

    /// Adds to `dx` the gradients that come through the norm's output and through the routing weights. `d_sorted` is
    /// that of each sorted row's weight. `rounded` gets a copy of the new `dx`.
    pub fn route_backward(
        &self,
        router: Router,
        logits: Option<View>,
        [choices, rows]: [View<u32>; 2],
        [weights, d_sorted, d_normalized]: [View; 3],
        dx: ViewMut,
        rounded: Option<ViewMut>,
    ) -> Result<()> {
        let [tokens, width, experts] = router.shape();
        assert_eq!(logits.map(|logits| logits.len), router.biases.map(|_| tokens * experts));
        assert_eq!([choices.len, weights.len, rows.len, d_sorted.len], [tokens * router.top_k; 4]);
        assert!([d_normalized.len, dx.len] == [router.x.len; 2] && rounded.iter().all(|copy| copy.len == dx.len));
        let launch = Launch::per_row("route_backward", tokens, width).shared_per_row(4 * width.next_multiple_of(4));
        let rounded = rounded.map(|rounded| Either(rounded.blank()));
        self.launch(
            launch.flops(2 * choices.len * width),
            &[
                &router,
                &logits,
                &(choices, experts),
                &weights,
                &(rows, rows.len),
                &d_sorted,
                &Either(d_normalized),
                &Either(dx),
                &rounded,
            ],
        )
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
    /// Without `rows`, a token's rows of `product` are consecutive.
    pub(super) fn combine_choices(
        &self,
        product: View,
        rows: Option<View<u32>>,
        residual: Option<View>,
        width: usize,
        out: ViewMut,
    ) -> Result<()> {
        assert!(residual.is_none_or(|residual| residual.len == out.len));
        let tokens = out.view().rows(width);
        let top_k = product.width(tokens * width);
        assert!(rows.is_none_or(|rows| rows.len == tokens * top_k));
        let index = (rows, product.rows(width));
        let launch = Launch::per_row("combine_choices", tokens, width);
        self.launch(launch, &[&Either(product), &index, &residual, &tokens, &top_k, &width, &Either(out)])
    }
}
