use super::elementwise::value;
use super::softmax::softmax;
use crate::{Activation, Connections, STREAM_WEIGHTS, STREAMS};

const WRITE: usize = STREAMS;
const MIX: usize = 2 * STREAMS;

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// A token's stream weights, from its products and the mean square of its streams.
fn weights(connections: Connections<&[f32]>, products: &[f64], mean_square: f64) -> Vec<f64> {
    let eps = f64::from(connections.eps);
    let root = (mean_square + f64::from(connections.norm_eps)).sqrt();
    let logit = |at: usize| products[at] / root * f64::from(connections.scale(at)) + f64::from(connections.biases[at]);
    let logits = Vec::from_iter((0..STREAM_WEIGHTS).map(logit));
    let mut mix = Vec::from_iter(logits[MIX..].chunks(STREAMS).flat_map(|row| softmax(row).0).map(|p| p + eps));
    for step in 1..2 * connections.iterations {
        let line = |at: usize| if step % 2 == 1 { at % STREAMS } else { at / STREAMS };
        let sum = |at| (0..mix.len()).filter(|&other| line(other) == line(at)).map(|other| mix[other]).sum::<f64>();
        mix = (0..mix.len()).map(|at| mix[at] / (sum(at) + eps)).collect();
    }
    let sigmoid = |at: usize| value(Activation::Sigmoid, logits[at]);
    (0..WRITE).map(|at| sigmoid(at) + eps).chain((WRITE..MIX).map(|at| 2.0 * sigmoid(at))).chain(mix).collect()
}

pub fn read_streams(connections: Connections<&[f32]>, x: &[f32], products: &[f32], [input, out]: [&mut [f32]; 2]) {
    let width = x.len() / (products.len() / STREAM_WEIGHTS) / STREAMS;
    for (token, (x, products)) in x.chunks(STREAMS * width).zip(products.chunks(STREAM_WEIGHTS)).enumerate() {
        let weights = weights(connections, &wide(products), dot(x, x) / x.len() as f64);
        out[token * STREAM_WEIGHTS..].iter_mut().zip(&weights).for_each(|(out, &weight)| *out = weight as f32);
        for col in 0..width {
            let terms = (0..STREAMS).map(|stream| weights[stream] * f64::from(x[stream * width + col]));
            input[token * width + col] = terms.sum::<f64>() as f32;
        }
    }
}

/// Takes the derivatives of the weights by central differences.
pub fn read_streams_backward(
    connections: Connections<&[f32]>,
    [x, products]: [&[f32]; 2],
    [d_input, d_weights]: [&[f32]; 2],
    [dx, d_products]: [&mut [f32]; 2],
) {
    let width = x.len() / (products.len() / STREAM_WEIGHTS) / STREAMS;
    for (token, (x, dx)) in x.chunks(STREAMS * width).zip(dx.chunks_mut(STREAMS * width)).enumerate() {
        let own = token * STREAM_WEIGHTS..(token + 1) * STREAM_WEIGHTS;
        let d_input = &d_input[token * width..][..width];
        let mut d_weights = wide(&d_weights[own.clone()]);
        x.chunks(width).zip(&mut d_weights).for_each(|(stream, sum)| *sum += dot(stream, d_input));
        // The products, and then the mean square.
        let point = [wide(&products[own.clone()]), vec![dot(x, x) / x.len() as f64]].concat();
        let moved = |at: usize, by: f64| {
            let mut point = point.clone();
            point[at] += by;
            weights(connections, &point, point[STREAM_WEIGHTS])
        };
        let slope = |at| {
            let differences = moved(at, 1e-5).into_iter().zip(moved(at, -1e-5)).map(|(above, below)| above - below);
            differences.zip(&d_weights).map(|(difference, gradient)| difference * gradient).sum::<f64>() / 2e-5
        };
        d_products[own].iter_mut().enumerate().for_each(|(at, sum)| *sum += slope(at) as f32);
        let read = moved(0, 0.0);
        let per_value = 2.0 * slope(STREAM_WEIGHTS) / x.len() as f64;
        for (at, dx) in dx.iter_mut().enumerate() {
            *dx += (read[at / width] * f64::from(d_input[at % width]) + per_value * f64::from(x[at])) as f32;
        }
    }
}

pub fn write_streams([x, y, weights]: [&[f32]; 3], out: &mut [f32]) {
    let width = y.len() / (weights.len() / STREAM_WEIGHTS);
    for (at, out) in out.iter_mut().enumerate() {
        let [token, to, col] = [at / width / STREAMS, at / width % STREAMS, at % width];
        let term = |weight: usize, value: f32| f64::from(weights[token * STREAM_WEIGHTS + weight]) * f64::from(value);
        let mixed = (0..STREAMS).map(|from| term(MIX + from * STREAMS + to, x[(token * STREAMS + from) * width + col]));
        *out = (term(WRITE + to, y[token * width + col]) + mixed.sum::<f64>()) as f32;
    }
}

pub fn write_streams_backward([x, y, weights]: [&[f32]; 3], d_out: &[f32], [dx, dy, d_weights]: [&mut [f32]; 3]) {
    let width = y.len() / (weights.len() / STREAM_WEIGHTS);
    for (number, d_out) in d_out.chunks(width).enumerate() {
        let [token, to] = [number / STREAMS, number % STREAMS];
        let mut add_term = |weight: usize, values: &[f32], gradients: &mut [f32], row: usize| {
            let at = token * STREAM_WEIGHTS + weight;
            d_weights[at] += dot(&values[row * width..], d_out) as f32;
            gradients[row * width..].iter_mut().zip(d_out).for_each(|(sum, d_out)| *sum += weights[at] * d_out);
        };
        add_term(WRITE + to, y, dy, token);
        (0..STREAMS).for_each(|from| add_term(MIX + from * STREAMS + to, x, dx, token * STREAMS + from));
    }
}
