//! AVX2 with FMA.
#![allow(unsafe_op_in_unsafe_fn)] // The unsafe functions only pass on the conditions of `Vector` and `Tile`.

use std::arch::x86_64::*;

use super::runs::{self, Nibbles, Run, Runs};
use super::tile::{self, Tile, Vector};
use crate::format::affine::Line;
use crate::format::nf4;

pub(super) fn detect() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl Vector for __m256 {
    const LANES: usize = 8;
    const PANEL_WIDTH: usize = 16;

    tile::intrinsics!(_mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps);

    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        let low = _mm256_unpacklo_ps(self, other);
        let high = _mm256_unpackhi_ps(self, other);
        [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
    }
}

#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn multiply(tile: &Tile) {
    tile::multiply::<__m256, 2>(tile, |sums, a, b| _mm256_fmadd_ps(a, b, sums));
}

#[target_feature(enable = "avx2")]
pub(super) unsafe fn transpose(from: &[f32], to: &mut [f32], stride: usize) {
    tile::transpose::<__m256, 8>(from, to, stride);
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn unpack_nf4(codes: &[u8; nf4::BLOCK_BYTES], scale: f32, out: &mut [f32; nf4::BLOCK]) {
    let half = |at: usize| _mm256_mul_ps(__m256::load(nf4::LEVELS[at..].as_ptr()), _mm256_set1_ps(scale));
    let values = [half(0), half(8)];
    for at in [0, 8, 16, 24] {
        let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(codes[at..].as_ptr().cast()));
        one_of_16(values, bytes).store(out[at..].as_mut_ptr());
        one_of_16(values, _mm256_srli_epi32::<4>(bytes)).store(out[32 + at..].as_mut_ptr());
    }
}

/// Eight codes fill one word. Every lane gets that word, and shifts a different code into its low bits.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn unpack_runs(runs: Runs, out: &mut [Run]) {
    let look_up = |levels: &Run, line: Line, codes: &Nibbles, out: &mut Run| {
        let half = |at: usize| {
            let centred = _mm256_sub_ps(__m256::load(levels[at..].as_ptr()), __m256::splat(line.zero));
            _mm256_mul_ps(centred, __m256::splat(line.scale)).add(__m256::splat(line.bias))
        };
        let values = [half(0), half(8)];
        let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        for half in 0..2 {
            let word = _mm256_set1_epi32(codes.as_ptr().cast::<i32>().add(half).read_unaligned());
            one_of_16(values, _mm256_srlv_epi32(word, shifts)).store(out[8 * half..].as_mut_ptr());
        }
    };
    runs::unpack(runs, out, look_up, runs::widen, runs::select_singly);
}

/// A register holds half of the values: look up in both halves, and let the code's top bit choose.
#[inline]
#[target_feature(enable = "avx2")]
fn one_of_16([low, high]: [__m256; 2], codes: __m256i) -> __m256 {
    let top_bit = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
    _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes), _mm256_permutevar8x32_ps(high, codes), top_bit)
}
