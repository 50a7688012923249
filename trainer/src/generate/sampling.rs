//! From logits to a token and its log-probability.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::generation::LogitsProcessor;
use vlft_ops::{Logits, Token};

use crate::config::GenerateSettings;

/// Chooses one answer's tokens: greedily at temperature 0, and otherwise by seeded sampling.
pub(super) struct TokenSampler {
    processor: LogitsProcessor,
    is_greedy: bool,
    top_k: usize,
}

impl TokenSampler {
    pub(super) fn new(settings: &GenerateSettings, seed: u64) -> Self {
        // candle computes in `f32`, where a smaller top-p would be zero and a larger temperature infinite.
        let temperature = settings.temperature.min(1e30);
        let top_p = settings.top_p.max(1e-30);
        let processor = LogitsProcessor::new(seed, Some(temperature), Some(top_p));
        Self { processor, is_greedy: temperature == 0.0, top_k: settings.top_k }
    }

    /// The token for one `row` of the logits. Its log-probability is the model's, before any temperature.
    pub(super) fn choose(&mut self, logits: &Logits, row: usize, most_likely: Token) -> Result<Token> {
        let is_finite = most_likely.logprob.is_finite();
        ensure!(is_finite, "the logits are not finite; the adapter has diverged, or the model's weights are damaged");
        if self.is_greedy { Ok(most_likely) } else { self.sample(logits.row(row)?) }
    }

    /// As in transformers, the temperature comes first, then top-k, then top-p of what remains.
    fn sample(&mut self, mut logits: Vec<f32>) -> Result<Token> {
        let logprobs = candle_nn::ops::log_softmax(&Tensor::new(&logits[..], &Device::Cpu)?, 0)?;
        // candle's own top-k does not renormalize before top-p, so the other tokens are masked here.
        if (1..logits.len()).contains(&self.top_k) {
            let mut ids: Vec<_> = (0..logits.len()).collect();
            ids.select_nth_unstable_by(self.top_k, |&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
            ids[self.top_k..].iter().for_each(|&id| logits[id] = f32::NEG_INFINITY);
        }
        let id = self.processor.sample(&Tensor::new(logits, &Device::Cpu)?)?;
        Ok(Token { id, logprob: logprobs.get(id as usize)?.to_scalar()? })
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
                let Token { id, logprob } = sampler.sample(logits()).unwrap();
                assert!((logprob.exp() - PROBABILITIES[id as usize]).abs() < 1e-6);
                shares[id as usize] += 1e-4;
            }
            for (share, expected) in shares.into_iter().zip::<[f64; 4]>(expected) {
                assert!((expected - share).abs() <= 0.04 * expected.sqrt(), "{settings:?}: {shares:?}");
            }
        }
    }
}
