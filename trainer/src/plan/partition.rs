//! Divides the layers among a pipeline's stages.

use std::cmp::Reverse;
use std::ops::Range;

#[derive(Clone, Default)]
struct Partition {
    /// Each stage's bytes, largest first, so that a lexicographic comparison prefers the more even partition.
    loads: Vec<i128>,
    ranges: Vec<Range<usize>>,
}

/// A range of layers for each stage, such that the fullest stage holds as few bytes as it can. `layers` has each
/// layer's bytes, and `fixed_bytes` what each stage holds beside its layers.
pub(super) fn divide(layers: &[usize], fixed_bytes: &[i128]) -> Vec<Range<usize>> {
    // Dynamic programming over the stages: `best[n]` divides the first n layers among the stages so far.
    let mut best = vec![Partition::default()];
    for fixed in fixed_bytes {
        let ending_at = |end: usize| {
            let candidates = best.iter().cloned().enumerate().take(end + 1).map(|(start, mut partition)| {
                partition.loads.push(fixed + layers[start..end].iter().sum::<usize>() as i128);
                partition.loads.sort_by_key(|&load| Reverse(load));
                partition.ranges.push(start..end);
                partition
            });
            candidates.min_by(|a, b| a.loads.cmp(&b.loads)).unwrap_or_default()
        };
        best = (0..=layers.len()).map(ending_at).collect();
    }
    best.pop().unwrap_or_default().ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_divided_by_their_bytes_and_by_what_else_a_stage_holds() {
        assert_eq!(divide(&[5; 4], &[0, 0]), [0..2, 2..4]);
        assert_eq!(divide(&[5; 4], &[0, 9]), [0..3, 3..4]);
        assert_eq!(divide(&[9, 3, 3, 3], &[0, 0]), [0..1, 1..4]);
        assert_eq!(divide(&[5; 4], &[0, 0, 100]), [0..2, 2..4, 4..4]);
        assert_eq!(divide(&[5; 6], &[-40, -20]), [0..5, 5..6]);
    }
}
