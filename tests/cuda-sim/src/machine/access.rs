//! Turns the addresses of a warp's lanes into checked places in the host's memory.

use std::hint::select_unpredictable;
use std::ptr::with_exposed_provenance_mut;

use bytemuck::Pod;

use super::global::Span;
use super::{ALL_LANES, Block, Lanes, Mask, Register, WARP_SIZE, Warp, each_lane, lanes, mask_of};
use crate::error::{ensure, error};
use crate::ptx::Space;
use crate::{Error, Result};

const WINDOW_BITS: u32 = 32;
const WINDOWED: [Space; 3] = [Space::Shared, Space::Local, Space::Param];

/// The generic address of a space's address 0. Global and constant addresses are generic as they are.
#[inline]
pub(crate) fn window(space: Space) -> u64 {
    WINDOWED.iter().position(|&windowed| windowed == space).map_or(0, |index| (index as u64 + 1) << WINDOW_BITS)
}

#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    Read,
    /// A store. The closure says whether the given bytes already equal what the given lane will store.
    Write(&'a dyn Fn(usize, &[u8]) -> bool),
    Atomic,
    /// The destination of a `cp.async`.
    Copy,
}

/// The state space and offset of an operand `[register+offset]`.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) space: Space,
    pub(crate) wide: bool,
    pub(crate) offset: u64,
}

/// An address for each lane. The alignment lets a scalar load take its value straight from a vector store.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Addresses(pub(crate) Lanes<u64>);

impl Address {
    #[inline(always)]
    pub(crate) fn of_lanes(self, warp: &Warp, base: Register) -> Addresses {
        if self.wide {
            let base = warp.registers.read::<u64>(base);
            Addresses(lanes(|lane| base[lane].wrapping_add(self.offset)))
        } else {
            let base = warp.registers.read::<u32>(base);
            Addresses(lanes(|lane| base[lane].wrapping_add(self.offset as u32).into()))
        }
    }

    /// Converts to shared memory, for instructions that take no other space. Any other address ends up out of bounds.
    pub(crate) fn in_shared(self) -> Self {
        let offset = self.offset.wrapping_add(window(self.space)).wrapping_sub(window(Space::Shared));
        Self { space: Space::Shared, offset, ..self }
    }
}

/// For each lane, `bytes` bytes that it may use while the block is borrowed. An inactive lane has an active one's
/// place, so that loads need no mask.
pub(crate) struct Places<'a> {
    /// A lane's host address is `base` plus its offset. Adding them only on use saves a pass over the lanes.
    base: u64,
    offsets: &'a Lanes<u64>,
    bytes: usize,
    writable: bool,
}

impl Places<'_> {
    /// The `index`th value at a lane's place.
    #[inline(always)]
    pub(crate) fn get<T: Pod>(&self, lane: usize, index: usize) -> T {
        // SAFETY: `Block::places` checked `bytes` bytes at each place, and `pointer` keeps within them.
        unsafe { self.pointer::<T>(lane, index).read_unaligned() }
    }

    #[inline(always)]
    pub(crate) fn set<T: Pod>(&mut self, lane: usize, index: usize, value: T) {
        assert!(self.writable);
        // SAFETY: as in `get`, and a place is never writable in the parameters, which alone are immutable.
        unsafe { self.pointer::<T>(lane, index).write_unaligned(value) }
    }

    #[inline(always)]
    fn pointer<T>(&self, lane: usize, index: usize) -> *mut T {
        assert!(index < self.bytes / size_of::<T>());
        with_exposed_provenance_mut::<T>(self.base.wrapping_add(self.offsets[lane]) as usize).wrapping_add(index)
    }
}

impl Block<'_> {
    /// Checks an access of `bytes` bytes, a power of two, by each active lane. It may overwrite the addresses.
    #[inline(always)]
    pub(crate) fn places<'a>(
        &'a mut self,
        space: Space,
        addresses: &'a mut Addresses,
        active: Mask,
        bytes: usize,
        access: Access,
    ) -> Result<Places<'a>> {
        let base = self.locate(space, addresses, active, bytes, access)?;
        Ok(Places { base, offsets: &addresses.0, bytes, writable: !matches!(access, Access::Read) })
    }

    /// One lane's bytes of global memory, for the copies that stop short.
    pub(crate) fn global_bytes(&self, address: u64, into: &mut [u8]) -> Result {
        let host = self.global.locate(address, into.len())?;
        // SAFETY: `locate` checked that many bytes, and `into` cannot be device memory, which a launch never lends.
        unsafe { host.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Returns the base which, added to each address as this call leaves it, gives that lane's host address.
    fn locate(&mut self, space: Space, all: &mut Addresses, active: Mask, bytes: usize, access: Access) -> Result<u64> {
        let Addresses(addresses) = all;
        let first = addresses[active.trailing_zeros() as usize];
        if active != ALL_LANES {
            *addresses = lanes(|lane| select_unpredictable(active & (1 << lane) != 0, addresses[lane], first));
        }
        let is_read = matches!(access, Access::Read);
        ensure!(is_read || !matches!(space, Space::Param | Space::Const), Fault, "{space:?} memory is read-only");

        let whole = |host: *mut u8, bytes: usize| Some(Span { address: 0, host, bytes });
        let frames = self.local.as_mut_ptr().wrapping_add(self.warp * WARP_SIZE * self.frame_bytes);
        let span = match space {
            Space::Generic => return self.locate_generic(addresses, active, bytes, access),
            Space::Global | Space::Const => self.global.span(first),
            Space::Param => whole(self.parameters.as_ptr().cast_mut(), self.parameters.len()),
            Space::Shared => whole(self.shared.data.as_mut_ptr(), self.shared.data.len()),
            Space::Local => whole(frames, self.frame_bytes),
        };
        let span = match span {
            Some(span) if span.holds_all(addresses, bytes) => span,
            Some(span) if window(space) != 0 => return Err(span.fault(space, addresses, active, bytes)),
            _ => return self.locate_scattered(addresses, active, bytes),
        };
        match space {
            Space::Shared => self.shared.touch(addresses, active, bytes, access)?,
            Space::Local => *addresses = lanes(|lane| addresses[lane] + (lane * self.frame_bytes) as u64),
            _ => {}
        }
        Ok((span.host.expose_provenance() as u64).wrapping_sub(span.address))
    }

    /// The slow path of `locate`, for global addresses that are not all aligned and inside one allocation.
    #[inline(never)]
    fn locate_scattered(&self, addresses: &mut Lanes<u64>, active: Mask, bytes: usize) -> Result<u64> {
        for lane in each_lane(active).chain(each_lane(!active)) {
            let host =
                check_alignment(addresses[lane], bytes).and_then(|()| self.global.locate(addresses[lane], bytes));
            addresses[lane] = host.map_err(|error| error.at(format!("lane {lane}")))?.expose_provenance() as u64;
        }
        Ok(0)
    }

    /// `locate` for generic addresses, which takes the lanes of each state space in turn.
    #[inline(never)]
    fn locate_generic(
        &mut self,
        addresses: &mut Lanes<u64>,
        active: Mask,
        bytes: usize,
        access: Access,
    ) -> Result<u64> {
        let mut rest = active;
        for space in WINDOWED.into_iter().chain([Space::Global]) {
            let start = window(space);
            let group = rest & mask_of(|lane| start == 0 || addresses[lane] >> WINDOW_BITS == start >> WINDOW_BITS);
            if group != 0 {
                let mut offsets = Addresses(lanes(|lane| addresses[lane].wrapping_sub(start)));
                let base = self.locate(space, &mut offsets, group, bytes, access)?;
                each_lane(group | !active).for_each(|lane| addresses[lane] = base.wrapping_add(offsets.0[lane]));
                rest &= !group;
            }
        }
        Ok(0)
    }
}

pub(crate) fn check_alignment(address: u64, bytes: usize) -> Result {
    ensure!(address.is_multiple_of(bytes as u64), Fault, "misaligned: {bytes} bytes at {address:#x}");
    Ok(())
}

impl Span {
    /// Whether an access is inside and aligned. A span's own address is aligned for any access.
    #[inline(always)]
    fn holds(&self, address: u64, bytes: usize) -> bool {
        // The rotation turns any low bit of a misaligned offset into a high one.
        let shift = bytes.trailing_zeros();
        address.wrapping_sub(self.address).rotate_right(shift) < self.bytes as u64 >> shift
    }

    #[inline(always)]
    fn holds_all(&self, addresses: &Lanes<u64>, bytes: usize) -> bool {
        addresses.iter().fold(true, |all, &address| all & self.holds(address, bytes))
    }

    #[cold]
    fn fault(&self, space: Space, addresses: &Lanes<u64>, active: Mask, bytes: usize) -> Error {
        let lane = (active & mask_of(|lane| !self.holds(addresses[lane], bytes))).trailing_zeros() as usize;
        let address = addresses[lane] as i64;
        let size = self.bytes;
        let outside = error!(Fault, "out of bounds: {bytes} bytes at {address} of {size} in {space:?} memory");
        check_alignment(addresses[lane], bytes).err().unwrap_or(outside).at(format!("lane {lane}"))
    }
}
