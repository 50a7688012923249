//! From logits to a token.

use anyhow::{Result, ensure};
use vlft_data::random;

use crate::config::GenerateSettings;

/// The likeliest token at temperature 0, and otherwise the draw that `key` gives.
pub(super) fn choose(logits: &[f32], settings: &GenerateSettings, key: u64) -> Result<u32> {
    let is_sound = logits.iter().all(|logit| logit.is_finite());
    ensure!(is_sound, "the logits are not finite; the adapter has diverged, or the model's weights are damaged");
    if settings.temperature == 0.0 {
        // Of equals, the first.
        return Ok((1..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32);
    }
    let candidates = candidates(logits, settings);
    let share = (f64::from(random::uniform(key, 0)) + 1.0) / 2.0;
    let mut rest = share * candidates.iter().map(|(_, weight)| weight).sum::<f64>();
    let drawn = candidates.iter().find(|(_, weight)| {
        rest -= weight;
        rest < 0.0
    });
    Ok(drawn.unwrap_or(&candidates[0]).0)
}

/// Tokens and their weights. As in transformers, the temperature comes first, then top-k, then top-p.
fn candidates(logits: &[f32], settings: &GenerateSettings) -> Vec<(u32, f64)> {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = logits.iter().map(|logit| (f64::from(logit - peak) / settings.temperature).exp());
    let mut candidates: Vec<_> = (0..).zip(weights).collect();
    if settings.top_k == 0 && settings.top_p == 1.0 {
        return candidates;
    }
    candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
    if settings.top_k > 0 {
        candidates.truncate(settings.top_k);
    }
    let mut missing = settings.top_p * candidates.iter().map(|(_, weight)| weight).sum::<f64>();
    candidates.retain(|(_, weight)| {
        let is_needed = missing > 0.0;
        missing -= weight;
        is_needed
    });
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_probabilities_that_remain() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_k, top_p, expected) in [
            (0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 0, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (0.5, 0, 1.0, [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]),
            (1.0, 3, 1.0, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (1.0, 0, 0.75, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (1.0, 3, 0.75, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
        ] {
            let (settings, mut shares) =
                (GenerateSettings { temperature, top_k, top_p, ..Default::default() }, [0.0; 4]);
            (0..10_000).for_each(|key| shares[choose(&logits, &settings, key).unwrap() as usize] += 1e-4);
            for (share, expected) in shares.into_iter().zip::<[f64; 4]>(expected) {
                assert!((expected - share).abs() <= 0.04 * expected.sqrt(), "{settings:?}: {shares:?}");
            }
        }
        assert!(choose(&[0.0, f32::NAN], &GenerateSettings::default(), 0).is_err());
    }
}
