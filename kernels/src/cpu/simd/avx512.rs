//! AVX-512, with or without its bf16 dot product.
#![allow(unsafe_op_in_unsafe_fn)] // The unsafe functions only pass on the conditions of `Vector` and `Tile`.

use std::arch::x86_64::*;

use super::runs::{self, Nibbles, Run, Runs};
use super::tile::{self, Tile, Vector};
use crate::format::affine::Line;
use crate::format::{RUN, nf4};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bf16Dot {
    Native,
    /// Lets a CPU without the instruction test the rest of the bf16 path.
    #[cfg(test)]
    Emulated,
    Absent,
}

pub(super) fn detect() -> Vec<Bf16Dot> {
    let mut found = Vec::new();
    if super::avx2::detect()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
    {
        found.extend(is_x86_feature_detected!("avx512bf16").then_some(Bf16Dot::Native));
        found.push(Bf16Dot::Absent);
        #[cfg(test)]
        found.push(Bf16Dot::Emulated);
    }
    found
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl Vector for __m512 {
    const LANES: usize = 16;
    const PANEL_WIDTH: usize = 64;

    tile::intrinsics!(_mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps);

    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other)]
    }
}

/// Multiplies pairs of bf16 with `dot`, or `f32` words if `dot` is `Absent`.
pub(super) unsafe fn multiply(tile: &Tile, dot: Bf16Dot) {
    match dot {
        Bf16Dot::Absent => multiply_f32(tile),
        Bf16Dot::Native => multiply_bf16(tile),
        #[cfg(test)]
        Bf16Dot::Emulated => multiply_bf16_emulated(tile),
    }
}

#[target_feature(enable = "avx512f")]
unsafe fn multiply_f32(tile: &Tile) {
    tile::multiply_up_to_four(tile, |sums, a, b| _mm512_fmadd_ps(a, b, sums));
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn multiply_bf16(tile: &Tile) {
    let pairs = |words| std::mem::transmute::<__m512, __m512bh>(words);
    tile::multiply_up_to_four(tile, |sums, a, b| _mm512_dpbf16_ps(sums, pairs(a), pairs(b)));
}

#[cfg(test)]
#[target_feature(enable = "avx512f")]
unsafe fn multiply_bf16_emulated(tile: &Tile) {
    let even = |words| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(words)));
    let odd = |words| _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(words), _mm512_set1_epi32(!0xffff)));
    tile::multiply_up_to_four(tile, |sums, a, b| {
        _mm512_fmadd_ps(even(a), even(b), _mm512_fmadd_ps(odd(a), odd(b), sums))
    });
}

#[target_feature(enable = "avx512f")]
pub(super) unsafe fn transpose(from: &[f32], to: &mut [f32], stride: usize) {
    tile::transpose::<__m512, 16>(from, to, stride);
}

/// The sixteen levels fill one register, and a permute looks up by each lane's low four bits.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn unpack_nf4(codes: &[u8; nf4::BLOCK_BYTES], scale: f32, out: &mut [f32; nf4::BLOCK]) {
    let levels = _mm512_mul_ps(__m512::load(nf4::LEVELS.as_ptr()), _mm512_set1_ps(scale));
    for at in [0, 16] {
        let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(codes[at..].as_ptr().cast()));
        _mm512_permutexvar_ps(bytes, levels).store(out[at..].as_mut_ptr());
        _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), levels).store(out[32 + at..].as_mut_ptr());
    }
}

/// A binary search among the levels' bounds, which fill one register.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn encode_nf4(block: &[f32; nf4::BLOCK], factor: f32, codes: &mut [u8; nf4::BLOCK_BYTES]) {
    let bounds = __m512::load(nf4::BOUNDS.as_ptr());
    let search = |at: usize| {
        let values = _mm512_mul_ps(__m512::load(block[at..].as_ptr()), __m512::splat(factor));
        let mut found = _mm512_setzero_si512();
        for bit in [8, 4, 2, 1] {
            let higher = _mm512_or_si512(found, _mm512_set1_epi32(bit));
            let is_above = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(values, _mm512_permutexvar_ps(higher, bounds));
            found = _mm512_mask_mov_epi32(found, is_above, higher);
        }
        found
    };
    for at in [0, 16] {
        let bytes = _mm512_or_si512(search(at), _mm512_slli_epi32::<4>(search(32 + at)));
        _mm_storeu_si128(codes[at..].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(bytes));
    }
}

/// Rounds 32 values at a time to bf16, neighbours sharing a word. Returns how many words it wrote.
#[target_feature(enable = "avx512f,avx512bf16")]
pub(super) unsafe fn pair_neighbours(values: &[f32], out: &mut [f32]) -> usize {
    let vectors = values.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<16>().0);
    let words = 16 * vectors.len();
    for (values, out) in vectors {
        let pairs = _mm512_cvtne2ps_pbh(__m512::load(values[16..].as_ptr()), __m512::load(values.as_ptr()));
        std::mem::transmute::<__m512bh, __m512>(pairs).store(out.as_mut_ptr());
    }
    words
}

/// Rounds two rows to bf16, 16 columns at a time, each column sharing a word. Returns how many words it wrote.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(super) unsafe fn pair_rows(low: &[f32], high: &[f32], out: &mut [f32]) -> usize {
    let order: [u16; 32] = std::array::from_fn(|half| (half / 2 + half % 2 * 16) as u16);
    let order = _mm512_loadu_si512(order.as_ptr().cast());
    let vectors = low.as_chunks::<16>().0.iter().zip(high.as_chunks::<16>().0).zip(out.as_chunks_mut::<16>().0);
    let words = 16 * vectors.len();
    for ((low, high), out) in vectors {
        let halves = _mm512_cvtne2ps_pbh(__m512::load(high.as_ptr()), __m512::load(low.as_ptr()));
        let pairs = _mm512_permutexvar_epi16(order, std::mem::transmute::<__m512bh, __m512i>(halves));
        _mm512_storeu_si512(out.as_mut_ptr().cast(), pairs);
    }
    words
}

/// Moving an e4m3 code's exponent and mantissa into an f16 gives the code's value divided by 256, even for subnormals.
/// Returns how many values it wrote.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
pub(super) unsafe fn unpack_fp8(codes: &[u8], scale: f32, out: &mut [f32]) -> usize {
    let vectors = codes.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<32>().0);
    let values = 32 * vectors.len();
    let scale = _mm512_set1_ps(256.0 * scale);
    for (codes, out) in vectors {
        // After the sign extension and the shift, both bit 15 and bit 14 hold the sign.
        let shifted = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(codes.as_ptr().cast())));
        let magnitude = _mm512_set1_epi16(0x3f80);
        let is_nan = _mm512_cmpeq_epi16_mask(_mm512_and_si512(shifted, magnitude), magnitude);
        let halves = _mm512_and_si512(shifted, _mm512_set1_epi16(!0x4000));
        let halves = _mm512_mask_mov_epi16(halves, is_nan, _mm512_set1_epi16(0x7e00));
        for (half, at) in [(_mm512_castsi512_si256(halves), 0), (_mm512_extracti64x4_epi64::<1>(halves), 16)] {
            _mm512_mul_ps(_mm512_cvtph_ps(half), scale).store(out[at..].as_mut_ptr());
        }
    }
    values
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) unsafe fn unpack_runs(runs: Runs, out: &mut [Run]) {
    let on_line = |line: Line, codes| {
        let scaled = _mm512_mul_ps(_mm512_sub_ps(codes, __m512::splat(line.zero)), __m512::splat(line.scale));
        scaled.add(__m512::splat(line.bias))
    };
    // Each lane takes the byte that has its code, and shifts it. The permute then sees only the low four bits.
    let look_up = |levels: &Run, line: Line, codes: &Nibbles, out: &mut Run| {
        let indices = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
        let bytes = _mm512_shuffle_epi8(_mm512_set1_epi64(i64::from_le_bytes(*codes)), indices);
        let codes = _mm512_srlv_epi32(bytes, _mm512_set1_epi64(4 << 32));
        _mm512_permutexvar_ps(codes, on_line(line, __m512::load(levels.as_ptr()))).store(out.as_mut_ptr());
    };
    let widen = |line: Line, codes: &[u8; RUN], out: &mut Run| {
        let codes = _mm512_cvtepu8_epi32(_mm_loadu_si128(codes.as_ptr().cast()));
        on_line(line, _mm512_cvtepi32_ps(codes)).store(out.as_mut_ptr());
    };
    // A permute looks up among 32 entries. A row's table is only a few times that long, so a gather would be slower.
    let select = |table: &[u32], indices: &[[u16; RUN]], out: &mut [Run]| {
        for (page, entries) in table.chunks(32).enumerate() {
            let present = u32::MAX >> (32 - entries.len());
            let from = entries.as_ptr().cast::<i32>();
            let low = _mm512_maskz_loadu_epi32(present as u16, from);
            let high = _mm512_maskz_loadu_epi32((present >> 16) as u16, from.wrapping_add(16));
            for (out, indices) in out.iter_mut().zip(indices) {
                let indices = _mm512_cvtepu16_epi32(_mm256_loadu_si256(indices.as_ptr().cast()));
                let found = _mm512_permutex2var_epi32(low, indices, high);
                let to = out.as_mut_ptr().cast();
                let is_earlier = _mm512_cmplt_epi32_mask(indices, _mm512_set1_epi32(32 * page as i32));
                let earlier = if page == 0 { found } else { _mm512_loadu_si512(to) };
                _mm512_storeu_si512(to, _mm512_mask_mov_epi32(found, is_earlier, earlier));
            }
        }
    };
    runs::unpack(runs, out, look_up, widen, select);
}
