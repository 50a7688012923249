//! Divides the layers among a pipeline's stages.

use std::cmp::Reverse;
use std::ops::Range;

/// A range of layers for each stage, such that the fullest stage holds as few bytes as it can. `layers` has each
/// layer's bytes, and `fixed_bytes` what each stage holds beside its layers.
pub(super) fn divide(layers: &[usize], fixed_bytes: &[i128]) -> Vec<Range<usize>> {
    let ends = layers.iter().scan(0, |sum, &bytes| {
        *sum += bytes as i128;
        Some(*sum)
    });
    let before: Vec<_> = std::iter::once(0).chain(ends).collect();
    // For each number of first layers, their best division among the stages so far: its loads, fullest first.
    let mut best = vec![(Vec::new(), Vec::new())];
    for fixed in fixed_bytes {
        let ending_at = |end: usize| {
            let divisions = best.iter().cloned().enumerate().take(end + 1).map(|(start, (mut loads, mut runs))| {
                loads.push(fixed + before[end] - before[start]);
                loads.sort_by_key(|&load| Reverse(load));
                runs.push(start..end);
                (loads, runs)
            });
            divisions.min_by(|a, b| a.0.cmp(&b.0)).unwrap_or_default()
        };
        best = (0..=layers.len()).map(ending_at).collect();
    }
    best.pop().unwrap_or_default().1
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
