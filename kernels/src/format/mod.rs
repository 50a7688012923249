//! What the bits of each quantized format mean.

pub mod affine;
pub mod fp4;
pub mod fp8;
pub mod nf4;

pub use affine::Affine;
pub use fp4::Fp4;

/// The type that a matmul's inputs are rounded to. A matmul always sums in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    F32,
    Bf16,
}

/// How a matrix's values are stored. The order is that of `Format` in `weights.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    Bf16,
    F16,
    Fp8,
    Nf4,
    Int4,
    Int8,
    Fp4,
}

impl Format {
    pub(crate) const ALL: [Self; 8] =
        [Self::F32, Self::Bf16, Self::F16, Self::Fp8, Self::Nf4, Self::Int4, Self::Int8, Self::Fp4];

    pub(crate) fn name(self) -> &'static str {
        ["f32", "bf16", "f16", "fp8", "nf4", "int4", "int8", "nvfp4"][self as usize]
    }

    pub(crate) fn of(dtype: Dtype) -> Self {
        if dtype == Dtype::F32 { Self::F32 } else { Self::Bf16 }
    }
}

/// A *run* is this many consecutive values of a row, which share a scale and are decoded together.
pub(crate) const RUN: usize = 16;

/// The bytes in a row of [`Affine`] or [`Fp4`] codes, padded to the 16 bytes that a GPU fetches at a time.
pub fn row_bytes(bits: usize, cols: usize) -> usize {
    (cols * bits).div_ceil(8).next_multiple_of(16)
}

/// The `at`-th code of 4 or 8 bits, low bits first.
#[inline(always)]
pub fn code(codes: &[u8], bits: usize, at: usize) -> u8 {
    if bits == 8 { codes[at] } else { codes[at / 2] >> (at % 2 * 4) & 15 }
}

/// `len / block`, by a shift where `block` is a power of two: a division takes as long as unpacking a hundred values.
#[inline(always)]
pub(crate) fn divided(len: usize, block: usize) -> usize {
    if block.is_power_of_two() { len >> block.trailing_zeros() } else { len / block }
}
