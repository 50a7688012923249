//! Integer codes of 4 or 8 bits. Each group of a row's columns has a [`Line`]: its scale, zero point and bias.

use super::{code, divided, row_bytes};

#[derive(Clone, Copy)]
pub struct Affine<'a> {
    pub bits: usize,
    /// Rows of [`row_bytes`].
    pub codes: &'a [u8],
    /// Columns in a group.
    pub group: usize,
    pub coding: Coding,
    /// [rows, groups, [`Coding::words`]]
    pub lines: &'a [u32],
    /// Present if a group's columns are not consecutive, as with GPTQ's activation order.
    pub shuffle: Option<Shuffle<'a>>,
}

#[derive(Clone, Copy)]
pub struct Shuffle<'a> {
    /// Each column's group, as [bands, cols].
    pub groups: &'a [u16],
    /// A band is this many consecutive rows, which assign their columns to groups alike.
    pub band_rows: usize,
}

/// How a group's [`Line`] is packed into 32-bit words, without loss. The order is that of `Coding` in `weights.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// A scale that was 16 bits wide, as an `f32` whose unused low bits hold the zero point.
    ZeroPoint,
    /// The scale in the low half of a word, and the bias in the high one.
    Bf16Bias,
    F16Bias,
    /// The scale, and then the zero point or the bias, each as an `f32`.
    WideZeroPoint,
    WideBias,
}

/// Maps a code to its value: `(code - zero) * scale + bias`.
#[derive(Clone, Copy)]
pub struct Line {
    pub scale: f32,
    pub zero: f32,
    pub bias: f32,
}

/// The bits of a word that hold the zero point: nine, as GPTQ's zero points reach 256.
const ZERO_POINT: u32 = 0x1ff;

impl Line {
    /// A line without a bias. Adding -0.0 changes no value, so the compiler omits that addition.
    #[inline(always)]
    pub fn through(zero: f32, scale: f32) -> Self {
        Self { scale, zero, bias: -0.0 }
    }

    #[inline(always)]
    pub fn at(self, code: f32) -> f32 {
        (code - self.zero) * self.scale + self.bias
    }
}

impl Coding {
    pub fn words(self) -> usize {
        if matches!(self, Self::WideZeroPoint | Self::WideBias) { 2 } else { 1 }
    }

    /// This coding must be able to hold the line's numbers exactly.
    #[inline]
    pub fn encode(self, Line { scale, zero, bias }: Line, words: &mut [u32]) {
        let narrow = |value| u32::from(half::f16::from_f32(value).to_bits());
        match self {
            Self::ZeroPoint => words[0] = scale.to_bits() | zero as u32,
            Self::Bf16Bias => words[0] = scale.to_bits() >> 16 | bias.to_bits(),
            Self::F16Bias => words[0] = narrow(scale) | narrow(bias) << 16,
            Self::WideZeroPoint => words.copy_from_slice(&[scale.to_bits(), zero.to_bits()]),
            Self::WideBias => words.copy_from_slice(&[scale.to_bits(), bias.to_bits()]),
        }
    }

    /// The `index`-th line.
    #[inline(always)]
    pub(crate) fn decode(self, lines: &[u32], index: usize) -> Line {
        let biased = |scale, bias| Line { scale, zero: 0.0, bias };
        let wide = |word: usize| f32::from_bits(lines[2 * index + word]);
        match self {
            Self::ZeroPoint => {
                Line::through((lines[index] & ZERO_POINT) as i32 as f32, f32::from_bits(lines[index] & !ZERO_POINT))
            }
            Self::Bf16Bias => biased(f32::from_bits(lines[index] << 16), f32::from_bits(lines[index] & !0xffff)),
            Self::F16Bias => biased(f16_value(lines[index]), f16_value(lines[index] >> 16)),
            Self::WideZeroPoint => Line::through(wide(1), wide(0)),
            Self::WideBias => biased(wide(0), wide(1)),
        }
    }
}

/// The f16 in the low half of `bits`. The `half` crate would ask for the CPU's features at each call.
#[inline(always)]
fn f16_value(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    let normal = (magnitude << 13) + ((127 - 15) << 23);
    let normal = if magnitude >= 0x7c00 { normal | 0x7f80_0000 } else { normal };
    let magnitude = if magnitude < 0x400 { subnormal } else { normal };
    f32::from_bits(magnitude | (bits & 0x8000) << 16)
}

impl<'a> Affine<'a> {
    /// The number of groups in a row of `cols` columns.
    #[inline(always)]
    pub(crate) fn groups(&self, cols: usize) -> usize {
        divided(cols - 1, self.group) + 1
    }

    /// The codes and lines from `row` on, and that row's group for each column if shuffled. Rows are `cols` long.
    #[inline(always)]
    pub(crate) fn row(&self, cols: usize, row: usize) -> (&'a [u8], &'a [u32], Option<&'a [u16]>) {
        let bytes = row_bytes(self.bits, cols);
        let words = self.groups(cols) * self.coding.words();
        let groups = self.shuffle.map(|shuffle| &shuffle.groups[divided(row, shuffle.band_rows) * cols..][..cols]);
        (&self.codes[row * bytes..], &self.lines[row * words..], groups)
    }

    pub(crate) fn value(&self, cols: usize, row: usize, col: usize) -> f32 {
        let (codes, lines, groups) = self.row(cols, row);
        let group = groups.map_or(col / self.group, |groups| groups[col].into());
        self.coding.decode(lines, group).at(code(codes, self.bits, col).into())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_f16_has_its_value() {
        for bits in 0..=u16::MAX {
            let got = super::f16_value(0xabcd_0000 | u32::from(bits));
            let want = half::f16::from_bits(bits).to_f32();
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:#x} is {got}");
        }
    }
}
