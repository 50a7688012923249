//! How much work a kernel does.

use std::ops::AddAssign;

/// The work of one or more kernel launches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub launches: u64,
    /// Counts matrix products only, without their padding.
    pub flops: u64,
    /// Each argument read or written once: the traffic to memory if the cache catches all reuse within a launch.
    pub bytes: u64,
}

impl Cost {
    pub(crate) fn once(flops: usize, bytes: usize) -> Self {
        Self { launches: 1, flops: flops as u64, bytes: bytes as u64 }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.launches += other.launches;
        self.flops += other.flops;
        self.bytes += other.bytes;
    }
}
