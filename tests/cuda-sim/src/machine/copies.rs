//! The `cp.async` copies that a warp has started and not yet waited for.
//!
//! Their bytes are marked as in flight in shared memory, and any access to those is a fault until the matching wait.

use super::{Block, Lanes, Mask, each_lane, lanes, mask_of};

struct Copy {
    /// The lanes that have yet to wait.
    pending: Mask,
    destinations: Lanes<u32>,
    bytes: usize,
    /// Each thread numbers its own groups, and lanes that diverged may differ.
    groups: Lanes<u32>,
}

#[derive(Default)]
pub(crate) struct Copies {
    in_flight: Vec<Copy>,
    committed: Lanes<u32>,
}

impl Copies {
    pub(crate) fn start(&mut self, active: Mask, destinations: &Lanes<u64>, bytes: usize) {
        let destinations = lanes(|lane| destinations[lane] as u32);
        self.in_flight.push(Copy { pending: active, destinations, bytes, groups: self.committed });
    }

    pub(crate) fn commit(&mut self, active: Mask) {
        self.committed = lanes(|lane| self.committed[lane] + (active >> lane & 1));
    }

    /// Completes every committed group of copies but the `newest`.
    pub(crate) fn wait(&mut self, active: Mask, newest: u32, block: &mut Block) {
        self.in_flight.retain_mut(|copy| {
            let due = copy.pending & active & mask_of(|lane| self.committed[lane] - copy.groups[lane] > newest);
            for start in each_lane(due).map(|lane| copy.destinations[lane] as usize) {
                block.shared.land(start..start + copy.bytes);
            }
            copy.pending &= !due;
            copy.pending != 0
        });
    }

    pub(super) fn clear(&mut self) {
        self.in_flight.clear();
    }
}
