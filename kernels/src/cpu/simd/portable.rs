//! Any other CPU: arrays, which the compiler maps to whatever vectors the target always has.
#![allow(unsafe_op_in_unsafe_fn)] // The unsafe functions only pass on the conditions of `Vector` and `Tile`.

use std::array::from_fn;

use super::runs::{self, Nibbles, Run, Runs};
use super::tile::{self, Tile, Vector};
use crate::format::affine::Line;
use crate::format::nf4;

impl Vector for [f32; 4] {
    const LANES: usize = 4;
    const PANEL_WIDTH: usize = 16;

    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        from.cast::<Self>().read()
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<Self>().write(self);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        from_fn(|i| self[i] + other[i])
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        [[self[0], other[0], self[1], other[1]], [self[2], other[2], self[3], other[3]]]
    }
}

pub(super) unsafe fn multiply(tile: &Tile) {
    // Without an FMA instruction, `mul_add` would be a library call.
    let step = |sum: f32, a: f32, b: f32| if cfg!(target_arch = "aarch64") { a.mul_add(b, sum) } else { a * b + sum };
    tile::multiply::<[f32; 4], 4>(tile, |sums, a, b| from_fn(|i| step(sums[i], a[i], b[i])));
}

pub(super) unsafe fn transpose(from: &[f32], to: &mut [f32], stride: usize) {
    tile::transpose::<[f32; 4], 4>(from, to, stride);
}

pub(super) fn unpack_nf4(codes: &[u8; nf4::BLOCK_BYTES], scale: f32, out: &mut [f32; nf4::BLOCK]) {
    for (i, byte) in codes.iter().enumerate() {
        out[i] = nf4::LEVELS[usize::from(byte & 15)] * scale;
        out[nf4::BLOCK_BYTES + i] = nf4::LEVELS[usize::from(byte >> 4)] * scale;
    }
}

pub(super) fn unpack_runs(runs: Runs, out: &mut [Run]) {
    let look_up = |levels: &Run, line: Line, codes: &Nibbles, out: &mut Run| {
        for (out, &byte) in out.as_chunks_mut().0.iter_mut().zip(codes) {
            *out = [byte & 15, byte >> 4].map(|code| line.at(levels[usize::from(code)]));
        }
    };
    runs::unpack(runs, out, look_up, runs::widen, runs::select_singly);
}

/// A value's code is the number of bounds between levels that lie below it.
#[inline(always)]
pub(super) fn encode_nf4(block: &[f32; nf4::BLOCK], factor: f32, codes: &mut [u8; nf4::BLOCK_BYTES]) {
    let mut levels = [0u32; nf4::BLOCK];
    for (level, &value) in levels.iter_mut().zip(block) {
        let value = value * factor;
        for &bound in &nf4::BOUNDS[1..] {
            *level += u32::from(value > bound);
        }
    }
    for (i, code) in codes.iter_mut().enumerate() {
        *code = (levels[i] | levels[nf4::BLOCK_BYTES + i] << 4) as u8;
    }
}
