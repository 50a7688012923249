//! NormalFloat4, with the values that bitsandbytes gives without double quantization.
//!
//! Blocks of 64 values run across row ends and share a scale, their largest magnitude. Byte `i` of a block holds
//! value `i` in its low nibble and value `32 + i` in its high one, so that a vector unpacks without shuffles.

pub const BLOCK: usize = 64;
pub const BLOCK_BYTES: usize = BLOCK / 2;

/// Quantiles of the normal distribution, scaled to [-1, 1] (Dettmers et al., "QLoRA").
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The values above `BOUNDS[i]`, up to the next bound, round to `LEVELS[i]`.
pub(crate) const BOUNDS: [f32; 16] = {
    let mut bounds = [f32::NEG_INFINITY; 16];
    let mut level = 1;
    while level < bounds.len() {
        bounds[level] = (LEVELS[level - 1] + LEVELS[level]) / 2.0;
        level += 1;
    }
    bounds
};

/// The `at`-th value.
pub(crate) fn value(codes: &[u8], scales: &[f32], at: usize) -> f32 {
    let byte = codes[at / BLOCK * BLOCK_BYTES + at % BLOCK_BYTES];
    let code = if at % BLOCK < BLOCK_BYTES { byte & 15 } else { byte >> 4 };
    LEVELS[usize::from(code)] * scales[at / BLOCK]
}
