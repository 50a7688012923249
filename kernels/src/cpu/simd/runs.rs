//! The loops that decode the grouped layouts, a run of 16 values at a time, for any instruction set.

use crate::format::affine::{Coding, Line};
use crate::format::{RUN, fp4, fp8};

/// The codes of a run in 4 bits.
pub(super) type Nibbles = [u8; RUN / 2];
pub(super) type Run = [f32; RUN];

const INTEGERS: Run = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0, 15.0];
/// The number of lines that are decoded together, in vector registers.
const BATCH: usize = 16;

/// A part of a stored row. `codes` start with its first run.
pub(in crate::cpu) enum Runs<'a> {
    /// Each line applies to `1 << shift` runs. The first `skipped` runs of the first line lie before `codes`.
    Lines {
        bits: usize,
        codes: &'a [u8],
        coding: Coding,
        lines: &'a [u32],
        skipped: usize,
        shift: u32,
    },
    /// `lines` are the whole row's, in [`Coding::ZeroPoint`].
    Shuffled {
        bits: usize,
        codes: &'a [u8],
        lines: &'a [u32],
        groups: &'a [u16],
    },
    Fp4 {
        codes: &'a [u8],
        scales: &'a [u8],
        factor: f32,
    },
}

/// Decodes `runs` with an instruction set's three primitives:
/// - `look_up(levels, line, codes, out)` writes `line.at(levels[code])` for 4-bit codes. Levels are exact in bf16.
/// - `widen(line, codes, out)` writes `line.at(code)` for 8-bit codes.
/// - `select(table, indices, out)` writes the bits of `table[index]`.
#[inline(always)]
pub(super) fn unpack(
    runs: Runs,
    mut out: &mut [Run],
    look_up: impl Fn(&Run, Line, &Nibbles, &mut Run),
    widen: impl Fn(Line, &[u8; RUN], &mut Run),
    select: impl Fn(&[u32], &[[u16; RUN]], &mut [Run]),
) {
    match runs {
        Runs::Lines { bits, mut codes, coding, mut lines, mut skipped, shift } => loop {
            let decoded = decode_batch(coding, lines);
            let (batch, rest) = out.split_at_mut(((BATCH << shift) - skipped).min(out.len()));
            let look_up = |line, codes: &Nibbles, out: &mut Run| look_up(&INTEGERS, line, codes, out);
            match (bits, shift > 0 && (skipped | batch.len()).is_multiple_of(2)) {
                (4, true) => each_run::<2, _>(&decoded, skipped, shift, codes, batch, look_up),
                (4, false) => each_run::<1, _>(&decoded, skipped, shift, codes, batch, look_up),
                (_, true) => each_run::<2, _>(&decoded, skipped, shift, codes, batch, &widen),
                (_, false) => each_run::<1, _>(&decoded, skipped, shift, codes, batch, &widen),
            }
            if rest.is_empty() {
                return;
            }
            (codes, lines) = (&codes[batch.len() * RUN / 8 * bits..], &lines[BATCH * coding.words()..]);
            (out, skipped) = (rest, 0);
        },
        Runs::Shuffled { bits, codes, lines, groups } => {
            select(lines, groups.as_chunks().0, out);
            let unchanged = Line::through(0.0, 1.0);
            let mut integers = [0.0; RUN];
            for (run, out) in out.iter_mut().enumerate() {
                if bits == 4 {
                    look_up(&INTEGERS, unchanged, &codes.as_chunks().0[run], &mut integers);
                } else {
                    widen(unchanged, &codes.as_chunks().0[run], &mut integers);
                }
                for at in 0..RUN {
                    out[at] = Coding::ZeroPoint.decode(&[out[at].to_bits()], 0).at(integers[at]);
                }
            }
        }
        Runs::Fp4 { codes, scales, factor } => {
            for ((out, codes), &scale) in out.iter_mut().zip(codes.as_chunks().0).zip(scales) {
                look_up(&fp4::LEVELS, Line::through(0.0, fp8::VALUES[usize::from(scale)] * factor), codes, out);
            }
        }
    }
}

/// Takes `TOGETHER` runs at a time, which share a line.
#[inline(always)]
fn each_run<const TOGETHER: usize, const BYTES: usize>(
    [scales, zeros, biases]: &[[f32; BATCH]; 3],
    skipped: usize,
    shift: u32,
    codes: &[u8],
    out: &mut [Run],
    unpack: impl Fn(Line, &[u8; BYTES], &mut Run),
) {
    // The line's index is a fixed-point number with 32 fraction bits, since a shift by a constant is cheaper.
    let mut position = (skipped as u64) << 32 >> shift;
    let step = (TOGETHER as u64) << 32 >> shift;
    let codes = codes.as_chunks::<BYTES>().0.as_chunks::<TOGETHER>().0;
    for (out, codes) in out.as_chunks_mut::<TOGETHER>().0.iter_mut().zip(codes) {
        let at = (position >> 32) as usize % BATCH;
        let line = Line { scale: scales[at], zero: zeros[at], bias: biases[at] };
        for run in 0..TOGETHER {
            unpack(line, &codes[run], &mut out[run]);
        }
        position += step;
    }
}

/// The scales, zero points and biases of the first [`BATCH`] lines.
#[inline(always)]
fn decode_batch(coding: Coding, lines: &[u32]) -> [[f32; BATCH]; 3] {
    let mut padded;
    let lines: &[u32; 2 * BATCH] = match lines.first_chunk() {
        Some(lines) => lines,
        None => {
            padded = [0; 2 * BATCH];
            padded[..lines.len()].copy_from_slice(lines);
            &padded
        }
    };
    #[inline(always)]
    fn decode(coding: Coding, lines: &[u32; 2 * BATCH]) -> [[f32; BATCH]; 3] {
        let [mut scales, mut zeros, mut biases] = [[0.0; BATCH]; 3];
        for at in 0..BATCH {
            Line { scale: scales[at], zero: zeros[at], bias: biases[at] } = coding.decode(lines, at);
        }
        [scales, zeros, biases]
    }
    // Each arm's loop knows its coding, and so has no branch.
    match coding {
        Coding::ZeroPoint => decode(Coding::ZeroPoint, lines),
        Coding::Bf16Bias => decode(Coding::Bf16Bias, lines),
        Coding::F16Bias => decode(Coding::F16Bias, lines),
        Coding::WideZeroPoint => decode(Coding::WideZeroPoint, lines),
        Coding::WideBias => decode(Coding::WideBias, lines),
    }
}

#[inline(always)]
pub(super) fn widen(line: Line, codes: &[u8; RUN], out: &mut Run) {
    let codes = *codes;
    for at in 0..RUN {
        out[at] = line.at(codes[at].into());
    }
}

#[inline(always)]
pub(super) fn select_singly(table: &[u32], indices: &[[u16; RUN]], out: &mut [Run]) {
    for (out, &index) in out.as_flattened_mut().iter_mut().zip(indices.as_flattened()) {
        *out = f32::from_bits(table[usize::from(index)]);
    }
}
