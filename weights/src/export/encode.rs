//! Rounds `f32` rows to the formats that a merged model is written in.

use half::{bf16, f16};
use safetensors::Dtype;
use vlft_kernels::format::affine::Line;
use vlft_kernels::format::fp8;

use crate::tensors::Declaration;

const LARGEST_FP8: f32 = 448.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Float {
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Float(Float),
    /// e4m3 codes, and a scale for each block of [rows, columns].
    BlockFp8 {
        block: [usize; 2],
        scales: Float,
    },
    /// MLX's: `code * scale + bias`, with a scale and a bias for each group along a row.
    Affine {
        bits: usize,
        group: usize,
        scales: Float,
    },
}

impl Float {
    pub(super) fn of(dtype: Dtype) -> Option<Self> {
        [Self::F32, Self::Bf16, Self::F16].into_iter().find(|float| float.dtype() == dtype)
    }

    pub(super) fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
            Self::F16 => Dtype::F16,
        }
    }

    fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
        }
    }

    /// Returns the bytes, and leaves the rounded values in `values`.
    pub(super) fn encode(self, values: &mut [f32]) -> Vec<u8> {
        fn narrow(values: &mut [f32], round: impl Fn(f32) -> (f32, [u8; 2])) -> Vec<u8> {
            let mut bytes = vec![[0; 2]; values.len()];
            values.iter_mut().zip(&mut bytes).for_each(|(value, bytes)| (*value, *bytes) = round(*value));
            bytes.into_flattened()
        }

        match self {
            Self::F32 => bytemuck::cast_slice(values).to_vec(),
            Self::Bf16 => narrow(values, |value| (self.round(value), bf16::from_f32(value).to_le_bytes())),
            Self::F16 => narrow(values, |value| (self.round(value), f16::from_f32(value).to_le_bytes())),
        }
    }
}

impl Encoding {
    pub(super) fn name(self) -> String {
        match self {
            Self::Float(float) => format!("{float:?}").to_lowercase(),
            Self::BlockFp8 { .. } => "fp8".to_owned(),
            Self::Affine { bits, .. } => format!("{bits}-bit MLX affine"),
        }
    }

    /// Runs of rows can be encoded independently if their length is a multiple of this.
    pub(super) fn row_step(self) -> usize {
        if let Self::BlockFp8 { block, .. } = self { block[0] } else { 1 }
    }

    /// The tensors that a weight is written as. For a quantized encoding, `shape` must end in rows and columns.
    pub(super) fn parts(self, name: &str, shape: &[usize]) -> Vec<Declaration> {
        let part = |name: String, dtype, divisors: &[usize]| {
            let mut shape = shape.to_vec();
            shape.iter_mut().rev().zip(divisors.iter().rev()).for_each(|(side, by)| *side = side.div_ceil(*by));
            Declaration { name, dtype, shape }
        };
        match self {
            Self::Float(float) => vec![part(name.to_owned(), float.dtype(), &[])],
            Self::BlockFp8 { block, scales } => {
                vec![
                    part(name.to_owned(), Dtype::F8_E4M3, &[]),
                    part(format!("{name}_scale_inv"), scales.dtype(), &block),
                ]
            }
            Self::Affine { bits, group, scales } => {
                let module = name.trim_end_matches(".weight");
                let mut codes = part(name.to_owned(), Dtype::U32, &[32]);
                codes.shape.iter_mut().rev().take(1).for_each(|words| *words *= bits);
                let [scales, biases] =
                    ["scales", "biases"].map(|suffix| part(format!("{module}.{suffix}"), scales.dtype(), &[group]));
                vec![codes, scales, biases]
            }
        }
    }

    /// Encodes rows of one matrix into bytes for each of [`Self::parts`], and leaves the rounded values in `values`.
    pub(super) fn encode(self, values: &mut [f32], cols: usize) -> Vec<Vec<u8>> {
        match self {
            Self::Float(float) => vec![float.encode(values)],
            Self::BlockFp8 { block, scales } => encode_fp8(values, cols, block, scales),
            Self::Affine { bits, group, scales } => encode_affine(values, bits, group, scales),
        }
    }
}

/// Each block's scale maps its largest magnitude to the largest code.
fn encode_fp8(values: &mut [f32], cols: usize, block: [usize; 2], float: Float) -> Vec<Vec<u8>> {
    let mut codes = vec![0; values.len()];
    let mut all_scales = Vec::new();
    for (values, codes) in values.chunks_mut(block[0] * cols).zip(codes.chunks_mut(block[0] * cols)) {
        let mut scales = vec![0f32; cols.div_ceil(block[1])];
        for row in values.chunks(cols) {
            for (run, largest) in row.chunks(block[1]).zip(&mut scales) {
                *largest = f32::from_bits(run.iter().fold(largest.to_bits(), |most, x| most.max(x.abs().to_bits())));
            }
        }
        for scale in &mut scales {
            *scale = Some(float.round(*scale / LARGEST_FP8)).filter(|&scale| scale != 0.0).unwrap_or(1.0);
        }
        for (row, codes) in values.chunks_mut(cols).zip(codes.chunks_mut(cols)) {
            for ((run, codes), scale) in row.chunks_mut(block[1]).zip(codes.chunks_mut(block[1])).zip(&scales) {
                for (value, code) in run.iter_mut().zip(codes) {
                    *code = fp8_code(*value / scale);
                    *value = fp8::value(*code) * scale;
                }
            }
        }
        all_scales.extend(scales);
    }
    vec![codes, float.encode(&mut all_scales)]
}

/// Rounds to the nearest code, ties to even.
#[inline(always)]
fn fp8_code(value: f32) -> u8 {
    /// At 2¹⁴ the spacing of f32 is 2⁻⁹, which is that of e4m3's subnormals. So adding this rounds a subnormal.
    const SHIFT: f32 = 16384.0;
    let magnitude = value.abs().min(LARGEST_FP8);
    let bits = magnitude.to_bits();
    // Rounds away 20 of the mantissa's 23 bits, and changes the exponent's bias from 127 to 7.
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (magnitude + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits());
    (if magnitude < 1.0 / 64.0 { subnormal } else { normal }) as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

/// The codes form one stream of bits, lowest first. They are chosen after rounding the scale and the bias.
fn encode_affine(values: &mut [f32], bits: usize, group: usize, float: Float) -> Vec<Vec<u8>> {
    let max_code = ((1 << bits) - 1) as f32;
    let mut codes = Vec::with_capacity(values.len() * bits / 8);
    let mut scales = Vec::new();
    let mut biases = Vec::new();
    for values in values.chunks_mut(group) {
        let Line { scale, bias, .. } = affine_grid(values, max_code, float);
        for eight in values.chunks_mut(8) {
            let mut packed = 0u64;
            for (at, value) in eight.iter_mut().enumerate() {
                // Adding a half and truncating rounds, and takes the NaN of a zero scale to code 0.
                let code = (((*value - bias) / scale).clamp(0.0, max_code) + 0.5) as u8;
                packed |= u64::from(code) << (at * bits);
                *value = f32::from(code) * scale + bias;
            }
            codes.extend_from_slice(&packed.to_le_bytes()[..bits]);
        }
        scales.push(scale);
        biases.push(bias);
    }
    vec![codes, float.encode(&mut scales), float.encode(&mut biases)]
}

/// As in MLX, code 0 stands for the value of the largest magnitude, and zero falls exactly on a code. If that grid ends
/// short of the group's opposite extreme, it is stretched to reach it.
fn affine_grid(values: &[f32], max_code: f32, float: Float) -> Line {
    /// Makes up for the most that rounding the scale to bf16 can take away.
    const MARGIN: f32 = 1.0 + 1.0 / 256.0;
    let (low, high) = values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let (extreme, opposite) = if low.abs() > high.abs() { (low, high) } else { (high, low) };
    let steps_from_zero = (extreme * max_code / (opposite - extreme)).round_ties_even();
    let [scale, bias] = [extreme / steps_from_zero, extreme].map(|value| float.round(value));
    let reaches = (0.0..=max_code + 0.5).contains(&((opposite - bias) / scale));
    Line { scale: if reaches { scale } else { float.round((opposite - bias) / max_code * MARGIN) }, zero: 0.0, bias }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_takes_the_nearest_code_and_the_even_one_of_two() {
        for code in 0..0x7e {
            let low = fp8::value(code);
            let high = fp8::value(code + 1);
            let middle = (low + high) / 2.0;
            let expected =
                [(low, code), (middle.next_down(), code), (middle, code + code % 2), (middle.next_up(), code + 1)];
            for (value, code) in expected {
                assert_eq!([fp8_code(value), fp8_code(-value)], [code, code | 0x80], "{value}");
            }
        }
        assert_eq!([448.0, 1e9].map(fp8_code), [0x7e; 2]);
    }

    #[test]
    fn flat_blocks_stay_flat() {
        for scales in [Float::F32, Float::Bf16, Float::F16] {
            let encodings =
                [Encoding::BlockFp8 { block: [2, 16], scales }, Encoding::Affine { bits: 4, group: 32, scales }];
            for (encoding, value) in encodings.into_iter().flat_map(|encoding| [(encoding, 0.0), (encoding, -1.75)]) {
                let mut values = [value; 96];
                let bytes: Vec<_> = encoding.encode(&mut values, 32).iter().map(Vec::len).collect();
                assert_eq!(values, [value; 96], "{encoding:?}");
                assert_eq!(bytes, Vec::from_iter(encoding.parts("w.weight", &[3, 32]).iter().map(Declaration::bytes)));
            }
        }
    }
}
