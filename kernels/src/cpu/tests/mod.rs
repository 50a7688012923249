//! Every kernel, on every instruction set that this CPU has, against its reference, on odd shapes.

mod mixers;
mod products;
mod rowwise;

use crate::*;

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

/// Uniform in [-1, 1).
fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

fn scaled(values: Vec<f32>, by: f32) -> Vec<f32> {
    values.into_iter().map(|value| value * by).collect()
}

/// The error is relative to the largest expected value. A NaN on either side fails.
#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32, case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let size = want.iter().fold(0f32, |size, value| size.max(value.abs()));
    assert!(size > 0.0, "{case}: nothing to compare");
    for (i, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance * size, "{case}: [{i}] is {got}, not {want}");
    }
}

/// Starts both sides from the same non-zero output, so that adding and overwriting cannot be confused.
#[track_caller]
fn compare(len: usize, tolerance: f32, case: &str, plain: impl Fn(&mut [f32]), tuned: impl Fn(Cpu, &mut [f32])) {
    let mut want = random(len, 99);
    plain(&mut want);
    for cpu in Cpu::available() {
        let mut got = random(len, 99);
        tuned(cpu, &mut got);
        assert_close(&got, &want, tolerance, &format!("{case} on {cpu:?}"));
    }
}

fn token_of_each_row() -> Vec<u32> {
    (0..29).map(|row| row * 7 % 19).collect()
}
