use super::elementwise::{slope, value};
use crate::Activation;

/// The probabilities, and the log of their denominator.
pub(super) fn softmax(logits: &[f64]) -> (Vec<f64>, f64) {
    let max_logit = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let logsumexp = max_logit + logits.iter().map(|logit| (logit - max_logit).exp()).sum::<f64>().ln();
    (logits.iter().map(|logit| (logit - logsumexp).exp()).collect(), logsumexp)
}

pub fn cross_entropy(logits: &mut [f32], labels: &[u32], soft_cap: Option<f32>) -> Vec<f64> {
    let cap = soft_cap.map_or(Activation::IDENTITY, Activation::SoftCap);
    let mut losses = Vec::new();
    for (logits, &label) in logits.chunks_mut(logits.len() / labels.len()).zip(labels) {
        let capped = Vec::from_iter(logits.iter().map(|&logit| value(cap, logit.into())));
        let (mut gradient, logsumexp) = softmax(&capped);
        losses.push(logsumexp - capped[label as usize]);
        gradient[label as usize] -= 1.0;
        for (logit, gradient) in logits.iter_mut().zip(gradient) {
            *logit = (gradient * slope(cap, f64::from(*logit))) as f32;
        }
    }
    losses
}

pub fn most_likely(logits: &[f32], columns: &mut [f32], logprobs: &mut [f32]) {
    for (row, logits) in logits.chunks(logits.len() / columns.len()).enumerate() {
        let best = (0..logits.len()).fold(0, |best, col| if logits[col] > logits[best] { col } else { best });
        let (_, logsumexp) = softmax(&logits.iter().map(|&logit| f64::from(logit)).collect::<Vec<_>>());
        columns[row] = best as f32;
        logprobs[row] = (f64::from(logits[best]) - logsumexp) as f32;
    }
}

pub fn route(logits: &[f32], experts: usize, top_k: usize) -> (Vec<u32>, Vec<f32>) {
    let mut choices = Vec::new();
    let mut weights = Vec::new();
    for logits in logits.chunks(experts) {
        let mut order: Vec<usize> = (0..experts).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        order.truncate(top_k);
        order.sort();
        let chosen: Vec<f64> = order.iter().map(|&expert| f64::from(logits[expert])).collect();
        weights.extend(softmax(&chosen).0.iter().map(|&weight| weight as f32));
        choices.extend(order.iter().map(|&expert| expert as u32));
    }
    (choices, weights)
}

pub fn route_by_sigmoid(logits: &[f32], biases: &[f32], top_k: usize) -> (Vec<u32>, Vec<f32>) {
    let scores = Vec::from_iter(logits.iter().map(|&logit| value(Activation::Sigmoid, logit.into())));
    let biased = Vec::from_iter(scores.iter().zip(biases.iter().cycle()).map(|(&score, bias)| score as f32 + bias));
    let (choices, _) = route(&biased, biases.len(), top_k);
    let weights = choices.chunks(top_k).zip(scores.chunks(biases.len())).flat_map(|(chosen, scores)| {
        let sum: f64 = chosen.iter().map(|&expert| scores[expert as usize]).sum();
        chosen.iter().map(move |&expert| (scores[expert as usize] / sum) as f32)
    });
    (choices.clone(), weights.collect())
}

pub fn route_backward(
    choices: &[u32],
    weights: &[f32],
    d_weights: &[f32],
    top_k: usize,
    logits: Option<&[f32]>,
    d_logits: &mut [f32],
) {
    let experts = d_logits.len() / (choices.len() / top_k).max(1);
    for (i, &choice) in choices.iter().enumerate() {
        let token = i / top_k;
        let jacobian = |j: usize| f64::from(weights[j]) * (f64::from(i == j) - f64::from(weights[i]));
        let sum: f64 = (token * top_k..(token + 1) * top_k).map(|j| f64::from(d_weights[j]) * jacobian(j)).sum();
        let at = token * experts + choice as usize;
        let log_slope = |logit: f64| slope(Activation::Sigmoid, logit) / value(Activation::Sigmoid, logit);
        d_logits[at] += (sum * logits.map_or(1.0, |logits| log_slope(logits[at].into()))) as f32;
    }
}
