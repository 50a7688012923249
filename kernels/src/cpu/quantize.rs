//! Rounds weights to NF4.

use super::Cpu;
use crate::format::nf4::{BLOCK, BLOCK_BYTES};

impl Cpu {
    /// Fills one scale and [`BLOCK_BYTES`] codes for each block of `values`, on the calling thread.
    pub fn quantize_nf4(self, values: &[f32], codes: &mut [u8], scales: &mut [f32]) {
        assert!(scales.len() == values.len().div_ceil(BLOCK) && codes.len() == scales.len() * BLOCK_BYTES);
        let (blocks, rest) = values.as_chunks::<BLOCK>();
        let codes = codes.as_chunks_mut().0;
        vectorized!(self, {
            // Finding a batch of scales first hides the latency of each reduction.
            for ((blocks, codes), scales) in
                blocks.chunks(BATCH).zip(codes.chunks_mut(BATCH)).zip(scales.chunks_mut(BATCH))
            {
                for (block, scale) in blocks.iter().zip(&mut *scales) {
                    *scale = largest_magnitude(block);
                }
                for ((block, codes), scale) in blocks.iter().zip(codes).zip(scales) {
                    self.encode_nf4(block, scale.max(SMALLEST_SCALE).recip(), codes);
                }
            }
        });
        if !rest.is_empty() {
            // bitsandbytes divides a last, short block, where it multiplies the others by a reciprocal.
            let mut block = [0.0; BLOCK];
            block[..rest.len()].copy_from_slice(rest);
            let scale = largest_magnitude(&block).max(SMALLEST_SCALE);
            scales[blocks.len()] = scale;
            self.encode_nf4(&block.map(|value| value / scale), 1.0, &mut codes[blocks.len()]);
        }
    }
}

const SMALLEST_SCALE: f32 = 1e-38;
/// The number of blocks whose scales are found together.
const BATCH: usize = 16;

/// Compares magnitudes by their bits, which puts NaN highest, so a NaN weight stays NaN and shows in the loss.
#[inline(always)]
fn largest_magnitude(block: &[f32; BLOCK]) -> f32 {
    f32::from_bits(block.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}
