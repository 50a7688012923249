//! Hyper-connections.

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Gpu, Result, View, ViewMut};
use crate::{Connections, MOST_SINKHORN_ITERATIONS, STREAM_WEIGHTS, STREAMS};

/// Encodes as `Connections` in `streams.cu`.
impl Argument for Connections<View<'_>> {
    fn encode(&self, words: &mut Vec<u64>) {
        assert!([self.scales.len, self.biases.len] == [3, STREAM_WEIGHTS]);
        assert!((1..=MOST_SINKHORN_ITERATIONS).contains(&self.iterations));
        ([self.scales, self.biases], [self.norm_eps, self.eps], 2 * self.iterations - 1).encode(words);
    }
}

/// A launch with a block for each token, and the width of one stream.
fn per_token<'a>(kernel: &'a str, x: View, weights: View) -> (Launch<'a>, usize) {
    let tokens = weights.rows(STREAM_WEIGHTS);
    let width = x.width(STREAMS * tokens);
    (Launch::new(kernel, tokens, THREADS).shape([tokens, width, 0]), width)
}

impl Gpu {
    /// Writes the sublayer's `input`, [tokens, width], and the stream `weights`, shaped like `products`.
    pub fn read_streams(
        &self,
        connections: Connections<View>,
        x: View,
        products: View,
        [input, weights]: [ViewMut; 2],
    ) -> Result<()> {
        assert!(STREAMS * input.len == x.len && weights.len == products.len);
        let (launch, width) = per_token("read_streams", x, products);
        self.launch(launch, &[&connections, &x, &products, &width, &Either(input.blank()), &weights.blank()])
    }

    /// Adds to the gradients of `x` and `products`.
    pub fn read_streams_backward(
        &self,
        connections: Connections<View>,
        [x, products]: [View; 2],
        [d_input, d_weights]: [View; 2],
        [dx, d_products]: [ViewMut; 2],
    ) -> Result<()> {
        assert!([STREAMS * d_input.len, dx.len] == [x.len; 2] && [d_weights.len, d_products.len] == [products.len; 2]);
        let (launch, width) = per_token("read_streams_backward", x, products);
        let [dx, d_products] = [dx, d_products].map(Either);
        self.launch(launch, &[&connections, &x, &products, &Either(d_input), &d_weights, &width, &dx, &d_products])
    }

    /// Writes the new streams, given the old ones, the sublayer's output `y` and the stream weights.
    pub fn write_streams(&self, [x, y, weights]: [View; 3], out: ViewMut) -> Result<()> {
        assert_eq!([STREAMS * y.len, out.len], [x.len; 2]);
        let (launch, width) = per_token("write_streams", x, weights);
        self.launch(launch, &[&x, &Either(y), &weights, &width, &Either(out.blank())])
    }

    /// Adds to the gradients of all three inputs.
    pub fn write_streams_backward(&self, inputs: [View; 3], d_out: View, gradients: [ViewMut; 3]) -> Result<()> {
        let [x, y, weights] = inputs;
        assert_eq!([STREAMS * y.len, d_out.len], [x.len; 2]);
        assert_eq!(gradients.each_ref().map(|gradient| gradient.len), inputs.map(|input| input.len));
        let (launch, width) = per_token("write_streams_backward", x, weights);
        let [dx, dy, d_weights] = gradients.map(Either);
        self.launch(launch, &[&x, &Either(y), &weights, &d_out, &width, &dx, &dy, &d_weights])
    }
}
