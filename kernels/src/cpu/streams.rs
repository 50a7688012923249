//! Hyper-connections. Each kernel passes once over a token's streams, which stay in the cache meanwhile.

use rayon::prelude::*;

use super::math::{add_scaled, dot, exponentiate, sigmoid};
use super::{Cpu, row};
use crate::{Connections, STREAM_WEIGHTS, STREAMS};

const WRITE: usize = STREAMS;
const MIX: usize = 2 * STREAMS;
/// The tokens in a task.
const TASK_TOKENS: usize = 8;

/// `M`, row by row.
type Mix = [f32; STREAMS * STREAMS];

/// The line of an entry of `M` in a step of Sinkhorn's: its column in an even step, and else its row.
#[inline(always)]
fn line(step: usize, entry: usize) -> usize {
    if step.is_multiple_of(2) { entry % STREAMS } else { entry / STREAMS }
}

/// The sum of `term(entry)` over each line of a step.
#[inline(always)]
fn line_sums(step: usize, term: impl Fn(usize) -> f32) -> [f32; STREAMS] {
    let mut sums = [0.0; STREAMS];
    (0..STREAMS * STREAMS).for_each(|entry| sums[line(step, entry)] += term(entry));
    sums
}

/// A token's stream weights, with all that their backward pass needs.
struct Weights {
    /// The reciprocal of the streams' root mean square.
    norm: f32,
    sigmoids: [f32; MIX],
    softmax: Mix,
    /// The result of each of Sinkhorn's steps, and what it has divided each line by.
    steps: Vec<(Mix, [f32; STREAMS])>,
    values: [f32; STREAM_WEIGHTS],
}

impl Weights {
    #[inline(always)]
    fn new(connections: Connections<&[f32]>, x: &[f32], products: &[f32]) -> Self {
        let Connections { biases, norm_eps, eps, iterations, .. } = connections;
        let norm = (dot(x, x) / x.len() as f32 + norm_eps).sqrt().recip();
        let logit = |at: usize| products[at] * norm * connections.scale(at) + biases[at];
        let sigmoids: [f32; MIX] = std::array::from_fn(|at| sigmoid(logit(at)));
        let mut softmax: Mix = std::array::from_fn(|entry| logit(MIX + entry));
        for row in softmax.as_chunks_mut::<STREAMS>().0 {
            let (_, sum) = exponentiate(row, 1.0);
            *row = row.map(|numerator| numerator / sum);
        }
        let mut mix = softmax.map(|probability| probability + eps);
        let steps = Vec::from_iter((0..2 * iterations - 1).map(|step| {
            let divisors = line_sums(step, |entry| mix[entry]).map(|sum| sum + eps);
            mix = std::array::from_fn(|entry| mix[entry] / divisors[line(step, entry)]);
            (mix, divisors)
        }));
        let values = std::array::from_fn(|at| match at {
            ..WRITE => sigmoids[at] + eps,
            WRITE..MIX => 2.0 * sigmoids[at],
            _ => mix[at - MIX],
        });
        Self { norm, sigmoids, softmax, steps, values }
    }

    /// The gradient of the logits. For `y = x / divisor`: `dx = (dy - Σ dy ∘ y) / divisor`, summed over the line.
    #[inline(always)]
    fn backward(&self, d_values: [f32; STREAM_WEIGHTS]) -> [f32; STREAM_WEIGHTS] {
        let mut d_mix: Mix = std::array::from_fn(|entry| d_values[MIX + entry]);
        for (step, (mix, divisors)) in self.steps.iter().enumerate().rev() {
            let means = line_sums(step, |entry| d_mix[entry] * mix[entry]);
            d_mix = std::array::from_fn(|at| (d_mix[at] - means[line(step, at)]) / divisors[line(step, at)]);
        }
        let means = line_sums(1, |entry| d_mix[entry] * self.softmax[entry]);
        let slope = |at: usize| self.sigmoids[at] * (1.0 - self.sigmoids[at]);
        std::array::from_fn(|at| match at {
            ..WRITE => d_values[at] * slope(at),
            WRITE..MIX => 2.0 * d_values[at] * slope(at),
            _ => self.softmax[at - MIX] * (d_mix[at - MIX] - means[(at - MIX) / STREAMS]),
        })
    }
}

/// The width of one stream.
fn stream_width(x: &[f32], weights: &[f32]) -> usize {
    x.len() / (weights.len() / STREAM_WEIGHTS) / STREAMS
}

impl Cpu {
    /// Writes the sublayer's `input`, [tokens, width], and the stream `weights`, shaped like `products`.
    pub fn read_streams(
        self,
        connections: Connections<&[f32]>,
        x: &[f32],
        products: &[f32],
        [input, weights]: [&mut [f32]; 2],
    ) {
        let width = stream_width(x, products);
        let tokens = (input.par_chunks_mut(width), weights.par_chunks_mut(STREAM_WEIGHTS)).into_par_iter();
        tokens.enumerate().with_min_len(TASK_TOKENS).for_each(|(token, (input, weights))| {
            vectorized!(self, {
                let x = row(x, token, STREAMS * width);
                weights.copy_from_slice(&Weights::new(connections, x, row(products, token, STREAM_WEIGHTS)).values);
                input.fill(0.0);
                for (stream, &read) in x.chunks_exact(width).zip(&*weights) {
                    add_scaled(input, read, stream);
                }
            });
        });
    }

    /// Adds to the gradients of `x` and `products`.
    pub fn read_streams_backward(
        self,
        connections: Connections<&[f32]>,
        [x, products]: [&[f32]; 2],
        [d_input, d_weights]: [&[f32]; 2],
        [dx, d_products]: [&mut [f32]; 2],
    ) {
        let width = stream_width(x, products);
        let tokens = (dx.par_chunks_mut(STREAMS * width), d_products.par_chunks_mut(STREAM_WEIGHTS)).into_par_iter();
        tokens.enumerate().with_min_len(TASK_TOKENS).for_each(|(token, (dx, d_products))| {
            vectorized!(self, {
                let x = row(x, token, STREAMS * width);
                let products = row(products, token, STREAM_WEIGHTS);
                let d_input = row(d_input, token, width);
                let weights = Weights::new(connections, x, products);
                let mut d_values: [f32; STREAM_WEIGHTS] = d_weights.as_chunks().0[token];
                for (stream, d_read) in x.chunks_exact(width).zip(&mut d_values) {
                    *d_read += dot(stream, d_input);
                }
                // The norm's derivative by a value of `x` is `-norm³ · value / x.len()`.
                let mut through_norm = 0.0;
                for (at, d_logit) in weights.backward(d_values).into_iter().enumerate() {
                    let d_product = d_logit * connections.scale(at) * weights.norm;
                    d_products[at] += d_product;
                    through_norm -= d_product * products[at] * weights.norm.powi(2) / x.len() as f32;
                }
                for ((dx, stream), read) in dx.chunks_exact_mut(width).zip(x.chunks_exact(width)).zip(weights.values) {
                    add_scaled(dx, read, d_input);
                    add_scaled(dx, through_norm, stream);
                }
            });
        });
    }

    /// Writes the new streams, given the old ones, the sublayer's output `y` and the stream weights.
    pub fn write_streams(self, [x, y, weights]: [&[f32]; 3], out: &mut [f32]) {
        let width = stream_width(x, weights);
        for_each_row!(self, out, STREAMS * width, |token, out| {
            let weights = row(weights, token, STREAM_WEIGHTS);
            for (to, out) in out.chunks_exact_mut(width).enumerate() {
                out.fill(0.0);
                add_scaled(out, weights[WRITE + to], row(y, token, width));
                for from in 0..STREAMS {
                    add_scaled(out, weights[MIX + from * STREAMS + to], row(x, token * STREAMS + from, width));
                }
            }
        });
    }

    /// Adds to the gradients of all three inputs.
    pub fn write_streams_backward(self, [x, y, weights]: [&[f32]; 3], d_out: &[f32], gradients: [&mut [f32]; 3]) {
        let width = stream_width(x, weights);
        let [dx, dy, d_weights] = gradients;
        let tokens =
            (dx.par_chunks_mut(STREAMS * width), dy.par_chunks_mut(width), d_weights.par_chunks_mut(STREAM_WEIGHTS));
        tokens.into_par_iter().enumerate().with_min_len(TASK_TOKENS).for_each(|(token, (dx, dy, d_weights))| {
            vectorized!(self, {
                let weights = row(weights, token, STREAM_WEIGHTS);
                for to in 0..STREAMS {
                    let d_out = row(d_out, token * STREAMS + to, width);
                    d_weights[WRITE + to] += dot(d_out, row(y, token, width));
                    add_scaled(dy, weights[WRITE + to], d_out);
                    for (from, dx) in dx.chunks_exact_mut(width).enumerate() {
                        d_weights[MIX + from * STREAMS + to] += dot(d_out, row(x, token * STREAMS + from, width));
                        add_scaled(dx, weights[MIX + from * STREAMS + to], d_out);
                    }
                }
            });
        });
    }
}
