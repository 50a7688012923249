//! Random weights in every format, for tests and benchmarks.

use half::{bf16, f16};

use super::samples::Random;
use crate::format::affine::{Coding, Line, Shuffle};
use crate::format::{Affine, Format, Fp4, fp4, nf4, row_bytes};
use crate::{Elements, Matrix};

/// A stack of matrices with values between about -1 and 1.
pub struct SampleWeights {
    /// [matrices, rows, cols]
    pub(super) shape: [usize; 3],
    values: Values,
}

/// The owned form of [`Elements`].
enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
    Fp8 { codes: Vec<u8>, scales: Vec<f32>, block: [usize; 2] },
    Nf4 { codes: Vec<u8>, scales: Vec<f32> },
    Affine { bits: usize, codes: Vec<u8>, group: usize, coding: Coding, lines: Vec<u32>, shuffle: Option<Bands> },
    Fp4 { codes: Vec<u8>, scales: Vec<u8>, factors: Vec<f32> },
}

/// The owned form of [`Shuffle`].
struct Bands {
    groups: Vec<u16>,
    band_rows: usize,
}

/// A byte that looks random.
fn noise(at: usize) -> u8 {
    let mixed = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 56) as u8
}

impl SampleWeights {
    /// `block` is the tile that shares an FP8 scale. For integer formats, `block[1]` is the size of a group.
    pub fn new(format: Format, shape: [usize; 3], block: [usize; 2]) -> Self {
        let [count, rows, cols] = shape;
        let len = shape.iter().product();
        let mut random = Random(len as u64);
        let values = match format {
            Format::F32 => Values::F32(random.values(len, 1.0)),
            Format::Bf16 => Values::Bf16(random.values(len, 1.0).into_iter().map(bf16::from_f32).collect()),
            Format::F16 => Values::F16(random.values(len, 1.0).into_iter().map(f16::from_f32).collect()),
            Format::Fp8 => Values::Fp8 {
                // Any byte but the two NaNs.
                codes: random.bytes(len).into_iter().map(|code| code - u8::from(code & 0x7f == 0x7f)).collect(),
                scales: random.values(count * rows.div_ceil(block[0]) * cols.div_ceil(block[1]), 0.01),
                block,
            },
            Format::Nf4 => {
                let blocks = len.div_ceil(nf4::BLOCK);
                Values::Nf4 { codes: random.bytes(blocks * nf4::BLOCK_BYTES), scales: random.values(blocks, 1.0) }
            }
            Format::Int4 => return Self::affine(4, block[1], Coding::ZeroPoint, None, shape),
            Format::Int8 => return Self::affine(8, block[1], Coding::Bf16Bias, None, shape),
            Format::Fp4 => {
                assert!(cols.is_multiple_of(fp4::BLOCK));
                Values::Fp4 {
                    codes: (0..count * rows * row_bytes(4, cols)).map(noise).collect(),
                    scales: (0..len / fp4::BLOCK).map(|at| noise(at) % 0x7f).collect(),
                    factors: (0..count * rows).map(|row| (f32::from(noise(row)) + 99.0) / 1e6).collect(),
                }
            }
        };
        Self { shape, values }
    }

    /// Integer codes. With `band_rows`, each column lies in a random group, which changes after that many rows.
    pub fn affine(bits: usize, group: usize, coding: Coding, band_rows: Option<usize>, shape: [usize; 3]) -> Self {
        let rows = shape[0] * shape[1];
        let cols = shape[2];
        let groups = cols.div_ceil(group);
        let storable = |value: f32| match coding {
            Coding::Bf16Bias => bf16::from_f32(value).to_f32(),
            Coding::ZeroPoint | Coding::F16Bias => f16::from_f32(value).to_f32(),
            Coding::WideZeroPoint | Coding::WideBias => value,
        };
        let mut lines = vec![0; rows * groups * coding.words()];
        for (at, words) in lines.chunks_exact_mut(coding.words()).enumerate() {
            let scale = (f32::from(noise(2 * at)) - 100.3) / 155.0 / (1 << bits) as f32;
            let zero = f32::from(noise(2 * at + 1) >> (8 - bits)) + 1.0;
            coding.encode(Line { scale: storable(scale), zero, bias: storable(-zero * scale) }, words);
        }
        let codes = (0..rows * row_bytes(bits, cols)).map(noise).collect();
        let shuffle = band_rows.map(|band_rows| Bands {
            groups: (0..rows.div_ceil(band_rows) * cols).map(|at| u16::from(noise(at)) % groups as u16).collect(),
            band_rows,
        });
        Self { shape, values: Values::Affine { bits, codes, group, coding, lines, shuffle } }
    }

    pub(super) fn elements(&self) -> Elements<'_> {
        match self.values {
            Values::F32(ref values) => Elements::F32(values),
            Values::Bf16(ref values) => Elements::Bf16(values),
            Values::F16(ref values) => Elements::F16(values),
            Values::Fp8 { ref codes, ref scales, block } => Elements::Fp8 { codes, scales, block },
            Values::Nf4 { ref codes, ref scales } => Elements::Nf4 { codes, scales },
            Values::Affine { bits, ref codes, group, coding, ref lines, ref shuffle } => {
                let shuffle = shuffle.as_ref().map(|&Bands { ref groups, band_rows }| Shuffle { groups, band_rows });
                Elements::Affine(Affine { bits, codes, group, coding, lines, shuffle })
            }
            Values::Fp4 { ref codes, ref scales, ref factors } => Elements::Fp4(Fp4 { codes, scales, factors }),
        }
    }

    /// The matrices, as stored or transposed. As on a GPU, each starts a new row of FP8 blocks.
    pub fn matrices(&self, transposed: bool) -> Vec<Matrix<'_>> {
        let [count, rows, cols] = self.shape;
        let stored = (0..count).map(|index| match self.elements() {
            Elements::Fp8 { codes, scales, block } => {
                let codes = &codes[index * rows * cols..];
                let scales = &scales[index * scales.len() / count..];
                Matrix::new(Elements::Fp8 { codes, scales, block }, rows, cols)
            }
            elements => Matrix::new(elements, count * rows, cols).slice_rows(index * rows..(index + 1) * rows),
        });
        stored.map(|matrix| if transposed { matrix.t() } else { matrix }).collect()
    }
}
