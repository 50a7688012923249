//! Run-time dispatch, and the few loops that are written with intrinsics.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod runs;
mod tile;

pub(super) use runs::Runs;
pub(super) use tile::{PREFETCH_SPACING, TILE_ROWS, Tile};

use crate::format::{fp8, nf4};

/// Rows and columns of the square that [`Cpu::transpose`] works in.
pub(super) const SQUARE: usize = 16;

/// The kernels of one instruction set. A value exists only for a set that this CPU supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Bf16Dot),
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonBf16,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Cpu {
    /// Every instruction set that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(avx512::detect().into_iter().map(Level::Avx512));
            levels.extend(avx2::detect().then_some(Level::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        {
            levels.extend(neon::detect_bf16().then_some(Level::NeonBf16));
            levels.push(Level::Neon);
        }
        levels.push(Level::Portable);
        levels.into_iter().map(Self).collect()
    }

    pub fn fastest() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) if self.has_bf16() => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 => "neon-bf16",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
            Level::Portable => "portable",
        }
    }

    /// Whether the instruction set has a bf16 dot product, which makes bf16 matmuls faster than f32 ones.
    pub fn has_bf16(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(dot) => dot != avx512::Bf16Dot::Absent,
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 => true,
            _ => false,
        }
    }

    /// Columns in a panel: as many as the registers hold sums for.
    pub(super) fn panel_width(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => 64,
            _ => 16,
        }
    }

    /// Runs `body` compiled for this instruction set. Call it through `vectorized!`, which inlines the `body`.
    #[inline(always)]
    pub(super) fn with_target_features<R>(self, body: impl FnOnce() -> R) -> R {
        match self.0 {
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => unsafe { avx512::enter(body) },
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2::enter(body) },
            // The whole program is compiled for NEON.
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 | Level::Neon => body(),
            Level::Portable => body(),
        }
    }

    /// # Safety
    /// The tile's pointers are valid as its fields describe, for this CPU's panel width.
    pub(super) unsafe fn multiply_tile(self, tile: &Tile, paired: bool) {
        assert!(!paired || self.has_bf16());
        // SAFETY: the level was detected, and the caller vouches for the tile.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512(dot) => avx512::multiply(tile, if paired { dot } else { avx512::Bf16Dot::Absent }),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => avx2::multiply(tile),
                #[cfg(target_arch = "aarch64")]
                Level::NeonBf16 if paired => neon::multiply_bf16(tile),
                #[cfg(target_arch = "aarch64")]
                Level::NeonBf16 | Level::Neon => neon::multiply_f32(tile),
                Level::Portable => portable::multiply(tile),
            }
        }
    }

    /// Writes the transpose of `from`, [SQUARE, length], to the first `SQUARE` columns of `to`, [length, stride].
    pub(super) fn transpose(self, from: &[f32], to: &mut [f32], stride: usize) {
        let length = from.len() / SQUARE;
        assert!(length > 0 && length.is_multiple_of(SQUARE) && to.len() >= (length - 1) * stride + SQUARE);
        // SAFETY: the level was detected, and the assertion covers every access.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512(_) => avx512::transpose(from, to, stride),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => avx2::transpose(from, to, stride),
                #[cfg(target_arch = "aarch64")]
                Level::NeonBf16 | Level::Neon => neon::transpose(from, to, stride),
                Level::Portable => portable::transpose(from, to, stride),
            }
        }
    }

    /// Packs pairs of bf16 into words: consecutive values of `low`, or else one value of `low` and one of `high`.
    /// Returns how many words it wrote, which is zero on a CPU without the instruction. The caller does the rest.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(super) fn round_to_pairs(self, low: &[f32], high: Option<&[f32]>, out: &mut [f32]) -> usize {
        match (self.0, high) {
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512(avx512::Bf16Dot::Native), None) => unsafe { avx512::pair_neighbours(low, out) },
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512(avx512::Bf16Dot::Native), Some(high)) => unsafe { avx512::pair_rows(low, high, out) },
            _ => 0,
        }
    }

    /// Unpacks FP8 codes that share a scale.
    #[inline(always)]
    pub(super) fn unpack_fp8(self, codes: &[u8], scale: f32, out: &mut [f32]) {
        let done = match self.0 {
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => unsafe { avx512::unpack_fp8(codes, scale, out) },
            _ => 0,
        };
        out[done..].iter_mut().zip(&codes[done..]).for_each(|(out, &code)| *out = fp8::value(code) * scale);
    }

    /// Unpacks whole runs of a grouped layout.
    #[inline(always)]
    pub(super) fn unpack_runs(self, runs: Runs, out: &mut [runs::Run]) {
        match self.0 {
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => unsafe { avx512::unpack_runs(runs, out) },
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2::unpack_runs(runs, out) },
            // SAFETY: every aarch64 has NEON.
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 | Level::Neon => unsafe { neon::unpack_runs(runs, out) },
            Level::Portable => portable::unpack_runs(runs, out),
        }
    }

    /// Rounds each value times `factor` to its nearest level.
    #[inline(always)]
    pub(super) fn encode_nf4(self, block: &[f32; nf4::BLOCK], factor: f32, codes: &mut [u8; nf4::BLOCK_BYTES]) {
        match self.0 {
            // SAFETY: the level was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => unsafe { avx512::encode_nf4(block, factor, codes) },
            _ => portable::encode_nf4(block, factor, codes),
        }
    }

    /// Unpacks one block for each scale.
    #[inline(always)]
    pub(super) fn unpack_nf4(self, codes: &[u8], scales: &[f32], out: &mut [f32]) {
        let blocks = out.as_chunks_mut::<{ nf4::BLOCK }>().0.iter_mut().zip(codes.as_chunks().0).zip(scales);
        for ((out, codes), &scale) in blocks {
            match self.0 {
                // SAFETY: the level was detected.
                #[cfg(target_arch = "x86_64")]
                Level::Avx512(_) => unsafe { avx512::unpack_nf4(codes, scale, out) },
                // SAFETY: the level was detected.
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => unsafe { avx2::unpack_nf4(codes, scale, out) },
                #[cfg(target_arch = "aarch64")]
                Level::NeonBf16 | Level::Neon => neon::unpack_nf4(codes, scale, out),
                Level::Portable => portable::unpack_nf4(codes, scale, out),
            }
        }
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that the program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::Cpu;

    /// The other tests would not notice an instruction set that goes undetected, so the caller may name the best one.
    #[test]
    fn the_expected_level_is_detected() {
        if let Ok(expected) = std::env::var("VLFT_TEST_CPU_LEVEL") {
            assert_eq!(Cpu::fastest().name(), expected);
        }
    }
}
