//! NEON, which every aarch64 has, with or without its bf16 dot product.
#![allow(unsafe_op_in_unsafe_fn)] // The unsafe functions only pass on the conditions of `Vector` and `Tile`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::runs::{self, Nibbles, Run, Runs};
use super::tile::{self, Tile, Vector};
use crate::format::affine::Line;
use crate::format::nf4;

pub(super) fn detect_bf16() -> bool {
    is_aarch64_feature_detected!("bf16")
}

impl Vector for float32x4_t {
    const LANES: usize = 4;
    const PANEL_WIDTH: usize = 16;

    tile::intrinsics!(vdupq_n_f32, vld1q_f32, vst1q_f32, vaddq_f32);

    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        [vzip1q_f32(self, other), vzip2q_f32(self, other)]
    }
}

pub(super) unsafe fn multiply_f32(tile: &Tile) {
    tile::multiply_up_to_four(tile, |sums, a, b| vfmaq_f32(sums, a, b));
}

/// BFDOT multiplies paired words just as they are packed. BFMMLA does twice as much, but each of its operands is two
/// rows by two words: that needs a second panel layout, an even depth, and an interleaved copy of the left rows,
/// which a tile otherwise reads in place, even when they are gathered or transposed.
#[target_feature(enable = "bf16")]
pub(super) unsafe fn multiply_bf16(tile: &Tile) {
    tile::multiply_up_to_four(tile, |mut sums: float32x4_t, a, b| {
        // Stable Rust has no intrinsic for it. The form that takes one lane of `a` saves the broadcast.
        asm!(
            "bfdot {sums:v}.4s, {b:v}.8h, {a:v}.2h[0]",
            sums = inout(vreg) sums,
            a = in(vreg) vgetq_lane_f32::<0>(a),
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
        sums
    });
}

pub(super) unsafe fn transpose(from: &[f32], to: &mut [f32], stride: usize) {
    tile::transpose::<float32x4_t, 4>(from, to, stride);
}

/// NEON looks up bytes, so each of a level's four bytes gets a table, and an interleaving store joins them again.
#[inline]
pub(super) fn unpack_nf4(codes: &[u8; nf4::BLOCK_BYTES], scale: f32, out: &mut [f32; nf4::BLOCK]) {
    let levels = nf4::LEVELS.map(|level| level * scale);
    // SAFETY: every aarch64 has NEON, and each access is to sixteen elements that lie inside their array.
    unsafe {
        let uint8x16x4_t(t0, t1, t2, t3) = vld4q_u8(levels.as_ptr().cast());
        for at in [0, 16] {
            let bytes = vld1q_u8(codes[at..].as_ptr());
            for (at, codes) in [(at, vandq_u8(bytes, vdupq_n_u8(15))), (32 + at, vshrq_n_u8::<4>(bytes))] {
                let [b0, b1, b2, b3] = [t0, t1, t2, t3].map(|table| vqtbl1q_u8(table, codes));
                vst4q_u8(out[at..].as_mut_ptr().cast(), uint8x16x4_t(b0, b1, b2, b3));
            }
        }
    }
}

/// The levels are exact in bf16, so looking up their two high bytes is enough.
pub(super) unsafe fn unpack_runs(runs: Runs, out: &mut [Run]) {
    let look_up = |levels: &Run, line: Line, codes: &Nibbles, out: &mut Run| {
        let byte_of_each = |byte: usize| vld1q_u8(levels.map(|level| level.to_le_bytes()[byte]).as_ptr());
        let bytes = vcombine_u8(vld1_u8(codes.as_ptr()), vdup_n_u8(0));
        let codes = vzip1q_u8(vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes));
        let low = vqtbl1q_u8(byte_of_each(2), codes);
        let high = vqtbl1q_u8(byte_of_each(3), codes);
        let first = vreinterpretq_u16_u8(vzip1q_u8(low, high));
        let second = vreinterpretq_u16_u8(vzip2q_u8(low, high));
        let quarters = [vget_low_u16(first), vget_high_u16(first), vget_low_u16(second), vget_high_u16(second)];
        for (out, levels) in out.as_chunks_mut::<4>().0.iter_mut().zip(quarters) {
            let centred = vsubq_f32(vreinterpretq_f32_u32(vshll_n_u16::<16>(levels)), vdupq_n_f32(line.zero));
            vaddq_f32(vmulq_n_f32(centred, line.scale), vdupq_n_f32(line.bias)).store(out.as_mut_ptr());
        }
    };
    runs::unpack(runs, out, look_up, runs::widen, runs::select_singly);
}
