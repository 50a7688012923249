//! Scalar functions and reductions without branches or library calls, so that loops over them vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::ops::Range;

/// The number of independent partial sums. The compiler cannot reorder float additions, so it needs these for SIMD.
const LANES: usize = 32;

/// `e^x` to about 2e-7. Zero below -87, which keeps slow subnormal numbers out; saturates above 88; NaN stays NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    // e^x = 2^n e^r, with |r| at most ln(2) / 2, where seven terms of the series are enough.
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, bounded));
    let series = polynomial(r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power = f32::from_bits((shifted.to_bits() << 23).wrapping_add(127 << 23));
    if x < -87.0 { 0.0 } else { series * power }
}

/// Horner's rule, highest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Bounded below by e^-60, so that products with it stay normal numbers.
#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(if x < -60.0 { 60.0 } else { -x }))
}

/// The standard normal distribution function, to 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
pub(super) fn normal_cdf(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / z.mul_add(0.327_591_1, 1.0);
    let series = polynomial(t, [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let tail = 0.5 * series * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Rounds to the nearest bf16 (ties to even), and returns the bits of that value as an `f32`.
#[inline(always)]
pub(super) fn round_to_bf16(x: f32) -> u32 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if x.is_nan() { 0x7fc0_0000 } else { rounded }
}

/// Folds `term(a[i], b[i])` with `combine`, whose neutral element is `start`.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for i in 0..LANES {
            lanes[i] = combine(lanes[i], term(a[i], b[i]));
        }
    }
    let mut partial = std::hint::black_box(lanes);
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            partial[i] = combine(partial[i], partial[half + i]);
        }
    }
    let mut total = partial[0];
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = combine(total, term(a, b));
    }
    total
}

/// The sum of `term(a[i], b[i])`.
#[inline(always)]
pub(super) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(a, b, 0.0, term, |x, y| x + y)
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    sum_of(values, values, |x, _| x)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |x, y| x * y)
}

#[inline(always)]
pub(super) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// `out += factor · x`
#[inline(always)]
pub(super) fn add_scaled(out: &mut [f32], factor: f32, x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = x.mul_add(factor, *out);
    }
}

/// `out += a ∘ b`
#[inline(always)]
pub(super) fn add_products(out: &mut [f32], a: &[f32], b: &[f32]) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = a.mul_add(*b, *out);
    }
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub(super) fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |x, _| x, |best, x| if x > best { x } else { best })
}

/// `e^x` for a log-probability. A result below e^-60 becomes zero, which changes no sum and avoids subnormal products.
#[inline(always)]
pub(super) fn probability(x: f32) -> f32 {
    if x < -60.0 { 0.0 } else { exp(x) }
}

/// Returns the `kept` values, and sets all others to zero.
#[inline(always)]
pub(super) fn zero_around(values: &mut [f32], kept: Range<usize>) -> &mut [f32] {
    values[..kept.start].fill(0.0);
    values[kept.end..].fill(0.0);
    &mut values[kept]
}

/// A softmax's numerators: replaces each score by `e^(scale * score - max_score)`. Returns `max_score` and their sum.
#[inline(always)]
pub(super) fn exponentiate(scores: &mut [f32], scale: f32) -> (f32, f32) {
    let max_score = max(scores) * scale;
    for score in scores.iter_mut() {
        *score = probability(score.mul_add(scale, -max_score));
    }
    (max_score, sum(scores))
}

/// [`exponentiate`] to about 4e-6, in half the instructions, for numerators that are then rounded to bf16.
#[inline(always)]
pub(super) fn exponentiate_for_bf16(scores: &mut [f32], scale: f32) -> (f32, f32) {
    let largest = max(scores);
    let numerator = |score: f32| coarse_exp2((score - largest) * (scale * LOG2_E));
    let (chunks, rest) = scores.as_chunks_mut::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for i in 0..LANES {
            chunk[i] = numerator(chunk[i]);
            sums[i] += chunk[i];
        }
    }
    rest.iter_mut().for_each(|score| *score = numerator(*score));
    (largest * scale, sum(&std::hint::black_box(sums)) + sum(rest))
}

/// `2^x` to about 4e-6, for `x` up to 127. It is at least 2^-86, which avoids subnormal products. NaN stays NaN.
#[inline(always)]
fn coarse_exp2(x: f32) -> f32 {
    // As in `exp`, but the low bits also hold the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let bounded = if x < -86.0 { -86.0 } else { x };
    let shifted = bounded + ROUNDER;
    let fraction = bounded - (shifted - ROUNDER);
    // The polynomial with the least relative error on [-1/2, 1/2], among those that are exact at zero.
    polynomial(fraction, [0.009_582_866, 0.055_906_46, 0.240_240_99, 0.693_124_2, 1.0])
        * f32::from_bits(shifted.to_bits() << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_coarse_power_is_within_its_stated_error() {
        for x in (-86_000..100).map(|thousandths| thousandths as f32 / 1000.0) {
            assert!((f64::from(coarse_exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 4e-6, "{x}");
        }
        assert!(coarse_exp2(f32::NAN).is_nan() && coarse_exp2(f32::NEG_INFINITY) < 1e-25);
    }
}
