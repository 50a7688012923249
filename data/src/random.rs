//! Stateless random numbers: each is a hash of a key and a counter, so a run's random state is its seed and its step.

/// Well-mixed bits that depend on every part and on their order. The mixer is SplitMix64's.
pub fn hash(parts: &[u64]) -> u64 {
    parts.iter().fold(0, |state: u64, &part| {
        let mut bits = (state ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    })
}

/// Derives an independent key for each `purpose`, such as "split".
pub fn key(seed: u64, purpose: &str) -> u64 {
    purpose.bytes().fold(hash(&[seed]), |state, byte| hash(&[state, byte.into()]))
}

/// Shuffles `0..count`.
pub fn permutation(count: usize, key: u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_cached_key(|&index| hash(&[key, index as u64]));
    order
}

/// The `index`-th number of the stream that `key` seeds, uniform in [-1, 1).
pub fn uniform(key: u64, index: usize) -> f32 {
    (hash(&[key, index as u64]) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checkpoints store only the seed: a change here would change every resumed run.
    #[test]
    fn the_mixer_is_splitmix64() {
        assert_eq!(hash(&[0]), 0xe220_a839_7b1d_cdaf);
        assert_eq!(hash(&[1_234_567]), 6_457_827_717_110_365_317);
    }

    #[test]
    fn draws_fill_their_range_evenly() {
        let draws: Vec<_> = (0..40_000).map(|index| uniform(key(1, "test"), index)).collect();
        for quarter in [-1.0, -0.5, 0.0, 0.5] {
            let count = draws.iter().filter(|&&draw| (quarter..quarter + 0.5).contains(&draw)).count();
            assert!(count.abs_diff(10_000) < 400, "{count} from {quarter}");
        }
    }
}
