//! From logits to a token and its log-probability.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::generation::LogitsProcessor;
use serde::{Deserialize, Serialize};
use vlft_ops::{Logits, Token};

use super::constraint::Constraint;
use crate::config::GenerateSettings;

/// Chooses one answer's tokens: greedily at temperature 0, and otherwise by seeded sampling.
pub(super) struct TokenSampler {
    processor: LogitsProcessor,
    is_greedy: bool,
    top_k: usize,
    pub(super) constraint: Option<Constraint>,
    /// How many of the likeliest tokens are reported beside each chosen one.
    pub(super) alternatives: usize,
}

/// Every log-probability is the model's own, before any temperature or schema.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub(crate) token: Token,
    pub(crate) alternatives: Vec<Token>,
}

/// The ids of the `count` largest logits, largest first, and of equals the first.
fn largest(logits: &[f32], count: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut ids = Vec::from_iter(0..logits.len());
    if count < ids.len() {
        ids.select_nth_unstable_by(count, order);
        ids.truncate(count);
    }
    ids.sort_by(order);
    ids
}

impl TokenSampler {
    pub(super) fn new(settings: &GenerateSettings, seed: u64) -> Self {
        // candle computes in `f32`, where a smaller top-p would be zero and a larger temperature infinite.
        let temperature = settings.temperature.min(1e30);
        let top_p = settings.top_p.max(1e-30);
        let processor = LogitsProcessor::new(seed, Some(temperature), Some(top_p));
        Self { processor, is_greedy: temperature == 0.0, top_k: settings.top_k, constraint: None, alternatives: 0 }
    }

    /// The token for one `row` of the logits. `None` if the schema has proved too hard to follow.
    pub(super) fn choose(&mut self, logits: &Logits, row: usize, most_likely: Token) -> Result<Option<Choice>> {
        let is_finite = most_likely.logprob.is_finite();
        ensure!(is_finite, "the logits are not finite; the adapter has diverged, or the model's weights are damaged");
        // Nearly always the likeliest token is allowed, and the row stays on the device.
        if self.is_greedy && self.alternatives == 0 && self.accepts(most_likely.id) {
            return Ok(Some(Choice { token: most_likely, alternatives: Vec::new() }));
        }
        self.choose_from(logits.row(row)?)
    }

    /// The same, from a row that is on the host.
    fn choose_from(&mut self, logits: Vec<f32>) -> Result<Option<Choice>> {
        let logprobs = candle_nn::ops::log_softmax(&Tensor::new(&logits[..], &Device::Cpu)?, 0)?.to_vec1::<f32>()?;
        let token = |id: usize| Token { id: id as u32, logprob: logprobs[id] };
        let alternatives = if self.alternatives > 0 { largest(&logits, self.alternatives) } else { Vec::new() };
        let mut allowed = logits;
        if let Some(Err(error)) = self.constraint.as_mut().map(|constraint| constraint.mask(&mut allowed)) {
            log::warn!("an answer cannot go on within its schema: {error:#}");
            return Ok(None);
        }
        let id = self.sample(allowed)?;
        let choice = Choice { token: token(id as usize), alternatives: alternatives.into_iter().map(token).collect() };
        Ok(self.accepts(id).then_some(choice))
    }

    /// A matcher that has failed stays so, and the mask reports why.
    fn accepts(&mut self, id: u32) -> bool {
        self.constraint.as_mut().is_none_or(|constraint| constraint.accepts(id).unwrap_or(false))
    }

    /// As in transformers, the temperature comes first, then top-k, then top-p of what remains.
    fn sample(&mut self, mut logits: Vec<f32>) -> Result<u32> {
        if self.is_greedy {
            return Ok(largest(&logits, 1)[0] as u32);
        }
        // candle's own top-k does not renormalize before top-p, so the other tokens are masked here.
        if (1..logits.len()).contains(&self.top_k) {
            let mut kept = vec![f32::NEG_INFINITY; logits.len()];
            largest(&logits, self.top_k).into_iter().for_each(|id| kept[id] = logits[id]);
            logits = kept;
        }
        Ok(self.processor.sample(&Tensor::new(logits, &Device::Cpu)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn logits() -> Vec<f32> {
        PROBABILITIES.iter().map(|probability| probability.ln() + 7.0).collect()
    }

    #[test]
    fn draws_follow_the_probabilities_that_remain() {
        for (temperature, top_k, top_p, expected) in [
            (0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1e-40, 0, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 0, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (1.0, 9, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (0.5, 0, 1.0, [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]),
            (1.0, 3, 1.0, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (1.0, 0, 0.75, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (1.0, 0, 1e-60, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 3, 0.75, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (1e60, 2, 1.0, [0.0, 0.5, 0.0, 0.5]),
        ] {
            let settings = GenerateSettings { temperature, top_k, top_p, ..Default::default() };
            let mut sampler = TokenSampler::new(&settings, 0);
            let mut shares = [0.0; 4];
            for _ in 0..10_000 {
                let Token { id, logprob } = sampler.choose_from(logits()).unwrap().unwrap().token;
                assert!((logprob.exp() - PROBABILITIES[id as usize]).abs() < 1e-6);
                shares[id as usize] += 1e-4;
            }
            for (share, expected) in shares.into_iter().zip::<[f64; 4]>(expected) {
                assert!((expected - share).abs() <= 0.04 * expected.sqrt(), "{settings:?}: {shares:?}");
            }
        }
    }
}
