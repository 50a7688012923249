//! Made-up weights in the grouped layouts, for self-tests and benchmarks.

use half::{bf16, f16};

use super::affine::{Coding, Line, Shuffle};
use super::{Affine, Fp4, fp4, row_bytes};
use crate::Elements;

pub struct Sample {
    codes: Vec<u8>,
    scales: Scales,
}

enum Scales {
    Affine { bits: usize, group: usize, coding: Coding, lines: Vec<u32>, shuffle: Option<(Vec<u16>, usize)> },
    Fp4(Vec<u8>, Vec<f32>),
}

/// A byte that looks random.
fn noise(at: usize) -> u8 {
    let mixed = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 56) as u8
}

impl Sample {
    /// Values of about -1 to 1.
    pub fn affine(bits: usize, group: usize, coding: Coding, [rows, cols]: [usize; 2]) -> Self {
        let mut lines = vec![0; rows * cols.div_ceil(group) * coding.words()];
        let narrow = |value: f32| match coding {
            Coding::Bf16Bias => bf16::from_f32(value).to_f32(),
            Coding::ZeroPoint | Coding::F16Bias => f16::from_f32(value).to_f32(),
            Coding::WideZeroPoint | Coding::WideBias => value,
        };
        for (at, words) in lines.chunks_exact_mut(coding.words()).enumerate() {
            let scale = (f32::from(noise(2 * at)) - 100.3) / 155.0 / (1 << bits) as f32;
            let zero = f32::from(noise(2 * at + 1) >> (8 - bits)) + 1.0;
            coding.encode(Line { scale: narrow(scale), zero, bias: narrow(-zero * scale) }, words);
        }
        let codes = (0..rows * row_bytes(bits, cols)).map(noise).collect();
        Self { codes, scales: Scales::Affine { bits, group, coding, lines, shuffle: None } }
    }

    /// The same with each column in any group, which changes every `band_rows` rows.
    pub fn shuffled(
        bits: usize,
        group: usize,
        coding: Coding,
        shape @ [rows, cols]: [usize; 2],
        band_rows: usize,
    ) -> Self {
        let mut sample = Self::affine(bits, group, coding, shape);
        let groups = (0..rows.div_ceil(band_rows) * cols).map(|at| u16::from(noise(at)) % cols.div_ceil(group) as u16);
        if let Scales::Affine { shuffle, .. } = &mut sample.scales {
            *shuffle = Some((groups.collect(), band_rows));
        }
        sample
    }

    pub fn fp4([rows, cols]: [usize; 2]) -> Self {
        assert!(cols.is_multiple_of(fp4::BLOCK));
        let scales = (0..rows * cols / fp4::BLOCK).map(|at| noise(at) % 0x7f).collect();
        let factors = (0..rows).map(|row| (f32::from(noise(row)) + 99.0) / 1e6).collect();
        Self { codes: (0..rows * row_bytes(4, cols)).map(noise).collect(), scales: Scales::Fp4(scales, factors) }
    }

    /// One of each kind that has a loop of its own, by name.
    pub fn of_each_kind(group: usize, shape: [usize; 2], band_rows: usize) -> Vec<(&'static str, Self)> {
        let mut samples = vec![
            ("int4", Self::affine(4, group, Coding::ZeroPoint, shape)),
            ("int4_shuffled", Self::shuffled(4, group, Coding::ZeroPoint, shape, band_rows)),
            ("int8", Self::affine(8, group, Coding::Bf16Bias, shape)),
        ];
        samples.extend(shape[1].is_multiple_of(fp4::BLOCK).then(|| ("nvfp4", Self::fp4(shape))));
        samples
    }

    pub fn elements(&self) -> Elements<'_> {
        let codes = &self.codes;
        match &self.scales {
            &Scales::Affine { bits, group, coding, ref lines, ref shuffle } => {
                let shuffle = shuffle.as_ref().map(|(groups, band_rows)| Shuffle { groups, band_rows: *band_rows });
                Elements::Affine(Affine { bits, codes, group, coding, lines, shuffle })
            }
            Scales::Fp4(scales, factors) => Elements::Fp4(Fp4 { codes, scales, factors }),
        }
    }
}
