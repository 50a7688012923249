//! Moves values between lanes: `permute(values, sources)[lane]` is `values[sources[lane] % 32]`.
//!
//! This is the one loop that compilers do not vectorise well, and `mma`, `ldmatrix` and `shfl` are made of it.

use super::Lanes;

#[cfg(target_feature = "avx512f")]
#[inline(always)]
pub(crate) fn permute(values: Lanes<u32>, sources: Lanes<u32>) -> Lanes<u32> {
    use std::arch::x86_64::{__m512i, _mm512_permutex2var_epi32};

    let ([low, high], mut vectors): ([__m512i; 2], [__m512i; 2]) = (bytemuck::cast(values), bytemuck::cast(sources));
    for vector in &mut vectors {
        // SAFETY: this function is compiled only for a CPU that has AVX-512.
        *vector = unsafe { _mm512_permutex2var_epi32(low, *vector, high) };
    }
    bytemuck::cast(vectors)
}

#[cfg(all(target_feature = "avx2", not(target_feature = "avx512f")))]
#[inline(always)]
pub(crate) fn permute(values: Lanes<u32>, sources: Lanes<u32>) -> Lanes<u32> {
    use std::arch::x86_64::{__m256, __m256i, _mm256_blendv_ps, _mm256_permutevar8x32_ps, _mm256_slli_epi32};

    use bytemuck::cast;

    let ([a, b, c, d], mut vectors): ([__m256; 4], [__m256i; 4]) = (cast(values), cast(sources));
    for vector in &mut vectors {
        // SAFETY: this function is compiled only for a CPU that has AVX2.
        unsafe {
            // A source's low three bits pick from each quarter, and the next two choose among the quarters.
            let bit_3 = cast(_mm256_slli_epi32::<28>(*vector));
            let bit_4 = cast(_mm256_slli_epi32::<27>(*vector));
            let pick = |quarter| _mm256_permutevar8x32_ps(quarter, *vector);
            let low = _mm256_blendv_ps(pick(a), pick(b), bit_3);
            let high = _mm256_blendv_ps(pick(c), pick(d), bit_3);
            *vector = cast(_mm256_blendv_ps(low, high, bit_4));
        }
    }
    cast(vectors)
}

#[cfg(not(target_feature = "avx2"))]
#[inline(always)]
pub(crate) fn permute(values: Lanes<u32>, sources: Lanes<u32>) -> Lanes<u32> {
    super::lanes(|lane| values[sources[lane] as usize % super::WARP_SIZE])
}
