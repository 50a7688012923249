//! A block's shared memory, and the detector of races on it.
//!
//! Between two barriers each warp has one turn, and every byte that it touches is stamped with how and by whom. To
//! meet another warp's stamp is a race unless both only read, or both are atomic. That holds whether or not this
//! order of the warps happens to give the right answer.

use std::ops::Range;

use super::{Access, Lanes, Mask, POISON, each_lane};
use crate::error::error;
use crate::{Result, gb10};

// A stamp has one of these in its top bits, and for the three kinds of access a warp's number in the rest.
const UNTOUCHED: u8 = 0;
const READ: u8 = 1 << 5;
const UPDATED: u8 = 2 << 5;
const WRITTEN: u8 = 3 << 5;
const IN_FLIGHT: u8 = 4 << 5;
const UNALLOCATED: u8 = 5 << 5;
const KIND: u8 = 7 << 5;

/// Where a kernel's shared variables lie. Each has a gap before it and no more alignment than it asked for.
#[derive(Default)]
pub(crate) struct SharedLayout {
    variables: Vec<Range<usize>>,
}

impl SharedLayout {
    const GAP: usize = 128;

    pub(crate) fn place(&mut self, bytes: usize, alignment: usize) -> u64 {
        let start = self.next_start(alignment);
        self.variables.push(start..start + bytes);
        start as u64
    }

    pub(crate) fn next_start(&self, alignment: usize) -> usize {
        let end = self.variables.last().map_or(gb10::RESERVED_SHARED_BYTES, |variable| variable.end);
        (end + Self::GAP).next_multiple_of(2 * alignment) + alignment
    }

    pub(crate) fn bytes(&self) -> usize {
        self.variables.iter().map(Range::len).sum()
    }
}

pub(crate) struct Shared {
    pub(super) data: Vec<u8>,
    stamps: Vec<u8>,
    /// The warp that is running.
    warp: u8,
}

impl Shared {
    pub(super) fn new(layout: &SharedLayout, dynamic: Range<usize>) -> Self {
        let mut stamps = vec![UNALLOCATED; dynamic.end];
        for variable in layout.variables.iter().chain([&dynamic]) {
            stamps[variable.clone()].fill(UNTOUCHED);
        }
        Self { data: vec![POISON; dynamic.end], stamps, warp: 0 }
    }

    pub(super) fn start_block(&mut self) {
        self.data.fill(POISON);
        self.clear_stamps_below(UNALLOCATED);
    }

    pub(super) fn pass_barrier(&mut self) {
        self.clear_stamps_below(IN_FLIGHT);
    }

    pub(super) fn start_turn(&mut self, warp: usize) {
        self.warp = warp as u8;
    }

    fn clear_stamps_below(&mut self, kept: u8) {
        self.stamps.iter_mut().for_each(|stamp| *stamp = if *stamp < kept { UNTOUCHED } else { *stamp });
    }

    /// Checks and stamps `bytes` bytes at each active lane's offset.
    #[inline(always)]
    pub(super) fn touch(&mut self, offsets: &Lanes<u64>, active: Mask, bytes: usize, access: Access) -> Result {
        let doubtful = match bytes {
            2 => self.touch_plainly::<2>(offsets, active, access),
            4 => self.touch_plainly::<4>(offsets, active, access),
            8 => self.touch_plainly::<8>(offsets, active, access),
            16 => self.touch_plainly::<16>(offsets, active, access),
            _ => active,
        };
        each_lane(doubtful).try_for_each(|lane| {
            let start = offsets[lane] as usize;
            self.touch_bytes(lane, start..start + bytes, access).map_err(|error| error.at(format!("lane {lane}")))
        })
    }

    /// The fast path: handles the lanes whose bytes all have one stamp that cannot race, and returns the others.
    fn touch_plainly<const BYTES: usize>(&mut self, offsets: &Lanes<u64>, active: Mask, access: Access) -> Mask {
        let as_integer = |stamps: [u8; BYTES]| {
            let mut padded = [0; 16];
            padded[..BYTES].copy_from_slice(&stamps);
            u128::from_ne_bytes(padded)
        };
        let all = |stamp: u8| as_integer([stamp; BYTES]);
        let read = READ | self.warp;
        let written = WRITTEN | self.warp;
        let (stamps, _) = self.stamps.as_chunks_mut::<BYTES>();
        let mut doubtful = 0;
        if let Access::Read = access {
            for lane in each_lane(active) {
                let stamps = &mut stamps[offsets[lane] as usize / BYTES];
                match as_integer(*stamps) {
                    old if old & all(KIND) == all(READ) => {}
                    0 => *stamps = [read; BYTES],
                    old => doubtful |= Mask::from(old != all(written)) << lane,
                }
            }
            return doubtful;
        }
        let new = match access {
            Access::Write(_) => written,
            Access::Copy => IN_FLIGHT,
            _ => return active,
        };
        for lane in each_lane(active) {
            let stamps = &mut stamps[offsets[lane] as usize / BYTES];
            match as_integer(*stamps) {
                old if old == 0 || old == all(read) || old == all(written) => *stamps = [new; BYTES],
                _ => doubtful |= 1 << lane,
            }
        }
        doubtful
    }

    /// The slow path: checks and stamps one lane's access byte by byte.
    #[inline(never)]
    fn touch_bytes(&mut self, lane: usize, bytes: Range<usize>, access: Access) -> Result {
        let (kind, harmless) = match access {
            Access::Read => (READ, false),
            Access::Atomic => (UPDATED, false),
            Access::Copy => (IN_FLIGHT, false),
            // A store that changes nothing does no harm, as when several warps raise one flag.
            Access::Write(is_stored) => (WRITTEN, is_stored(lane, &self.data[bytes.clone()])),
        };
        for byte in bytes {
            let old = self.stamps[byte] & KIND;
            let warp = self.stamps[byte] & !KIND;
            self.stamps[byte] = match old {
                UNALLOCATED => return Err(error!(Fault, "out of bounds: shared address {byte} is in no variable")),
                IN_FLIGHT => {
                    return Err(error!(Fault, "missing wait: a cp.async to shared address {byte} is in flight"));
                }
                UNTOUCHED => kind | self.warp,
                // The first warp's stamp is kept, so that every later warp's access is checked against it.
                READ | UPDATED if old == kind => old | warp,
                // After accesses of two kinds, any access by another warp races with one of them.
                _ if warp == self.warp || harmless => kind.max(WRITTEN) | self.warp,
                _ => {
                    let did = if old == READ { "read" } else { "wrote" };
                    return Err(error!(
                        Fault,
                        "missing barrier: warp {warp} {did} shared address {byte} since the last"
                    ));
                }
            };
        }
        Ok(())
    }

    /// Ends an asynchronous copy. It counts as a write by the warp that waited for it.
    #[inline]
    pub(super) fn land(&mut self, bytes: Range<usize>) {
        let stamps = &mut self.stamps[bytes];
        let written = WRITTEN | self.warp;
        // The usual size is one store rather than a call.
        match stamps.as_mut_array::<16>() {
            Some(stamps) => *stamps = [written; 16],
            None => stamps.fill(written),
        }
    }
}
