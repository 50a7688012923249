//! The loops that decode the grouped layouts, a run of 16 values at a time, for any instruction set.

use crate::format::affine::{Coding, Line};
use crate::format::{RUN, fp4, fp8};

/// The codes of a run in 4 bits.
pub(super) type Nibbles = [u8; RUN / 2];
pub(super) type Run = [f32; RUN];

const INTEGERS: Run = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0, 15.0];

/// A part of a stored row. `codes` start with its first run.
pub(in crate::cpu) enum Runs<'a> {
    /// The first line covers `first` runs, and each later one `each`.
    Lines {
        bits: usize,
        codes: &'a [u8],
        coding: Coding,
        lines: &'a [u32],
        first: usize,
        each: usize,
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

/// `look_up(levels, line, codes, out)` writes the line's value at each code's level. Levels are exact in bf16.
/// `select(table, places)` reads a table at 16 places.
#[inline(always)]
pub(super) fn unpack(
    runs: Runs,
    mut out: &mut [Run],
    look_up: impl Fn(&Run, Line, &[Nibbles], &mut [Run]),
    select: impl Fn(&[u32], &[u16; RUN]) -> [u32; RUN],
) {
    match runs {
        Runs::Lines { bits, mut codes, coding, lines, first, each } => {
            let (mut index, mut len) = (0, first);
            while !out.is_empty() {
                let (line, (group, rest)) = (coding.decode(lines, index), out.split_at_mut(len.min(out.len())));
                let (own, later) = codes.split_at(group.len() * RUN / 8 * bits);
                if bits == 4 {
                    look_up(&INTEGERS, line, own.as_chunks().0, group);
                } else {
                    group.iter_mut().zip(own.as_chunks().0).for_each(|(out, codes)| *out = widened(codes, line));
                }
                (index, len, codes, out) = (index + 1, each, later, rest);
            }
        }
        Runs::Shuffled { bits, codes, lines, groups } => {
            let unchanged = Line::through(0.0, 1.0);
            if bits == 4 {
                look_up(&INTEGERS, unchanged, codes.as_chunks().0, out);
            } else {
                out.iter_mut().zip(codes.as_chunks().0).for_each(|(out, codes)| *out = widened(codes, unchanged));
            }
            for (out, groups) in out.iter_mut().zip(groups.as_chunks().0) {
                let lines = select(lines, groups);
                for (at, out) in out.iter_mut().enumerate() {
                    *out = Coding::ZeroPoint.decode(&lines, at).at(*out);
                }
            }
        }
        Runs::Fp4 { codes, scales, factor } => {
            for ((out, codes), &scale) in out.iter_mut().zip(codes.as_chunks().0).zip(scales) {
                let line = Line::through(0.0, fp8::VALUES[usize::from(scale)] * factor);
                look_up(&fp4::LEVELS, line, std::slice::from_ref(codes), std::slice::from_mut(out));
            }
        }
    }
}

#[inline(always)]
fn widened(codes: &[u8; RUN], line: Line) -> Run {
    let mut values = [0.0; RUN];
    for at in 0..RUN {
        values[at] = line.at(codes[at].into());
    }
    values
}

#[inline(always)]
pub(super) fn select_singly(table: &[u32], places: &[u16; RUN]) -> [u32; RUN] {
    let mut found = [0; RUN];
    for at in 0..RUN {
        found[at] = table[usize::from(places[at])];
    }
    found
}
